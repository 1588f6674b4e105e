"""The result of a speed benchmark: a table, and the measurements that it summarizes."""

from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

from pydantic import Field

from fedwarden_lab.experiments.tables import ResultTable


class SpeedTable(ResultTable):
    """A table with the unrounded `measurements` of each run, by row."""

    measurements: dict[str, Any] = Field(default_factory=dict)

    def save_files(self, output_directory: Path, name: str) -> None:
        """Write `name`.json and `name`.md in `output_directory`."""
        (output_directory / f"{name}.json").write_text(self.model_dump_json(indent=2) + "\n")
        (output_directory / f"{name}.md").write_text(self.to_markdown())


def format_median(values: Sequence[float], format_spec: str = ".3g", unit: str = "") -> str:
    """Return the median of `values` in `format_spec` and `unit`, and the range if several."""
    middle = f"{median(values):{format_spec}}{unit}"
    if len(values) == 1:
        return middle
    return f"{middle} ({min(values):{format_spec}} to {max(values):{format_spec}})"


def format_ratios(numerators: Sequence[float], denominators: Sequence[float]) -> str:
    """Format `numerators / denominators`, paired by run so that both had the same machine load."""
    return format_median([a / b for a, b in zip(numerators, denominators, strict=True)], ".2f", "x")
