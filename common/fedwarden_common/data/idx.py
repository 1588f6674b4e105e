"""Directories of IDX files, the format of MNIST and related datasets."""

import gzip
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from fedwarden_common.data.array_buffer import read_array
from fedwarden_common.data.arrays import ArraySource
from fedwarden_common.data.contract import Split, format_names
from fedwarden_common.data.dataset import Array
from fedwarden_common.errors import DataError

_IMAGE_FILE_NAME = re.compile(r"([^.].*?)?images[-._]idx\d[-._]ubyte(\.gz)?", re.IGNORECASE)
_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def find_image_files(directory: Path) -> dict[Split, dict[str, Path]]:
    """Returns the IDX image files in `directory`, by split and prefix. Empty if it has none."""
    files_by_split: dict[Split, dict[str, Path]] = {}
    for path in sorted(directory.glob("*[iI][dD][xX]*")):
        if (match := _IMAGE_FILE_NAME.fullmatch(path.name)) and path.is_file():
            prefix = match[1] or ""
            split: Split = "test" if re.search("t10k|test", prefix.lower()) else "train"
            files_by_split.setdefault(split, {}).setdefault(prefix, path)
    return files_by_split


def open_idx(directory: Path, split: Split, *, read_targets: bool = True) -> ArraySource:
    """Opens the `split` in `directory`, or else its only split, with labels if `read_targets`.

    Raises `DataError` if the files are ambiguous, incomplete or corrupted.
    """
    files_by_split = find_image_files(directory)
    (prefix, image_path), *others = (
        files_by_split.get(split) or next(iter(files_by_split.values()))
    ).items()
    if others:
        names = format_names([image_path.name, *(path.name for _, path in others)])
        raise DataError(f"{directory} holds several datasets ({names}). Keep only one.")
    if not read_targets:
        images = _read_idx_file(image_path)
        return ArraySource(str(image_path), images, np.empty((*images.shape[:1], 0)))
    pattern = re.compile(re.escape(prefix) + r"labels[-._]idx\d[-._]\w+(\.gz)?", re.IGNORECASE)
    label_paths = [
        path for path in directory.iterdir() if pattern.fullmatch(path.name) and path.is_file()
    ]
    if not label_paths:
        raise DataError(f"{image_path} has no labels. Put {prefix}labels-idx1-ubyte beside it.")
    return ArraySource(
        str(image_path), _read_idx_file(image_path), _read_idx_file(min(label_paths))
    )


def _read_idx_file(path: Path) -> Array:
    try:
        with path.open("rb") as file:
            # Browsers decompress a download and keep its name, so the suffix is unreliable.
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            magic, type_code, dimension_count = struct.unpack(">HBB", stream.read(4))
            if magic or type_code not in _DTYPES:
                raise ValueError("its magic number is wrong")
            shape = struct.unpack(f">{dimension_count}I", stream.read(4 * dimension_count))
            return read_array(stream, np.dtype(_DTYPES[type_code]), shape)
    except (ValueError, EOFError, struct.error, zlib.error, gzip.BadGzipFile) as error:
        raise DataError(f"{path} is not a valid IDX file: {error}. Copy it again.") from error
