"""Tests whether an update is another client's update, with or without added noise."""

import numpy as np

from fedwarden_server.detection.warden.cohort import (
    CONCLUSIVE_SCORE,
    EPSILON,
    CohortStatistics,
    SignalScores,
)
from fedwarden_server.detection.warden.free_riding import ROUNDING_TOLERANCE
from fedwarden_server.detection.warden.row_correlation import compute_row_correlation


def score_copying(cohort: CohortStatistics) -> SignalScores:
    """Flags all but one update of each group of near-copies.

    The proof is 0, because an attacker could otherwise get a client banned by copying it.
    """
    updates, norms = cohort.updates, cohort.norms / (cohort.norms.max() + EPSILON)
    cosines = (cohort.sketches @ cohort.sketches.T).astype(float)
    squared_distances = np.add.outer(norms**2, norms**2) - 2 * np.outer(norms, norms) * cosines
    # A copy with added noise has the original as its nearest neighbour, and usually a larger norm.
    np.fill_diagonal(squared_distances, np.inf)
    neighbour_counts = np.bincount(squared_distances.argmin(axis=1), minlength=len(cohort))
    ranks = np.argsort(np.lexsort((norms, -neighbour_counts, cohort.is_banned)))
    squared_distances[(ranks[:, None] <= ranks) | (cosines < 0.5)] = np.inf
    originals = squared_distances.argmin(axis=1)
    peer_correlation = np.median(
        [cohort.row_correlations[index].excess for index in np.flatnonzero(cohort.peers)]
    )

    def is_copy(index: int) -> bool:
        original = originals[index]
        if squared_distances[index, original] == np.inf:
            return False
        difference = cohort.get_submatrix(index) - cohort.get_submatrix(original)
        if squared_distances[index, original] < (ROUNDING_TOLERANCE * 3 * norms[index]) ** 2:
            return bool(np.linalg.norm(difference) <= ROUNDING_TOLERANCE * cohort.norms[index])
        # Two clients with similar data also send similar updates, but those differ by gradients.
        correlation, noise_limit, _ = compute_row_correlation(difference)
        return bool(correlation < noise_limit and peer_correlation > 4 * noise_limit)

    scores = CONCLUSIVE_SCORE * np.array([is_copy(index) for index in range(len(cohort))])
    if np.count_nonzero(scores) == len(cohort) - 1:
        return cohort.create_zero_scores()  # if all updates are equal, so is any mean of them
    return SignalScores(
        scores,
        np.zeros(len(cohort)),
        lambda i: f"is a near-copy of the update of {updates[originals[i]].client}, counted once",
    )
