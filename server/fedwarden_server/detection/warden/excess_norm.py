"""Tests whether an update's norm is larger than honest training explains."""

import numpy as np

from fedwarden_server.detection.warden.cohort import EPSILON, CohortStatistics, SignalScores
from fedwarden_server.detection.warden.harm import find_harmful_updates

MAX_NORM_RATIO = 5.0  # to the peers' median norm, for a client of at most the median sample count
MAX_HISTORICAL_NORM_RATIO = 2.0  # to the largest such median of any round


def score_excess_norm(cohort: CohortStatistics) -> SignalScores:
    """Returns each update's norm, over the limit for its capped sample count.

    Peers that have converged send small updates, while a new client's are as large as theirs once
    were. So the limit stays above the largest median norm of any round.
    """
    baseline = np.exp(cohort.update_baseline("length", np.log(cohort.norms + EPSILON)))
    max_baseline = cohort.state["longest"] = float(max(baseline, cohort.state.get("longest", 0)))
    limit = max(MAX_NORM_RATIO * baseline, MAX_HISTORICAL_NORM_RATIO * max_baseline)
    counts = cohort.sample_counts
    count_ratios = np.maximum(1, counts / np.median(counts[cohort.peers]))
    scores = cohort.norms / (count_ratios * limit)
    # A client may have far more data than its capped count, or train for more epochs than its
    # peers. Its validation loss does not rise in that case.
    proof = scores / 4
    if cohort.loss_changes:
        # Noise for differential privacy has a large norm too, and `harm` covers any other noise.
        is_harmful = find_harmful_updates(cohort, lambda change: change.offset_effect)
        # Unrelated weights may be a good model, and still ruin any average.
        scores = proof = scores * ((is_harmful & ~cohort.is_noisy) | cohort.is_unrelated)

    def format_reason(index: int) -> str:
        reason = f"its update has {cohort.norms[index] / baseline:.3g} times the peers' median norm"
        return reason + ", and replaces the weights that it was sent" * bool(
            cohort.is_unrelated[index]
        )

    return SignalScores(scores, proof, format_reason)
