"""The workloads, and their preparation as a `Job`.

Their sizes and training settings are ordinary ones, and each round count is where FedAvg's test
score levels off. All were fixed before Fedwarden first ran on them: do not tune them on the result.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from fedwarden_common.data.batches import Batch, select_rows
from fedwarden_common.data.contract import DataContract
from fedwarden_common.data.idx import find_image_files
from fedwarden_common.data.loading import describe, load, to_tensors
from fedwarden_common.errors import DataError
from fedwarden_common.models.catalogue import build_model
from fedwarden_common.settings import TrainingSettings
from fedwarden_common.tasks.selection import configure_task
from fedwarden_common.weights import get_layout, save_weights
from fedwarden_lab.bench.converge import text_model
from fedwarden_lab.bench.converge.job import Job
from fedwarden_lab.bench.tasks.datasets import DataDirectories, write_customer_types
from fedwarden_lab.data.examples import create_rng
from fedwarden_lab.data.partitioning import partition_rows
from fedwarden_server.engine.scheduling import derive_training_seed

SPLIT = "dirichlet:0.5"


@dataclass(frozen=True)
class SourceDirectories(DataDirectories):
    """The directories of the public data sets."""

    wordnet: Path


@dataclass(frozen=True)
class Workload:
    """A data set, a model and the local training of each round."""

    title: str
    read_data: Callable[[SourceDirectories, Path], tuple[DataContract, Batch]]
    """Returns all examples. Its second argument is a directory for temporary files."""
    model: str
    training: TrainingSettings
    round_count: int
    client_count: int
    train_count: int
    """Of all clients together."""
    validation_count: int
    test_count: int


def _read_customers(sources: SourceDirectories, directory: Path) -> tuple[DataContract, Batch]:
    write_customer_types(path := directory / "customers.csv", sources)
    contract = describe(str(path), label="target")
    return contract, to_tensors(load(str(path), contract))


def _read_fashion(sources: SourceDirectories, _directory: Path) -> tuple[DataContract, Batch]:
    if not find_image_files(sources.fashion_mnist):
        raise DataError(
            f"{sources.fashion_mnist} has no IDX files. Install the Debian package "
            "dataset-fashion-mnist, or pass their directory as --fashion-mnist."
        )
    contract = describe(str(sources.fashion_mnist))
    return contract, to_tensors(load(str(sources.fashion_mnist), contract))


def _read_definitions(sources: SourceDirectories, _directory: Path) -> tuple[DataContract, Batch]:
    contract = DataContract(format=2, classes=tuple(text_model.SUBJECTS.values()))
    return contract, text_model.read_definitions(sources.wordnet)


WORKLOADS = {
    "table": Workload(
        "an insurer's customer table, 10 clients",
        _read_customers,
        "mlp",
        TrainingSettings(epochs=5),
        round_count=40,
        client_count=10,
        train_count=6000,
        validation_count=1000,
        test_count=2800,
    ),
    "cnn": Workload(
        "a CNN on Fashion-MNIST, 10 clients",
        _read_fashion,
        "small-cnn",
        TrainingSettings(),
        round_count=40,
        client_count=10,
        train_count=10_000,
        validation_count=1000,
        test_count=4000,
    ),
    "lora": Workload(
        "LoRA on MiniLM, 4 clients",
        _read_definitions,
        f"{text_model.__file__}:build_model",
        TrainingSettings(optimizer="adam", learning_rate=0.003, batch_size=8),
        round_count=14,
        client_count=4,
        train_count=192,
        validation_count=128,
        test_count=300,
    ),
}


def prepare_job(workload: Workload, sources: SourceDirectories, directory: Path, seed: int) -> Job:
    """Write the examples and initial weights of `workload` for `seed` to `directory`.

    Raises `DataError` if its data set is not in `sources`.
    """
    contract, (inputs, targets) = workload.read_data(sources, directory)
    ends = np.cumsum([workload.validation_count, workload.test_count, workload.train_count])
    order = create_rng(seed, "converge").permutation(len(targets))
    validation, test, train, _ = np.split(order, ends)
    shards = partition_rows(targets.numpy()[train], workload.client_count, SPLIT, 1, seed)
    client_rows = {f"c{index:04}": train[shard] for index, shard in enumerate(shards)}
    examples = {
        name: (select_rows(inputs, torch.from_numpy(rows)), targets[rows])
        for name, rows in {"validation": validation, "test": test, **client_rows}.items()
    }
    torch.manual_seed(seed)
    model = build_model(workload.model, contract)
    task = configure_task(contract, model, examples["validation"])
    assert task, "validation data determines the task"
    rounds = range(1, workload.round_count + 1)
    job = Job(
        directory=directory,
        model=workload.model,
        contract=task.contract,
        layout=get_layout(model),
        training=workload.training,
        metric=task.choose_primary_metric(examples["validation"][1]),
        round_count=workload.round_count,
        seed=seed,
        seeds={name: [derive_training_seed(seed, n, name) for n in rounds] for name in client_rows},
    )
    job.file_path.write_text(job.model_dump_json())
    save_weights(model, job.layout.exchanged_tensors, job.get_path("initial"))
    for name, batch in examples.items():
        job.write_examples(name, batch)
    return job
