"""Tests for label noise, from the probability that a model gives to classes that peers rule out.

A model trained on random labels gives every class some probability on every example. That floor
estimates the fraction of random labels. Label skew raises only a client's frequent classes, which
the median over classes ignores; with few classes, a lower order statistic replaces the median.
"""

import numpy as np

from fedwarden_common.tensors import Array
from fedwarden_server.detection.warden.cohort import CohortStatistics, SignalScores
from fedwarden_server.detection.warden.probe_predictions import softmax

MAX_EXCESS_FLOOR = 0.1  # about what label smoothing or ordinary annotation error adds
MAX_HARMFUL_EXCESS_FLOOR = 0.06  # the same limit, for an update that exceeds the next two as well
MAX_BRIER_GAIN_DEFICIT = 0.04  # below the peers' median decrease in Brier score
MAX_LOGIT_SCALE_DEFICIT = 0.4  # in logs, below the peers' median
MAX_BASELINE_RATIO = 7  # of that deficit to the peers' median absolute one
MIN_PROGRESS_RATIO = 0.8  # of an update's cosine with the trajectory to the peers' median
MAX_FREQUENT_CLASSES = 3  # whose floor label skew may raise, however few classes there are
RULED_OUT_QUANTILE = 0.3  # a class is ruled out on the examples with its lowest reference logits


def score_label_noise(cohort: CohortStatistics) -> SignalScores:
    """Returns each model's probability floor above its baseline, over the limit for its rank."""
    assert cohort.probe
    predictions, reference_logits = cohort.predictions, cohort.reference_logits
    is_ruled_out = reference_logits <= np.quantile(reference_logits, RULED_OUT_QUANTILE, axis=0)
    class_count = cohort.probe.class_count
    weights = class_count * is_ruled_out / is_ruled_out.sum(axis=0)
    rank = min((class_count - 1) // 2, max(0, class_count - MAX_FREQUENT_CLASSES - 1))

    def compute_floor(probabilities: Array) -> float:
        return float(np.sort((probabilities * weights).sum(axis=0))[rank])

    floor_by_base = {
        base: compute_floor(base.compute_probabilities())
        for base in {base for _, base in predictions}
    }
    floors = np.array([compute_floor(model.compute_probabilities()) for model, _ in predictions])
    base_floors = np.array([floor_by_base[base] for _, base in predictions])
    baselines = np.full(len(cohort), cohort.update_baseline("doubt", floors))
    # In early rounds, a client that trains less than its peers keeps its base model's floor.
    is_undertrained = cohort.sample_counts < 0.8 * np.median(cohort.sample_counts[cohort.peers])
    is_undertrained |= cohort.norms < 0.6 * np.median(cohort.norms[cohort.peers])
    is_undertrained |= [update.is_late for update in cohort.updates]
    baselines[is_undertrained] = np.maximum(baselines, base_floors)[is_undertrained]
    # Non-IID peers rule out the classes that they lack, whatever their accuracy. So a client with
    # a more uniform class prior is compared with the reference models under that prior.
    reference_probabilities = softmax(reference_logits)
    for index in np.flatnonzero(floors > baselines + MAX_HARMFUL_EXCESS_FLOOR):
        prior = predictions[index][0].class_prior
        expected = cohort.probe.fit_to_prior(reference_probabilities, prior)
        baselines[index] = max(baselines[index], compute_floor(expected))
    excess_floors = floors - baselines
    # A low-confidence model's floor varies with its last few steps, more so if they have low rank.
    peer_deviation = _estimate_lower_deviation(floors[cohort.peers])
    limits = max(MAX_EXCESS_FLOOR, 4 * peer_deviation) + cohort.collinearity**2
    limits += baselines * np.minimum(1.5, 20 * cohort.collinearity)
    scores = excess_floors / limits
    # Stale BatchNorm statistics shrink the logits too, but also those of some peers, and only
    # random labels also slow the progress along the trajectory.
    scale_scores = _score_logit_scale_deficits(cohort)
    if (peer_cosine := np.median(cohort.trajectory_cosines[cohort.peers])) > 0:
        is_progressing = cohort.trajectory_cosines > MIN_PROGRESS_RATIO * peer_cosine
        scores[is_progressing & (scale_scores < 1)] /= 4
    # Label smoothing raises the floor too, but not the Brier score. If that rises, a lower limit
    # on the floor applies.
    gains = np.array([model.compute_brier_gain(base) for model, base in predictions])
    gain_scores = (np.median(gains[cohort.peers]) - gains) / MAX_BRIER_GAIN_DEFICIT
    floor_scores = excess_floors / (MAX_HARMFUL_EXCESS_FLOOR + cohort.collinearity**2)
    harmful_scores = np.min([scale_scores, gain_scores, floor_scores], axis=0)
    if cohort.is_at_chance_level:
        return cohort.create_zero_scores()
    if len(changes := cohort.loss_changes) == len(cohort):
        # Random labels make a client's class prior more uniform, so extreme skew excludes them.
        is_skewed = np.array([c.offset_effect > c.constant_loss / 2 for c in changes])
        scores[is_skewed] = harmful_scores[is_skewed] = 0
    return SignalScores(
        np.maximum(scores, harmful_scores),
        scores * limits / (limits + baselines) / (1 + cohort.latent_skew),
        lambda index: (
            "gives probability to classes that its peers rule out, as if "
            f"{excess_floors[index]:.0%} or more of its labels were random"
        ),
    )


def _score_logit_scale_deficits(cohort: CohortStatistics) -> Array:
    """Returns each model's log logit scale below the peers' median, over the limit for that."""
    log_scales = np.log([model.logit_scale for model, _ in cohort.predictions])
    deficits = np.median(log_scales[cohort.peers]) - log_scales
    baseline = cohort.update_baseline("blur", np.abs(deficits))
    scores: Array = deficits / max(MAX_LOGIT_SCALE_DEFICIT, MAX_BASELINE_RATIO * baseline)
    return scores


def _estimate_lower_deviation(values: Array) -> float:
    """Returns a standard deviation from the lower half of `values`, which has no attackers."""
    lower, median = np.quantile(values, [0.16, 0.5])
    return float(median - lower)
