"""The probe set: a class-balanced sample of the validation data on which client models are run."""

import numpy as np

from fedwarden_common.tensors import Array

MAX_EXAMPLES = 2000
MIN_EXAMPLES, DEFAULT_EXAMPLES = 240, 750  # for a costly model, and for any other
MIN_EXAMPLES_PER_CLASS = 12
# A class is excluded if it has fewer examples than this and under 10% of the largest class's.
MIN_CLASS_EXAMPLES = 8


def select_probe_rows(labels: Array, affordable_count: int) -> Array:
    """Returns the indices in `labels` of the probe set, for a model with `affordable_count`."""
    classes = _select_classes(labels)
    index_in_class = np.zeros(len(labels), int)
    for label in classes:
        index_in_class[labels == label] = np.arange((labels == label).sum())
    count = np.clip(affordable_count, MIN_EXAMPLES, DEFAULT_EXAMPLES)
    count = min(max(count, MIN_EXAMPLES_PER_CLASS * len(classes)), MAX_EXAMPLES)
    eligible = np.flatnonzero(np.isin(labels, classes))
    rows: Array = eligible[np.argsort(index_in_class[eligible], kind="stable")[:count]]
    return rows


def _select_classes(labels: Array) -> Array:
    """Return the classes with enough examples. Classes are weighted equally, so one with very few
    examples would dominate the scores with sampling noise."""
    classes, counts = np.unique(labels, return_counts=True)
    two_largest = sorted(counts.tolist())[-2:]
    selected: Array = classes[
        counts >= min(MIN_CLASS_EXAMPLES, two_largest[0], two_largest[-1] / 10)
    ]
    return selected
