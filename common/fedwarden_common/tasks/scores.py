"""Classification metrics, on the tensors that tasks keep of each batch.

They equal scikit-learn's, whose import and argument checks cost more than validating a small model.
"""

from math import nan
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


def count_confusions(targets: Tensor, predictions: Tensor) -> Tensor:
    """Returns a row (target, prediction, count) for each pair that occurs. Negative targets are
    ignored. Its size does not depend on the number of pixels or tokens."""
    counted = targets >= 0
    keys = targets[counted].long() << 32 | predictions[counted]
    pairs, counts = map(torch.from_numpy, np.unique(keys.numpy(force=True), return_counts=True))
    return torch.stack([pairs >> 32, pairs & 0xFFFFFFFF, counts], 1)


class ClassCounts(NamedTuple):
    """Float64 counts of examples by class. A metric is NaN for a class where it is undefined."""

    correct: Tensor
    actual: Tensor
    predicted: Tensor

    @property
    def accuracy(self) -> float:
        """The share of all examples that are correct."""
        return (self.correct.sum() / self.actual.sum()).item()

    @property
    def precisions(self) -> Tensor:
        return self.correct / self.predicted

    @property
    def recalls(self) -> Tensor:
        return self.correct / self.actual

    @property
    def f1_scores(self) -> Tensor:
        return 2 * self.correct / (self.actual + self.predicted)

    @property
    def jaccard_indices(self) -> Tensor:
        return self.correct / (self.actual + self.predicted - self.correct)


def count_by_class(confusion: Tensor) -> ClassCounts:
    """Sums the rows of `count_confusions`, for at least the classes 0 and 1."""
    targets, predictions, counts = confusion.T
    class_count = max(2, int(confusion[:, :2].max()) + 1 if len(confusion) else 0)
    zeros, counts = torch.zeros(class_count, dtype=torch.float64), counts.double()
    return ClassCounts(
        zeros.index_add(0, targets, counts * (targets == predictions)),
        zeros.index_add(0, targets, counts),
        zeros.index_add(0, predictions, counts),
    )


def score_rankings(is_positive: Tensor, logits: Tensor) -> dict[str, float]:
    """Returns the mean AUROC and average precision of the columns with both kinds of example."""
    aurocs, average_precisions = [], []
    for column, values in zip(is_positive.numpy().T, logits.numpy().T, strict=True):
        positive_count = np.count_nonzero(column)
        if not 0 < positive_count < len(column):
            continue
        positives, negatives = np.sort(values[column]), np.sort(values[~column])
        # Each positive example is a threshold, which the examples that tie with it reach too.
        true_counts = positive_count - positives.searchsorted(positives)
        below = negatives.searchsorted(positives)
        not_above = negatives.searchsorted(positives, "right")
        aurocs.append((below + not_above).mean() / 2 / len(negatives))
        average_precisions.append((true_counts / (true_counts + len(negatives) - below)).mean())
    if not aurocs:
        return {"auroc": nan, "average_precision": nan}
    return {"auroc": fmean(aurocs), "average_precision": fmean(average_precisions)}
