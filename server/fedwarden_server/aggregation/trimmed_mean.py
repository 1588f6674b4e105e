"""The coordinate-wise trimmed mean (Yin et al., 2018). It ignores sample counts."""

import numpy as np

from fedwarden_server.aggregation.cohort import Cohort, ParameterDelta


def aggregate_trimmed_mean(cohort: Cohort, tolerate: float) -> ParameterDelta:
    """Yields the mean delta of `cohort` without the fraction `tolerate` at each extreme."""
    count = len(cohort.updates)
    trim_count = int(tolerate * count)
    for block, updates in cohort.iter_stacked_deltas():
        yield block, np.sort(updates, axis=0)[trim_count : count - trim_count].mean(axis=0)
