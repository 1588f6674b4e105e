"""`fedwarden bench rounds`, `detect` and `fleet`. Run them on a machine that is otherwise idle."""

import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from fedwarden_common.cli import JsonOption, print_json
from fedwarden_common.errors import ConfigurationError, validate_choice
from fedwarden_lab.bench.speed.results import SpeedTable
from fedwarden_lab.experiments.console import show_progress
from fedwarden_lab.extras import require_package

# The benchmarks import torch, which --help should not wait for.

OUTPUT_DIRECTORY = Path("runs/speed")
OutputDirectoryOption = Annotated[
    Path, typer.Option("-d", "--dir", help="Receives PART.json and PART.md for each part.")
]
RepeatsOption = Annotated[int, typer.Option(min=1, help="Interleaved runs of each implementation.")]
RoundsOption = Annotated[
    int | None,
    typer.Option("--rounds", min=1, help="Timed rounds per run; each part has a default."),
]


def select_entries[T](kind: str, names: list[str] | None, table: Mapping[str, T]) -> dict[str, T]:
    """Return the entries of `table` with `names`, or all. `kind` names them in an error."""
    return {name: table[validate_choice(kind, name, table)] for name in names or table}


def run_parts(
    parts: Mapping[str, Callable[[], SpeedTable]], output_directory: Path, as_json: bool
) -> None:
    """Run `parts`. Each table is saved under its part's name, and printed as Markdown."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no process is left behind
    output_directory.mkdir(parents=True, exist_ok=True)
    tables = []
    for name, measure_part in parts.items():
        tables.append(table := measure_part())
        table.save_files(output_directory, name)
        typer.echo(table.to_markdown(), err=as_json)
    if as_json:
        print_json([table.model_dump() for table in tables])


def check_flower(flower_python: Path, coordinators: Collection[str]) -> None:
    """Raise `ConfigurationError` if `flower_python` lacks a package that `coordinators` need."""
    packages = "flwr, torch" if "flower-eval" in coordinators else "flwr"
    if any(name.startswith("flower") for name in coordinators) and not (
        shutil.which(flower_python)
        and not subprocess.run(
            [flower_python, "-c", f"import {packages}"], capture_output=True
        ).returncode
    ):
        raise ConfigurationError(
            f"{flower_python} cannot import {packages}. Flower needs an environment of its own: "
            "run `python -m venv flower && flower/bin/pip install flwr torch`, and pass "
            "--flower-python flower/bin/python."
        )


def bench_rounds(
    flower_python: Annotated[
        Path, typer.Option(help="The interpreter of an environment that has flwr and torch.")
    ] = Path(sys.executable),
    part: Annotated[list[str] | None, typer.Option(help="transport or defence.")] = None,
    case: Annotated[
        list[str] | None, typer.Option(help="10x4.8, 10x45, 50x4.8 or 100x4.8.")
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(help="floor, flower, fedwarden (transport); flower-eval, warden (defence)."),
    ] = None,
    round_count: RoundsOption = None,
    repeats: RepeatsOption = 1,
    output_directory: OutputDirectoryOption = OUTPUT_DIRECTORY,
    as_json: JsonOption = False,
) -> None:
    """Measure a round's CPU, time and memory against a tuned Flower and a minimal gRPC server."""
    require_package("psutil", "lab")
    from fedwarden_lab.bench.speed import rounds

    cases = [validate_choice("case", name, rounds.CASES) for name in case or ()]
    coordinators = select_entries("coordinator", only, rounds.get_coordinators(flower_python))
    comparisons = select_entries("part", part, rounds.COMPARISONS)
    selections = {
        name: selected
        for name, comparison in comparisons.items()
        if (selected := {c: coordinators[c] for c in comparison.coordinators if c in coordinators})
    }
    if not selections:
        raise ConfigurationError(
            "--only names no coordinator of that --part. Leave one of them out."
        )
    check_flower(flower_python, [name for selected in selections.values() for name in selected])

    def measure_part(name: str) -> SpeedTable:
        comparison, selected = comparisons[name], selections[name]
        defaults = comparison.round_counts
        counts = {
            c: round_count or defaults.get(c, min(defaults.values())) for c in cases or defaults
        }
        with show_progress(name, len(counts) * len(selected) * repeats) as advance:
            return rounds.compare_coordinators(comparison.title, counts, selected, repeats, advance)

    run_parts({n: partial(measure_part, n) for n in selections}, output_directory, as_json)


def bench_detect(
    part: Annotated[list[str] | None, typer.Option(help="hidden or median.")] = None,
    sleep: Annotated[float, typer.Option(min=0, help="Simulated training time, in seconds.")] = 60,
    round_count: RoundsOption = None,
    repeats: RepeatsOption = 1,
    output_directory: OutputDirectoryOption = OUTPUT_DIRECTORY,
    as_json: JsonOption = False,
) -> None:
    """Measure the latency that the defence adds to a round, and the median statistic's speed."""
    require_package("psutil", "lab")
    from fedwarden_lab.bench.speed.detect import measure_added_latency, measure_median_statistic

    parts = {
        "hidden": lambda: measure_added_latency(round_count or 1, repeats, sleep),
        "median": lambda: measure_median_statistic(repeats),
    }
    run_parts(select_entries("part", part, parts), output_directory, as_json)


def bench_fleet(
    part: Annotated[list[str] | None, typer.Option(help="clients, memory or model.")] = None,
    clients: Annotated[
        list[int] | None,
        typer.Option(min=3, help="Repeatable. If left out 100 and 1000, or for memory 20 and 100."),
    ] = None,
    round_count: RoundsOption = None,
    repeats: RepeatsOption = 1,
    output_directory: OutputDirectoryOption = OUTPUT_DIRECTORY,
    as_json: JsonOption = False,
) -> None:
    """Measure 1,000 clients, memory per client, and a 1 GB model (15 GB of RAM, 25 GB of disk)."""
    require_package("psutil", "lab")
    from fedwarden_lab.bench.speed.scaling import measure_client_scaling, measure_large_model
    from fedwarden_lab.bench.speed.worker_memory import measure_worker_memory

    def measure_clients() -> SpeedTable:
        counts = clients or [100, 1000]
        with show_progress("Runs", len(counts) * repeats) as advance:
            return measure_client_scaling(counts, round_count or 2, repeats, advance)

    parts = {
        "clients": measure_clients,
        "memory": lambda: measure_worker_memory(clients or [20, 100]),
        "model": measure_large_model,
    }
    run_parts(select_entries("part", part, parts), output_directory, as_json)
