"""Tests whether a client's model has a higher validation loss than the one that it started from.

Null hypothesis: the increase is no more than honest training causes. That allowance comes from
the run itself, and the test is a paired t-test over the examples.

That loss is measured after the outputs are rescaled, so it misses labels that only dilute what the
model knows. Those attenuate the outputs, which is tested against the peers.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import ndtri, stdtrit

from fedwarden_common.tensors import Array
from fedwarden_server.detection.base import LossChange
from fedwarden_server.detection.warden.cohort import EPSILON, CohortStatistics, SignalScores

FALSE_POSITIVE_RATE = 0.001
MAX_FORGETTING = 0.1  # of what the base model has learned; local training overfits by about this
MIN_INCREASE = 0.005  # of a constant prediction's loss, for a model that has learned nothing yet
PEER_QUANTILE = 0.25  # stays with the honest clients even if most are attackers
MAX_REVERSION = 0.1  # negative cosine with the model's trajectory, for an update of high rank
LOW_RANK_ALLOWANCE = 0.75  # times the update's collinearity: few directions align by chance
# Limits on the decrease in the outputs' slope. In 150 tuning runs of eleven tasks, no honest client
# exceeded their sum in three rounds in a row.
MAX_ATTENUATION = 0.1
OFFSET_ALLOWANCE = 0.2  # times the relative offset: a skewed prior also compresses the outputs
PEER_DEVIATION_ALLOWANCE = 0.8  # times the peers' median absolute deviation


def score_harm(cohort: CohortStatistics) -> SignalScores:
    """Returns each update's increase in loss, over the largest that the null hypothesis allows."""
    changes = cohort.loss_changes
    increases = np.array([change.mean for change in changes])
    # A round in which every client's loss rises flags no client.
    peer_increase = max(0, float(np.quantile(increases[cohort.peers], PEER_QUANTILE)))
    limits = (
        _compute_error_limits(changes) + [*map(compute_forgetting, changes)] + 2 * peer_increase
    )
    limits += [MIN_INCREASE * abs(change.constant_loss) for change in changes]
    # Skewed labels shift the outputs through weights that all examples share. The harm of that
    # side effect stays below the harm of the shift itself, and does not reverse the trajectory.
    skew_limits = limits + [change.offset_effect for change in changes]
    # Likewise, a site's own noise or inputs attenuate the outputs without reversing it.
    reversing_scores = np.maximum(increases / limits, _score_attenuation(cohort))
    scores = np.maximum(
        increases / skew_limits, reversing_scores.clip(max=compute_reversions(cohort))
    )

    def format_reason(index: int) -> str:
        change = changes[index]
        if increases[index] <= limits[index]:
            return (
                "unlearns what the model knows: its predictions follow the global model's with a "
                f"slope of {change.slope:.2f}"
            )
        return (
            f"raises the validation loss from {change.base_loss:.3g} to "
            f"{change.base_loss + change.mean:.3g} (a constant prediction has "
            f"{change.constant_loss:.3g})"
        )

    return SignalScores(scores, scores, format_reason)


def _score_attenuation(cohort: CohortStatistics) -> Array:
    """Returns how far each update shrinks the outputs toward a constant, over the limit."""
    changes = cohort.loss_changes
    slopes, best_slopes, offsets = np.transpose(
        [(c.slope, c.best_slope, c.relative_offset) for c in changes]
    )
    peer_slope = np.median(slopes[cohort.peers])
    peer_deviation = np.median(np.abs(slopes[cohort.peers] - peer_slope))
    limits = (
        MAX_ATTENUATION + OFFSET_ALLOWANCE * offsets + PEER_DEVIATION_ALLOWANCE * peer_deviation
    )
    # A client's own best slope has a standard error of about 1 / sqrt(information). With few
    # examples or a weak model, honest labels can look random.
    learned_fractions = np.array(
        [(c.constant_loss - c.base_loss) / (abs(c.constant_loss) + EPSILON) for c in changes]
    )
    information = 2 * learned_fractions.clip(min=0) * cohort.sample_counts + EPSILON
    limits *= np.maximum(1, ndtri(1 - FALSE_POSITIVE_RATE) / np.sqrt(information))
    scores: Array = (best_slopes.clip(max=min(1, peer_slope)) - slopes) / limits
    return scores


def compute_forgetting(change: LossChange) -> float:
    """Returns the increase in loss that honest training on the base of `change` may cause."""
    return MAX_FORGETTING * max(0, change.constant_loss - change.base_loss)


def compute_reversions(cohort: CohortStatistics) -> Array:
    """Returns each update's negative cosine with the trajectory, over the limit for its rank."""
    limits = MAX_REVERSION + LOW_RANK_ALLOWANCE * cohort.collinearity
    reversions: Array = -cohort.trajectory_cosines / limits
    return reversions


def find_harmful_updates(
    cohort: CohortStatistics, get_allowance: Callable[[LossChange], float]
) -> Array:
    """Returns which updates raise the loss by more than sampling error plus `get_allowance`."""
    changes = cohort.loss_changes
    is_harmful = np.array([update.loss_change is not None for update in cohort.updates])
    increases = [change.mean - get_allowance(change) for change in changes]
    is_harmful[is_harmful] = _compute_error_limits(changes) < increases
    return is_harmful


def _compute_error_limits(changes: list[LossChange]) -> Array:
    """Returns the increase in loss that sampling error exceeds at `FALSE_POSITIVE_RATE`."""
    degrees_of_freedom = [max(1, change.example_count - 1) for change in changes]
    errors = [change.standard_error for change in changes]
    limits: Array = stdtrit(degrees_of_freedom, 1 - FALSE_POSITIVE_RATE) * errors + EPSILON
    return limits
