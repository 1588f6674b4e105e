"""Buffers for arrays that may be larger than memory."""

import io
import math
import os
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np

from fedwarden_common.data.dataset import Array
from fedwarden_common.errors import DataError

MEMORY_LIMIT = 256 << 20
BLOCK_SIZE = 4 << 20


def buffer_blocks(blocks: Iterable[bytes]) -> Array:
    """Returns `blocks` as a uint8 array, memory-mapped from a file above `MEMORY_LIMIT`.

    The private copy lets the user replace the source file during a run. Raises `DataError` if the
    temporary file cannot be written.
    """
    blocks = iter(blocks)
    buffer = bytearray()
    for block in blocks:
        buffer += block
        if len(buffer) > MEMORY_LIMIT:
            break
    else:
        return np.frombuffer(buffer, np.uint8)
    # /tmp is often a tmpfs, which is backed by memory.
    directory = os.environ.get("TMPDIR") or ("/var/tmp" if os.access("/var/tmp", os.W_OK) else None)
    with tempfile.TemporaryFile(dir=directory) as file:
        _write_block(file, buffer, directory)
        del buffer
        for block in blocks:
            _write_block(file, block, directory)
        return np.asarray(np.memmap(file, np.uint8, "r"))


def _write_block(file: IO[bytes], block: bytes | bytearray, directory: str | None) -> None:
    try:
        file.write(block)
        file.flush()
    except OSError as error:
        raise DataError(
            f"Data this large is unpacked to {directory or tempfile.gettempdir()}, which failed: "
            f"{error.strerror}. Set TMPDIR to a directory with more free space."
        ) from error


def read_array(
    stream: IO[bytes] | io.BufferedIOBase,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    fortran_order: bool = False,
) -> Array:
    """Reads the rest of `stream` as an array of `dtype` and `shape`.

    Raises `ValueError` if the stream has another length.
    """
    byte_count = math.prod(shape) * dtype.itemsize

    def iter_blocks() -> Iterator[bytes]:
        remaining_count = byte_count
        while remaining_count and (block := stream.read(min(BLOCK_SIZE, remaining_count))):
            remaining_count -= len(block)
            yield block
        # Reading past the end also makes gzip and zip verify their checksums.
        if remaining_count or stream.read(1):
            raise ValueError(
                f"it is {'shorter' if remaining_count else 'longer'} than its header says"
            )

    return (
        buffer_blocks(iter_blocks()).view(dtype).reshape(shape, order="F" if fortran_order else "C")
    )


def iter_slices(values: Array) -> Iterator[Array]:
    """Yields consecutive slices of `values` along axis 0, each of about `BLOCK_SIZE` bytes."""
    step = max(1, BLOCK_SIZE // max(1, values[:1].nbytes))
    return (values[start : start + step] for start in range(0, len(values), step))
