"""A user's dataset whose items a task collates: dicts, several inputs, or sequences."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from fedwarden_common.data import labels
from fedwarden_common.data.batches import Batch, Collate
from fedwarden_common.data.contract import DataContract
from fedwarden_common.data.dataset import BatchDataset, get_length, split_indices
from fedwarden_common.errors import DataError, FedwardenError

_CHUNK_SIZE = 256


def needs_collation(item: object) -> bool:
    """Returns whether `item` is anything other than one input array or image with its target."""
    if isinstance(item, tuple | list) and len(item) >= 2:
        return isinstance(item[0], Mapping | tuple)
    return isinstance(item, Mapping | tuple | Tensor)


def collate_checked(items: Iterable[Any], collate: Collate, source_name: str) -> Batch:
    """Returns `collate` of `items`. Raises `DataError`, naming `source_name`, if that fails."""
    try:
        return collate(list(items))
    except FedwardenError:
        raise
    except Exception as error:
        raise DataError(f"Reading {source_name} failed: {type(error).__name__}: {error}") from error


class CollatedSource:
    """The items of `dataset`, batched by `collate`. Their inputs are neither scaled nor checked."""

    def __init__(self, dataset: Dataset[Any], source_name: str, collate: Collate) -> None:
        self.dataset, self.source_name, self._collate = dataset, source_name, collate
        first_chunk, *other_chunks = split_indices(dataset, _CHUNK_SIZE)
        self.y = self.read_raw(first_chunk)[1]
        if self.y.shape[1:] in ((), (1,)):  # larger targets may not fit in memory together
            self.y = torch.cat([self.y, *(self.read_raw(chunk)[1] for chunk in other_chunks)])

    def describe(self, given: DataContract) -> DataContract:
        """Returns the contract inferred from the targets and the task in `given`."""
        return labels.describe_targets(self.y.numpy(), None, self.source_name, given.task)

    def load(self, contract: DataContract) -> BatchDataset:
        """Returns the dataset under `contract`. Raises `DataError` if the targets violate it."""
        return CollatedDataset(self, contract)

    def read_raw(self, indices: Tensor) -> Batch:
        """Returns the collated items at `indices`. Raises `DataError` if one cannot be read."""
        items = (self.dataset[index] for index in indices.tolist())
        return collate_checked(items, self._collate, self.source_name)


class CollatedDataset(BatchDataset):
    """Batches of a `CollatedSource`. Their sequence lengths may differ."""

    def __init__(self, source: CollatedSource, contract: DataContract) -> None:
        self._source, self._contract, self.is_lazy = source, contract, True
        targets, count = self._convert_targets(source.y), get_length(source.dataset)
        self.targets = targets if len(targets) == count else torch.empty(count, 0)

    def read_batch(self, indices: Tensor) -> Batch:
        inputs, y = self._source.read_raw(indices)
        return inputs, self._convert_targets(y)

    def _convert_targets(self, y: Tensor) -> Tensor:
        return labels.to_targets(y.numpy(), None, self._contract, self._source.source_name)
