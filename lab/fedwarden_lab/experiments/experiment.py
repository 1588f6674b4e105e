"""Runs an experiment and writes its report, for the `bench` and `paper` commands."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from fedwarden_common.cli import print_json
from fedwarden_lab.extras import require_package

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from fedwarden_lab.experiments.runner import ResultLookup
    from fedwarden_lab.experiments.tables import ResultTable


def create_figure(width: float, height: float) -> Figure:
    """Return a figure of `width` by `height` inches."""
    from matplotlib.figure import Figure  # optional; `run_experiment` checks that it is installed

    return Figure(figsize=(width, height), dpi=100, layout="constrained")


def run_experiment(
    tabulate: Callable[[ResultLookup], list[ResultTable]],
    plot: Callable[[ResultLookup, Path], None] | None,
    *,
    output_directory: Path,
    data_paths: Mapping[str, str | None],
    device: str,
    jobs: int,
    report_only: bool,
    as_json: bool,
) -> None:
    """Run every scenario that `tabulate` looks up; write results.json, results.md and the plots.

    Args:
        tabulate: Builds the tables from a result lookup.
        plot: Writes the figures, given a result lookup and `output_directory`; None for none.
        output_directory: Holds the results; completed runs in it are reused.
        data_paths: Local paths of the named datasets.
        device: auto, cpu or cuda.
        jobs: The number of concurrent runs; 0 selects a default.
        report_only: Whether to report existing results without running anything.
        as_json: Whether to print JSON instead of tables.
    """
    # These import torch, which --help should not wait for.
    from fedwarden_common.training import select_device
    from fedwarden_lab.experiments.console import show_table, stderr_console
    from fedwarden_lab.experiments.runner import ExperimentRunner

    if plot:
        require_package("matplotlib", "lab")
    runner = ExperimentRunner(output_directory, data_paths)
    if not report_only:
        runner.run_missing(tabulate, select_device(device), jobs)
    tables, results, missing = runner.query_results(tabulate)
    report = {
        "tables": [table.model_dump() for table in tables],
        "runs": [result.model_dump(mode="json") for result in results],
        "missing": len(missing),
    }
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / "results.json").write_text(json.dumps(report))
    (output_directory / "results.md").write_text("\n".join(table.to_markdown() for table in tables))
    if plot:
        runner.query_results(lambda get_result: plot(get_result, output_directory))
    if as_json:
        print_json(report)
    else:
        for table in tables:
            show_table(table)
    stderr_console.print(
        f"{len(results)} runs done, {len(missing)} to do. Results are in {output_directory}."
    )
