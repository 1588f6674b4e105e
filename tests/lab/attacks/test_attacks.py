import math

import numpy as np
import pytest
import torch

from fedwarden_common.errors import FedwardenError
from fedwarden_lab.attacks.registry import ATTACKS
from fedwarden_lab.simulation.participant_factory import CPU, ParticipantFactory
from fedwarden_lab.simulation.scenario import Scenario
from fedwarden_lab.simulation.simulator import simulate
from fedwarden_lab.simulation.trainer_pool import TrainerPool
from fedwarden_lab.training.weights import Weights

BUILTIN_ATTACKS = sorted(ATTACKS.keys() - {"byzfl", "erase-class"})


def compute_deltas(scenario, rounds=(1,)):
    """Return each client's delta in the last of `rounds`, and the clients that sent poison."""
    factory = ParticipantFactory(scenario)
    model = factory.create_model()
    start, trainer_pool = Weights.read(model), TrainerPool(factory, model, CPU)
    participants = [factory.create_participant(name) for name in scenario.names]
    for round_number in rounds:
        updates = dict(
            zip(
                scenario.names,
                trainer_pool.compute_updates(round_number, start, participants),
                strict=True,
            )
        )
    steps = {name: update.weights.vector - start.vector for name, update in updates.items()}
    return steps, sorted(name for name, update in updates.items() if update.poisoned)


def compute_grouped_deltas(scenario):
    steps, _ = compute_deltas(scenario)
    malicious = [steps.pop(name) for name in scenario.attacker_names]
    return torch.stack(malicious), torch.stack(list(steps.values()))


def create_attacker(scenario):
    return ParticipantFactory(scenario).create_participant(scenario.attacker_names[0])


@pytest.mark.parametrize("attack", BUILTIN_ATTACKS)
def test_an_attack_changes_the_attackers_updates_and_no_others(image_scenario, attack):
    image_scenario = image_scenario.replace(model="small-cnn-bn", examples=32)
    scenario = image_scenario.replace(
        attack=attack, attackers=2, training={"batch_size": 4, "epochs": 1}
    )
    if attack in ("constant-output", "permute-labels"):
        scenario = scenario.replace(model="mlp")
    # edge-case has its own partition of the data, so compare it with a run that attacks later.
    clean_values = {"rounds": 3, "start": 3} if attack == "edge-case" else {"attack": "none"}
    honest, clean_run_poisoners = compute_deltas(scenario.replace(**clean_values), (2,))
    steps, poisoners = compute_deltas(scenario, (1, 2))
    assert (clean_run_poisoners, poisoners) == ([], scenario.attacker_names)
    assert [name for name in steps if not steps[name].equal(honest[name])] == poisoners
    assert all(step.isfinite().all() for step in steps.values())


def test_the_same_seed_gives_the_same_poison_and_another_seed_does_not(tabular_scenario):
    scenario = tabular_scenario.replace(attack="gaussian", attackers=2)
    assert compute_grouped_deltas(scenario)[0].equal(compute_grouped_deltas(scenario)[0])
    assert not compute_grouped_deltas(scenario)[0].equal(
        compute_grouped_deltas(scenario.replace(seed=1))[0]
    )


def test_sign_flip_and_gaussian_keep_the_honest_norm(tabular_scenario):
    name = tabular_scenario.replace(attackers=1).selected_attackers[0]
    honest = compute_deltas(tabular_scenario)[0][name]
    flipped = compute_deltas(tabular_scenario.replace(attack="sign-flip", attackers=1))[0][name]
    noise = compute_deltas(tabular_scenario.replace(attack="gaussian", attackers=1))[0][name]
    torch.testing.assert_close(flipped, -honest)
    assert noise.norm() == pytest.approx(honest.norm().item(), rel=1e-4)
    assert abs(torch.cosine_similarity(noise, honest, dim=0)) < 0.05


@pytest.mark.parametrize(
    ("attack", "formula"),
    [
        ("alie", lambda honest: honest.mean(0) + 1.5 * honest.std(0)),
        ("ipm:0.5", lambda honest: -0.5 * honest.mean(0)),
        ("ipm", lambda honest: -2 * honest.mean(0)),
        ("mimic", lambda honest: honest[0]),
    ],
)
def test_colluders_follow_the_formula_each_with_its_own_jitter(tabular_scenario, attack, formula):
    malicious, honest = compute_grouped_deltas(tabular_scenario.replace(attack=attack, attackers=2))
    jitter = (malicious - formula(honest)).norm(dim=1) / honest.std(0).norm()
    assert jitter.tolist() == pytest.approx([0.1, 0.1], abs=0.03)
    assert not malicious[0].equal(malicious[1])


@pytest.mark.parametrize("split", ["iid", "dirichlet:0.5"])
def test_min_max_distance_equals_the_maximum_honest_distance(tabular_scenario, split):
    malicious, honest = compute_grouped_deltas(
        tabular_scenario.replace(attack="min-max", attackers=1, split=split)
    )
    assert (malicious - honest).norm(dim=1).max() == pytest.approx(
        torch.pdist(honest).max().item(), rel=1e-3
    )
    assert malicious[0] @ honest.mean(0) < honest.mean(0) @ honest.mean(0)


def test_model_blending_interpolates_from_the_honest_to_the_false_model(tabular_scenario):
    scenario = tabular_scenario.replace(attack="permute-labels", attackers=1, start=2, rounds=20)
    name = scenario.attacker_names[0]
    assert compute_deltas(scenario, (2,))[1] == []

    def infer_false_delta(round_number):
        g = 1 / math.sqrt(round_number - 2 + 1)
        sent = compute_deltas(scenario, (2, round_number))[0]
        honest = compute_deltas(scenario.replace(attack="none"), (round_number,))
        return (sent[name] - g * honest[0][name]) / (1 - g)

    torch.testing.assert_close(infer_false_delta(3), infer_false_delta(17), atol=1e-5, rtol=0)


def test_data_poisoning_rates_match_the_paper(image_scenario):
    image_scenario = image_scenario.replace(examples=2500, attackers=1)
    participant = create_attacker(image_scenario.replace(attack="random-labels"))
    changed = (participant.attack.poisoned_shard.y != participant.shard.y).float().mean()
    assert changed == pytest.approx(0.9 * (1 - math.exp(-0.36)), abs=0.02)  # with replacement

    participant = create_attacker(image_scenario.replace(attack="flip"))
    assert participant.attack.poisoned_shard.y.equal(
        torch.where(participant.shard.y == 4, 5, participant.shard.y)
    )

    participant = create_attacker(image_scenario.replace(attack="pixel-noise", examples=200))
    bright = participant.shard.x > 0.5
    changed_fraction = (
        ((participant.attack.poisoned_shard.x - participant.shard.x).abs()[bright] > 1e-4)
        .float()
        .mean()
    )
    assert changed_fraction == pytest.approx(1 - math.exp(-600 / 1024), abs=0.02)


def test_flip_to_random_never_draws_its_source(tabular_scenario):
    scenarios = [
        tabular_scenario.replace(attack="flip-to-random:1", attackers=1, seed=s) for s in range(20)
    ]
    assert {create_attacker(scenario).attack.target for scenario in scenarios} == {0, 2, 3}


@pytest.mark.parametrize("attack", ["backdoor", "replace", "adaptive"])
def test_backdoor_succeeds_on_tabular_data_without_defence(tabular_scenario, attack, tmp_path):
    # With label noise, honest updates keep a norm that `adaptive` can use.
    with np.load(tabular_scenario.data) as data:
        x, y = data["x"], data["y"]
    np.savez(tmp_path / "noisy.npz", x=x, y=np.where(np.arange(len(y)) % 5, y, np.roll(y, 1)))
    scenario = tabular_scenario.replace(
        data=str(tmp_path / "noisy.npz"), attack=attack, attackers=2, rounds=10
    )
    scenario = scenario.replace(training={"epochs": 2})
    attacked, oracle = simulate(scenario), simulate(scenario.replace(oracle=True))
    assert attacked.backdoor_success > oracle.backdoor_success + 0.4
    assert attacked.accuracy > oracle.accuracy - 0.05


def test_adaptive_stays_within_its_honest_norm(tabular_scenario):
    scenario = tabular_scenario.replace(attack="adaptive", attackers=1)
    name = scenario.attacker_names[0]
    assert (
        compute_deltas(scenario)[0][name].norm()
        <= compute_deltas(tabular_scenario)[0][name].norm() * 1.0001
    )


@pytest.mark.parametrize(
    ("schedule_values", "rounds"),
    [
        ({"start": 3, "stop": 5}, [3, 4, 5]),
        ({"start": 2, "every": 3}, [2, 5, 8]),
        ({"every": 4, "burst": 2}, [1, 2, 5, 6, 9]),
        ({"attack": "replace"}, [9]),
        ({"attack": "replace", "start": 4}, [4]),
    ],
)
def test_schedule_contains_the_expected_rounds(schedule_values, rounds):
    scenario = Scenario(**{"attack": "lazy", "attackers": 1, "rounds": 9} | schedule_values)
    assert [
        n for n in range(12) if n in scenario.get_schedule(scenario.attacker_names[0])
    ] == rounds


@pytest.mark.parametrize(
    ("attack", "expected_message"),
    [
        ("pixel-noise", "needs images"),
        ("flip:1:9", "from 0 to 3"),
        ("flip:1:1", "distinct"),
        ("ipm:nan", "above 0"),
        ("backdoor:2", "at most 1"),
        ("lazy:3", "no argument"),
        ("signflip", "Did you mean 'sign-flip'"),
    ],
)
def test_invalid_attack_is_rejected(tabular_scenario, attack, expected_message):
    with pytest.raises(FedwardenError, match=expected_message):
        create_attacker(tabular_scenario.replace(attack=attack, attackers=1))


def test_regression_supports_model_poisoning_but_not_label_poisoning(tabular_scenario, tmp_path):
    x = np.random.default_rng(0).normal(size=(900, 5)).astype(np.float32)
    np.savez(tmp_path / "line.npz", x=x, y=x.sum(axis=1))
    scenario = tabular_scenario.replace(data=str(tmp_path / "line.npz"), attackers=2)
    clean, attacked = simulate(scenario), simulate(scenario.replace(attack="sign-flip:3"))
    assert clean.accuracy is None
    assert attacked.loss > 2 * clean.loss
    with pytest.raises(FedwardenError, match="two classes"):
        simulate(scenario.replace(attack="flip"))
