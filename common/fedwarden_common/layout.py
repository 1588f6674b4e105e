"""The names, shapes, types and roles of a model's tensors."""

from collections.abc import Iterable, Iterator, Mapping
from enum import StrEnum
from math import prod
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict


class TensorRole(StrEnum):
    """Determines how a tensor is transferred and aggregated."""

    PARAMETER = "parameter"  # trained: measured, clipped and retracted
    BUFFER = "buffer"  # floating-point state such as BatchNorm statistics: averaged
    COUNTER = "counter"  # integer or boolean state: never averaged
    FROZEN = "frozen"  # sent to a client once, and never sent back
    LOCAL = "local"  # as FROZEN, but each client trains and keeps its own values


class TensorType(NamedTuple):
    """The dtype and shape of a tensor."""

    dtype: str  # the safetensors name, such as "F32"
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Block(NamedTuple):
    """The elements `start:stop` of the tensor `name`, in row-major order."""

    name: str
    start: int
    stop: int


class TensorSpec(BaseModel):
    """One tensor of a run's model."""

    model_config = ConfigDict(frozen=True)

    name: str
    dtype: str
    shape: tuple[int, ...]
    role: TensorRole
    aliases: tuple[str, ...] = ()  # other names of a tied tensor

    @property
    def tensor_type(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    @property
    def size(self) -> int:
        """The element count."""
        return prod(self.shape)

    def iter_blocks(self, width: int) -> Iterator[Block]:
        """Yields consecutive blocks of at most `width` elements that cover the tensor."""
        for start in range(0, self.size, width):
            yield Block(self.name, start, min(start + width, self.size))


class Layout(BaseModel):
    """A model's tensors, in the order of its state dict."""

    model_config = ConfigDict(frozen=True)

    tensors: tuple[TensorSpec, ...]

    def filter_by_role(self, *roles: TensorRole) -> list[TensorSpec]:
        """Returns the tensors that have one of `roles`."""
        return [spec for spec in self.tensors if spec.role in roles]

    @property
    def parameters(self) -> list[TensorSpec]:
        """The trainable tensors."""
        return self.filter_by_role(TensorRole.PARAMETER)

    @property
    def local_tensors(self) -> list[TensorSpec]:
        """The tensors of which each client keeps its own values."""
        return self.filter_by_role(TensorRole.LOCAL)

    @property
    def local_names(self) -> list[str]:
        """The names of `local_tensors`."""
        return [spec.name for spec in self.local_tensors]

    @property
    def exchanged_tensors(self) -> list[TensorSpec]:
        """The tensors that are transferred each round, in both directions."""
        return self.filter_by_role(TensorRole.PARAMETER, TensorRole.BUFFER, TensorRole.COUNTER)


def find_first_difference(
    expected: Iterable[TensorSpec], actual: Mapping[str, TensorType]
) -> str | None:
    """Describes the first difference of `actual` from `expected`, or returns None."""
    expected_types = {spec.name: spec.tensor_type for spec in expected}
    if unknown_names := actual.keys() - expected_types.keys():
        return f"tensor {min(unknown_names)[:100]!r} is not part of the run's model"
    for name, tensor_type in expected_types.items():
        if name not in actual:
            return f"tensor {name!r} is missing"
        if actual[name] != tensor_type:
            actual_type = str(actual[name])[:100]
            return f"tensor {name!r} is {actual_type}, but the run's model has {tensor_type}"
    return None
