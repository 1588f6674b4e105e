"""Without validation data: updates that point against the global model's trajectory.

Early in training, `response` has no power and only the loss shows a negated update. Without a loss,
steps are not fitted either, so they never overshoot and honest training continues along them.
"""

import numpy as np

from fedwarden_common.tensors import Array
from fedwarden_server.detection.warden.cohort import EPSILON, CohortStatistics, SignalScores

MAX_REVERSAL = 0.03  # a negative cosine, to which the update's collinearity is added
MAX_FIRST_REVERSAL = 0.15  # the same in round 1, where the other updates replace the trajectory
PROOF_DIVISOR = 3  # a client with one class of two also has a negative cosine, but a smaller one
MAX_DEVIATIONS, MIN_DEVIATION = 4.5, 0.015  # of the peers' cosines
MAX_HIGH_RANK_COLLINEARITY = 0.08  # only collinearity above this widens the tighter test
NEW_DATA_NORM_RATIO = 1.25  # to the peers' median; a larger norm indicates new data


def score_reversal(cohort: CohortStatistics) -> SignalScores:
    """Returns each update's negative cosine with the trajectory, over the limit for its rank."""
    if cohort.loss_changes:
        return cohort.create_zero_scores()
    cosines, limits = cohort.trajectory_cosines, MAX_REVERSAL + cohort.collinearity
    if not cohort.has_trajectory:
        cosines = _compute_majority_cosines(cohort)
        limits = MAX_FIRST_REVERSAL + cohort.collinearity
    scores = np.maximum(-cosines / limits, _score_iid_outliers(cohort))
    # If all cosines are negative, the trajectory was wrong.
    scores *= np.quantile(cosines[cohort.peers], 0.75) > 0
    proof = scores / PROOF_DIVISOR
    if np.median(cohort.trajectory_cosines[cohort.peers]) > 0:
        # A banned client needs a positive cosine before its updates count as clean.
        is_reversed = (
            cohort.is_banned & (cohort.trajectory_cosines < 0) & (cohort.collinearity < 0.5)
        )
        proof = np.maximum(proof, is_reversed)
    return SignalScores(
        scores, proof, lambda i: f"undoes the others' training (cosine {cosines[i]:.2f})"
    )


def _score_iid_outliers(cohort: CohortStatistics) -> Array:
    """Among IID clients the cosines are nearly equal, so a small negative one is an outlier."""
    median = np.median(cohort.trajectory_cosines[cohort.peers])
    deficits = median - cohort.trajectory_cosines
    deviation = max(MIN_DEVIATION, cohort.update_baseline("pace", np.abs(deficits)))
    low_rank_allowances = (cohort.collinearity - MAX_HIGH_RANK_COLLINEARITY).clip(0)
    limits = max(MAX_REVERSAL, 0.45 * median) + low_rank_allowances
    scores = np.minimum(
        -cohort.trajectory_cosines / limits, deficits / (MAX_DEVIATIONS * deviation)
    )
    # A client with little weight or with new data has overfitting to undo.
    has_full_weight = cohort.sample_counts > 0.8 * np.median(cohort.sample_counts[cohort.peers])
    has_new_data = cohort.norms > NEW_DATA_NORM_RATIO * np.median(cohort.norms[cohort.peers])
    outlier_scores: Array = np.where(has_full_weight & ~has_new_data & cohort.is_iid, scores, 0)
    return outlier_scores


def _compute_majority_cosines(cohort: CohortStatistics) -> Array:
    """Returns each update's cosine with the sum of the other updates on the larger side."""
    side = cohort.peers
    for _ in range(3):
        others = cohort.sketches[side].sum(axis=0) - cohort.sketches * side[:, None]
        cosines: Array = (others * cohort.sketches).sum(axis=1)
        cosines /= np.linalg.norm(others, axis=1) + EPSILON
        side = cohort.peers & (cosines > 0)
    return cosines
