"""Checks and encodes a table's label columns."""

from collections.abc import Sequence

import numpy as np

from fedwarden_common.data import labels
from fedwarden_common.data.column_profile import ColumnProfile
from fedwarden_common.data.contract import Column, DataContract, normalize_name
from fedwarden_common.data.csv_numbers import MISSING_MARKERS
from fedwarden_common.data.csv_rows import TableChunk
from fedwarden_common.data.dataset import Array
from fedwarden_common.data.table import Table
from fedwarden_common.errors import DataError

_FLAGS: dict[str | int, int] = {
    **dict.fromkeys((0, "no", "n", "false", "f"), 0),
    **dict.fromkeys((1, "yes", "y", "true", "t"), 1),
}


def holds_flags(profile: ColumnProfile) -> bool:
    """Returns whether every value in `profile` is 0 or 1, yes or no, or true or false."""
    return all(labels.get_class_key(cell) in _FLAGS for cell in profile.cell_counts)


def check_labels(
    table: Table, chunk: TableChunk, label_index: int, classes: Sequence[str] | None
) -> None:
    """Raises `DataError` for a missing label. "NA" is a class only if `classes` has it."""
    cells = chunk.columns[label_index]
    markers = MISSING_MARKERS - set(map(normalize_name, classes or ()))
    if missing := [cell for cell in set(cells) if normalize_name(cell) in markers]:
        index = min(map(cells.index, missing))
        location = table.file.format_location(chunk.line_numbers[index])
        if cells[index].strip():
            labels.check_missing_labels([cells[index]], location)
        raise DataError(
            f"{location}: the label {table.file.header[label_index]!r} is blank. "
            "Fill it in or remove the row."
        )


def encode_targets(table: Table, chunk: TableChunk, contract: DataContract) -> Array:
    """Returns the targets of `chunk`. Raises `DataError` if a label violates `contract`."""
    if contract.label:
        return _encode_column(table, chunk, contract.label, contract)
    return np.stack([_encode_column(table, chunk, label, contract) for label in contract.labels], 1)


def _encode_column(table: Table, chunk: TableChunk, label: Column, contract: DataContract) -> Array:
    if contract.labels and contract.dense_targets:
        return _encode_flags(table, chunk, label)
    check_labels(table, chunk, table.get_column_index(label.name), contract.classes)
    if contract.classes is None:
        return table.standardize(chunk, label, is_required=True)
    cells = table.get_cells(chunk, label)
    names = list(dict.fromkeys(cells))
    source_name = f"The column {label.name!r} of {table.path}"
    indices = dict(zip(names, labels.get_class_indices(names, contract, source_name), strict=True))
    return np.array([indices[cell] for cell in cells], np.int64)


def _encode_flags(table: Table, chunk: TableChunk, label: Column) -> Array:
    cells = table.get_cells(chunk, label)
    flags = {cell: _FLAGS.get(labels.get_class_key(cell)) for cell in dict.fromkeys(cells)}
    for cell, flag in flags.items():
        if flag is None:
            raise DataError(
                f"{table.file.format_location(chunk.line_numbers[cells.index(cell)])}, column "
                f"{label.name!r}: {cell!r:.60} is not 0 or 1, yes or no, or true or false, as "
                "each label of a multi-label task must be. Correct it or remove the row."
            )
    return np.array([flags[cell] for cell in cells], np.uint8)
