"""Datasets that return whole batches, which is many times faster than item by item."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset, Subset, TensorDataset, default_collate

from fedwarden_common.data.batches import Batch, Inputs, select_rows

type Array = NDArray[Any]


class BatchDataset(Dataset[Batch]):
    """In-memory `targets`, and a function `fetch` that returns the inputs at given indices."""

    def __init__(self, fetch: Callable[[Array], Inputs], targets: Tensor, *, is_lazy: bool = False):
        self.fetch = fetch
        self.targets = targets
        self.is_lazy = is_lazy
        """Whether `fetch` decodes files, so that worker processes speed it up."""

    def read_batch(self, indices: Tensor) -> Batch:
        """Returns the inputs and targets at `indices`."""
        return self.fetch(indices.numpy()), self.targets[indices]

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> Batch:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[Batch]:
        inputs, targets = self.read_batch(torch.as_tensor(indices))
        return [(select_rows(inputs, row), target) for row, target in enumerate(targets)]


def wrap_batch(batch: Batch) -> BatchDataset:
    """Returns the examples of `batch` as a dataset."""
    inputs, targets = batch
    return BatchDataset(lambda indices: select_rows(inputs, torch.from_numpy(indices)), targets)


def read_sample(dataset: Dataset[Any], count: int = 8) -> Batch:
    """Returns the first `count` examples of `dataset`, for a trial of the model."""
    return read_batch(dataset, torch.arange(min(count, get_length(dataset))))


def get_length(dataset: Dataset[Any]) -> int:
    """Returns the number of examples in `dataset`."""
    return len(dataset)  # type: ignore[arg-type]


def split_indices(dataset: Dataset[Any], batch_size: int) -> tuple[Tensor, ...]:
    """Returns the indices of `dataset` in order, in batches of at most `batch_size`."""
    return torch.split(torch.arange(get_length(dataset)), batch_size)


def read_batch(dataset: Dataset[Any], indices: Tensor) -> Batch:
    """Returns the inputs and targets at `indices`, by the fastest path that `dataset` supports."""
    if type(dataset) is Subset:
        return read_batch(dataset.dataset, _to_parent_indices(dataset, indices))
    if isinstance(dataset, BatchDataset):
        return dataset.read_batch(indices)
    if type(dataset) is TensorDataset:  # a subclass may transform its items
        x, y = dataset.tensors[:2]
        return x.index_select(0, indices.to(x.device)), y[indices]
    x, y = default_collate([dataset[index][:2] for index in indices.tolist()])
    return x, y


def is_lazy(dataset: Dataset[Any]) -> bool:
    """Returns whether reading `dataset` decodes or computes its items."""
    if type(dataset) is Subset:
        return is_lazy(dataset.dataset)
    return (
        dataset.is_lazy if isinstance(dataset, BatchDataset) else type(dataset) is not TensorDataset
    )


def read_targets(dataset: Dataset[Any]) -> Tensor:
    """Returns all targets of `dataset`, without reading its inputs where possible."""
    if type(dataset) is Subset and not is_lazy(dataset):
        return read_targets(dataset.dataset)[torch.as_tensor(dataset.indices)]
    if isinstance(dataset, BatchDataset):
        return dataset.targets
    if type(dataset) is TensorDataset:
        return dataset.tensors[1]
    return torch.stack([torch.as_tensor(dataset[index][1]) for index in range(get_length(dataset))])


def _to_parent_indices(subset: Subset[Any], indices: Tensor) -> Tensor:
    return torch.tensor([int(subset.indices[index]) for index in indices.tolist()])


def to_inputs(values: Array) -> Tensor:
    """Converts uint8 `values` to [0, 1], other integers to int64, and the rest to float32."""
    if values.dtype == np.uint8:
        return torch.from_numpy(values.astype(np.float32, order="C")).div_(255)
    dtype = np.int64 if values.dtype.kind in "iu" else np.float32
    return torch.from_numpy(values.astype(dtype, order="C"))


def take_inputs(
    values: Array, indices: Array, convert: Callable[[Array], Tensor] = to_inputs
) -> Tensor:
    """Returns `values` at `indices`, passed through `convert`."""
    return convert(values[indices])
