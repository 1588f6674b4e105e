"""The analysis worker's memory for each further client, with models that have many outputs."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fedwarden_common.errors import ConfigurationError, FedwardenError
from fedwarden_common.weights import load_weights, save_weights
from fedwarden_lab.bench.speed.coordinator_fixture import create_work_directory
from fedwarden_lab.bench.speed.resource_usage import read_peak_mib
from fedwarden_lab.bench.speed.results import SpeedTable
from fedwarden_server.admin.prepare_run import prepare_run
from fedwarden_server.analysis.supervisor import WorkerSupervisor
from fedwarden_server.engine.round_engine import RoundEngine
from fedwarden_server.settings.schema import Settings
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.rows import ClientRow

CLASS_COUNT, FEATURE_COUNT = 1000, 32
VOCABULARY_SIZE, SEQUENCE_LENGTH, EMBEDDING_WIDTH = 50_000, 8, 8
ROUND_COUNT = 2  # from the second on, analysis also reads each client's previous update
LEARNING_RATE = 0.1


def build_classifier() -> nn.Module:
    """Return a perceptron with CLASS_COUNT outputs."""
    return nn.Sequential(nn.Linear(FEATURE_COUNT, 64), nn.ReLU(), nn.Linear(64, CLASS_COUNT))


def build_language_model() -> nn.Module:
    """Return a bigram model with VOCABULARY_SIZE outputs at each position."""
    return nn.Sequential(
        nn.Embedding(VOCABULARY_SIZE, EMBEDDING_WIDTH), nn.Linear(EMBEDDING_WIDTH, VOCABULARY_SIZE)
    )


def _sample_vectors(count: int) -> tuple[Tensor, Tensor]:
    centres = torch.randn(CLASS_COUNT, FEATURE_COUNT, generator=torch.Generator().manual_seed(0))
    labels = torch.randperm(max(count, CLASS_COUNT))[:count] % CLASS_COUNT
    return centres[labels] + 0.5 * torch.randn(count, FEATURE_COUNT), labels


def _sample_tokens(count: int) -> tuple[Tensor, Tensor]:
    # Log-uniform, which approximates Zipf's law.
    tokens = (VOCABULARY_SIZE ** torch.rand(count, SEQUENCE_LENGTH + 1)).long() - 1
    return tokens[:, :-1], tokens[:, 1:]


class _Workload(NamedTuple):
    build_model: Callable[[], nn.Module]
    sample_examples: Callable[[int], tuple[Tensor, Tensor]]
    task: str
    validation_count: int
    batch_size: int


WORKLOADS = {
    "1,000 classes": _Workload(build_classifier, _sample_vectors, "classification", 4000, 256),
    "50,000 tokens": _Workload(build_language_model, _sample_tokens, "causal-lm", 256, 4),
}


def _create_run(root: Path, workload: _Workload) -> RunDirectory:
    inputs, targets = workload.sample_examples(workload.validation_count)
    np.savez(data := root / "validation.npz", x=inputs.numpy(), y=targets.numpy())
    model = f"{__file__}:{workload.build_model.__name__}"
    run = {"model": model, "rounds": ROUND_COUNT, "seed": 0}
    settings = Settings.model_validate({"run": run, "analysis": {"device": "cpu"}})
    prepare_run(root, settings, model, str(data), None, None, None, None, task_spec=workload.task)
    return RunDirectory(root)


def _run_round(engine: RoundEngine, workload: _Workload, names: Sequence[str]) -> None:
    """Each client takes one step of gradient descent on a batch of its own."""
    directory, model = engine.directory, workload.build_model()
    layout, path = directory.manifest.layout, directory.incoming / "update"
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    round_ = engine.open_round(names)
    assert round_
    for name in names:
        load_weights(model, layout, directory.get_model_path(round_.base))
        inputs, targets = workload.sample_examples(workload.batch_size)
        optimizer.zero_grad()
        torch.autograd.backward(cross_entropy(model(inputs).flatten(0, -2), targets.flatten()))
        optimizer.step()
        save_weights(model, layout.exchanged_tensors, path)
        engine.submit_update(name, round_.number, path, workload.batch_size)
    engine.close_round(round_.number)


def _measure_peak_mib(workload: _Workload, client_count: int) -> float:
    torch.manual_seed(0)
    with create_work_directory() as root, asyncio.Runner() as runner:
        directory = _create_run(root, workload)
        engine, supervisor = RoundEngine(directory, durable=False), WorkerSupervisor(directory)
        engine.fit_step = lambda job: runner.run(supervisor.fit_step(job))
        names = [f"c{index:04}" for index in range(client_count)]
        with closing(engine.journal):
            engine.journal.clients.put(*(ClientRow(name=name, key_id=name) for name in names))
            worker = runner.run(supervisor.start())
            try:
                for _ in range(ROUND_COUNT):
                    _run_round(engine, workload, names)
                    engine.run_pending_jobs(lambda job: runner.run(supervisor.run(job)))
                if worker.returncode is not None:
                    raise FedwardenError("the analysis worker failed, so its peak is unknown.")
                return read_peak_mib(worker.pid)
            finally:
                runner.run(supervisor.stop())


def measure_worker_memory(client_counts: Sequence[int]) -> SpeedTable:
    """Measure the worker's peak memory at the least and the greatest of `client_counts`."""
    low, high = min(client_counts), max(client_counts)
    if low == high:
        raise ConfigurationError("--part memory needs two different values of --clients.")
    torch.set_num_threads(1)
    table = SpeedTable(
        title="The analysis worker's peak memory, with default settings",
        header=["Model", *(f"MiB, {n:,} clients" for n in (low, high)), "MiB per further client"],
    )
    for name, workload in WORKLOADS.items():
        table.measurements[name] = peaks = {n: _measure_peak_mib(workload, n) for n in (low, high)}
        slope = (peaks[high] - peaks[low]) / (high - low)
        table.add_row(name, *(f"{peak:,.0f}" for peak in peaks.values()), f"{slope:.2f}")
    return table
