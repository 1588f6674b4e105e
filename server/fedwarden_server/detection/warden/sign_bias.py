"""Tests whether an update deviates from its peers with the same sign in most coordinates.

A gradient lies above the peers' median in about as many coordinates as below, whatever the data.
"""

import numpy as np

from fedwarden_server.detection.warden.cohort import CohortStatistics, SignalScores

MAX_SIGN_BIAS = 0.45  # the absolute mean sign of the deviations, for updates of high rank


def score_sign_bias(cohort: CohortStatistics) -> SignalScores:
    """Returns each update's absolute mean sign of deviation, over the limit for the cohort."""
    if not cohort.features[0].submatrix.size:
        return cohort.create_zero_scores()
    median = np.median([cohort.get_submatrix(i) for i in cohort.sampled_peer_indices], axis=0)
    signs = (np.sign(cohort.get_submatrix(index) - median) for index in range(len(cohort)))
    biases = np.array([matrix.sum() / max(1, np.count_nonzero(matrix)) for matrix in signs])
    # Low rank leaves few independent signs to average over.
    peer_collinearity = float(np.median(cohort.collinearity[cohort.peers]))
    limit = MAX_SIGN_BIAS + (1 - MAX_SIGN_BIAS) * peer_collinearity
    # An update with a small norm lies below the median wherever that is positive.
    limit = max(limit, 1.2 * abs(np.sign(median).sum()) / max(1, int(np.count_nonzero(median))))
    limit = max(limit, 3 * cohort.update_baseline("tilt", np.abs(biases)))
    scores = np.abs(biases) / limit
    return SignalScores(
        scores,
        scores,
        lambda i: (
            f"shifts {(1 + abs(biases[i])) / 2:.0%} of the weights "
            f"{'above' if biases[i] > 0 else 'below'} those of its peers"
        ),
    )
