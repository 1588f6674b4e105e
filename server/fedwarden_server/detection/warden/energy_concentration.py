"""Without validation data: updates whose energy lies on a few inputs that their peers rarely use.

A backdoor's trigger has that effect. Label skew and feature skew affect the whole input.
"""

import numpy as np

from fedwarden_server.detection.warden.cohort import EPSILON, CohortStatistics, SignalScores

MAX_EXCESS_ENERGY = 0.1  # as a fraction of a layer's energy
MAX_BASELINE_RATIO = 4  # to the peers' median, of an input's energy share and of the total excess


def score_energy_concentration(cohort: CohortStatistics) -> SignalScores:
    """Returns each update's energy on inputs that its peers rarely use, over the limit.

    One honest client may be the only one with some feature, so the proof is half of the score.
    """
    layers = list(cohort.features[0].input_energy)
    if not layers:
        return cohort.create_zero_scores()
    excess, scores = np.zeros((2, len(layers), len(cohort)))
    for row, layer in enumerate(layers):
        shares = np.array([features.input_energy[layer] for features in cohort.features], float)
        shares /= shares.sum(axis=1, keepdims=True) + EPSILON
        median = np.median(shares[cohort.peers], axis=0)
        peer_shares = median / (median.sum() + EPSILON) + 0.1 / len(median)
        excess[row] = (shares - MAX_BASELINE_RATIO * peer_shares).clip(0).sum(axis=1)
        baseline = cohort.update_baseline(f"gathered/{layer}", excess[row])
        limits = MAX_EXCESS_ENERGY + MAX_BASELINE_RATIO * baseline + 0.7 * cohort.collinearity
        scores[row] = excess[row] / limits
    top_rows = scores.argmax(axis=0)
    return SignalScores(
        scores.max(axis=0),
        scores.max(axis=0) / 2,
        lambda i: (
            f"concentrates {excess[top_rows[i], i]:.0%} of its update's energy in "
            f"{layers[top_rows[i]]} on inputs that its peers rarely use, as a backdoor would"
        ),
    )
