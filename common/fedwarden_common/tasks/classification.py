"""Single-label classification, of whole examples or of each position in a sequence."""

import json
from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from fedwarden_common.data.batches import IGNORE_INDEX, Inputs
from fedwarden_common.data.contract import TaskName
from fedwarden_common.tasks import scores
from fedwarden_common.tasks.base import Predictions, Task
from fedwarden_common.tasks.class_columns import (
    get_probability_prefix,
    list_class_names,
    tabulate_classes,
)

MAX_BALANCED_RATIO = 3  # of the most frequent class to the rarest; beyond it, accuracy misleads
MAX_AUROC_CLASS_COUNT = 32  # one-vs-rest AUROC sorts the examples once for each class
MAX_CLASS_COLUMNS = 32  # with more classes, `predict` reports the `TOP_K` most probable
TOP_K = 5


def is_imbalanced(targets: Tensor) -> bool:
    """Returns whether the classes in `targets` differ in frequency by more than chance allows."""
    counts = torch.unique(targets[targets >= 0], return_counts=True)[1].double()
    if not len(counts):
        return False
    # Two standard errors keep a small sample of many equally frequent classes from qualifying.
    largest, smallest = counts.max(), counts.min()
    return bool(largest - 2 * largest.sqrt() > MAX_BALANCED_RATIO * (smallest + smallest.sqrt()))


class ClassificationTask(Task):
    """Cross-entropy over one logit per class. Targets are class indices."""

    name: ClassVar[TaskName] = "classification"
    primary_metric = "accuracy"

    def get_class_logits(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Returns `outputs` with the classes in dimension 1 and then the shape of a target."""
        is_class_last = outputs.ndim > 2 and outputs.shape[:-1] == targets.shape
        return outputs.movedim(-1, 1) if is_class_last else outputs

    def compute_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        logits = self.get_class_logits(outputs, targets)
        if (counts := self.class_counts) is not None:
            # Logit adjustment (Menon et al., 2021). The loss adds the log prior, so the model
            # learns logits for equally frequent classes, and no example gets a large weight.
            counts = functional.pad(counts, (0, logits.shape[1] - len(counts)))
            logits = logits + (counts + 1).log().to(logits)
        losses = functional.cross_entropy(logits, targets.long(), reduction="none")
        return losses if targets.ndim == 1 else average_positions(losses, targets)

    def count_classes(self, targets: Tensor) -> Tensor | None:
        return targets.long().bincount() if targets.ndim == 1 else None

    def choose_primary_metric(self, targets: Tensor) -> str:
        misleads = self.primary_metric == "accuracy" and is_imbalanced(targets)
        return "balanced_accuracy" if misleads else self.primary_metric

    def summarize_batch(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
        logits = self.get_class_logits(outputs, targets)
        confusion = scores.count_confusions(targets, logits.argmax(1))
        if targets.ndim > 1 or logits.shape[1] > MAX_AUROC_CLASS_COUNT:
            return (confusion,)
        return confusion, logits.double().log_softmax(1), targets

    def compute_metrics(self, *summaries: Tensor) -> Mapping[str, float]:
        confusion, *per_example = summaries
        counts = scores.count_by_class(confusion)
        metrics = {
            "accuracy": counts.accuracy,
            "balanced_accuracy": counts.recalls.nanmean().item(),
            "f1": counts.f1_scores.nanmean().item(),
        }
        if per_example:
            log_probabilities, targets = per_example
            is_class = targets[:, None] == torch.arange(log_probabilities.shape[1])
            metrics["auroc"] = scores.score_rankings(is_class, log_probabilities)["auroc"]
        return metrics

    def compute_predictions(self, inputs: Inputs, outputs: Tensor) -> Predictions:
        if outputs.ndim > 2:
            return self._predict_positions(inputs, outputs)
        logits = self.get_class_logits(outputs, torch.empty(len(outputs))).double()
        names = list_class_names(self.contract, logits.shape[1])
        prefix, probabilities = get_probability_prefix(self.contract), logits.softmax(1)
        if len(names) <= MAX_CLASS_COLUMNS:
            predicted = [names[index] for index in logits.argmax(1).tolist()]
            return {"prediction": predicted, **tabulate_classes(prefix, names, probabilities)}
        columns: dict[str, Tensor | Sequence[str]] = {}
        values, indices = probabilities.topk(TOP_K)
        for rank in range(TOP_K):
            suffix = f"_{rank + 1}" if rank else ""
            columns[f"prediction{suffix}"] = [names[index] for index in indices[:, rank].tolist()]
            columns[f"{prefix}{suffix}"] = values[:, rank]
        return columns

    def _predict_positions(self, inputs: Inputs, outputs: Tensor) -> Predictions:
        """Returns each example's classes as a JSON list, without those of padding."""
        class_count = len(self.contract.classes or ())
        is_class_first = outputs.shape[1] == class_count != outputs.shape[-1]
        logits = outputs.movedim(1, -1) if is_class_first else outputs
        names, indices = list_class_names(self.contract, logits.shape[-1]), logits.argmax(-1)
        mask = inputs.get("attention_mask") if isinstance(inputs, dict) else None
        if mask is None or mask.shape != indices.shape:
            mask = torch.ones_like(indices)
        rows = (row[row_mask != 0].tolist() for row, row_mask in zip(indices, mask, strict=True))
        return {
            "prediction": [json.dumps([names[i] for i in row], ensure_ascii=False) for row in rows]
        }


def average_positions(losses: Tensor, targets: Tensor) -> Tensor:
    """Returns each example's mean of `losses` over the positions whose target is not ignored."""
    position_counts = (targets != IGNORE_INDEX).flatten(1).sum(1)
    return losses.flatten(1).sum(1) / position_counts.clamp(min=1)
