"""The timed jobs. Each function yields labels and wall seconds, for a `scale` of 1 or 10."""

import os
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from statistics import median
from threading import Thread

import numpy as np
import torch
from torch import nn

from fedwarden_client import connect
from fedwarden_client.flower.process import start_app
from fedwarden_common import tasks
from fedwarden_common.data.contract import DataContract
from fedwarden_common.data.dataset import wrap_batch
from fedwarden_common.errors import FedwardenError
from fedwarden_common.evaluation import evaluate
from fedwarden_common.tensors import Array
from fedwarden_lab.bench.speed.coordinator_fixture import (
    create_benchmark_run,
    create_work_directory,
    create_workload,
    serve_run,
)
from fedwarden_lab.bench.speed.resource_usage import (
    WARM_UP_ROUNDS,
    build_module_command,
    measure_rounds,
    wait_for_event,
)
from fedwarden_lab.bench.speed.results import SpeedTable
from fedwarden_lab.bench.speed.rounds import NO_DETECTOR

type Timings = Iterator[tuple[str, float]]

SCALES = (1, 10)
MODELS = {1: "median-cnn", 10: "resnet18"}
ROUND_COUNT = 8  # run.keep_updates, so that a backup has its full size
_MODEL_SIZES = "a model of 4.8 and 45 MB"


def _time_call(function: Callable[[], object], repeats: int = 1) -> float:
    seconds = []
    for _ in range(repeats):
        started_at = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - started_at)
    return median(seconds)


def _time_command(directory: Path, arguments: str) -> float:
    """Return the time of `fedwarden arguments` in `directory`, with the interpreter's start."""
    command = list(map(str, build_module_command("fedwarden_common", *arguments.split())))
    environment = {name: value for name, value in os.environ.items() if name != "FEDWARDEN_DIR"}

    def run_command() -> None:
        result = subprocess.run(
            command, cwd=directory, env=environment, capture_output=True, text=True
        )
        if result.returncode:
            raise FedwardenError(f"`fedwarden {arguments}` failed: {result.stderr.strip()}")

    return _time_call(run_command)


def _time_rounds(directory: Path, model: str, client_count: int, *, evaluates: bool) -> float:
    """Finish a run in `directory`/run with clients that do not train; return a round's time."""

    def report_metrics(_arrays: object) -> tuple[int, Mapping[str, float]]:
        return 100, {"accuracy": 0.9, "loss": 0.3}

    def run_client(client_directory: Path) -> None:
        arrays: dict[str, Array] = {}
        with connect(client_directory) as federation:
            for round_ in federation.rounds(arrays, report_metrics if evaluates else None):
                next(iter(arrays.values()))[...] += 1e-4  # so that each round has a new model
                round_.submit(samples=100)

    workload = create_workload(model, validation=False)
    run = create_benchmark_run(
        directory, model, workload, client_count, defence=NO_DETECTOR, run={"rounds": ROUND_COUNT}
    )
    with serve_run(run) as (coordinator, clients):
        # Daemons, because a client retries forever if the coordinator fails.
        threads = [Thread(target=run_client, args=[c], daemon=True) for c in clients.iterdir()]
        for thread in threads:
            thread.start()
        usage = measure_rounds(coordinator, ROUND_COUNT - WARM_UP_ROUNDS - 1)
        wait_for_event(coordinator, "run.finished")
        for thread in threads:
            thread.join()
    return usage.wall_seconds


def time_run_commands(directory: Path, scale: int) -> Timings:
    """Time the commands that create, export and back up a run, in `directory`."""
    time_command, model = partial(_time_command, directory), MODELS[scale]
    seconds = time_command(f"init -d new --model {model} --validation mnist-sample")
    yield f"`init`, {_MODEL_SIZES}", seconds
    names = " ".join(f"c{index}" for index in range(100 * scale))
    yield "`invite`, 100 and 1,000 names", time_command(f"invite -d new {names}")
    _time_rounds(directory, model, 3, evaluates=False)
    yield f"`export`, {_MODEL_SIZES}", time_command("export -d run model.safetensors")
    size = f"{ROUND_COUNT} rounds of 3 clients with {_MODEL_SIZES}"
    yield f"`backup`, {size}", time_command("backup -d run backup.zip")
    yield "`restore`, the same", time_command("restore -d restored backup.zip")


def time_prediction(directory: Path, scale: int) -> Timings:
    """Time `predict` on a table and on images, in `directory`."""
    time_command, rng = partial(_time_command, directory), np.random.default_rng(0)
    header = ",".join(f"x{index}" for index in range(20)) + ",target\n"
    rows = "".join(
        ",".join([*(f"{value:.4f}" for value in values), "ab"[values[0] > 0]]) + "\n"
        for values in rng.normal(size=(1000, 20)).tolist()
    )
    (directory / "validation.csv").write_text(header + rows)
    (directory / "rows.csv").write_text(header + rows * 100 * scale)
    np.savez(
        directory / "images.npz", x=rng.integers(256, size=(10_000 * scale, 28, 28), dtype="u1")
    )
    for data, options, size in [
        ("rows.csv", "mlp --validation validation.csv --label target", "100,000 and 1M CSV rows"),
        ("images.npz", "small-cnn --validation mnist-sample", "10,000 and 100,000 images"),
    ]:
        time_command(f"init -d run-{data} --model {options}")
        time_command(f"export -d run-{data} --round 0 {data}.safetensors")
        seconds = time_command(f"predict {data}.safetensors --data {data} --output output.csv")
        yield f"`predict`, {size}", seconds


def time_validation(_directory: Path, scale: int) -> Timings:
    """Time each task's loss and metrics, with models of one layer."""
    torch.manual_seed(0)
    rows, images = torch.randn(10_000 * scale, 20), torch.randn(100 * scale, 1, 64, 64)
    tokens, masks = torch.randint(5000, (100 * scale, 64)), (images[:, 0].abs() * 2).long() % 4
    classes, row_counts = torch.randint(10, (len(rows),)), "10,000 and 100,000 rows"
    cases = [
        (tasks.BinaryTask, nn.Linear(20, 2), (rows, classes % 2), row_counts),
        (tasks.ClassificationTask, nn.Linear(20, 10), (rows, classes), f"{row_counts}, 10 classes"),
        (tasks.MultilabelTask, nn.Linear(20, 20), (rows, rows > 1), f"{row_counts}, 20 labels"),
        (tasks.RegressionTask, nn.Linear(20, 1), (rows, rows[:, :1]), row_counts),
        (tasks.SegmentationTask, nn.Conv2d(1, 4, 1), (images, masks), "100 and 1,000 64x64 masks"),
        (
            tasks.CausalLanguageModelTask,
            nn.Embedding(5000, 5000),
            (tokens, tokens),
            "6,400 and 64,000 tokens, a vocabulary of 5,000",
        ),
    ]
    for task_class, model, batch, size in cases:
        task, dataset = task_class(DataContract()), wrap_batch(batch)
        seconds = _time_call(partial(evaluate, model, task, dataset, torch.device("cpu")), 3)
        yield f"Validation, `{task.name}`, {size}", seconds


def time_site_evaluation(directory: Path, scale: int) -> Timings:
    """Time rounds of `small-cnn` without and with reports, whose metrics cost the sites nothing."""
    for evaluates, label in [
        (False, "A round without training, 10 and 100 clients"),
        (True, "The same with federated evaluation"),
    ]:
        (run_directory := directory / str(evaluates)).mkdir()
        yield label, _time_rounds(run_directory, "small-cnn", 10 * scale, evaluates=evaluates)


def time_flower_adapter(flower_python: Path, _directory: Path, scale: int) -> Timings:
    """Time the transfer of a model to an app in `flower_python` and back."""
    state = create_workload(MODELS[scale], validation=False).network.state_dict()
    arrays = {name: tensor.numpy() for name, tensor in state.items()}
    request = {"type": "train", "round": 1, "node_id": 1, "config": {}}
    spec = f"{Path(__file__).with_name('flower_app.py')}:EchoClient"
    with start_app(spec, str(flower_python), None) as app:
        seconds = _time_call(partial(app.call_app, request, arrays), 5)
    yield f"The Flower adapter, each call, {_MODEL_SIZES}", seconds


def tabulate_timings(
    parts: Mapping[str, Callable[[Path, int], Timings]], advance: Callable[[], object]
) -> SpeedTable:
    """Run each of `parts` at both scales. `advance` is called after each run."""
    table = SpeedTable(
        title="Commands and other jobs, in wall seconds",
        header=["Job", "Usual", "Ten times", "Ratio"],
    )
    for time_part in parts.values():
        for scale in SCALES:
            with create_work_directory() as directory:
                for label, seconds in time_part(directory, scale):
                    table.measurements.setdefault(label, []).append(seconds)
            advance()
    for label, (usual, large) in table.measurements.items():
        table.add_row(label, f"{usual:.3g}", f"{large:.3g}", f"{large / usual:.1f}x")
    return table
