"""Infers the built-in task from a batch's targets and the model's outputs for it."""

from torch import Tensor

from fedwarden_common.data.batches import Batch
from fedwarden_common.data.contract import DataContract, TaskName, format_shape
from fedwarden_common.errors import ModelError
from fedwarden_common.tasks.causal_lm import get_token_ids, repeats_tokens


def infer_task_name(contract: DataContract, batch: Batch, outputs: Tensor) -> TaskName:
    """Returns the task that `contract`, the targets of `batch` and its `outputs` imply.

    Raises `ModelError` if they fit no task, or more than one.
    """
    inputs, targets = batch
    if contract.outputs:
        return "regression"
    if contract.has_class_targets:
        return "binary" if len(contract.classes or ()) == 2 else "classification"
    if targets.ndim == 1:
        if targets.is_floating_point():
            return "regression"
        return "binary" if outputs[0].numel() == 1 else "classification"

    token_ids = get_token_ids(inputs)
    is_binary = bool(((targets == 0) | (targets == 1)).all())
    if outputs.ndim == 3 and outputs.shape[:2] == token_ids.shape:
        is_shifted = repeats_tokens(targets[:, :-1], token_ids[:, 1:])
        if not targets.numel() or is_shifted or repeats_tokens(targets, token_ids):
            return "causal-lm"
    if targets.numel() and (is_binary or not targets.is_floating_point()):
        if outputs.ndim == 3 and outputs.shape[:2] == targets.shape:
            return "classification"
        if outputs.ndim > 2 and outputs.shape[-1] == targets.shape[-1]:
            return "segmentation"
        if outputs.shape == targets.shape and is_binary:
            return "multilabel"
    elif targets.numel() == outputs.numel():
        return "regression"
    raise ModelError(
        f"Cannot infer the task from {format_targets(targets)} and outputs of "
        f"{format_shape(tuple(outputs.shape[1:]))}. Check the model's last layer, or name the "
        "task with `init --task`."
    )


def format_targets(targets: Tensor) -> str:
    """Returns the dtype and shape of one of `targets`, for an error message."""
    if not targets.numel():
        return "examples without targets"
    dtype = str(targets.dtype).removeprefix("torch.")
    return f"{dtype} targets of {format_shape(tuple(targets.shape[1:]))}"
