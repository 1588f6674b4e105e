"""`fedwarden bench commands`. Run it on a machine that is otherwise idle."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from fedwarden_common.cli import JsonOption
from fedwarden_lab.bench.speed.results import SpeedTable
from fedwarden_lab.cli.bench_speed import (
    OUTPUT_DIRECTORY,
    OutputDirectoryOption,
    check_flower,
    run_parts,
    select_entries,
)
from fedwarden_lab.experiments.console import show_progress
from fedwarden_lab.extras import require_package


def bench_commands(
    flower_python: Annotated[
        Path, typer.Option(help="The interpreter of an environment that has flwr.")
    ] = Path(sys.executable),
    part: Annotated[
        list[str] | None,
        typer.Option(help="run, predict, validation, evaluation or flower; all if left out."),
    ] = None,
    output_directory: OutputDirectoryOption = OUTPUT_DIRECTORY,
    as_json: JsonOption = False,
) -> None:
    """Time commands, validation and the Flower adapter at a usual size and ten times it."""
    require_package("psutil", "lab")
    from fedwarden_lab.bench.commands import timings  # imports torch

    parts: dict[str, Callable[[Path, int], timings.Timings]] = {
        "run": timings.time_run_commands,
        "predict": timings.time_prediction,
        "validation": timings.time_validation,
        "evaluation": timings.time_site_evaluation,
        "flower": partial(timings.time_flower_adapter, flower_python),
    }
    selected = select_entries("part", part, parts)
    check_flower(flower_python, selected)

    def measure_parts() -> SpeedTable:
        with show_progress("Parts", len(selected) * len(timings.SCALES)) as advance:
            return timings.tabulate_timings(selected, advance)

    run_parts({"commands": measure_parts}, output_directory, as_json)
