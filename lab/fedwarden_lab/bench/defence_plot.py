"""Plots the accuracy drop of each attack, undefended and under each defence."""

from pathlib import Path

from matplotlib.figure import Figure

from fedwarden_lab.bench.defence_experiments import create_defence_variants
from fedwarden_lab.bench.defence_grid import (
    BASELINE_CELLS,
    DefenceGrid,
    disable_defence,
    measure_impact,
)
from fedwarden_lab.experiments.runner import ResultLookup
from fedwarden_lab.simulation.baselines import BASELINE_RULES


def plot_losses(grid: DefenceGrid, get_result: ResultLookup, output_directory: Path) -> None:
    """Plot the results of `grid` from `get_result` to defence.png in `output_directory`."""
    figure = Figure(figsize=(11, 1.8 + 0.27 * len(grid.attacks)), layout="constrained")
    styles = {
        "undefended": "xC3",
        "each peer": "|C7",
        grid.detector: "oC0",
    }
    cells = [cell for cell in BASELINE_CELLS if _has_runs(grid, get_result, *cell)] or list(
        BASELINE_CELLS
    )
    panels = figure.subplots(1, len(cells), sharey=True, squeeze=False)[0]
    for axes, (split, count) in zip(panels, cells, strict=True):
        points: dict[str, list[tuple[float, int]]] = {label: [] for label in styles}
        for row, attack in enumerate(grid.attacks):
            scenario = grid.create_scenario(attack=attack, attackers=count, split=split)
            runs = [("undefended", disable_defence(scenario)), (grid.detector, scenario)]
            runs += [
                ("each peer", s)
                for n, s in create_defence_variants(grid, scenario).items()
                if s and n in BASELINE_RULES
            ]
            for label, run in runs:
                if found := measure_impact(get_result, run):
                    points[label].append((max(found.overall, found.backdoor or found.overall), row))
        for label, found_points in points.items():
            losses, rows = [x for x, _ in found_points], [y for _, y in found_points]
            axes.plot(losses, rows, styles[label], label=label)
        axes.set_xscale("symlog", linthresh=1)
        axes.set_xticks(
            [-1, 0, 1, 2, 5, 10, 20, 50, 100],
            labels=["-1", "0", "1", "2", "5", "10", "20", "50", "100"],
        )
        axes.set_yticks(range(len(grid.attacks)), labels=grid.attacks)
        axes.set_ylim(len(grid.attacks) - 0.5, -0.5)
        axes.set_title(f"{count} of 10 clients attack, {split}")
        axes.set_xlabel("points of accuracy lost, or of backdoor success gained")
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(output_directory / "defence.png", dpi=110)


def _has_runs(grid: DefenceGrid, get_result: ResultLookup, split: str, count: int) -> bool:
    runs = (
        grid.create_scenario(attack=attack, attackers=count, split=split) for attack in grid.attacks
    )
    return any(measure_impact(get_result, scenario) for scenario in runs)
