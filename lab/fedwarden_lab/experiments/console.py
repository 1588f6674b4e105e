"""Terminal output of the lab's commands. Progress is written to stderr."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import rich.box
import rich.table
from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.text import Text

from fedwarden_common.cli import print_json
from fedwarden_common.metrics import Metrics
from fedwarden_lab.experiments.tables import (
    ResultTable,
    format_false_positives,
    format_percent,
    format_true_positives,
)
from fedwarden_lab.simulation.results import SimulationResult

stdout_console = Console(markup=False, highlight=False, soft_wrap=True)
stderr_console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


@contextmanager
def show_progress(label: str, total: int) -> Iterator[Callable[..., None]]:
    """Show a progress bar with `label` and `total` steps; yield the function that advances it."""
    columns = (label, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn())
    with Progress(*columns, console=stderr_console, speed_estimate_period=3600) as bar:
        task = bar.add_task(label, total=total)
        yield lambda steps=1: bar.advance(task, steps)


def show_line(line: str) -> None:
    """Print a log `line`, with its ANSI colours, above the progress bar."""
    stderr_console.print(Text.from_ansi(line))


def show_table(table: ResultTable, console: Console = stdout_console) -> None:
    """Print `table` to `console`."""
    rich_table = rich.table.Table(*table.header, title=table.title, box=rich.box.SIMPLE_HEAD)
    for column in rich_table.columns:
        column.overflow = "fold"
    for row in table.rows:
        rich_table.add_row(*row)
    if not console.is_terminal:
        console.width = 1000  # do not wrap cells in redirected output
    console.print(rich_table, *table.notes, sep="\n")


def _format_metrics(metrics: Metrics, primary_metric: str | None) -> str:
    names = sorted(metrics, key=lambda name: name != primary_metric)
    return ", ".join(
        f"{name}: {format_percent(metrics[name]) if 'accuracy' in name else f'{metrics[name]:.4g}'}"
        for name in names
    )


def show_result(result: SimulationResult, as_json: bool, **extra_fields: str) -> None:
    """Print a summary of `result`; with `as_json`, also print it and `extra_fields` as JSON."""
    console = stderr_console if as_json else stdout_console
    console.print(f"Attackers: {', '.join(result.attackers) or 'none'}")
    changes = [(ban, "banned") for ban in result.bans] + [(u, "unbanned") for u in result.unbans]
    for change, action in sorted(changes, key=lambda pair: pair[0].round):
        role = "attacker" if change.client in result.attackers else "honest"
        console.print(f"Round {change.round}: {change.client} ({role}) {action}: {change.reason}")
    if not result.bans:
        console.print("Nobody was banned.")
    for alarm in result.alarms:
        console.print(f"Alarm: {alarm}")
    if result.refused:
        console.print(f"Screening refused {result.refused} updates.")

    table = ResultTable(
        title="", header=["Detector", "Poisoned updates flagged", "Clean ones flagged"]
    )
    for name, flags in result.watched.items():
        table.add_row(name, format_true_positives(flags), format_false_positives(flags))
    show_table(table, console)
    if result.metrics:
        console.print(f"Test {_format_metrics(result.metrics, result.primary_metric)}")
    if result.uncovered_metrics:
        summary = _format_metrics(result.uncovered_metrics, result.primary_metric)
        console.print(f"On inputs like those of {', '.join(result.uncovered)}: {summary}")
    if result.backdoor_success is not None:
        console.print(f"Backdoor success: {format_percent(result.backdoor_success)}")
    if as_json:
        print_json(result.model_dump() | extra_fields)
