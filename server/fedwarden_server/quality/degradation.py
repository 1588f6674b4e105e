"""How much worse one value of a metric is than another, on a scale that suits the metric."""

from math import inf

from fedwarden_common.metrics import MetricSpec

SCORE_TOLERANCE = 0.05  # for a score whose best value is 1
AUROC_TOLERANCE = SCORE_TOLERANCE / 2  # chance is 0.5, so its useful range is half as wide
LOSS_TOLERANCE = 0.25  # of the best value
# Of the best value, for perplexity, errors and unknown metrics. An RMSE that rises by this much
# is about the same as a squared loss that rises by `LOSS_TOLERANCE`.
RELATIVE_TOLERANCE = 0.1
_SCORE_NAMES = ("precision", "recall", "f1", "micro_f1", "dice", "iou", "r2")


def compute_degradation(spec: MetricSpec, best: float, value: float | None) -> float:
    """Returns how much worse `value` is than `best`, as a multiple of the metric's tolerance.

    A `value` of None, as from a model with non-finite outputs, is infinitely worse.
    """
    if value is None:
        return inf
    return -spec.compute_improvement(best, value) / _get_tolerance(spec.name, abs(best) or 1)


def _get_tolerance(name: str, magnitude: float) -> float:
    # Above 1 for a negative R squared, or for a custom task's score in percent.
    scale = max(1, magnitude)
    if name == "auroc":
        return AUROC_TOLERANCE * scale
    if name == "average_precision":  # with rare positives, even a good value is small
        return min(SCORE_TOLERANCE * scale, LOSS_TOLERANCE * magnitude)
    if name in _SCORE_NAMES or name.endswith("accuracy"):
        return SCORE_TOLERANCE * scale
    return (LOSS_TOLERANCE if name == "loss" else RELATIVE_TOLERANCE) * magnitude
