"""`fedwarden paper`."""

from pathlib import Path
from typing import Annotated

import typer

from fedwarden_common.cli import JsonOption
from fedwarden_lab.cli.options import (
    DeviceOption,
    JobsOption,
    OutputDirectoryOption,
    ReportOnlyOption,
)
from fedwarden_lab.experiments.experiment import run_experiment

paper = typer.Typer(no_args_is_help=True, help="Reproduce one of the two papers.")

DataOption = Annotated[str | None, typer.Option(help="Local copy of the dataset.")]
SeedOption = Annotated[int, typer.Option(min=0, help="Seed of the first run.")]


@paper.command("aadd")
def reproduce_aadd(
    output_directory: OutputDirectoryOption = Path("runs/aadd"),
    data: DataOption = None,
    epochs: Annotated[int, typer.Option(min=1, help="Epochs per round.")] = 10,
    acting_epochs: Annotated[
        int | None,
        typer.Option(min=0, help="Epochs in runs with an active detector; 0 skips those runs."),
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Rounds per run.")] = 16,
    examples: Annotated[int, typer.Option(min=8, help="Examples per client.")] = 5000,
    attack: Annotated[
        list[str] | None, typer.Option(help="Only this one of the five. Repeatable.")
    ] = None,
    detector: Annotated[
        list[str] | None,
        typer.Option(help="Only this one of the four; none measures accuracy alone. Repeatable."),
    ] = None,
    seed: SeedOption = 0,
    device: DeviceOption = "auto",
    jobs: JobsOption = 0,
    report_only: ReportOnlyOption = False,
    as_json: JsonOption = False,
) -> None:
    """Valadi et al. on CIFAR-10: five attacks against AADD 1.0 and 2.0, median and warden."""
    from fedwarden_lab.papers.aadd import (  # imports torch
        AaddExperiment,
        select_attacks,
        select_detectors,
    )
    from fedwarden_lab.papers.aadd_protocol import create_aadd_scenario

    clean = create_aadd_scenario(seed, epochs, rounds, examples)
    acting = epochs if acting_epochs is None else acting_epochs
    experiment = AaddExperiment(clean, acting, select_attacks(attack), select_detectors(detector))
    run_experiment(
        experiment.tabulate,
        experiment.plot,
        output_directory=output_directory,
        data_paths={clean.data: data},
        device=device,
        jobs=jobs,
        report_only=report_only,
        as_json=as_json,
    )


@paper.command("median")
def reproduce_median(
    output_directory: OutputDirectoryOption = Path("runs/median"),
    data: DataOption = None,
    clients: Annotated[
        list[int] | None, typer.Option(min=3, help="N. Repeatable.", show_default="5, 10 and 20")
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, help="Runs at the first N; others get one.")] = 100,
    rounds: Annotated[int, typer.Option(min=1, help="Rounds per run.")] = 300,
    batch_size: Annotated[int, typer.Option(min=1, help="Batch size of a round's step.")] = 32,
    seed: SeedOption = 0,
    device: DeviceOption = "auto",
    jobs: JobsOption = 0,
    report_only: ReportOnlyOption = False,
    as_json: JsonOption = False,
) -> None:
    """Shalom et al. on MNIST: two model-blending attacks, with and without detection."""
    from fedwarden_lab.papers.median import DATA, MedianExperiment  # imports torch

    sizes = list(dict.fromkeys(clients or (5, 10, 20)))
    experiment = MedianExperiment(sizes, range(seed, seed + seeds), rounds, batch_size)
    run_experiment(
        experiment.tabulate,
        experiment.plot,
        output_directory=output_directory,
        data_paths={DATA: data},
        device=device,
        jobs=jobs,
        report_only=report_only,
        as_json=as_json,
    )
