"""Classification of each pixel or voxel."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from fedwarden_common.data.batches import IGNORE_INDEX, Inputs, list_tensors
from fedwarden_common.data.contract import TaskName
from fedwarden_common.errors import DataError
from fedwarden_common.tasks import scores
from fedwarden_common.tasks.base import Predictions
from fedwarden_common.tasks.binary import expand_single_logit
from fedwarden_common.tasks.class_columns import list_class_names, tabulate_classes
from fedwarden_common.tasks.classification import ClassificationTask


class SegmentationTask(ClassificationTask):
    """Cross-entropy plus soft Dice loss, which keeps small structures from being ignored.

    Outputs are [N, classes, ...], or [N, 1, ...] for one foreground class. Targets are masks of
    class indices, in which 0 is the background and a negative value is ignored.
    """

    name: ClassVar[TaskName] = "segmentation"
    primary_metric = "dice"

    def prepare_targets(self, inputs: Inputs, targets: Tensor) -> Tensor:
        masks = targets.squeeze(1) if targets.ndim > 2 else targets
        if masks.is_floating_point() and (masks != masks.round()).any():
            raise DataError("A mask has fractional values. Resize masks by nearest neighbour.")
        masks = masks.long()
        return masks.masked_fill(masks < 0, IGNORE_INDEX)

    def get_class_logits(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return expand_single_logit(outputs[:, None] if outputs.ndim == targets.ndim else outputs)

    def compute_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        cross_entropies = super().compute_losses(outputs, targets)
        probabilities = self.get_class_logits(outputs, targets).softmax(1).flatten(2)
        masks = targets.flatten(1)[:, None]
        predicted = probabilities[:, 1:] * (masks != IGNORE_INDEX)
        actual = masks == torch.arange(1, probabilities.shape[1], device=masks.device)[:, None]
        # The 1 makes an absent class that is not predicted count as correct.
        dice = (2 * (predicted * actual).sum(2) + 1) / (predicted.sum(2) + actual.sum(2) + 1)
        return cross_entropies + 1 - dice.mean(1)

    def compute_metrics(self, *summaries: Tensor) -> Mapping[str, float]:
        counts = scores.count_by_class(summaries[0])
        return {
            "dice": counts.f1_scores[1:].nanmean().item(),
            "iou": counts.jaccard_indices[1:].nanmean().item(),
            "pixel_accuracy": counts.accuracy,
        }

    def compute_predictions(self, inputs: Inputs, outputs: Tensor) -> Predictions:
        if classes := self.contract.classes:
            has_class_dimension = outputs.shape[1] in (1, len(classes))
        else:
            has_class_dimension = outputs.ndim >= list_tensors(inputs)[0].ndim
        logits = expand_single_logit(outputs if has_class_dimension else outputs[:, None])
        names, masks = list_class_names(self.contract, logits.shape[1]), logits.max(1).indices
        areas = torch.stack([mask.flatten().bincount(minlength=len(names)) for mask in masks])
        return {"mask": masks, **tabulate_classes("area", names, areas)}
