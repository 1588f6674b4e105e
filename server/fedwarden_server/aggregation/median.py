"""The coordinate-wise median (Yin et al., 2018). It ignores sample counts."""

import numpy as np

from fedwarden_server.aggregation.cohort import Cohort, ParameterDelta


def aggregate_median(cohort: Cohort) -> ParameterDelta:
    """Yields the median of the clipped deltas of `cohort`, block by block."""
    count = len(cohort.updates)
    for block, updates in cohort.iter_stacked_deltas():
        ordered = np.sort(updates, axis=0)
        yield block, (ordered[(count - 1) // 2] + ordered[count // 2]) / 2
