"""`fedwarden bench defence`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from fedwarden_common.cli import JsonOption
from fedwarden_common.errors import validate_choice
from fedwarden_lab.cli.options import (
    DeviceOption,
    JobsOption,
    OutputDirectoryOption,
    ReportOnlyOption,
)
from fedwarden_lab.experiments.experiment import run_experiment
from fedwarden_lab.extras import require_package
from fedwarden_server.settings.schema import DEFAULT_DETECTOR

DataPathOption = Annotated[str | None, typer.Option(help="Local copy of this dataset.")]


def bench_defence(
    output_directory: OutputDirectoryOption = Path("runs/defence"),
    part: Annotated[
        list[str] | None,
        typer.Option(
            help="paper, honest, attacks, peers, timing, replace, majority or variety. "
            "Repeatable; all if left out."
        ),
    ] = None,
    attack: Annotated[
        list[str] | None, typer.Option(help="Only this attack. Repeatable; all if left out.")
    ] = None,
    detector: Annotated[str, typer.Option(help="The defence under test.")] = DEFAULT_DETECTOR,
    seed: Annotated[int, typer.Option(min=0, help="Use a seed that was not tuned on.")] = 200,
    examples: Annotated[int, typer.Option(min=8, help="Examples per client, of ten.")] = 2000,
    rounds: Annotated[int, typer.Option(min=1, help="Rounds of a standard run.")] = 16,
    data: Annotated[
        str | None,
        typer.Option("--data", metavar="DATA", help="Use this dataset instead of the three."),
    ] = None,
    model: Annotated[
        str | None, typer.Option("--model", metavar="MODEL", help="Use this instead of the CNNs.")
    ] = None,
    fashion_mnist: DataPathOption = None,
    mnist: DataPathOption = None,
    cifar10: DataPathOption = None,
    device: DeviceOption = "auto",
    jobs: JobsOption = 0,
    report_only: ReportOnlyOption = False,
    as_json: JsonOption = False,
) -> None:
    """Run the grid of attacks and non-IID data, with the papers' detectors and baselines."""
    # These import torch, which --help should not wait for.
    from fedwarden_lab.bench.defence_experiments import EXPERIMENTS
    from fedwarden_lab.bench.defence_grid import DefenceGrid
    from fedwarden_lab.bench.defence_plot import plot_losses

    default_parts = [name for name in EXPERIMENTS if name != "paper" or not (data or model)]
    parts = [validate_choice("part", name, default_parts) for name in part or default_parts]
    if not report_only and {"peers", "variety"} & set(parts):
        require_package("flwr", "peers")
        require_package("byzfl", "peers")
    grid = DefenceGrid(detector, seed, examples, rounds, tuple(attack or ())).with_custom_workload(
        data, model
    )
    run_experiment(
        lambda get_result: [EXPERIMENTS[name](grid, get_result) for name in parts],
        partial(plot_losses, grid),
        output_directory=output_directory,
        data_paths={"fashion-mnist": fashion_mnist, "mnist": mnist, "cifar10": cifar10},
        device=device,
        jobs=jobs,
        report_only=report_only,
        as_json=as_json,
    )
