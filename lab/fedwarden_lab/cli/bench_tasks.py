"""`fedwarden bench tasks`."""

from pathlib import Path
from typing import Annotated

import typer

from fedwarden_common.cli import JsonOption
from fedwarden_common.errors import ConfigurationError, validate_choice
from fedwarden_lab.cli.options import (
    DeviceOption,
    JobsOption,
    OutputDirectoryOption,
    ReportOnlyOption,
)
from fedwarden_lab.experiments.experiment import run_experiment


def bench_tasks(
    output_directory: OutputDirectoryOption = Path("runs/tasks"),
    part: Annotated[
        list[str] | None,
        typer.Option(
            help="attacks, honest, momentum, uncovered, backdoors, recovery or majority. "
            "Repeatable; all if left out."
        ),
    ] = None,
    task: Annotated[
        list[str] | None,
        typer.Option(
            help="two-class, imbalanced, ten-class, regression, segmentation, language, "
            "thousand-class, batchnorm, survey, visits, digits, uninsured, wages or health. "
            "Repeatable; all if left out."
        ),
    ] = None,
    fraction: Annotated[
        float, typer.Option(help="Run this fraction of each part's cases, evenly spread.")
    ] = 1.0,
    seeds: Annotated[int, typer.Option(min=1, help="The number of seeds.")] = 1,
    seed: Annotated[int, typer.Option(min=0, help="The first seed.")] = 700,
    r_library: Annotated[
        Path, typer.Option(help="The R library that holds kernlab, mlbench and AER.")
    ] = Path("/usr/lib/R/site-library"),
    fashion_mnist: Annotated[
        Path, typer.Option(help="The directory of Fashion-MNIST's IDX files.")
    ] = Path("/usr/share/datasets/fashion-mnist"),
    device: DeviceOption = "cpu",
    jobs: JobsOption = 0,
    report_only: ReportOnlyOption = False,
    as_json: JsonOption = False,
) -> None:
    """Measure the default defence against its targets, on fourteen tasks."""
    if not 0 < fraction <= 1:
        raise ConfigurationError(f"--fraction must be above 0 and at most 1, not {fraction:g}.")
    # These import torch, which --help should not wait for.
    from fedwarden_lab.bench.tasks.datasets import DataDirectories
    from fedwarden_lab.bench.tasks.parts import PARTS
    from fedwarden_lab.bench.tasks.suite import TASKS, prepare_data

    task_names = [validate_choice("task", name, TASKS) for name in task or TASKS]
    part_names = [validate_choice("part", name, PARTS) for name in part or PARTS]
    cases_by_part = {
        name: PARTS[name].list_cases(task_names, range(seed, seed + seeds), fraction)
        for name in part_names
    }
    required_tasks = [] if report_only else [TASKS[name] for name in task_names]
    directories = DataDirectories(r_library, fashion_mnist)
    run_experiment(
        lambda get_result: [
            table
            for name, cases in cases_by_part.items()
            for table in PARTS[name].tabulate_cases(cases, get_result)
        ],
        None,
        output_directory=output_directory,
        data_paths=prepare_data(required_tasks, output_directory, directories),
        device=device,
        jobs=jobs,
        report_only=report_only,
        as_json=as_json,
    )
