"""Tests for updates that no training produced: zero, pure noise, or a replayed global step."""

import numpy as np
from scipy.special import chdtrc

from fedwarden_common.tensors import Array
from fedwarden_server.detection.warden.cohort import (
    CONCLUSIVE_SCORE,
    EPSILON,
    INCONCLUSIVE_SCORE,
    MAX_NOISY_CORRELATION,
    CohortStatistics,
    SignalScores,
)
from fedwarden_server.detection.warden.row_correlation import compute_row_correlation

ROUNDING_TOLERANCE = 1e-3  # relative to an update's norm
MIN_NORM_RATIO = 1e-5  # to the upper quartile of the peers' norms
MAX_REPLAYED_FRACTION = 0.3  # of an update's energy, in the span of the recent global steps
# For a ban. The few rows of a linear model may be uncorrelated once those steps are removed.
MIN_ROW_COUNT = 16
NOISE_PASS_RATE = 0.001  # the probability that pure noise passes as a private update in one round
# The updates within which a private client's gradient must show, by the round of its first update.
INITIAL_CLIENT_UPDATE_LIMIT, LATE_CLIENT_UPDATE_LIMIT = 4, 16
MIN_SAMPLE_COUNT = 50  # with fewer examples the gradient is fainter, and takes longer to show


def score_zero_update(cohort: CohortStatistics) -> SignalScores:
    """Returns `CONCLUSIVE_SCORE` for each update whose norm is negligible."""
    min_norm = MIN_NORM_RATIO * np.quantile(cohort.norms[cohort.peers], 0.75)
    scores = CONCLUSIVE_SCORE * (cohort.norms < min_norm)
    return SignalScores(scores, scores, lambda _: "returns the global model unchanged")


def score_missing_gradient(cohort: CohortStatistics) -> SignalScores:
    """Projects the recent global steps out of each update, and tests the residual for gradients."""
    steps = cohort.measurements.recent_steps
    assert steps is not None
    shape = cohort.features[0].submatrix.shape
    basis = np.linalg.qr(steps.reshape(len(steps), np.prod(shape)).T)[0]
    replayed_fractions, correlations, noise_limits = np.zeros((3, len(cohort)))
    for index, features in enumerate(cohort.features):
        vector = features.submatrix.reshape(-1)
        residual = vector - basis @ (vector @ basis)
        correlations[index], noise_limits[index], _ = compute_row_correlation(
            residual.reshape(shape)
        )
        replayed_fractions[index] = 1 - (residual @ residual + EPSILON) / (
            vector @ vector + EPSILON
        )
    correlations[replayed_fractions > 1 - ROUNDING_TOLERANCE**2] = 0
    is_uncorrelated = (correlations < noise_limits) & (
        np.median(correlations[cohort.peers]) > 4 * noise_limits
    )
    is_replay = is_uncorrelated & (replayed_fractions > MAX_REPLAYED_FRACTION)
    is_noise, is_conclusive = _test_for_pure_noise(
        cohort, correlations < MAX_NOISY_CORRELATION * noise_limits
    )
    noise_scores = np.where(is_conclusive, CONCLUSIVE_SCORE, INCONCLUSIVE_SCORE) * (
        is_uncorrelated & is_noise
    )
    scores = np.where(is_replay, CONCLUSIVE_SCORE, noise_scores)

    def format_reason(index: int) -> str:
        if replayed_fractions[index] > MAX_REPLAYED_FRACTION:
            return (
                "replays the global model's recent steps instead of training "
                f"({replayed_fractions[index]:.0%} of its update's energy)"
            )
        return "sends noise instead of training: the rows of its update are uncorrelated"

    return SignalScores(scores, scores * (shape[0] >= MIN_ROW_COUNT), format_reason)


def _test_for_pure_noise(cohort: CohortStatistics, is_noisy: Array) -> tuple[Array, Array]:
    """Returns which noisy updates have shown no gradient, and for which that is conclusive.

    An update with noise for differential privacy still contains a gradient. Pure noise has a cosine
    with the other updates whose square, times the parameter count, is chi-squared. The test sums
    that over a client's consecutive noisy updates. A client that passes once is not tested again.
    """
    series = dict(cohort.state.get("noisy clients", {}))
    is_noise, is_conclusive = np.zeros((2, len(cohort)), bool)
    is_first_round = cohort.measurements.round == 1
    update_limit = INITIAL_CLIENT_UPDATE_LIMIT if is_first_round else LATE_CLIENT_UPDATE_LIMIT
    for index, (update, features) in enumerate(zip(cohort.updates, cohort.features, strict=True)):
        # A site that trains privately does so from its first update.
        own_limit = max(
            update_limit, update_limit * MIN_SAMPLE_COUNT // max(1, update.sample_count)
        )
        new_series = 0.0, 0, own_limit if update.previous_norm is None else 1
        total, count, required_count = series.get(update.client, new_series)
        if chdtrc(max(1, count), total) < NOISE_PASS_RATE:
            continue
        if not is_noisy[index]:
            series.pop(update.client, None)
            continue
        total += features.cosine_to_others**2 * cohort.measurements.parameter_count
        series[update.client] = total, count + 1, required_count
        is_noise[index] = chdtrc(count + 1, total) >= NOISE_PASS_RATE
        is_conclusive[index] = count + 1 >= required_count
    cohort.state["noisy clients"] = series
    return is_noise, is_conclusive
