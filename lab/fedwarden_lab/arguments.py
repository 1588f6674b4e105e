"""Parses the numbers in a choice of the form `NAME:ARGUMENT:ARGUMENT`."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from fedwarden_common.errors import ConfigurationError


class Parameter(NamedTuple):
    """A number from `low` to `high`, which must be an integer if `default` is an `int`."""

    default: float
    low: float = -math.inf
    high: float = math.inf


def parse_arguments(text: str, parameters: Mapping[str, Parameter]) -> list[float]:
    """Return the colon-separated numbers in `text`, completed by the defaults of `parameters`.

    Raises `ConfigurationError` if there are too many, or one is not in its range.
    """
    parts = text.split(":") if text else []
    if len(parts) > len(parameters):
        form = ":".join(parameters) or "no argument"
        raise ConfigurationError(f"it takes {form}, not {text!r}.")
    values = [parameter.default for parameter in parameters.values()]
    for index, (part, name) in enumerate(zip(parts, parameters, strict=False)):
        default, low, high = parameters[name]
        try:
            values[index] = type(default)(part)
        except ValueError:
            values[index] = math.nan
        if not (low <= values[index] <= high and abs(values[index]) < math.inf):
            kind = "an integer" if isinstance(default, int) else "a number"
            raise ConfigurationError(
                f"its {name} is {kind} from {low:g} to {high:g}, not {part!r}."
            )
    return values
