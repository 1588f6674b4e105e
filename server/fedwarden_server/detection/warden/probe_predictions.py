"""A model's predictions on the probe set, with corrections for its class prior.

A client that holds more of one class adds a constant to that class's logit (Bayes' rule). So every
comparison here first gives both models the same class prior, by one logit offset for each class.
"""

from collections.abc import Callable
from functools import cached_property, wraps

import numpy as np
from scipy.sparse import csr_array

from fedwarden_common.tensors import Array

MAX_LOGIT = 1e4  # in absolute value
PROBABILITY_EPSILON = 1e-9  # keeps every log probability, and so every offset, finite
PRIOR_FIT_ITERATIONS = 15  # of the fixed-point iteration for the offsets
MAX_KEPT_ELEMENTS = 1 << 14  # of a client's outputs, since a round may have hundreds of suspects


class ProbeLabels:
    """The probe set's labels, reindexed to the classes that have at least one example."""

    def __init__(self, labels: Array, class_names: tuple[str, ...]) -> None:
        self.present_classes, self.labels, self.counts = np.unique(
            labels, return_inverse=True, return_counts=True
        )
        self.class_count = len(self.present_classes)
        self.all_class_names = class_names
        self.class_names = [class_names[label] for label in self.present_classes]
        self.one_hot = np.eye(self.class_count)[self.labels]
        self._class_mean_matrix = csr_array((self.one_hot / self.counts).T)
        self.uniform_prior = np.full(self.class_count, 1 / self.class_count)
        self.uniform_brier_score = 1 - 1 / self.class_count  # of a uniform prediction

    def compute_class_means(self, values: Array) -> Array:
        """Returns the mean of `values` over each class's examples."""
        means: Array = self._class_mean_matrix @ values
        return means

    def compute_example_weights(self, prior: Array) -> Array:
        """Returns a weight for each example, such that each class's weights sum to its `prior`."""
        weights: Array = (prior / self.counts)[self.labels]
        return weights

    def fit_to_prior(self, probabilities: Array, prior: Array) -> Array:
        """Returns `probabilities` after the offsets that make their weighted mean equal `prior`."""
        weights, odds = self.compute_example_weights(prior), np.ones(self.class_count)
        for _ in range(PRIOR_FIT_ITERATIONS):
            odds = prior / ((weights / (probabilities @ odds)) @ probabilities)
        fitted: Array = probabilities * odds / (probabilities @ odds)[:, None]
        return fitted

    def compute_brier_scores(self, probabilities: Array, prior: Array) -> Array:
        """Returns each example's Brier score, with `probabilities` fitted to `prior`."""
        residuals = self.fit_to_prior(probabilities, prior) - self.one_hot
        scores: Array = np.einsum("ij,ij->i", residuals, residuals)
        return scores


class ProbePredictions:
    """Statistics of one model's `outputs` on the examples of `probe`.

    Results as large as `outputs` are kept only with `keeps_results`, and must not be modified.
    """

    def __init__(self, probe: ProbeLabels, outputs: Array, keeps_results: bool = False) -> None:
        self.probe, self._outputs = probe, outputs
        self._keeps_results = keeps_results or outputs.size <= MAX_KEPT_ELEMENTS
        self._results: dict[object, Array] = {}

    @staticmethod
    def _keep_result(
        method: Callable[[ProbePredictions], Array],
    ) -> Callable[[ProbePredictions], Array]:
        @wraps(method)
        def get_result(self: ProbePredictions) -> Array:
            result = self._results[method] if method in self._results else method(self)
            if self._keeps_results:
                self._results[method] = result
            return result

        return get_result

    @_keep_result
    def get_logits(self) -> Array:
        """Returns the finite logits (examples x present classes)."""
        return _clip_logits(self._outputs[:, self.probe.present_classes])

    @_keep_result
    def compute_probabilities(self) -> Array:
        """Returns the softmax over the present classes."""
        return softmax(self.get_logits())

    @_keep_result
    def compute_centred_logits(self) -> Array:
        """Returns the logits less their mean for each class, and then for each example."""
        logits: Array = self.get_logits() - self.logit_offsets
        logits -= logits.mean(axis=1, keepdims=True)
        return logits

    @_keep_result
    def compute_confusion_matrix(self) -> Array:
        """Returns the mean probability of each class (columns) on each class's examples (rows)."""
        return self.probe.compute_class_means(self.compute_probabilities())

    @cached_property
    def logit_offsets(self) -> Array:
        """Each class's mean logit."""
        offsets: Array = self.get_logits().mean(axis=0)
        return offsets

    @cached_property
    def logit_scale(self) -> float:
        """The standard deviation of the centred logits: an inverse temperature."""
        return float(self.compute_centred_logits().std()) + PROBABILITY_EPSILON

    @cached_property
    def class_prior(self) -> Array:
        """An estimate of the client's class prior: its mean prediction on balanced classes."""
        weights = self.probe.compute_example_weights(self.probe.uniform_prior)
        prior: Array = weights @ self.compute_probabilities()
        return prior

    @property
    def effective_class_fraction(self) -> float:
        """The perplexity of `class_prior`, over the class count."""
        return float(np.exp(-self.class_prior @ np.log(self.class_prior))) / self.probe.class_count

    @cached_property
    def present_class_mass(self) -> float:
        """The mean probability mass on the classes that the probe set has."""
        probabilities = softmax(_clip_logits(self._outputs))
        return float(probabilities[:, self.probe.present_classes].sum(axis=1).mean())

    @cached_property
    def balanced_brier_score(self) -> float:
        """The mean Brier score under a uniform class prior."""
        probe, prior = self.probe, self.probe.uniform_prior
        scores = probe.compute_brier_scores(softmax(self.compute_centred_logits()), prior)
        return float(probe.compute_example_weights(prior) @ scores)

    def compute_brier_gain(self, base: ProbePredictions) -> float:
        """Returns the decrease in Brier score from `base`, under this model's class prior."""
        probe, prior = self.probe, self.class_prior
        base_scores = probe.compute_brier_scores(base.compute_probabilities(), prior)
        decreases = base_scores - probe.compute_brier_scores(self.compute_probabilities(), prior)
        return float(self.present_class_mass * (probe.compute_example_weights(prior) @ decreases))

    def compute_class_accuracy(self) -> list[float | None]:
        """Returns the accuracy on each of all classes, or None for one without examples."""
        probe = self.probe
        is_correct = self._outputs.argmax(axis=1) == probe.present_classes[probe.labels]
        accuracies = probe.compute_class_means(is_correct).round(3).tolist()
        by_class = dict(zip(probe.present_classes, accuracies, strict=True))
        return [by_class.get(label) for label in range(len(probe.all_class_names))]


def softmax(logits: Array) -> Array:
    """Returns the softmax of each row of `logits`, with no probability equal to 0."""
    odds = np.exp(logits - logits.max(axis=1, keepdims=True)) + PROBABILITY_EPSILON
    probabilities: Array = odds / odds.sum(axis=1, keepdims=True)
    return probabilities


def _clip_logits(logits: Array) -> Array:
    """Returns finite float64 values. A client's weights can produce any logit, including NaN."""
    clipped: Array = np.nan_to_num(logits.astype(np.float64).clip(-MAX_LOGIT, MAX_LOGIT))
    return clipped
