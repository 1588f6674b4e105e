"""The experiments of Shalom, Leshem and Bajwa, "Mitigating Data Injection Attacks on Federated
Learning": its figures 2 to 4."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np

from fedwarden_common.settings import TrainingSettings
from fedwarden_lab.experiments.experiment import create_figure
from fedwarden_lab.experiments.runner import ResultLookup
from fedwarden_lab.experiments.tables import ResultTable
from fedwarden_lab.simulation.results import EvaluationMetrics, SimulationResult
from fedwarden_lab.simulation.scenario import NONE, Scenario

if TYPE_CHECKING:
    from matplotlib.axes import Axes

DATA = "mnist"
ATTACKS = ("constant-output", "permute-labels")
# The paper specifies neither the optimizer nor the local steps. Its attacker has weight 1/N and
# succeeds only if an honest round moves the model less, so a round is one step at this rate over N.
RATE_TIMES_CLIENTS = 0.005


def _get_error_percent(metrics: EvaluationMetrics) -> float:
    return 100 * (1 - (metrics.accuracy or 0))


def _get_flip_count(metrics: EvaluationMetrics) -> float:
    return metrics.permuted or 0


def _is_permanently_banned(run: SimulationResult) -> bool:
    return {ban.client for ban in run.bans} >= set(run.attackers) and not run.unbans


def _format_mean(values: Sequence[float], digits: int = 1) -> str:
    low, high = np.percentile(values, [10, 90])
    band = f" ({low:.{digits}f} to {high:.{digits}f})" if len(values) > 1 else ""
    return f"{fmean(values):.{digits}f}{band}"


@dataclass(frozen=True)
class MedianExperiment:
    """Runs both attacks for each client count in `sizes`, with and without detection."""

    sizes: list[int]
    seeds: range
    rounds: int
    batch_size: int

    def _get_results(
        self, get_result: ResultLookup, size: int, attack: str, detector: str
    ) -> dict[int, SimulationResult]:
        """Return results by seed. Only the first size uses every seed, as in the paper's N = 5."""
        scenario = Scenario(
            data=DATA,
            validation=NONE,
            model="median-cnn",
            balance_classes=False,
            clients=size,
            rounds=self.rounds,
            training=TrainingSettings(
                optimizer="adam",
                learning_rate=RATE_TIMES_CLIENTS / size,
                batch_size=self.batch_size,
            ),
            bfloat16=True,
            window=self.batch_size,
            attack=attack,
            attackers=1,
            detector=detector,
            curve=True,
        )
        seeds = self.seeds if size == self.sizes[0] else self.seeds[:1]
        return {seed: run for seed in seeds if (run := get_result(scenario.replace(seed=seed)))}

    def tabulate(self, get_result: ResultLookup) -> list[ResultTable]:
        """Return the error and detection tables for the results that `get_result` provides."""
        errors = ResultTable(
            title="Final error, in percent: mean (10% to 90%)",
            header=["N", "Attack", "Runs", "Clean", "Undefended", "Defended", "Defended - clean"],
        )
        detection = ResultTable(
            title="Detection, and test images answered as the permutation wants",
            header=["N", "Attack", "Attacker ignored for good", "From round", "Honest ignored"],
        )
        detection.header += ["Flips undefended", "Flips defended"]
        for size, attack in product(self.sizes, ATTACKS):
            kinds = [(NONE, NONE), (attack, NONE), (attack, "median")]
            found = [self._get_results(get_result, size, *kind) for kind in kinds]
            seeds = sorted(set.intersection(*map(set, found)))
            if not seeds:
                errors.add_row(size, attack)
                detection.add_row(size, attack)
                continue
            clean, attacked, defended = ([runs[seed] for seed in seeds] for runs in found)
            spreads = [
                _format_mean([_get_error_percent(r) for r in runs])
                for runs in (clean, attacked, defended)
            ]
            excess = [
                _get_error_percent(d) - _get_error_percent(c)
                for c, d in zip(clean, defended, strict=True)
            ]
            errors.add_row(size, attack, len(seeds), *spreads, _format_mean(excess, 2))
            ban_rounds = [b.round for r in defended for b in r.bans if b.client in r.attackers]
            flips = [
                _format_mean([_get_flip_count(run) for run in runs], 0)
                for runs in (attacked, defended)
            ]
            detection.add_row(
                *(size, attack, f"{sum(map(_is_permanently_banned, defended))} of {len(seeds)}"),
                max(ban_rounds) + 1 if ban_rounds else "-",
                sum(len(run.honest_banned) for run in defended),
                *(flips if attack == "permute-labels" else "--"),
            )
        return [errors, detection]

    def plot(self, get_result: ResultLookup, output_directory: Path) -> None:
        """Plot figures 2 to 4 from `get_result` to `output_directory`."""
        first, (constant, permute) = self.sizes[0], ATTACKS
        cases = [(NONE, "without detection"), ("median", "with detection")]

        figure = create_figure(10, 3.2)
        for axes, (detector, title) in zip(figure.subplots(1, 2), cases, strict=True):
            for size in self.sizes:
                runs = list(self._get_results(get_result, size, constant, detector).values())
                _plot_curve(axes, runs[:1], _get_error_percent, f"N = {size}")
            axes.set(title=f"Constant output, {title}", ylabel="error, %", ylim=(0, 102))
        figure.savefig(output_directory / "median-figure-2.png")

        for figure_number, attack in ((3, constant), (4, permute)):
            figure = create_figure(10, 3.2)
            panels = figure.subplots(1, 3 if attack == permute else 2)
            clean = list(self._get_results(get_result, first, NONE, NONE).values())
            for axes, (detector, title) in zip(panels, cases, strict=False):
                runs = list(self._get_results(get_result, first, attack, detector).values())
                _plot_curve(axes, runs, _get_error_percent, attack)
                _plot_curve(axes, clean, _get_error_percent, "no attack")
                axes.set(title=f"N = {first}, {title}", ylabel="error, %", ylim=(0, 102))
                if attack == permute:
                    _plot_curve(panels[2], runs, _get_flip_count, title)
                    panels[2].set(title="Successful label flips", ylabel="test images")
            figure.savefig(output_directory / f"median-figure-{figure_number}.png")


def _plot_curve(
    axes: Axes,
    runs: Sequence[SimulationResult],
    measure: Callable[[EvaluationMetrics], float],
    label: str,
) -> None:
    """Plot the mean of `measure` over `runs`, with a band from the 10th to the 90th percentile."""
    if not runs:
        return
    rounds = [point.round for point in runs[0].curve]
    values = np.array([[measure(point) for point in run.curve] for run in runs])
    (line,) = axes.plot(rounds, values.mean(axis=0), label=label)
    low, high = np.percentile(values, [10, 90], axis=0)
    axes.fill_between(rounds, low, high, color=line.get_color(), alpha=0.25, linewidth=0)
    axes.set_xlabel("round")
    axes.legend()
