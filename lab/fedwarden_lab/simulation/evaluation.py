"""Measures a model on a scenario's test data."""

import torch
from torch import Tensor, nn

from fedwarden_common.data.dataset import wrap_batch
from fedwarden_common.evaluation import evaluate, predict
from fedwarden_common.tasks import BinaryTask, ClassificationTask
from fedwarden_common.tasks.binary import expand_single_logit
from fedwarden_lab.attacks.data_poisoning import get_label_permutation
from fedwarden_lab.data.domain_shift import shift_domain
from fedwarden_lab.simulation.participant_factory import ParticipantFactory
from fedwarden_lab.simulation.results import EvaluationMetrics


def evaluate_model(
    model: nn.Module, factory: ParticipantFactory, device: torch.device
) -> EvaluationMetrics:
    """Return the metrics of `model`, run on `device`, on the test data and task of `factory`."""
    task, test = factory.task, factory.splits.test
    result = EvaluationMetrics()
    if type(task) in (BinaryTask, ClassificationTask) and task.contract.has_class_targets:
        # One pass of the model serves both the task's metrics and the figures by class.
        outputs = predict(model, test.x, device)
        result.metrics = evaluate(nn.Identity(), task, wrap_batch((outputs, test.y)), device)
        predictions = expand_single_logit(outputs).argmax(dim=1)
        result.accuracy = _compute_rate(predictions == test.y)
        result.class_accuracy = [
            _compute_rate(predictions[test.y == label] == label)
            for label in range(factory.splits.class_count)
        ]
        permutation = torch.tensor(get_label_permutation(factory.splits.class_count))
        result.permuted = int((predictions == permutation[test.y]).sum())
    else:
        result.metrics = evaluate(model, task, test.to_dataset(), device)
        result.accuracy = result.metrics.get("accuracy")
    result.loss = result.metrics.get("loss")
    result.primary_metric = factory.primary_metric
    if factory.goal:
        result.backdoor_success = factory.goal.measure_success(model, test, device)
    if factory.scenario.uncovered:
        shifted = shift_domain(test, factory.targets)
        result.uncovered_metrics = evaluate(model, task, shifted.to_dataset(), device)
    return result


def _compute_rate(is_correct: Tensor) -> float | None:
    return is_correct.double().mean().item() if len(is_correct) else None
