"""Batches whose inputs are a tensor, a tuple of tensors or a dict of tensors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fedwarden_common.errors import DataError

type Inputs = Tensor | tuple[Tensor, ...] | dict[str, Tensor]
type Batch = tuple[Inputs, Tensor]
type Collate = Callable[[Sequence[Any]], Batch]

IGNORE_INDEX = -100
"""The target of a position that no loss or metric counts, as in torch and Hugging Face."""
TARGET_KEYS = ("labels", "label", "targets", "target", "y")


def map_tensors(function: Callable[[Tensor], Tensor], inputs: Inputs) -> Inputs:
    """Returns `inputs` in the same structure, with `function` applied to each tensor."""
    if isinstance(inputs, dict):
        return {name: function(tensor) for name, tensor in inputs.items()}
    return tuple(map(function, inputs)) if isinstance(inputs, tuple) else function(inputs)


def list_tensors(inputs: Inputs) -> list[Tensor]:
    """Returns the tensors of `inputs` in order."""
    if isinstance(inputs, dict):
        return list(inputs.values())
    return list(inputs) if isinstance(inputs, tuple) else [inputs]


def count_rows(inputs: Inputs) -> int:
    """Returns the number of examples in `inputs`."""
    return len(list_tensors(inputs)[0])


def select_rows(inputs: Inputs, rows: Tensor | slice | int) -> Inputs:
    """Returns the examples of `inputs` at `rows`."""
    return map_tensors(lambda tensor: tensor[rows], inputs)


def flatten_inputs(inputs: Inputs) -> dict[str, Tensor]:
    """Returns `inputs` as named tensors for a safetensors file. `unflatten_inputs` reverses it."""
    if isinstance(inputs, dict):
        return {f"x.{name}": tensor.contiguous() for name, tensor in inputs.items()}
    if isinstance(inputs, tuple):
        return {f"x:{index}": tensor.contiguous() for index, tensor in enumerate(inputs)}
    return {"x": inputs.contiguous()}


def unflatten_inputs(tensors: Mapping[str, Tensor]) -> Inputs:
    """Returns the inputs among `tensors`, which `flatten_inputs` named."""
    if "x" in tensors:
        return tensors["x"]
    if count := sum(name.startswith("x:") for name in tensors):
        return tuple(tensors[f"x:{index}"] for index in range(count))
    return {name[2:]: tensors[name] for name in sorted(tensors) if name.startswith("x.")}


def collate_items(items: Sequence[Any]) -> Batch:
    """Stacks a data set's `items` into a batch, padding sequences at the end to one length.

    An item is `(inputs, target)`, or a dict whose target is under one of `TARGET_KEYS`. The inputs
    are an array, or a tuple or dict of arrays; text values of a dict are dropped. Items without a
    target give a target tensor with no columns. Raises `DataError` for any other item.
    """
    inputs, targets = zip(*map(_split_item, items), strict=True)
    first = inputs[0]
    batch: Inputs
    if isinstance(first, Mapping):
        names = [name for name, value in first.items() if not isinstance(value, str | None)]
        batch = {name: _stack([item[name] for item in inputs], 0) for name in names}
        if "input_ids" in batch and "attention_mask" not in batch:
            masks = [torch.ones(len(item["input_ids"]), dtype=torch.int64) for item in inputs]
            batch["attention_mask"] = _stack(masks, 0)
    elif isinstance(first, tuple):
        batch = tuple(_stack(column, 0) for column in zip(*inputs, strict=True))
    else:
        batch = _stack(inputs, 0)
    if targets[0] is None:
        return batch, torch.empty(len(items), 0)
    return batch, _stack(targets, IGNORE_INDEX)


def _split_item(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        key = next((key for key in TARGET_KEYS if key in item), None)
        return {name: value for name, value in item.items() if name != key}, item.get(key)
    if isinstance(item, tuple | list) and len(item) == 2:
        return item[0], item[1]
    return (item[0] if isinstance(item, tuple) and len(item) == 1 else item), None


def _stack(values: Sequence[Any], padding_value: int) -> Tensor:
    try:
        tensors = [v if isinstance(v, Tensor) else torch.tensor(np.asarray(v)) for v in values]
        if len({tensor.shape for tensor in tensors}) == 1:
            stacked = torch.stack(tensors)
        else:
            stacked = pad_sequence(tensors, batch_first=True, padding_value=padding_value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(
            f"Cannot collate examples such as {values[0]!r:.60}: {error}. Return numeric arrays "
            "that differ only in their first dimension, or override `Task.collate`."
        ) from error
    return stacked.float() if stacked.dtype == torch.float64 else stacked
