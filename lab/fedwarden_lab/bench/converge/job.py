"""The data, initial weights, seeds and training code that every system shares.

Flower's interpreter imports this too, so it must not import Fedwarden's gRPC modules.
"""

import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing import get_context
from multiprocessing.connection import wait
from pathlib import Path
from typing import Self

import numpy as np
import torch
from pydantic import BaseModel
from safetensors.torch import load_file, save_file

from fedwarden_common.data.batches import Batch, flatten_inputs, unflatten_inputs
from fedwarden_common.data.contract import DataContract
from fedwarden_common.data.dataset import BatchDataset, read_sample, wrap_batch
from fedwarden_common.evaluation import evaluate
from fedwarden_common.layout import Layout
from fedwarden_common.metrics import Metrics
from fedwarden_common.models.catalogue import build_model
from fedwarden_common.settings import TrainingSettings
from fedwarden_common.tasks.selection import resolve_task
from fedwarden_common.tensors import Array
from fedwarden_common.training import train
from fedwarden_common.weights import load_weights, open_checked_state

START_FILE = "start"
_CPU = torch.device("cpu")


class Job(BaseModel):
    """A prepared workload. `directory` holds its examples and initial weights."""

    directory: Path
    model: str
    contract: DataContract
    layout: Layout
    training: TrainingSettings
    metric: str
    round_count: int
    seed: int
    seeds: dict[str, list[int]]
    """Each client's training seed in each round."""

    @classmethod
    def read_file(cls, path: Path) -> Self:
        """Return the job whose `file_path` is `path`."""
        return cls.model_validate_json(path.read_bytes())

    @property
    def file_path(self) -> Path:
        """The job itself as JSON, for other processes."""
        return self.directory / "job.json"

    def get_path(self, name: str) -> Path:
        """Return the path of the tensor file `name`."""
        return self.directory / f"{name}.safetensors"

    def write_examples(self, name: str, examples: Batch) -> None:
        """Store `examples` as `name`: a client's name, "validation" or "test"."""
        save_file(flatten_inputs(examples[0]) | {"y": examples[1]}, self.get_path(name))

    def read_examples(self, name: str) -> Batch:
        """Return the examples that are stored as `name`."""
        tensors = load_file(self.get_path(name))
        return unflatten_inputs(tensors), tensors["y"]


class Learner:
    """The model of `job` with its initial weights, and all of its examples."""

    def __init__(self, job: Job) -> None:
        self.job, self.model = job, build_model(job.model, job.contract)
        load_weights(self.model, job.layout, job.get_path("initial"))
        self.datasets: dict[str, BatchDataset] = {
            name: wrap_batch(job.read_examples(name)) for name in (*job.seeds, "validation", "test")
        }
        self.task = resolve_task(job.contract, self.model, read_sample(self.datasets["test"]))
        with open_checked_state(self.model, job.layout) as state:
            self.weights: dict[str, Array] = {
                spec.name: state.tensors[spec.name].detach().numpy()
                for spec in job.layout.exchanged_tensors
            }
            """Views of the tensors that are transferred. Frozen ones are not."""

    def copy_weights(self) -> list[Array]:
        """Return copies of the transferred tensors."""
        return [array.copy() for array in self.weights.values()]

    def set_weights(self, arrays: Sequence[Array]) -> None:
        """Overwrite the transferred tensors with `arrays`."""
        for target, array in zip(self.weights.values(), arrays, strict=True):
            np.copyto(target, array)

    def train_round(self, client: str, round_number: int) -> int:
        """Train as `client` in round `round_number`, and return its number of examples."""
        dataset, seed = self.datasets[client], self.job.seeds[client][round_number - 1]
        train(self.model, dataset, self.job.training, seed=seed, device=_CPU, task=self.task)
        return len(dataset)

    def compute_metrics(self, split: str) -> Metrics:
        """Return the task's metrics on the examples `split`."""
        return evaluate(self.model, self.task, self.datasets[split], _CPU)

    def compute_test_score(self, arrays: Sequence[Array]) -> float:
        """Return the job's metric of the weights `arrays` on the test data; 0 if they diverged."""
        self.set_weights(arrays)
        return self.compute_metrics("test").get(self.job.metric, 0.0)


def fork_clients(job: Job, directory: Path, run_client: Callable[[Learner, str], None]) -> None:
    """Call `run_client` in a new process for each client of `job`. Exit if one fails.

    They start once `directory` has a START_FILE, so that this process can load while a server does.
    """
    learner, context = Learner(job), get_context("fork")
    learner.train_round(next(iter(job.seeds)), 1)  # so that round 1 imports nothing
    while not (directory / START_FILE).exists():
        time.sleep(0.05)
    processes = {}
    for name in job.seeds:
        process = context.Process(target=run_client, args=(learner, name), daemon=True)
        process.start()
        processes[process.sentinel] = process
    while processes:
        process = processes.pop(wait(processes)[0])  # type: ignore[arg-type]
        process.join()
        if process.exitcode:
            sys.exit(f"a client exited with status {process.exitcode}")
