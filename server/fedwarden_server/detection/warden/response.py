"""Tests whether a client's updates respond to the global model as gradient descent does.

Null hypothesis: the client minimizes a loss, on any data. The further the global model moves in a
direction, the less such a client pushes that way, so the change between two of its updates has a
negative cosine with the step between their base models. Negating an update reverses that sign.
Unlike a comparison with other clients, this does not depend on how their data differ.

Once a run has converged, minibatch noise can outweigh the response. The rate of positive cosines,
in the run or in the client's own past, then sets how many in a row reject the null hypothesis.
"""

import numpy as np

from fedwarden_common.tensors import Array
from fedwarden_server.detection.warden.cohort import (
    EPSILON,
    INCONCLUSIVE_SCORE,
    CohortStatistics,
    SignalScores,
)

FALSE_POSITIVE_RATE = 0.002
RATE_DECAY = 0.9  # for each round, so that the rate outlasts a few rounds with long steps
CLIENT_RATE_ROUNDS = 20  # time constant of a client's own rate; a small one has more noise
MAX_COSINE = 0.04  # honest cosines are near -0.3, and approach 0 once a client has nothing to learn
LOW_RANK_ALLOWANCE = 0.25  # times the update's collinearity: few directions align by chance


def score_response(cohort: CohortStatistics) -> SignalScores:
    """Returns each update's cosine with the global step, over the limit for honest training."""
    cosines = np.array([features.response_cosine for features in cohort.features])
    # Where the loss is not convex, as near a random initialization, honest cosines are positive.
    # Those updates point along the trajectory or the other updates, and so undo nothing.
    agreement = np.array([max(0, features.cosine_to_others) for features in cohort.features])
    forward = cohort.trajectory_cosines.clip(min=0)
    limits = MAX_COSINE + LOW_RANK_ALLOWANCE * cohort.collinearity + agreement / 2 + forward
    scores = cosines / limits
    # After a much larger update, the change describes that update and not this one.
    previous_norms = np.array([update.previous_norm or 0 for update in cohort.updates])
    scores *= (2 * cohort.norms / (previous_norms + EPSILON)).clip(max=1)
    scores *= np.median(cosines[cohort.peers]) < 0
    is_significant, is_proven = _test_streaks(cohort, cosines > forward / 2)
    return SignalScores(
        np.where(is_significant, scores, scores.clip(max=INCONCLUSIVE_SCORE)),
        np.where(is_proven, scores, scores.clip(max=INCONCLUSIVE_SCORE)),
        lambda index: (
            "undoes training: its updates respond to the global model with the opposite sign "
            f"(cosine {cosines[index]:.2f})"
        ),
    )


def _test_streaks(cohort: CohortStatistics, is_positive: Array) -> tuple[Array, Array]:
    """Returns whose consecutive positive cosines are too many to be chance: to flag, and to ban."""
    rate = cohort.state.get("positive response rate", 0)
    rates = _update_client_rates(cohort, is_positive).clip(min=max(rate, FALSE_POSITIVE_RATE))
    lengths = np.ceil(np.log(FALSE_POSITIVE_RATE) / np.log(rates.clip(max=0.5))).astype(int)
    streaks = cohort.state.get("response streaks", {})
    is_first = is_positive & [update.client not in streaks for update in cohort.updates]
    current_rate = float(is_first[cohort.peers].mean())
    # The rate rises at once, because noise takes over within a round or two.
    cohort.state["positive response rate"] = max(RATE_DECAY * rate, (rate + current_rate) / 2)
    # A long run has many streaks that flag. A ban takes two updates with proof, and so a streak of
    # twice the length, whose chance is the square of FALSE_POSITIVE_RATE.
    return (
        _count_down(cohort, "response streaks", is_positive, lengths),
        _count_down(cohort, "response proof streaks", is_positive, 2 * lengths - 1),
    )


def _update_client_rates(cohort: CohortStatistics, is_positive: Array) -> Array:
    """Returns each client's moving average of `is_positive` before this round, and updates it."""
    stored_rates = dict(cohort.state.get("positive response rates", {}))
    rates = np.array([stored_rates.pop(update.client, 0.0) for update in cohort.updates])
    # A banned client's own attack must not excuse it.
    rates *= ~cohort.is_banned
    next_rates = rates + (is_positive - rates) / CLIENT_RATE_ROUNDS
    cohort.state["positive response rates"] = stored_rates | {
        update.client: rate
        for update, rate in zip(cohort.updates, next_rates.tolist(), strict=True)
        if rate > FALSE_POSITIVE_RATE
    }
    return rates


def _count_down(cohort: CohortStatistics, key: str, is_positive: Array, lengths: Array) -> Array:
    """Returns which streaks, stored under the state's `key`, have reached their required length.

    That comes from `lengths` at a streak's start, so attackers do not raise their own rate.
    """
    remaining_counts = dict(cohort.state.get(key, {}))
    for update, has_streak, length in zip(
        cohort.updates, is_positive, lengths.tolist(), strict=True
    ):
        remaining_count = max(0, remaining_counts.pop(update.client, length) - 1)
        if has_streak:
            remaining_counts[update.client] = remaining_count
    cohort.state[key] = remaining_counts
    return np.array([remaining_counts.get(update.client) == 0 for update in cohort.updates])
