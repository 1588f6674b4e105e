"""The limits on the metrics that a client reports. The client and the coordinator apply them."""

MAX_METRIC_COUNT = 32
MAX_NAME_LENGTH = 64
MAX_MAGNITUDE = 1e30  # so that no mean of valid values overflows
MAX_SAMPLE_COUNT = 2**53  # exact in JSON


def find_metric_problem(name: str, value: float) -> str | None:
    """Returns why the metric `name` with `value` cannot be reported, or None if it can."""
    if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
        return f"its name must have 1 to {MAX_NAME_LENGTH} printable characters"
    if not abs(value) <= MAX_MAGNITUDE:
        return f"its value {value} is not finite, or exceeds {MAX_MAGNITUDE:g} in magnitude"
    return None
