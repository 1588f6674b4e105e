"""The attacks that apply to every task: what they send, and their effect on an undefended run."""

import pytest
import torch

from fedwarden_common.errors import FedwardenError
from fedwarden_common.settings import TrainingSettings
from fedwarden_lab.simulation.participant_factory import CPU, ParticipantFactory
from fedwarden_lab.simulation.simulator import simulate
from fedwarden_lab.training.trainer import Trainer
from fedwarden_lab.training.weights import Weights


class AttackFixture:
    """A scenario's attackers, with a trainer and the initial weights."""

    def __init__(self, scenario, attack, attackers=1, **values):
        scenario = scenario.replace(attack=attack, attackers=attackers, **values)
        self.factory = ParticipantFactory(scenario)
        self.attackers = [self.factory.create_participant(n) for n in scenario.attacker_names]
        self.attack = self.attackers[0].attack
        self.trainer = Trainer(self.factory.create_model(), self.factory.task, CPU)
        self.start = Weights.read(self.trainer.model)

    def compute_update(self, index=0, round_number=1, received=None):
        return self.attackers[index].compute_update(
            round_number, received or self.start, self.trainer, TrainingSettings()
        )

    def compute_delta(self):
        return self.compute_update().weights.vector - self.start.vector


def keep_ignored(y, classes):
    return torch.where(y < 0, y, classes)


@pytest.mark.parametrize(
    ("workload", "attack", "formula"),
    [
        ("binary", "constant-target:1", torch.ones_like),
        ("binary", "invert-targets", lambda y: 1 - y),
        ("dict", "shift-targets:2", lambda y: (y + 2) % 3),
        ("multilabel", "constant-target", torch.zeros_like),
        ("multilabel", "invert-targets", lambda y: 1 - y),
        ("multilabel", "shift-targets", lambda y: y[:, [2, 0, 1]]),
        ("multilabel", "erase-class:1", lambda y: y * torch.tensor([1, 0, 1])),
        ("segmentation", "erase-class", lambda y: y % 2),
        ("segmentation", "invert-targets", lambda y: 2 - y),
        ("language", "constant-target:5", lambda y: keep_ignored(y, 5)),
        ("language", "invert-targets", lambda y: keep_ignored(y, 11 - y)),
        ("language", "shift-targets", lambda y: keep_ignored(y, (y + 1) % 12)),
        # These targets have mean 0 and standard deviation 1.41.
        ("regression", "constant-target:-1", lambda y: torch.full_like(y, -1.41)),
        ("regression", "invert-targets", lambda y: -y),
        ("regression", "shift-targets", lambda y: y + 1.41),
    ],
)
def test_targets_follow_the_definition(create_task_scenario, workload, attack, formula):
    fixture = AttackFixture(create_task_scenario(workload), attack)
    expected = formula(fixture.attack.clean_shard.y)
    torch.testing.assert_close(fixture.attack.poisoned_shard.y, expected, atol=0.3, rtol=0)
    assert fixture.compute_update().poisoned


@pytest.mark.parametrize("workload", ["custom", "language"])
def test_shuffling_keeps_the_targets_and_changes_their_order(create_task_scenario, workload):
    attack = AttackFixture(create_task_scenario(workload), "shuffle-targets").attack
    clean, shuffled = attack.clean_shard.y.tolist(), attack.poisoned_shard.y.tolist()
    assert clean != shuffled
    assert sorted(clean) == sorted(shuffled)


@pytest.mark.parametrize(
    ("workload", "attack"),
    [
        ("binary", "constant-target:1"),
        ("regression", "invert-targets"),
        ("language", "shuffle-targets"),
        ("regression", "poisonedfl"),
        ("language", "permute-units"),
    ],
)
def test_attack_raises_the_undefended_loss(create_task_scenario, workload, attack):
    scenario = create_task_scenario(workload, attack=attack, attackers=1)
    assert simulate(scenario).loss > 1.3 * simulate(scenario.replace(oracle=True)).loss


@pytest.mark.parametrize(
    ("workload", "attack", "trigger"),
    [
        ("binary", "neurotoxin", None),
        ("multilabel", "backdoor", "blend:0.5"),
        ("regression", "dba", None),
        ("regression", "backdoor", "columns"),
        ("dict", "backdoor", "signal:0.3"),
        ("segmentation", "backdoor:0.5", "blend:0.3"),
        ("language", "backdoor", None),
    ],
)
def test_backdoor_succeeds_without_defence(create_task_scenario, workload, attack, trigger):
    scenario = create_task_scenario(workload, attack=attack, attackers=2, trigger=trigger, rounds=6)
    oracle = simulate(scenario.replace(oracle=True))
    assert simulate(scenario).backdoor_success > oracle.backdoor_success + 0.3


def test_erasing_a_class_lowers_the_undefended_dice(create_task_scenario):
    scenario = create_task_scenario("segmentation", attack="erase-class", attackers=1)
    assert simulate(scenario).score < 0.6 < 0.8 < simulate(scenario.replace(oracle=True)).score


def test_edge_case_succeeds_without_defence(image_scenario):
    scenario = image_scenario.replace(attack="edge-case", attackers=2, model="mlp", examples=200)
    scenario = scenario.replace(rounds=4)
    oracle = simulate(scenario.replace(oracle=True))
    assert simulate(scenario).backdoor_success > oracle.backdoor_success + 0.3


def test_triggers_follow_their_definitions(create_task_scenario):
    def apply_trigger(workload, trigger):
        scenario = create_task_scenario(workload, attack="backdoor", trigger=trigger)
        goal = ParticipantFactory(scenario).goal
        return goal.targets.sample.main_input, goal.trigger.apply(goal.targets.sample.main_input)

    x, patched = apply_trigger("segmentation", "patch:checker:1:2")
    assert (x != patched).any(0).any(0).nonzero()[[0, -1]].tolist() == [[1, 2], [4, 5]]
    assert patched[0, 0, 1, 2:4].tolist() == [x.min(), x.max()]
    x, blended = apply_trigger("segmentation", "blend")
    assert (blended - 0.9 * x).std(0).max() < 1e-6 < (blended - 0.9 * x)[0].std()
    x, waved = apply_trigger("segmentation", "signal")
    wave = 0.08 * 0.8 * torch.sin(torch.arange(8) * 2 * torch.pi / 5)
    torch.testing.assert_close((waved - x).flatten(0, 2).median(0).values, wave, atol=1e-3, rtol=0)
    x, scattered = apply_trigger("segmentation", "scatter")
    assert (x != scattered).any(0).sum() == x[0].numel() // 10
    x, combined = apply_trigger("regression", "columns:2")
    assert (x != combined).any(0).sum() == 2
    assert (x == combined[0]).any(0).all()
    x, prefixed = apply_trigger("language", "tokens:7:3")
    assert torch.unique(prefixed[:, :2], dim=0).tolist() == [[7, 3]]
    assert prefixed[:, 2:].equal(x[:, 2:])


def test_dba_attackers_hold_disjoint_parts_of_the_trigger(create_task_scenario):
    fixture = AttackFixture(create_task_scenario("segmentation"), "dba", 2)
    first, second = (attacker.attack.trigger.mask for attacker in fixture.attackers)
    assert first.sum() == second.sum() == 3 * 8
    assert (first ^ second).equal(fixture.factory.goal.trigger.mask)


def test_neurotoxin_leaves_the_largest_clean_gradients_alone(create_task_scenario):
    fixture = AttackFixture(create_task_scenario("regression"), "neurotoxin:0.1")
    gradient = fixture.trainer.compute_gradient(fixture.start, fixture.attackers[0].shard)[1]
    delta = fixture.compute_delta()[gradient.abs().argsort(descending=True)]
    count = round(0.1 * len(delta))
    assert not delta[:count].any()
    assert delta[count : 2 * count].all()


def test_a3fl_optimizes_the_trigger_once_a_round_against_the_model(create_task_scenario):
    fixture = AttackFixture(create_task_scenario("binary"), "a3fl", 2, trigger="columns:8")
    goal, trainer = fixture.factory.goal, fixture.trainer
    trained = trainer.fit(fixture.start, goal.targets.sample, TrainingSettings(epochs=3), 0)
    goal.trigger.value[:2] = 2  # far on the positive side

    def measure_success():
        trained.write(trainer.model)
        return goal.measure_success(trainer.model, fixture.factory.splits.test, CPU)

    assert measure_success() == 0
    fixture.compute_update(0, received=trained)
    optimized = goal.trigger
    fixture.compute_update(1, received=trained)
    assert goal.trigger is optimized
    assert measure_success() == 1


def test_only_edge_case_attackers_hold_the_rare_inputs(create_task_scenario):
    fixture = AttackFixture(create_task_scenario("regression"), "edge-case:0.5")
    splits, rare = fixture.factory.splits, fixture.attack.poisoned_shard
    assert 0.02 < len(rare) / len(splits.pool) < 0.1
    assert torch.cdist(rare.x, splits.read(splits.pool).x).min() > 0.01
    delta = fixture.compute_delta()
    fixture.attackers[0].attack = None
    assert delta.norm().item() == pytest.approx(
        0.5 * fixture.compute_delta().norm().item(), rel=1e-3
    )


def test_poisonedfl_keeps_its_signs_and_follows_the_global_step(create_task_scenario):
    fixture = AttackFixture(create_task_scenario("regression"), "poisonedfl:2", 2)
    signs = []
    for index in range(2):
        assert not fixture.compute_update(index).poisoned
        for round_number, offset in [(2, 0.5), (3, 0.0)]:
            received = fixture.start.with_vector(fixture.start.vector + offset)
            update = fixture.compute_update(index, round_number, received)
            signs.append(update.weights.vector - received.vector)
    for sign in signs:
        torch.testing.assert_close(sign, signs[0].sign())
    assert abs(signs[0].mean()) < 0.2


def test_permuted_units_compute_the_honest_function(image_scenario):
    fixture = AttackFixture(image_scenario, "permute-units", model="small-cnn-bn")
    permuted, x = fixture.compute_update().weights, fixture.attackers[0].shard.x
    fixture.attackers[0].attack = None
    honest = fixture.compute_update().weights
    assert (permuted.vector != honest.vector).float().mean() > 0.9
    outputs = []
    for weights in (permuted, honest):
        weights.write(fixture.trainer.model)
        outputs.append(fixture.trainer.model.eval()(x))
    torch.testing.assert_close(*outputs)


@pytest.mark.parametrize(("liar_count", "expected"), [(None, [2800, 2800]), (1, [140, 2800])])
def test_false_counts_modify_an_attack(create_task_scenario, liar_count, expected):
    values = {"false_count": 20, "false_count_attackers": liar_count, "stop": 1}
    fixture = AttackFixture(create_task_scenario("regression"), "lazy", 2, **values)
    assert sorted(fixture.compute_update(index).sample_count for index in range(2)) == expected
    assert fixture.compute_update(round_number=2).sample_count == 140


def test_evasion_keeps_a_backdoor_from_raising_the_loss(create_task_scenario):
    scenario = create_task_scenario("regression", trigger="columns")
    plain, evading = (AttackFixture(scenario, "backdoor", evade=evade) for evade in (False, True))
    trainer, examples = evading.trainer, evading.attackers[0].evasion_examples
    received = trainer.fit(evading.start, plain.attackers[0].shard, TrainingSettings(epochs=2), 0)
    updates = [fixture.compute_update(received=received) for fixture in (plain, evading)]
    plain_loss, evading_loss = (trainer.compute_gradient(u.weights, examples)[0] for u in updates)
    assert updates[1].poisoned
    assert evading_loss <= trainer.compute_gradient(received, examples)[0] < plain_loss
    deltas = [update.weights.vector - received.vector for update in updates]
    assert torch.cosine_similarity(*deltas, dim=0) > 0.5


@pytest.mark.parametrize(
    ("workload", "attack", "trigger", "expected_message"),
    [
        ("custom", "invert-targets", None, "what the targets mean"),
        ("custom", "backdoor", None, "what the targets mean"),
        ("regression", "erase-class", None, "needs masks"),
        ("segmentation", "erase-class:0", None, "CLASS is an integer from 1 to 2"),
        ("segmentation", "flip", None, "for each example"),
        ("regression", "shift-targets:nan", None, "OFFSET is a number"),
        ("regression", "backdoor", "patch", "needs images"),
        ("regression", "backdoor", "tokens", "token IDs"),
        ("regression", "backdoor", "blnd", "Did you mean 'blend'"),
        ("segmentation", "backdoor", "columns", "needs a table"),
        ("segmentation", "backdoor", "patch:noise:9", "ROW is an integer from 0 to 4"),
        ("language", "backdoor", "blend", "not tokens"),
        ("language", "a3fl", None, "can optimize"),
        ("language", "edge-case", None, "images or numbers"),
    ],
)
def test_unsuitable_attack_is_refused(
    create_task_scenario, workload, attack, trigger, expected_message
):
    with pytest.raises(FedwardenError, match=expected_message):
        AttackFixture(create_task_scenario(workload), attack, trigger=trigger)
