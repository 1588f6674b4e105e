"""Compares the time that each system takes to reach FedAvg's final test score."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from fedwarden_common.files import compute_file_digest
from fedwarden_common.metrics import format_metric, format_metric_value
from fedwarden_common.tensors import TensorFile
from fedwarden_lab.bench.converge.job import Job, Learner
from fedwarden_lab.bench.converge.systems import (
    RunTrace,
    run_fedwarden,
    run_flower,
    simulate_fedadam,
)
from fedwarden_lab.bench.speed.results import SpeedTable

FEDADAM_ETAS = (0.003, 0.01, 0.03, 0.1, 0.3)
FEDAVG, FEDADAM, FEDWARDEN = "Flower FedAvg", "Flower FedAdam", "Fedwarden"


class Link(NamedTuple):
    """Each client's link. `max_time_ratio` is Fedwarden's target, relative to FedAvg's time."""

    label: str
    bits_per_second: float | None
    max_time_ratio: float


LINKS = {"loopback": Link("loopback", None, 0.5), "slow": Link("20 Mbit/s", 20e6, 0.2)}


class RunResult(BaseModel):
    """One timed run. Only the rounds up to the target, and the last one, are scored."""

    seconds: list[float]
    """From the start of round 1 until each round's model was evaluated."""
    scores: list[float]
    final_score: float
    target_round: int | None
    """The first round that reached the target score."""

    @property
    def target_seconds(self) -> float | None:
        """The time until the target score, or None if the run never reached it."""
        return self.seconds[self.target_round - 1] if self.target_round else None


@dataclass
class WorkloadResult:
    """The runs of one workload, by link and system."""

    round_count: int
    metric: str
    target: float
    fedadam_scores: dict[float, list[float]]
    fedadam_eta: float
    runs: dict[str, dict[str, RunResult]]


class _Scorer:
    """Scores model files on the test data of `job`. Flower's are the same on every link."""

    def __init__(self, job: Job) -> None:
        self._learner, self._scores = Learner(job), dict[str, float]()

    def score_model(self, path: Path) -> float:
        if (digest := compute_file_digest(path)) not in self._scores:
            arrays = list(map(TensorFile(path).read_tensor, self._learner.weights))
            self._scores[digest] = self._learner.compute_test_score(arrays)
        return self._scores[digest]

    def score_run(self, trace: RunTrace, target: float) -> RunResult:
        scores = []
        for path in trace.models:
            scores.append(self.score_model(path))
            if scores[-1] >= target:
                break
        return RunResult(
            seconds=trace.seconds,
            scores=scores,
            final_score=self.score_model(trace.models[-1]),
            target_round=len(scores) if scores[-1] >= target else None,
        )


def compare_systems(
    job: Job, link_names: Iterable[str], flower_python: Path, advance: Callable[[], object]
) -> WorkloadResult:
    """Run `job` with every system on each of `link_names`. `advance` follows each link."""
    first_link, *other_links = link_names
    scorer, rate = _Scorer(job), LINKS[first_link].bits_per_second
    fedavg = run_flower(flower_python, job, rate, job.round_count, None)
    target = scorer.score_model(fedavg.models[-1])
    curves = simulate_fedadam(flower_python, job, FEDADAM_ETAS, target)
    best_eta = max(curves, key=lambda eta: max(curves[eta]))  # the curves end at the target

    def run_system(system: str, link_name: str, round_count: int) -> RunResult:
        rate, eta = LINKS[link_name].bits_per_second, best_eta if system == FEDADAM else None
        if system == FEDWARDEN:
            return scorer.score_run(run_fedwarden(job, rate, round_count), target)
        return scorer.score_run(run_flower(flower_python, job, rate, round_count, eta), target)

    first_runs = {
        FEDAVG: scorer.score_run(fedavg, target),
        FEDADAM: run_system(FEDADAM, first_link, len(curves[best_eta])),
        FEDWARDEN: run_system(FEDWARDEN, first_link, job.round_count),
    }
    runs = {first_link: first_runs}
    advance()
    for link_name in other_links:
        runs[link_name] = {}
        for system, first_run in first_runs.items():
            # Rounds past the target only cost time, but the compact encoding may need a few more.
            round_count = min(job.round_count, len(first_run.scores) + 2 * (system == FEDWARDEN))
            run = run_system(system, link_name, round_count)
            if system == FEDWARDEN and not run.target_round and round_count < job.round_count:
                run = run_system(system, link_name, job.round_count)
            runs[link_name][system] = run
        advance()
    return WorkloadResult(job.round_count, job.metric, target, curves, best_eta, runs)


def tabulate_result(title: str, result: WorkloadResult) -> SpeedTable:
    """Return the table of `result` for the workload `title`."""
    table = SpeedTable(
        title=f"Time to FedAvg's final score: {title}",
        header=["Link", "System", "Rounds", "Seconds a round", "Seconds", "Time / FedAvg's", "Met"],
        measurements=vars(result),
    )
    for link_name, runs in result.runs.items():
        link = LINKS[link_name]
        for system, run in runs.items():
            max_ratio = link.max_time_ratio if system == FEDWARDEN else None
            table.add_row(link.label, system, *_format_run(run, runs[FEDAVG], max_ratio))
    final_score = next(iter(result.runs.values()))[FEDWARDEN].final_score
    table.notes.append(
        f"After round {result.round_count}, FedAvg has "
        f"{format_metric(result.metric, result.target)}, and Fedwarden "
        f"{format_metric_value(result.metric, final_score)}. "
        f"FedAdam's best `eta` is {result.fedadam_eta:g}."
    )
    return table


def _format_run(run: RunResult, fedavg: RunResult, max_ratio: float | None) -> list[str]:
    """Return the cells for `run`, with the verdict on `max_ratio` if that is given."""
    seconds, fedavg_seconds = run.target_seconds, fedavg.target_seconds
    ratio = seconds / fedavg_seconds if seconds and fedavg_seconds else None
    round_count = run.target_round or len(run.seconds)
    cells = [
        str(round_count) if seconds else f"over {round_count}",
        f"{run.seconds[round_count - 1] / round_count:.3f}",
        f"{seconds:.1f}" if seconds else f"over {run.seconds[-1]:.1f}",
        f"{ratio:.2f}" if ratio else "-",
    ]
    if max_ratio is None:
        return [*cells, ""]
    verdict = "yes" if ratio and ratio <= max_ratio else "no"
    return [*cells, f"{verdict} (target {max_ratio:g})"]
