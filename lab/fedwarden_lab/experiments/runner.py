"""Runs simulations in parallel and caches each result on disk."""

import multiprocessing
import os
import shutil
import signal
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from functools import cache
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path

import torch
import xxhash
from pydantic import BaseModel

from fedwarden_common.errors import FedwardenError
from fedwarden_common.files import compute_file_digest, write_private_file
from fedwarden_common.locks import hold_lock
from fedwarden_lab.experiments.code_version import compute_code_version
from fedwarden_lab.experiments.console import show_progress
from fedwarden_lab.simulation.results import SimulationResult
from fedwarden_lab.simulation.scenario import Scenario
from fedwarden_lab.simulation.simulator import simulate

GPU_JOBS = 4  # keeps the GPU busy while other runs aggregate; each job uses GPU memory

type ResultLookup = Callable[[Scenario], SimulationResult | None]


class StoredResult(BaseModel):
    """The contents of a result file."""

    scenario: Scenario
    device: str
    outcome: SimulationResult


class ExperimentRunner:
    """Caches simulation results in `output_directory`, by scenario, input files and code version.

    `data_paths` maps dataset names to local paths. It is not part of the cache key, so an
    experiment can be resumed on another machine.
    """

    def __init__(self, output_directory: Path, data_paths: Mapping[str, str | None]) -> None:
        self.output_directory = output_directory
        self._data_paths = {name: path for name, path in data_paths.items() if path}
        self._compute_source_digest = cache(_compute_source_digest)

    def get_result_path(self, scenario: Scenario) -> Path:
        """Return the path of the result file for `scenario`."""
        sources = scenario.data, scenario.validation, scenario.model, scenario.task
        digests = (self._compute_source_digest(source) for source in sources if source)
        key = xxhash.xxh3_64_hexdigest(
            "".join([compute_code_version(), scenario.model_dump_json(), *digests]).encode()
        )
        return self.output_directory / "runs" / f"{'+'.join(scenario.detectors)}-{key}.json"

    def read_result(self, scenario: Scenario) -> StoredResult | None:
        """Return the stored result of `scenario`, or None."""
        file = self.get_result_path(scenario)
        return StoredResult.model_validate_json(file.read_bytes()) if file.exists() else None

    def query_results[T](
        self, experiment: Callable[[ResultLookup], T]
    ) -> tuple[T, list[StoredResult], list[Scenario]]:
        """Call `experiment` with the cache; return its value, the results used and the misses."""
        requested: dict[Path, tuple[Scenario, StoredResult | None]] = {}

        def get_result(scenario: Scenario) -> SimulationResult | None:
            if (file := self.get_result_path(scenario)) not in requested:
                requested[file] = scenario, self.read_result(scenario)
            result = requested[file][1]
            return result.outcome if result else None

        value = experiment(get_result)
        found = [result for _, result in requested.values() if result]
        return value, found, [scenario for scenario, result in requested.values() if not result]

    def run_missing(
        self, experiment: Callable[[ResultLookup], object], device: torch.device, jobs: int
    ) -> None:
        """Run the scenarios that `experiment` looks up on `device`, `jobs` at a time.

        Repeats until none is missing, since a lookup may depend on earlier results. Raises
        `FedwardenError` if the directory is locked or a worker is killed.
        """
        default_jobs = GPU_JOBS if device.type == "cuda" else os.process_cpu_count() or 1
        (self.output_directory / "runs").mkdir(parents=True, exist_ok=True)
        with hold_lock(
            self.output_directory / "lock", f"another command is writing to {self.output_directory}"
        ):
            while missing := self.query_results(experiment)[2]:
                try:
                    self._run_scenarios(missing, device, jobs or default_jobs)
                except BrokenProcessPool:
                    raise FedwardenError(
                        "A worker was killed, perhaps for lack of memory. Run this again with "
                        "fewer --jobs: it resumes where it stopped."
                    ) from None

    def _run_scenarios(self, scenarios: list[Scenario], device: torch.device, jobs: int) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
        round_counter = context.Value("q", 0)
        pool = ProcessPoolExecutor(
            min(jobs, len(scenarios)), context, _initialize_worker, (round_counter,)
        )
        with ExitStack() as stack:
            total = sum(scenario.rounds for scenario in scenarios)
            advance = stack.enter_context(show_progress(f"{len(scenarios)} runs, rounds", total))
            # After an error or SIGINT, `shutdown` would wait for the running simulations.
            stack.callback(pool.kill_workers)
            pending = {
                pool.submit(
                    _run_and_store, s, self._resolve_data_path(s), device, self.get_result_path(s)
                )
                for s in _sort_longest_first(scenarios)
            }
            reported_count = 0
            while pending:
                done, pending = wait(pending, timeout=0.5, return_when=FIRST_EXCEPTION)
                for future in done:
                    future.result()
                advance((round_count := round_counter.value) - reported_count)
                reported_count = round_count

    def _resolve_data_path(self, scenario: Scenario) -> Scenario:
        return scenario.replace(data=self._data_paths.get(scenario.data, scenario.data))


def _compute_source_digest(source: str) -> str:
    """Return the digests of the user's files that `source` names; empty for a built-in name."""
    path = Path(source.partition(".py:")[0] + ".py" if ".py:" in source else source)
    return "".join(compute_file_digest(f) for f in sorted([path, *path.rglob("*")]) if f.is_file())


def _sort_longest_first(scenarios: Iterable[Scenario]) -> list[Scenario]:
    return sorted(scenarios, key=lambda s: -s.rounds * s.clients * s.training.epochs)


_round_counter: Synchronized[int]


def _initialize_worker(round_counter: Synchronized[int]) -> None:
    global _round_counter
    _round_counter = round_counter
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _count_round() -> None:
    with _round_counter.get_lock():
        _round_counter.value += 1


def _run_and_store(
    scenario: Scenario, resolved: Scenario, device: torch.device, file: Path
) -> None:
    run_path = file.with_suffix("")
    outcome = simulate(
        resolved, device=device, output_directory=run_path, resume=True, on_round=_count_round
    )
    device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    result = StoredResult(scenario=scenario, device=device_name, outcome=outcome)
    write_private_file(file, result.model_dump_json().encode())
    shutil.rmtree(run_path)
