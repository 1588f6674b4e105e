"""Tests whether a client trains the model to predict a target class for a source class.

Such a client's model loses recall on the source, but so does that of a client that lacks the class.
A flip also removes the separation between the two classes, and shows in one of two further tests:
one for dissimilar classes and one for similar classes.

A class's *recall drop* is the log ratio of the peers' mean probability for it on its own examples
to the client's. The *separation* of two classes is the d-prime of their logits' difference.
"""

from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np

from fedwarden_common.tensors import Array
from fedwarden_server.detection.warden.cohort import EPSILON, CohortStatistics, SignalScores
from fedwarden_server.detection.warden.probe_predictions import (
    PRIOR_FIT_ITERATIONS,
    ProbePredictions,
    softmax,
)

MIN_CLASS_EXAMPLES = 8  # in the probe set, for a class to be tested as a source
MAX_SOURCE_COUNT = 8  # classes with the largest recall drops that are tested, for each client
MAX_RECALL_DROP = 1.8  # in nats; beyond it, a class counts as forgotten
MAX_IID_RECALL_DROP = 1.3  # the same, where all peers hold every class
MIN_CLASS_FRACTION = 0.55  # a lower `effective_class_fraction` reduces the proof
MAX_RELATIVE_SEPARATION_DROP = 0.2  # of the peers' separation
SEPARATION_DROP_CAP = 5.0  # in d-prime; a larger drop is no stronger evidence
MAX_WEIGHTED_SURPRISAL = 0.35  # in nats, times the separation drop
MAX_BASELINE_RATIO = 4  # of the weighted surprisal to the peers'
MIN_TARGET_PRIOR_RATIO = 0.5  # of a target's prior in the base model to the uniform prior
EARLY_ROUND_COUNT = 16  # rounds whose recall drops estimate the cohort's label skew
MAX_CONVERGED_BRIER_GAIN = 0.01  # the peers' median decrease in Brier score in one round
MAX_LOG_ODDS_SHIFT = 0.6  # in nats; see `_compute_target_log_odds`
MIN_RELEVANT_SCORE = 0.5  # a lower score has no effect, so its log odds are not computed


class _FlipCandidate(NamedTuple):
    score: float
    proof: float
    source: int
    target: int


def score_label_flip(cohort: CohortStatistics) -> SignalScores:
    """Returns each update's higher score in the tests for dissimilar and for similar classes."""
    probe = cohort.probe
    assert probe
    if probe.class_count < 3 or probe.counts.max() < MIN_CLASS_EXAMPLES:
        return cohort.create_zero_scores()
    tests = _FlipTests(cohort)
    pairs = list(zip(tests.score_dissimilar_flips(), tests.score_similar_flips(), strict=True))

    def format_reason(index: int) -> str:
        dissimilar, similar = pairs[index]
        flip = dissimilar if dissimilar.score > min(1, similar.score) else similar
        names = probe.class_names
        return f"maps class {names[flip.source]} to class {names[flip.target]}"

    scores, proof, _, _ = np.max(pairs, axis=1).T
    # Under label skew, a class-weighted loss can send a missing class to any rare one.
    proof *= cohort.is_iid
    return SignalScores(scores, proof, format_reason)


class _FlipTests:
    """The two tests, and the peer statistics that they share."""

    def __init__(self, cohort: CohortStatistics) -> None:
        assert cohort.probe
        self.cohort, self.probe = cohort, cohort.probe
        self.peer_predictions = [cohort.predictions[i] for i in cohort.sampled_peer_indices]
        peers = [model for model, _ in self.peer_predictions]
        self.peer_confusion = np.median([m.compute_confusion_matrix() for m in peers], axis=0)
        self.peer_separations = np.median(list(map(_compute_separations, peers)), axis=0).clip(0)
        recalls = [np.diag(model.compute_confusion_matrix()) for model, _ in cohort.predictions]
        self.recall_drops = np.log(np.diag(self.peer_confusion) / recalls)
        self.recall_drops *= self.probe.counts >= MIN_CLASS_EXAMPLES
        self.baseline_drop = max(0, cohort.update_baseline("lost", self.recall_drops.max(axis=1)))
        self._get_peer_log_odds = cache(partial(_compute_median_log_odds, peers))

    @cached_property
    def limit_factors(self) -> Array:
        """Each update's factor on the limits, which grows with its forgotten classes."""
        other_counts = ((self.recall_drops > MAX_RECALL_DROP).sum(axis=1) - 1).clip(0)
        factors: Array = 1 + self.cohort.collinearity + 1.5 * other_counts / self.probe.class_count
        return factors

    def score_dissimilar_flips(self) -> list[_FlipCandidate]:
        """Returns each update's class pair with the highest surprisal times separation drop.

        A model that lacks a class assigns its examples to the most similar classes. Only wrong
        labels move them to a well-separated class.
        """
        cohort, class_count, maxima = self.cohort, self.probe.class_count, []
        for (model, base), drops in zip(cohort.predictions, self.recall_drops, strict=True):
            sources = np.argsort(-drops)[:MAX_SOURCE_COUNT]
            separation_drops, separation_scores = (
                matrix[sources] for matrix in self._compute_separation_drops(model)
            )
            references = [cohort.reference_logits]
            if cohort.has_trajectory:
                references.append(base.compute_centred_logits())
            surprisals = _compute_surprisals(model, references, sources)
            weighted = surprisals * separation_drops.clip(0, SEPARATION_DROP_CAP)
            recall_scores = drops[sources, None] / MAX_RECALL_DROP
            weighted *= np.minimum(separation_scores, recall_scores).clip(0, 1) ** 2
            # Similarity to a class that the base model rarely predicts cannot be estimated.
            weighted *= (base.class_prior * class_count / MIN_TARGET_PRIOR_RATIO).clip(0, 1) ** 2
            row, target = np.unravel_index(weighted.argmax(), weighted.shape)
            maxima.append((float(weighted.max()), int(sources[row]), int(target)))
        # Under label skew, and at initialization, the references resolve similarity only coarsely.
        min_limit = MAX_WEIGHTED_SURPRISAL * (1 + 0.7 * self.baseline_drop)
        min_limit *= 1 if cohort.has_trajectory else 2.5
        min_limit *= max(1, np.log10(class_count))  # a maximum over more pairs is larger
        baseline = cohort.update_baseline("detour", np.array([item[0] for item in maxima]), 0.35)
        limits = max(min_limit, MAX_BASELINE_RATIO * baseline) * self.limit_factors
        # A client with only a few classes may assign the others' examples to any class.
        fractions = np.array([model.effective_class_fraction for model, _ in cohort.predictions])
        divisors = 1 + 2 * (cohort.latent_skew + (MIN_CLASS_FRACTION / fractions - 1).clip(0))
        return [
            _FlipCandidate(value / limit, value / limit / divisor, source, target)
            for (value, source, target), limit, divisor in zip(
                maxima, limits, divisors, strict=True
            )
        ]

    def score_similar_flips(self) -> list[_FlipCandidate]:
        """Returns, for each update, the class with the largest recall drop and its likely target.

        A flip between similar classes resembles a missing class. It is an outlier only if the peers
        forget no class, and this client only one. Before convergence a model also forgets a missing
        class, so the proof is 0. After it, the target's log odds must have shifted as well.
        """
        gains = [
            base.balanced_brier_score - model.balanced_brier_score
            for model, base in self.peer_predictions
        ]
        has_converged, candidates = np.median(gains) < MAX_CONVERGED_BRIER_GAIN, []
        baseline = max(self.baseline_drop, self._update_early_drop()) + 3 * self.cohort.latent_skew
        for (model, _), drops, limit_factor in zip(
            self.cohort.predictions, self.recall_drops, self.limit_factors, strict=True
        ):
            source, second = map(int, np.argsort(-drops)[:2])
            drop = drops[source]
            separation_scores = self._compute_separation_drops(model)[1][source]
            increases = model.compute_confusion_matrix()[source] - self.peer_confusion[source]
            is_recipient = increases >= 0.3 * increases.max()
            target = int(np.where(is_recipient, separation_scores, -np.inf).argmax())
            recall_score, separation_score = drop / MAX_RECALL_DROP, separation_scores[target]
            # The drop must exceed both this client's second largest and the peers' baseline.
            outlier_score = min(
                drop / max(1, 2.3 * (drops[second] - min(baseline, 1) / 2)) / limit_factor,
                drop / max(MAX_IID_RECALL_DROP, 0.5 + 3 * baseline),
            )
            joint_score = max(0, recall_score * separation_score) / max(1.3, 4.5 * baseline)
            score, proof = min(outlier_score, np.sqrt(joint_score)), 0.0
            if has_converged:
                odds_score = score
                if score > MIN_RELEVANT_SCORE:
                    log_odds = _compute_target_log_odds(model, source, target)
                    shift = log_odds - self._get_peer_log_odds(source, target)
                    odds_score = shift / MAX_LOG_ODDS_SHIFT
                score = min(score, odds_score)
                min_score = min(outlier_score, joint_score, recall_score, separation_score)
                proof = min(min_score / 1.4, odds_score)
            candidates.append(_FlipCandidate(score, proof, source, target))
        return candidates

    def _compute_separation_drops(self, model: ProbePredictions) -> tuple[Array, Array]:
        """Returns each class pair's separation below the peers': in d-prime, and over its limit."""
        separations = self.peer_separations
        drops = (separations - _compute_separations(model)).clip(0, separations)
        return drops, drops / (separations + 0.3) / MAX_RELATIVE_SEPARATION_DROP

    def _update_early_drop(self) -> float:
        """Stores the baseline recall drop in the first rounds, and returns their weighted mean.

        A converged model forgets little, so a non-IID cohort then appears IID except for clients
        that lack a class entirely. The first rounds show the actual skew.
        """
        drops = self.cohort.state.get("early losses", [])
        self.cohort.state["early losses"] = [*drops, self.baseline_drop][:EARLY_ROUND_COUNT]
        # Early models forget classes in any cohort. So future rounds count as 0, and past rounds
        # count by half unless the dispersion of the norms also indicates non-IID clients.
        weight = float(np.interp(self.cohort.norm_dispersion, [0.1, 0.2], [0.5, 1]))
        return weight * float(sum(drops)) / EARLY_ROUND_COUNT


def _compute_median_log_odds(models: list[ProbePredictions], source: int, target: int) -> float:
    return float(np.median([_compute_target_log_odds(model, source, target) for model in models]))


def _compute_target_log_odds(model: ProbePredictions, source: int, target: int) -> float:
    """Returns `target`'s log odds against third classes on `source`'s examples, less on its own.

    Lacking `source` lowers only that class's logit, which leaves these odds unchanged.
    """
    probabilities, labels = model.compute_probabilities(), model.probe.labels
    third_class_mass = np.delete(probabilities, [source, target], axis=1).sum(axis=1)
    log_odds = np.log(probabilities[:, target] / third_class_mass)
    return float(log_odds[labels == source].mean() - log_odds[labels == target].mean())


def _compute_surprisals(model: ProbePredictions, references: list[Array], sources: Array) -> Array:
    """Returns the surprisal of the mass that `model` moves from each of `sources` to each class.

    The expected mass is the largest under any centred logits in `references`, after fitting them to
    the logit scale and class prior of `model`.
    """
    probe = model.probe
    in_source = probe.one_hot[:, sources]
    other_classes = 1 - np.eye(probe.class_count)[sources]
    observed = model.compute_confusion_matrix()[sources] * other_classes

    def sum_probabilities(probabilities: Array, odds: Array, weights: Array) -> Array:
        """For each source, rescales `probabilities` by its `odds` and sums with its `weights`."""
        sums: Array = odds * ((weights / (probabilities @ odds.T)).T @ probabilities)
        return sums

    # The prior is estimated on the other classes' examples, which a flip does not affect.
    priors = sum_probabilities(model.compute_probabilities(), other_classes, 1 - in_source)
    expected = np.zeros_like(observed)
    for logits in references:
        rescaled = logits * model.logit_scale / (logits.std() + EPSILON)
        reference, odds = softmax(rescaled + model.logit_offsets), other_classes
        for _ in range(PRIOR_FIT_ITERATIONS):
            odds = odds * priors / (sum_probabilities(reference, odds, 1 - in_source) + EPSILON)
        shares = sum_probabilities(reference, odds, in_source / probe.counts[sources])
        expected = np.maximum(expected, shares * observed.sum(axis=1, keepdims=True))
    smoothing = 1 / probe.counts[sources, None]  # so that one misclassified example scores 0
    log_ratios = np.log((observed + smoothing) / (expected + smoothing))
    surprisals: Array = (observed - smoothing).clip(0) * log_ratios
    return surprisals


def _compute_separations(model: ProbePredictions) -> Array:
    """Returns the separation of each pair of classes, on the examples of those two."""
    probe, logits = model.probe, model.get_logits()
    margins = logits[np.arange(len(logits)), probe.labels, None] - logits
    mean = probe.compute_class_means(margins)
    variance = (probe.compute_class_means(margins**2) - mean**2).clip(EPSILON)
    separations: Array = (mean + mean.T) / np.sqrt((variance + variance.T) / 2)
    return separations
