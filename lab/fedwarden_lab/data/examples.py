"""Labelled examples in memory, and the lab's source of random numbers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from fedwarden_common.data.batches import Inputs, list_tensors, map_tensors
from fedwarden_common.data.dataset import wrap_batch


def create_rng(*key: object) -> np.random.Generator:
    """Return a generator seeded by `key` alone, independent of any other random state."""
    return np.random.default_rng(xxhash.xxh3_64_intdigest(repr(key).encode()))


@dataclass(frozen=True)
class TensorExamples:
    """Inputs `x` and targets `y`, with one example per row."""

    x: Inputs
    y: Tensor

    def __len__(self) -> int:
        return len(self.y)

    def take(self, rows: np.ndarray | Tensor | slice) -> TensorExamples:
        """Return the examples at `rows`."""
        return TensorExamples(map_tensors(lambda tensor: tensor[rows], self.x), self.y[rows])

    def to(self, device: torch.device | str) -> TensorExamples:
        """Return the examples on `device`."""
        return TensorExamples(map_tensors(lambda x: x.to(device), self.x), self.y.to(device))

    def concatenate(self, other: TensorExamples) -> TensorExamples:
        """Return these examples followed by `other`, whose tensors have the same shapes."""
        others = iter(list_tensors(other.x))
        inputs = map_tensors(lambda x: torch.cat([x, next(others)]), self.x)
        return TensorExamples(inputs, torch.cat([self.y, other.y]))

    def to_dataset(self) -> Dataset[Any]:
        """Return the examples as a dataset for `train` and `evaluate`."""
        is_plain = isinstance(self.x, Tensor)
        return TensorDataset(self.main_input, self.y) if is_plain else wrap_batch((self.x, self.y))

    @property
    def main_input(self) -> Tensor:
        """The tensor of `x` that triggers and feature shifts alter: `input_ids`, or the largest."""
        if isinstance(self.x, dict) and "input_ids" in self.x:
            return self.x["input_ids"]
        return max(list_tensors(self.x), key=Tensor.numel)

    def with_main_input(self, replacement: Tensor) -> TensorExamples:
        """Return the examples with `replacement` as their `main_input`."""
        main_input = self.main_input
        inputs = map_tensors(lambda x: replacement if x is main_input else x, self.x)
        return TensorExamples(inputs, self.y)

    @property
    def are_images(self) -> bool:
        """Whether `main_input` has the layout examples x channels x height x width."""
        return self.main_input.ndim == 4 and self.main_input.is_floating_point()
