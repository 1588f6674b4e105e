"""`fedwarden bench converge`. Run it on a machine that is otherwise idle."""

import sys
from dataclasses import replace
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


def bench_converge(
    flower_python: Annotated[
        Path, typer.Option(help="The interpreter, of this Python version, that has flwr.")
    ] = Path(sys.executable),
    workload: Annotated[
        list[str] | None, typer.Option(help="table, cnn or lora. Repeatable; all if left out.")
    ] = None,
    link: Annotated[
        list[str] | None, typer.Option(help="loopback or slow (20 Mbit/s); both if left out.")
    ] = None,
    round_count: Annotated[
        int | None, typer.Option("--rounds", min=1, help="Replaces each workload's round count.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Fixes shards, weights and shuffling.")] = 0,
    r_library: Annotated[Path, typer.Option(help="The R library that holds kernlab.")] = Path(
        "/usr/lib/R/site-library"
    ),
    fashion_mnist: Annotated[
        Path, typer.Option(help="The directory of Fashion-MNIST's IDX files.")
    ] = Path("/usr/share/datasets/fashion-mnist"),
    wordnet: Annotated[Path, typer.Option(help="The directory of WordNet's data.noun.")] = Path(
        "/usr/share/wordnet"
    ),
    output_directory: OutputDirectoryOption = OUTPUT_DIRECTORY,
    as_json: JsonOption = False,
) -> None:
    """Measure the wall time to FedAvg's final test score, against Flower's FedAvg and FedAdam."""
    require_package("psutil", "lab")
    # These import torch, which --help should not wait for.
    from fedwarden_lab.bench.converge.comparison import LINKS, compare_systems, tabulate_result
    from fedwarden_lab.bench.converge.workloads import (
        WORKLOADS,
        SourceDirectories,
        Workload,
        prepare_job,
    )
    from fedwarden_lab.bench.speed.coordinator_fixture import create_work_directory

    workloads, link_names = (
        select_entries("workload", workload, WORKLOADS),
        select_entries("link", link, LINKS),
    )
    check_flower(flower_python, ["flower"])
    sources = SourceDirectories(r_library, fashion_mnist, wordnet)

    def measure_workload(name: str, selected: Workload) -> SpeedTable:
        selected = replace(selected, round_count=round_count or selected.round_count)
        with create_work_directory() as directory, show_progress(name, len(link_names)) as advance:
            job = prepare_job(selected, sources, directory, seed)
            result = compare_systems(job, link_names, flower_python, advance)
        return tabulate_result(selected.title, result)

    parts = {f"converge-{n}": partial(measure_workload, n, w) for n, w in workloads.items()}
    run_parts(parts, output_directory, as_json)
