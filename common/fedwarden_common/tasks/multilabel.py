"""Classification in which an example has any number of labels."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from fedwarden_common.data.batches import Inputs
from fedwarden_common.data.contract import TaskName
from fedwarden_common.tasks import scores
from fedwarden_common.tasks.base import Predictions, Task
from fedwarden_common.tasks.class_columns import (
    get_probability_prefix,
    list_class_names,
    tabulate_classes,
)


class MultilabelTask(Task):
    """Binary cross-entropy over one logit per label. Targets are multi-hot rows of any dtype."""

    name: ClassVar[TaskName] = "multilabel"
    primary_metric = "average_precision"

    def compute_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if ((targets < 0) | (targets > 1)).any():
            raise ValueError("a multi-label target must be between 0 and 1")
        if self.class_counts is not None:
            negative, positive = (self.class_counts + 1).log().to(outputs)
            outputs = outputs + positive - negative  # as in `ClassificationTask`, for each label
        losses = functional.binary_cross_entropy_with_logits(
            outputs, targets.to(outputs.dtype), reduction="none"
        )
        return losses.mean(1)

    def count_classes(self, targets: Tensor) -> Tensor | None:
        positive_counts = targets.double().sum(0)
        return torch.stack([len(targets) - positive_counts, positive_counts])

    def summarize_batch(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
        return outputs, targets >= 0.5

    def compute_metrics(self, *summaries: Tensor) -> Mapping[str, float]:
        logits, is_positive = summaries
        is_predicted = logits > 0
        masks = is_positive & is_predicted, is_positive, is_predicted
        counts = torch.stack([mask.sum(0) for mask in masks]).double()
        rankings = scores.score_rankings(is_positive, logits)
        return {
            "average_precision": rankings["average_precision"],
            "auroc": rankings["auroc"],
            "f1": scores.ClassCounts(*counts).f1_scores.nanmean().item(),
            "micro_f1": scores.ClassCounts(*counts.sum(1)).f1_scores.item(),
        }

    def compute_predictions(self, inputs: Inputs, outputs: Tensor) -> Predictions:
        names = list_class_names(self.contract, outputs.shape[1])
        prefix = get_probability_prefix(self.contract)
        return {
            **tabulate_classes("prediction", names, outputs > 0),
            **tabulate_classes(prefix, names, outputs.double().sigmoid()),
        }
