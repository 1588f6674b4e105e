"""A task's loss on a batch or a dataset, with the checks that every caller needs."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from fedwarden_common.data.contract import format_shape
from fedwarden_common.data.dataset import read_batch, read_targets, split_indices
from fedwarden_common.errors import ModelError
from fedwarden_common.tasks.base import Task
from fedwarden_common.tasks.task_inference import format_targets


def promote_outputs(outputs: Tensor) -> Tensor:
    """Returns `outputs` in at least float32, in which losses and metrics are computed."""
    return outputs.to(torch.promote_types(outputs.dtype, torch.float32))


def compute_batch_losses(task: Task, outputs: Tensor, targets: Tensor) -> Tensor:
    """Returns the loss of each example, given `targets` from `task.prepare_targets`.

    Raises `ModelError` if `outputs` do not match `targets`.
    """
    try:
        losses = task.compute_losses(promote_outputs(outputs), targets.to(outputs.device))
    except (IndexError, RuntimeError, ValueError) as error:
        raise ModelError(
            f"The model's outputs of {format_shape(tuple(outputs.shape[1:]))} do not match the "
            f"{format_targets(targets)} in the {task.name} task: {error}. Give its last layer one "
            "output for each class, or for each number to predict."
        ) from error
    if losses.shape != (len(outputs),):
        raise ModelError(
            f"{type(task).__name__}.compute_losses returned shape {tuple(losses.shape)} for "
            f"{len(outputs)} examples. Return one loss for each, as with reduction='none'."
        )
    return losses


def disable_balancing(task: Task) -> Task:
    """Returns a copy of `task` whose loss does not compensate for class imbalance."""
    return type(task)(task.contract.model_copy(update={"balance_classes": False}))


def balance_task(task: Task, dataset: Dataset[Any]) -> Task:
    """Returns `task` adapted to the class frequencies of `dataset`, if its contract asks for it."""
    if not task.contract.balance_classes or task.class_counts is not None:
        return task
    targets = read_targets(dataset)
    if not targets.numel():  # a lazy dataset keeps no multi-label targets in memory
        chunks = split_indices(dataset, 256)
        targets = torch.cat([read_batch(dataset, indices)[1] for indices in chunks])
    return task.adapt_to_targets(targets)
