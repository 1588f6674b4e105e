"""Converts the user's metrics to the values that the coordinator accepts."""

from collections.abc import Mapping
from typing import Any

from fedwarden_common.log import log
from fedwarden_common.metrics import Metrics
from fedwarden_common.site_metrics import MAX_METRIC_COUNT, MAX_NAME_LENGTH, find_metric_problem


class MetricConverter:
    """Drops what cannot be reported, with one warning for each name, and never raises."""

    def __init__(self) -> None:
        self._warned_subjects: set[str] = set()

    def convert_metrics(self, metrics: object) -> Metrics:
        """Returns the valid entries of the mapping `metrics`, with scalar tensors as floats."""
        if not isinstance(metrics, Mapping):
            if metrics is not None:
                self.warn_once("`metrics`", f"it is a {type(metrics).__name__}, not a dict")
            return {}
        converted: Metrics = {}
        for key, value in metrics.items():
            name, number = str(key), _convert_scalar(value)
            subject = f"the metric {name[:MAX_NAME_LENGTH]!r}"
            if number is None:
                self.warn_once(subject, f"its {type(value).__name__} value is not a single number")
            elif problem := find_metric_problem(name, number):
                self.warn_once(subject, problem)
            elif len(converted) == MAX_METRIC_COUNT:
                self.warn_once(
                    f"each metric after the first {MAX_METRIC_COUNT}", "that is the limit"
                )
            else:
                converted[name] = number
        return converted

    def warn_once(self, subject: str, problem: str) -> None:
        """Logs that `subject` is dropped because of `problem`, unless it was logged before."""
        if subject not in self._warned_subjects and len(self._warned_subjects) < MAX_METRIC_COUNT:
            self._warned_subjects.add(subject)
            log("warning", "metrics.dropped", f"{subject} is not reported: {problem}")


def _convert_scalar(value: Any) -> float | None:
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except TypeError, ValueError, RuntimeError, OverflowError:
        return None
