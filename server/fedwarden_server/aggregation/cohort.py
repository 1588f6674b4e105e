"""The input and output types of an aggregation rule."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fedwarden_common.layout import Block, Layout
from fedwarden_common.tensors import BLOCK_WIDTH, Array, TensorFile, split_into_windows

_STACK_ELEMENTS = 1 << 22
# Several updates are processed while a slice of the other operands is in the cache. The product of
# these two bounds the element count that is mapped at a time.
_MAPPED_UPDATE_COUNT, _WINDOW_WIDTH = 12, 1 << 20


def get_stack_width(rows: int) -> int:
    """Returns a block width at which a stack of `rows` blocks takes little memory."""
    return min(BLOCK_WIDTH, max(256, _STACK_ELEMENTS // rows))


@dataclass(frozen=True)
class WeightedUpdate:
    """One client's trained tensors, with their aggregation weight and clip scale."""

    tensors: TensorFile
    weight: float  # capped; a cohort's weights sum to 1
    scale: float  # below 1 if the update is clipped


class MappedBlock(NamedTuple):
    """Memory-mapped values of `block`: the base's, and `rows` for the updates in `update_slice`."""

    block: Block
    base: Array
    rows: Sequence[Array]
    update_slice: slice


@dataclass(frozen=True)
class Cohort:
    """At least one update, in name order, all trained from `base`."""

    layout: Layout
    base: TensorFile
    updates: Sequence[WeightedUpdate]

    @property
    def weights(self) -> Array:
        """The aggregation weight of each update. They sum to 1."""
        return np.array([update.weight for update in self.updates])

    def reweight(self, weights: Sequence[float]) -> Cohort:
        """Returns the cohort whose FedAvg step is the sum of `weights` times the clipped deltas.

        Buffers keep their weights, because statistics cannot be extrapolated.
        """
        pairs = zip(self.updates, weights, strict=True)
        updates = [replace(u, scale=u.scale * weight / u.weight) for u, weight in pairs]
        return replace(self, updates=updates)

    def iter_windows(self) -> Iterator[list[Block]]:
        """Yields the parameter blocks, in groups that are small enough for `iter_mapped_blocks`."""
        return split_into_windows(self.layout.parameters, _WINDOW_WIDTH)

    def iter_mapped_blocks(self, window: Sequence[Block]) -> Iterator[MappedBlock]:
        """Yields each block of `window` for a few updates at a time, in the updates' order."""
        bases = self.base.map_blocks(window)
        for start in range(0, len(self.updates), _MAPPED_UPDATE_COUNT):
            batch = slice(start, min(start + _MAPPED_UPDATE_COUNT, len(self.updates)))
            mapped = (update.tensors.map_blocks(window) for update in self.updates[batch])
            for block, base, *rows in zip(window, bases, *mapped, strict=True):
                yield MappedBlock(block, base, rows, batch)
                rows.clear()  # or these files would stay mapped alongside the next batch

    def iter_stacked_deltas(self) -> Iterator[tuple[Block, Array]]:
        """Yields each parameter block, with one row for each update's clipped delta."""
        for spec in self.layout.parameters:
            for block in spec.iter_blocks(get_stack_width(len(self.updates))):
                base = self.base.read(block)
                rows = [
                    (update.tensors.read(block) - base) * update.scale for update in self.updates
                ]
                yield block, np.stack(rows)


# What to add to the parameters, a block at a time.
type ParameterDelta = Iterable[tuple[Block, Array]]
type AggregationRule = Callable[[Cohort], ParameterDelta]
