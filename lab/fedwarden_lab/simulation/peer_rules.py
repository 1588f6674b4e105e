"""Published defences and server optimizers, written from their definitions.

Each maps a round's deltas, one per row, to the global model's step.
"""

from dataclasses import dataclass

import numpy as np

from fedwarden_common.tensors import Array

NORM_EPSILON = 1e-12
IMPORTANT_FRACTION = 0.3


def _compute_cosines(deltas: Array, direction: Array) -> Array:
    norms = np.linalg.norm(deltas, axis=1) * np.linalg.norm(direction)
    return np.asarray(deltas @ direction / np.maximum(norms, NORM_EPSILON))


def aggregate_fltrust(deltas: Array, server_delta: Array) -> Array:
    """Return the step of FLTrust (Cao et al., 2021): the mean of `deltas`, each rescaled to the
    norm of `server_delta` and weighted by its positive cosine with it."""
    trust_scores = _compute_cosines(deltas, server_delta).clip(min=0)
    scales = np.linalg.norm(server_delta) / np.linalg.norm(deltas, axis=1).clip(min=NORM_EPSILON)
    return np.asarray(trust_scores * scales @ deltas / max(trust_scores.sum(), NORM_EPSILON))


def aggregate_alignins(deltas: Array, parameters: Array, radius: float) -> Array:
    """Return the step of AlignIns (Xu et al., 2025) for `deltas` from the global `parameters`.

    It drops a delta whose cosine with `parameters`, or whose sign agreement with the majority on
    its largest coordinates, is over `radius` standard deviations from the median. The rest are
    clipped to their median norm and averaged.
    """
    count = max(1, int(IMPORTANT_FRACTION * deltas.shape[1]))
    important = np.argpartition(np.abs(deltas), -count, axis=1)[:, -count:]
    agrees = np.sign(deltas) == np.sign(np.sign(deltas).sum(0))
    agreements = np.take_along_axis(agrees, important, 1).mean(1)
    scores = np.stack([_compute_cosines(deltas, parameters), agreements])
    distances = np.abs(scores - np.median(scores, 1, keepdims=True))
    # The epsilon keeps both of two deltas, which are exactly one standard deviation away.
    kept = deltas[(distances <= radius * scores.std(1, keepdims=True) + NORM_EPSILON).all(0)]
    if not len(kept):
        return np.zeros_like(parameters)
    norms = np.linalg.norm(kept, axis=1).clip(min=NORM_EPSILON)
    return np.asarray((np.median(norms) / norms).clip(max=1) @ kept / len(kept))


@dataclass
class FedAvgMRule:
    """Server momentum (Hsu et al., 2019)."""

    momentum: float
    learning_rate: float
    _velocity: Array | float = 0.0

    def __call__(self, deltas: Array, weights: list[float]) -> Array:
        """Return the step for this round's `deltas` and their `weights`, and update the state."""
        self._velocity = self.momentum * self._velocity + np.average(deltas, 0, weights)
        return np.asarray(self.learning_rate * self._velocity)


class FedAdamRule:
    """Adam on the server (Reddi et al., 2021), which has no bias correction."""

    def __init__(self, learning_rate: float, beta1: float, beta2: float, tau: float) -> None:
        self._learning_rate, self._beta1, self._beta2, self._tau = learning_rate, beta1, beta2, tau
        self._first_moment: Array | float = 0.0
        self._second_moment: Array | float = tau**2

    def __call__(self, deltas: Array, weights: list[float]) -> Array:
        """Return the step for this round's `deltas` and their `weights`, and update the state."""
        mean = np.average(deltas, 0, weights)
        self._first_moment = self._beta1 * self._first_moment + (1 - self._beta1) * mean
        self._second_moment = self._beta2 * self._second_moment + (1 - self._beta2) * mean**2
        scale = np.sqrt(self._second_moment) + self._tau
        return np.asarray(self._learning_rate * self._first_moment / scale)
