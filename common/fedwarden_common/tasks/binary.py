"""Classification into two classes, by a model with one logit or two."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from fedwarden_common.data.batches import Inputs
from fedwarden_common.data.contract import TaskName
from fedwarden_common.tasks import scores
from fedwarden_common.tasks.base import Predictions
from fedwarden_common.tasks.class_columns import list_class_names, tabulate_classes
from fedwarden_common.tasks.classification import ClassificationTask

# With fewer positives, a model can have a high AUROC although nearly all its alarms are false.
MIN_AUROC_PREVALENCE = 0.01


def expand_single_logit(outputs: Tensor) -> Tensor:
    """Returns two logits for `outputs` of shape [N] or [N, 1, ...], which are those of class 1."""
    outputs = outputs[:, None] if outputs.ndim == 1 else outputs
    return torch.cat([torch.zeros_like(outputs), outputs], 1) if outputs.shape[1] == 1 else outputs


class BinaryTask(ClassificationTask):
    """Targets are 0 or 1. Precision, recall and F1 are those of `contract.positive_class`."""

    name: ClassVar[TaskName] = "binary"
    primary_metric = "auroc"
    prevalence: float | None = None
    """The positive class's prior, with which `predict` converts balanced scores to risks."""

    def get_class_logits(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return expand_single_logit(outputs)

    def choose_primary_metric(self, targets: Tensor) -> str:
        prevalence = (targets == self.contract.positive_class).double().mean().item()
        if self.primary_metric == "auroc" and prevalence in (0, 1):
            return "loss"
        misleads = self.primary_metric == "auroc" and prevalence < MIN_AUROC_PREVALENCE
        return "average_precision" if misleads else self.primary_metric

    def summarize_batch(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
        logits, positive = self.get_class_logits(outputs, targets), self.contract.positive_class
        # Log-odds, because probabilities near 1 would round to ties.
        log_odds = logits[:, positive].double() - logits[:, 1 - positive]
        is_positive = targets == positive
        confusion = scores.count_confusions(is_positive, logits.argmax(1) == positive)
        return confusion, log_odds[:, None], is_positive[:, None]

    def compute_metrics(self, *summaries: Tensor) -> Mapping[str, float]:
        confusion, log_odds, is_positive = summaries
        counts = scores.count_by_class(confusion)
        return {
            **scores.score_rankings(is_positive, log_odds),
            "accuracy": counts.accuracy,
            "balanced_accuracy": counts.recalls.nanmean().item(),
            "precision": counts.precisions[1].nan_to_num(0).item(),
            "recall": counts.recalls[1].item(),
            "f1": counts.f1_scores[1].item(),
        }

    def compute_predictions(self, inputs: Inputs, outputs: Tensor) -> Predictions:
        columns = super().compute_predictions(inputs, outputs)
        if self.prevalence is None:
            return columns
        priors = torch.full((2,), 1 - self.prevalence, dtype=torch.float64)
        priors[self.contract.positive_class] = self.prevalence
        probabilities = (expand_single_logit(outputs)[:, :2] + priors.log()).softmax(1)
        names = list_class_names(self.contract, 2)
        return {**columns, **tabulate_classes("probability", names, probabilities)}
