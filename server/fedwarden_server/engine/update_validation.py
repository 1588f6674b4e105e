"""Validates an update's content, once, when it arrives."""

from collections.abc import Sequence
from enum import StrEnum
from math import isfinite, sqrt
from pathlib import Path

import numpy as np
from safetensors import SafetensorError

from fedwarden_common.layout import Layout, TensorRole, TensorSpec, find_first_difference
from fedwarden_common.tensors import Array, TensorFile, iter_deltas, split_into_windows

MAX_EXTRA_HEADER_BYTES = 1 << 16  # bytes of a file's header beyond what its tensors need
MAX_UPDATE_NORM = 1e15  # far above any trained model, and far enough below float32's limit to sum


class RejectionCode(StrEnum):
    """Why an upload was rejected. The names match the protobuf enum `Refusal`."""

    # These count as the client's response for the round.
    MALFORMED = "malformed"
    WRONG_TENSORS = "wrong_tensors"
    NOT_FINITE = "not_finite"
    OUT_OF_RANGE = "out_of_range"
    BAD_SAMPLE_COUNT = "bad_sample_count"
    TOO_LARGE = "too_large"
    # These leave the round unchanged.
    INCOMPLETE = "incomplete"
    CORRUPTED = "corrupted"
    LATE = "late"
    NOT_ASKED = "not_asked"
    CONFLICT = "conflict"


class UpdateRejectedError(Exception):
    """The upload is invalid. `detail` is sent to the client, so it must reveal no server state."""

    def __init__(self, refusal: RejectionCode, detail: str) -> None:
        super().__init__(detail)
        self.refusal = refusal


def open_update(path: Path, expected: Sequence[TensorSpec]) -> TensorFile:
    """Opens `path`. Raises `UpdateRejectedError` unless it has exactly the `expected` tensors."""
    with path.open("rb") as file:  # parsing a huge header would delay every other client
        header_bytes = int.from_bytes(file.read(8), "little")
    try:
        needed_bytes = sum(256 + 6 * len(spec.name) for spec in expected)
        if header_bytes > needed_bytes + MAX_EXTRA_HEADER_BYTES:
            raise ValueError("the header is too long")
        update = TensorFile(path)
    except SafetensorError, ValueError, TypeError, RecursionError:
        raise UpdateRejectedError(
            RejectionCode.MALFORMED, "the update is not a safetensors file"
        ) from None
    if difference := find_first_difference(expected, update.tensor_types):
        raise UpdateRejectedError(RejectionCode.WRONG_TENSORS, difference)
    return update


def validate_update(path: Path, sample_count: int, layout: Layout, base: TensorFile) -> float:
    """Returns the update's L2 norm (`path` - `base`), or raises `UpdateRejectedError`."""
    if sample_count < 1:
        raise UpdateRejectedError(
            RejectionCode.BAD_SAMPLE_COUNT,
            f"the sample count is {sample_count}, and must be at least 1",
        )
    update = open_update(path, layout.exchanged_tensors)
    _validate_tensors(layout.filter_by_role(TensorRole.BUFFER), update, base)
    return sqrt(_validate_tensors(layout.parameters, update, base))


@np.errstate(over="ignore", invalid="ignore")
def _validate_tensors(specs: Sequence[TensorSpec], update: TensorFile, base: TensorFile) -> float:
    """Returns the squared L2 distance of `update` from `base` over `specs`, if it is valid."""
    return sum(
        _validate_block(block.name, values, base_values)
        for window in split_into_windows(specs)
        for block, values, base_values in zip(
            window, update.map_blocks(window), base.map_blocks(window), strict=True
        )
    )


def _validate_block(name: str, values: Array, base: Array) -> float:
    """Returns the squared L2 distance of `values` from `base`, if they are valid."""
    total = sum(float(delta @ delta) for _, delta in iter_deltas(values, base))
    # A NaN or an infinity shows in the sum, so valid updates need no separate pass.
    if not isfinite(total) and not np.isfinite(values).all():
        raise UpdateRejectedError(
            RejectionCode.NOT_FINITE, f"tensor {name!r} holds NaN or infinity"
        )
    if not total <= MAX_UPDATE_NORM**2:
        detail = f"tensor {name!r} moved by more than {MAX_UPDATE_NORM:g}"
        raise UpdateRejectedError(RejectionCode.OUT_OF_RANGE, detail)
    if name.endswith("running_var") and values.min() < 0:
        raise UpdateRejectedError(RejectionCode.OUT_OF_RANGE, f"variance {name!r} is negative")
    return total
