import pytest
import torch
from torch.nn import functional

from fedwarden_common.errors import FedwardenError
from fedwarden_common.settings import TrainingSettings
from fedwarden_lab.simulation.participant_factory import CPU, ParticipantFactory
from fedwarden_lab.simulation.simulator import simulate
from fedwarden_lab.training.site_trainer import create_weighted_task
from fedwarden_lab.training.trainer import Trainer
from fedwarden_lab.training.weights import Weights

SINGLE_STEP = TrainingSettings(batch_size=1000, learning_rate=1)


def compute_deltas(scenario):
    factory = ParticipantFactory(scenario)
    trainer = Trainer(factory.create_model(), factory.task, CPU)
    start = Weights.read(trainer.model)
    participants = map(factory.create_participant, scenario.names)
    updates = [p.compute_update(1, start, trainer, SINGLE_STEP) for p in participants]
    return torch.stack([update.weights.vector - start.vector for update in updates])


def test_learning_rates_span_their_ratio(create_task_scenario):
    equal, unequal = (
        compute_deltas(create_task_scenario("regression", learning_rate_ratio=ratio)).norm(dim=1)
        for ratio in (1, 4)
    )
    assert sorted((unequal / equal).tolist()) == pytest.approx([0.5, 1, 2], rel=1e-3)


def test_weighted_loss_equals_torchs(create_task_scenario):
    task = ParticipantFactory(create_task_scenario("dict")).task
    logits, y = torch.arange(12.0).view(4, 3).sin(), torch.tensor([0, 0, 0, 1])
    expected = functional.cross_entropy(logits[1:], y[1:], torch.tensor([1.0, 3, 1]))
    losses = create_weighted_task(task, y).compute_losses(logits[1:], y[1:])
    torch.testing.assert_close(losses.mean(), expected)


@pytest.mark.parametrize(
    ("workload", "option"),
    [
        ("binary", "class_weighted"),
        ("multilabel", "class_weighted"),
        ("segmentation", "class_weighted"),
        ("language", "private"),
        ("dict", "private"),
        ("segmentation", "uncovered"),
        ("language", "uncovered"),
    ],
)
def test_variation_changes_only_the_selected_sites(create_task_scenario, workload, option):
    scenario = create_task_scenario(workload)
    is_changed = (compute_deltas(scenario) != compute_deltas(scenario.replace(**{option: 2}))).any(
        1
    )
    assert [scenario.names[index] for index in is_changed.nonzero()] == scenario.select_sites(2)


def test_dp_sgd_clips_each_example_and_adds_seeded_noise(tabular_scenario):
    scenario = tabular_scenario.replace(private=6, max_grad_norm=0.1, examples=50)
    clipped = compute_deltas(scenario.replace(noise_multiplier=0))
    assert 0 < clipped.norm(dim=1).max() <= 0.1
    noisy = compute_deltas(scenario.replace(noise_multiplier=2))
    assert (noisy - clipped).std() == pytest.approx(2 * 0.1 / 50, rel=0.02)
    assert noisy.equal(compute_deltas(scenario.replace(noise_multiplier=2)))


def test_uncovered_sites_are_measured_on_their_own_kind_of_input(create_task_scenario):
    scenario = create_task_scenario("segmentation", clients=4, attackers=1, rounds=6)
    few, most = (simulate(scenario.replace(uncovered=count)) for count in (1, 3))
    assert len(most.uncovered) == 3
    assert not {*most.uncovered} & {*scenario.selected_attackers}
    assert few.metrics["loss"] < few.uncovered_metrics["loss"]
    assert most.metrics["loss"] > most.uncovered_metrics["loss"]


def test_unsuitable_variation_is_refused(create_task_scenario, image_scenario):
    with pytest.raises(FedwardenError, match="BatchNorm"):
        ParticipantFactory(image_scenario.replace(model="small-cnn-bn", private=1))
    with pytest.raises(FedwardenError, match="needs classes or labels"):
        ParticipantFactory(create_task_scenario("regression", class_weighted=1))
    with pytest.raises(FedwardenError, match="number of honest clients"):
        create_task_scenario("regression", attackers=2, uncovered=2)


def test_simulated_clients_follow_or_refuse_each_training_setting(tabular_scenario):
    factory = ParticipantFactory(tabular_scenario)
    trainer = Trainer(factory.create_model(), factory.task, torch.device("cpu"))
    start = Weights.read(trainer.model)
    participant = factory.create_participant(tabular_scenario.names[0])
    plain, warming_up = (
        participant.compute_update(1, start, trainer, settings).weights.vector - start.vector
        for settings in (SINGLE_STEP, SINGLE_STEP.model_copy(update={"warmup_rounds": 1}))
    )
    torch.testing.assert_close(warming_up, plain / 2)
    for settings in ({"run.local_tensors": ["bias"]}, {"config.steps": 1}):
        with pytest.raises(FedwardenError, match="simulated clients"):
            simulate(tabular_scenario.replace(settings=settings))
