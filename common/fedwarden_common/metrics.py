"""Metric names, directions and formats, for code that needs no torch."""

from pydantic import BaseModel, ConfigDict

type Metrics = dict[str, float]
"""Finite values by name. A metric that is undefined on the data is absent."""

_LABELS = {
    "auroc": "AUROC",
    "average_precision": "average precision",
    "balanced_accuracy": "balanced accuracy",
    "dice": "Dice",
    "f1": "F1",
    "iou": "IoU",
    "mae": "MAE",
    "micro_f1": "micro F1",
    "pixel_accuracy": "pixel accuracy",
    "r2": "R squared",
    "rmse": "RMSE",
    "token_accuracy": "token accuracy",
}


class MetricSpec(BaseModel):
    """A metric that a run's task computes."""

    model_config = ConfigDict(frozen=True)

    name: str
    higher_is_better: bool

    def compute_improvement(self, before: float, after: float) -> float:
        """Returns the change from `before` to `after`, positive if `after` is better."""
        return after - before if self.higher_is_better else before - after


def get_metric_label(name: str) -> str:
    """Returns the metric `name` as written in a sentence. A custom name stays as it is."""
    return _LABELS.get(name, name)


def is_percentage(name: str, value: float) -> bool:
    """Returns whether `value` of the metric `name` is a fraction that is shown in percent."""
    return name.endswith("accuracy") and 0 <= value <= 1


def format_metric_value(name: str, value: float | None) -> str:
    """Formats `value` of the metric `name`. None is a value that is undefined or not finite."""
    if value is None:
        return "undefined"
    if is_percentage(name, value):
        return f"{value:.1%}"
    if value and not 0.01 <= abs(value) < 1e6:
        return f"{value:.3g}"
    return f"{value:.{3 if abs(value) < 10 else 1}f}"


def format_metric(name: str, value: float | None) -> str:
    """Formats the metric `name` with its `value`, as in "AUROC 0.761"."""
    return f"{get_metric_label(name)} {format_metric_value(name, value)}"


def list_headline_metrics(metrics: Metrics, primary: str) -> list[str]:
    """Returns the names in `metrics` that a one-line summary shows, `primary` first."""
    # A good ranking score does not show how many positives the model finds.
    names = dict.fromkeys([primary, "recall", "precision", "loss"])
    return [name for name in names if name in metrics]


def format_headline(metrics: Metrics, primary: str) -> str:
    """Formats the `primary` metric and the main others in `metrics`. Empty if there are none."""
    names = list_headline_metrics(metrics, primary)
    return ", ".join(format_metric(name, metrics[name]) for name in names)
