"""The built-in client, which trains the run's model with the coordinator's training settings."""

import time
from pathlib import Path
from typing import Protocol

import torch

from fedwarden_client.evaluation import EvaluateFunction
from fedwarden_client.federation import Federation
from fedwarden_client.private_trainer import train_within_budget
from fedwarden_common.data.contract import DataContract, Split
from fedwarden_common.data.dataset import BatchDataset, read_sample, wrap_batch
from fedwarden_common.data.loading import has_test_split, load
from fedwarden_common.errors import ConfigurationError, DataError, ModelError
from fedwarden_common.evaluation import evaluate
from fedwarden_common.layout import Layout
from fedwarden_common.log import log
from fedwarden_common.models.catalogue import build_model, is_builtin
from fedwarden_common.tasks.base import Task
from fedwarden_common.tasks.losses import balance_task
from fedwarden_common.tasks.selection import create_task, resolve_task
from fedwarden_common.training import select_device, train
from fedwarden_common.weights import check_layout


class RunSpec(Protocol):
    """A run as the coordinator describes it."""

    builtin_model: str | None
    contract: DataContract
    layout: Layout


def select_run_code(
    run: RunSpec, model_spec: str | None, task_spec: str | None
) -> tuple[str | None, str | None]:
    """Returns `model_spec` and `task_spec`, each replaced by None if `run` has a built-in one."""
    return (
        None if is_builtin(run.builtin_model or "") else model_spec,
        task_spec if run.contract.custom_task or not run.contract.task else None,
    )


def build_run_model(run: RunSpec, model_spec: str | None) -> torch.nn.Module:
    """Builds `model_spec`, or else the built-in model of `run`.

    Raises `ModelError` if there is neither, or if the model does not match the layout of `run`.
    """
    # A name from the coordinator may select a built-in model, but never a file to execute.
    builtin_spec = run.builtin_model if is_builtin(run.builtin_model or "") else None
    if not (spec := model_spec or builtin_spec):
        raise ModelError(
            "this run's model is not a built-in one, and the coordinator never sends code. Get the "
            "model's file from the operator, and pass --model file.py:function."
        )
    model = build_model(spec, run.contract)
    check_layout(model, run.layout)
    return model


def load_run_data(
    contract: DataContract,
    model: torch.nn.Module | None,
    data_spec: str,
    task_spec: str | None,
    split: Split = "train",
) -> tuple[BatchDataset, Task | None]:
    """Returns the `split` of `data_spec` and the run's task, checked against any `model`.

    `task_spec` is the local `file.py:Name` of a custom task.
    """
    task = create_task(contract, task_spec)
    data = load(data_spec, contract, split, collate=task.custom_collate if task else None)
    return data, task if model is None else resolve_task(contract, model, read_sample(data), task)


def check_held_out(data_spec: str | None, eval_data_spec: str) -> None:
    """Raises `DataError` if `eval_data_spec` is `data_spec`, and that has no test split."""
    is_same = data_spec and Path(data_spec).resolve() == Path(eval_data_spec).resolve()
    if is_same and not has_test_split(eval_data_spec):
        raise DataError(
            f"--eval-data and --data are both {data_spec}, which has no test split, so the "
            "model would be scored on its training examples. Pass held-out data."
        )


def _create_evaluate_function(
    contract: DataContract,
    model: torch.nn.Module,
    data_spec: str,
    task_spec: str | None,
    device: torch.device,
) -> EvaluateFunction[torch.nn.Module]:
    data, task = load_run_data(contract, model, data_spec, task_spec, "test")
    assert task, "a task is resolved whenever a model is given"
    balanced_task = balance_task(task, data)
    # Finds a faulty task now, while no round is waiting.
    evaluate(model, balanced_task, wrap_batch(read_sample(data)), device)
    return lambda verified_model: (len(data), evaluate(verified_model, balanced_task, data, device))


def train_until_done(
    federation: Federation,
    model_spec: str | None,
    data_spec: str,
    eval_data_spec: str | None,
    task_spec: str | None,
    device_name: str,
    workers: int,
) -> None:
    """Trains `model_spec` on `data_spec` in each round of `federation`, until the run finishes.

    The other parameters are the options of `fedwarden train`. `ModelError` and `DataError`
    are raised before the first round, so that a mismatch is never mistaken for poisoning.
    """
    is_private = federation.privacy_ledger.has_budget
    if is_private and eval_data_spec:
        raise ConfigurationError(
            "--eval-data reports exact metrics, which this site's differential privacy budget does "
            "not cover. Remove it, and score final-model.safetensors locally."
        )
    device = select_device(device_name)
    model = build_run_model(federation, model_spec)
    data, task = load_run_data(federation.contract, model, data_spec, task_spec)
    assert task, "a task is resolved whenever a model is given"
    evaluate_function = None
    if eval_data_spec:
        check_held_out(data_spec, eval_data_spec)
        evaluate_function = _create_evaluate_function(
            federation.contract, model, eval_data_spec, task_spec, device
        )
    thread_count = torch.get_num_threads()
    message = f"{federation.name} trains on {len(data):,} examples"
    message += f" ({device}, {thread_count} thread(s))"
    log("info", "client.ready", message, examples=len(data), threads=thread_count)
    if is_private:
        train_within_budget(federation, model.to(device), data, task)
        return
    task = balance_task(task, data)
    for round_ in federation.rounds(model, evaluate_function, use_initial_local_tensors=True):
        started_at = time.monotonic()
        loss = train(
            model,
            data,
            round_.settings,
            seed=round_.seed,
            device=device,
            workers=workers,
            task=task,
            local_names=federation.layout.local_names,
        )
        if round_.submit(samples=len(data), metrics={"loss": loss}).accepted:
            log(
                "info",
                "round.sent",
                f"round {round_.number} of {round_.total}: loss {loss:.3f}, "
                f"{federation.standing} ({time.monotonic() - started_at:.1f} s)",
                round=round_.number,
            )
