"""Assigns each example a group, which a non-IID split skews as it would skew a class."""

from collections import Counter

import numpy as np
from torch import Tensor

from fedwarden_common.data.dataset import read_targets
from fedwarden_common.errors import ConfigurationError
from fedwarden_common.tasks import Task
from fedwarden_lab.data.splits import DataSplits

QUANTILE_COUNT = 10  # so that one ALPHA skews a regression as much as ten classes


def compute_groups(splits: DataSplits, task: Task, rows: np.ndarray) -> np.ndarray:
    """Return a group index for each of `rows` of `splits.source`, from its target under `task`.

    Raises `ConfigurationError` if the examples have no targets.
    """
    if task.contract.has_class_targets:
        return np.asarray(read_targets(splits.source).numpy()[rows])
    chunks = splits.iter_chunks(rows)
    return group_targets([task.prepare_targets(chunk.x, chunk.y) for chunk in chunks], task.name)


def group_targets(batches: list[Tensor], task_name: str) -> np.ndarray:
    """Return a group index for each row of `batches`, the targets of a task named `task_name`."""
    if not batches[0].numel():
        raise ConfigurationError("The examples have no targets to skew. Use --split iid.")
    targets = [row for batch in batches for row in batch.reshape(len(batch), -1).numpy()]
    if task_name == "multilabel":
        return _group_by_rarest_label(np.stack(targets) >= 0.5)
    if task_name == "regression" or batches[0].is_floating_point():
        means = np.array([row.mean() for row in targets])
        return np.digitize(means, np.quantile(means, np.arange(1, QUANTILE_COUNT) / QUANTILE_COUNT))
    return _group_by_dominant_class([row[row >= 0] for row in targets])


def _group_by_rarest_label(is_positive: np.ndarray) -> np.ndarray:
    rarest: np.ndarray = np.where(is_positive, is_positive.sum(0), np.inf).argmin(1)
    rarest[~is_positive.any(1)] = -1
    return rarest


def _group_by_dominant_class(targets: list[np.ndarray]) -> np.ndarray:
    """Group by the class or token whose share in an example most exceeds its overall share.

    The most frequent one would be the background, or the space, in nearly every example.
    """
    histograms = [np.unique(row, return_counts=True) for row in targets]
    totals = Counter[int]()
    for classes, counts in histograms:
        totals.update(dict(zip(classes.tolist(), counts.tolist(), strict=True)))
    total = totals.total()
    shares = np.array([totals[index] / total for index in range(max(totals, default=-1) + 1)])
    return np.array(
        [
            classes[(counts / counts.sum() - shares[classes]).argmax()] if len(classes) else -1
            for classes, counts in histograms
        ]
    )
