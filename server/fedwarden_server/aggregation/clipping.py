"""Norm clipping and buffer clipping, which bound a client's influence before analysis."""

from collections.abc import Sequence
from statistics import median_low

import numpy as np

from fedwarden_common.tensors import Array

CLIP_FACTOR = 2.0  # times the median norm
MAX_CLIP_BOUND_CHANGE = 2.0  # the largest factor by which the bound changes in one round
MIN_CLIP_BOUND = 1e-3
MAX_BUFFER_DEVIATIONS = 8.0  # median absolute deviations


def compute_clip_bound(norms: Sequence[float], previous: float | None) -> float | None:
    """Returns the clip bound for `norms`, kept near `previous` so that one cohort cannot set it."""
    if not norms:
        return previous
    # Neither of two clients is a majority, so neither may clip the other's update.
    bound = CLIP_FACTOR * (median_low(norms) if len(norms) > 2 else max(norms))
    if previous is not None:
        bound = min(max(bound, previous / MAX_CLIP_BOUND_CHANGE), previous * MAX_CLIP_BOUND_CHANGE)
    return max(bound, MIN_CLIP_BOUND)


def compute_median_element(rows: Array, base: Array) -> Array:
    """Returns the element-wise median of `rows`. `base` breaks ties, so no single row sets it."""
    if len(rows) % 2 == 0:
        rows = np.vstack([rows, base])
    median: Array = np.sort(rows, axis=0)[len(rows) // 2]
    return median


def clip_buffer_values(rows: Array, base: Array) -> Array:
    """Clips `rows` toward their median, never past it, so a variance stays positive.

    An element on which a majority agrees has zero deviation, so no minority can move it.
    """
    median = compute_median_element(rows, base)
    deviation = compute_median_element(np.abs(rows - median), np.abs(base - median))
    radius = MAX_BUFFER_DEVIATIONS * deviation
    clipped: Array = np.clip(rows, median - radius, median + radius)
    return clipped
