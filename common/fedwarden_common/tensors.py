"""Reads safetensors files in blocks, so that memory use is independent of file size."""

import json
import mmap
import os
from collections.abc import Iterable, Iterator
from functools import cache
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from fedwarden_common.errors import StorageError
from fedwarden_common.layout import Block, TensorSpec, TensorType

type Array = NDArray[Any]

# Maps the safetensors name of a dtype to the name that NumPy and torch share.
DTYPE_NAMES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "I64": "int64",
    "I32": "int32",
    "I16": "int16",
    "I8": "int8",
    "U8": "uint8",
    "BOOL": "bool",
}
_MAX_FINITE_VALUES = {"F32": 3.4e38, "F16": 65504.0, "BF16": 3.38e38}
BLOCK_WIDTH = 1 << 16  # a few such blocks fit in a core's cache
WINDOW_WIDTH = 1 << 22  # the maximum element count mapped from one file at a time


@cache
def get_numpy_dtype(name: str) -> np.dtype[Any]:
    """Returns the NumPy dtype for the safetensors dtype `name`."""
    if name == "BF16":
        import ml_dtypes  # noqa: F401 (registers bfloat16 with NumPy; the import is slow)
    return np.dtype(DTYPE_NAMES[name])


def split_into_windows(
    specs: Iterable[TensorSpec], width: int = WINDOW_WIDTH
) -> Iterator[list[Block]]:
    """Yields the blocks of `specs` in order, in groups of at most `width` elements."""
    window, size = list[Block](), 0
    for block in (block for spec in specs for block in spec.iter_blocks(width)):
        if size + block.stop - block.start > width:
            yield window
            window, size = [], 0
        window.append(block)
        size += block.stop - block.start
    if window:
        yield window


def iter_deltas(values: Array, base: Array) -> Iterator[tuple[slice, Array]]:
    """Yields `values - base` in cache-sized slices. Each result overwrites the previous one."""
    scratch = np.empty(min(len(values), BLOCK_WIDTH), np.promote_types(base.dtype, np.float32))
    for start in range(0, len(values), BLOCK_WIDTH):
        part = slice(start, min(start + BLOCK_WIDTH, len(values)))
        out = scratch[: part.stop - start]
        yield part, np.subtract(values[part], base[part], out=out, dtype=out.dtype)


_TensorIndex = tuple[dict[str, TensorType], dict[str, int]]
# A run's files nearly all have the same header, so the last valid one is cached.
_header_cache: tuple[tuple[bytes, int], _TensorIndex] | None = None


def _read_index(path: Path) -> _TensorIndex:
    """Returns the type and the byte offset of each tensor in `path`."""
    global _header_cache
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        header = file.read(min(int.from_bytes(file.read(8), "little"), size))
    if (cached := _header_cache) and cached[0] == (header, size):
        return cached[1]
    # The library validates the header, but does not expose the offsets.
    with safe_open(path, framework="np"):
        entries = json.loads(header)
    entries.pop("__metadata__", None)
    tensor_types = {
        name: TensorType(entry["dtype"], tuple(entry["shape"])) for name, entry in entries.items()
    }
    offsets = {name: 8 + len(header) + entry["data_offsets"][0] for name, entry in entries.items()}
    _header_cache = (header, size), (tensor_types, offsets)
    return tensor_types, offsets


class TensorFile:
    """A safetensors file. It holds no descriptor or mapping, so thousands can exist at once."""

    def __init__(self, path: Path) -> None:
        """Reads the header of `path`. Raises `SafetensorError` if the file is malformed."""
        self.path = path
        self.tensor_types, self._offsets = _read_index(path)

    def read_raw(self, block: Block) -> Array:
        """Returns `block` in its stored dtype. Raises `OSError` if the file is truncated."""
        dtype = get_numpy_dtype(self.tensor_types[block.name].dtype)
        values = np.empty((block.stop - block.start) * dtype.itemsize, np.uint8)
        with self.path.open("rb", buffering=0) as file:
            file.seek(self._offsets[block.name] + block.start * dtype.itemsize)
            if file.readinto(values.data) != values.size:
                raise OSError(f"{self.path} is shorter than its header says")
        return values.view(dtype)

    def read(self, block: Block) -> Array:
        """Returns `block`, promoted to at least float32 for arithmetic."""
        values = self.read_raw(block)
        return values.astype(np.promote_types(values.dtype, np.float32), copy=False)

    def map_blocks(self, blocks: Iterable[Block]) -> list[Array]:
        """Returns read-only memory-mapped views of `blocks`. The arrays own the mapping."""
        with self.path.open("rb", buffering=0) as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        views = []
        for name, start, stop in blocks:
            dtype = get_numpy_dtype(self.tensor_types[name].dtype)
            offset = self._offsets[name] + start * dtype.itemsize
            views.append(np.frombuffer(mapping, dtype, stop - start, offset))
        return views

    def read_tensor(self, name: str) -> Array:
        """Returns the complete tensor `name`, in its stored dtype and shape."""
        dtype, shape = self.tensor_types[name]
        values = np.fromfile(
            self.path, get_numpy_dtype(dtype), prod(shape), offset=self._offsets[name]
        )
        return values.reshape(shape)


def cast_to_spec(values: Array, spec: TensorSpec) -> Array:
    """Returns `values` in the dtype and shape of `spec`, saturating instead of overflowing."""
    dtype = get_numpy_dtype(spec.dtype)
    if values.dtype.itemsize > dtype.itemsize:
        max_value = _MAX_FINITE_VALUES[spec.dtype]
        values = np.where(np.isfinite(values), values.clip(-max_value, max_value), values)
    return values.astype(dtype, copy=False).reshape(spec.shape)


def write_tensors(
    tensors: dict[str, Array], path: Path, metadata: dict[str, str] | None = None
) -> None:
    """Writes `tensors` and `metadata` to `path`. Raises `StorageError` if the write fails."""
    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:
        raise StorageError(f"cannot write {path}: {error}. Free some space.") from None
