"""NumPy archives with `x` and `y`. Nothing in them is ever unpickled."""

import zlib
from pathlib import Path
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.lib import format as npy

from fedwarden_common.data.array_buffer import read_array
from fedwarden_common.data.arrays import ArraySource
from fedwarden_common.data.contract import Split, format_names
from fedwarden_common.data.dataset import Array
from fedwarden_common.errors import DataError

_MEDMNIST_NAMES = {
    f"{split}_{name}": f"{array}_{split}"
    for split in ("train", "val", "test")
    for name, array in (("images", "x"), ("labels", "y"))
}


def has_both_splits(path: Path) -> bool:
    """Returns whether the archive at `path` has two splits, as Keras's and MedMNIST's do."""
    with _open_archive(path) as archive:
        members = _index_members(archive)
        return (
            "x" not in members
            and "x_train" in members
            and bool(members.keys() & {"x_test", "x_val"})
        )


def open_npz(path: Path, split: Split, *, read_targets: bool = True) -> ArraySource:
    """Opens the `split` of the archive at `path`, or else its only split.

    `y` is optional for token IDs, and ignored unless `read_targets`. Raises `DataError` if the
    archive is corrupted, lacks an array or holds Python objects.
    """
    with _open_archive(path) as archive:
        members = _index_members(archive)
        held_out_suffixes = ("_test", "_val")
        for suffix in (
            "",
            *(held_out_suffixes if split == "test" else ()),
            "_train",
            *held_out_suffixes,
        ):
            x, y = members.get(f"x{suffix}"), members.get(f"y{suffix}")
            if x and y and read_targets:
                return ArraySource(str(path), _read_member(archive, x), _read_member(archive, y))
            if x and not (read_targets and any(name[0] != "x" for name in members)):
                inputs = _read_member(archive, x)
                if not read_targets or (inputs.ndim == 2 and inputs.dtype.kind in "iu"):
                    return ArraySource(str(path), inputs, np.empty((*inputs.shape[:1], 0)))
    expected, arguments = ("arrays named x and y", ", y=targets") if read_targets else ("x", "")
    raise DataError(
        f"{path} holds {format_names(list(members)) or 'nothing'}, but needs {expected}. "
        f"Save it with numpy.savez(file, x=inputs{arguments})."
    )


def _open_archive(path: Path) -> ZipFile:
    try:
        return ZipFile(path)
    except BadZipFile as error:
        raise DataError(
            f"{path} is truncated or is not an .npz archive. Save it again with numpy.savez."
        ) from error


def _index_members(archive: ZipFile) -> dict[str, str]:
    members = {name.removesuffix(".npy").lower(): name for name in archive.namelist()}
    return {_MEDMNIST_NAMES.get(key, key): name for key, name in members.items()}


def _read_member(archive: ZipFile, member: str) -> Array:
    try:
        with archive.open(member) as stream:
            is_version_1 = npy.read_magic(stream) == (1, 0)
            read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
            shape, fortran_order, dtype = read_header(stream)
            if dtype.hasobject:
                raise DataError(
                    f"{member} in {archive.filename} holds Python objects, and loading those can "
                    "run code. Save plain arrays: use .astype(float), or .astype(str) for names."
                )
            return read_array(stream, dtype, shape, fortran_order)
    except (ValueError, EOFError, BadZipFile, zlib.error) as error:
        raise DataError(
            f"{member} in {archive.filename} is corrupted: {error}. Save or copy the file again."
        ) from error
