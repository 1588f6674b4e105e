"""Encodes a table's input columns with the contract's statistics and categories."""

import logging
from collections import Counter
from collections.abc import Sequence

import numpy as np

from fedwarden_common.data import labels
from fedwarden_common.data.contract import DataContract, format_names, format_shape, normalize_name
from fedwarden_common.data.csv_numbers import MISSING_MARKERS
from fedwarden_common.data.csv_rows import TableChunk
from fedwarden_common.data.dataset import Array
from fedwarden_common.data.table import Table
from fedwarden_common.errors import DataError

log = logging.getLogger(__name__)


class InputEncoder:
    """Encodes chunks of `table` under `contract`, and counts blank and unknown values.

    Raises `DataError` if `contract` is not that of a table.

    Attributes:
        width: The number of features in an encoded row.
        blank_columns: The columns, by name, that have been blank in every row although the
            validation data fills them.
    """

    def __init__(self, table: Table, contract: DataContract) -> None:
        if not (contract.columns and contract.label_columns):
            raise DataError(
                f"{table.path} is a table, but the coordinator knows no columns, so clients could "
                "not order and scale them alike. Its operator can run `init` with "
                "--validation and a table."
            )
        self._table, self._contract, self._columns = table, contract, contract.columns
        self.width, self._row_count = sum(column.width for column in self._columns), 0
        if contract.input_shape != (self.width,):
            raise DataError(
                f"The columns of {table.path} make {self.width} inputs, not "
                f"{format_shape(contract.input_shape or ())}. Leave out --input-shape for a table."
            )
        self._unknown_counts = {column.name: Counter[str]() for column in self._columns}
        self.blank_columns = {column.name: column for column in self._columns if not column.sparse}

    def encode_chunk(self, chunk: TableChunk) -> Array:
        """Returns the float32 inputs of `chunk`. Raises `DataError` for an invalid number."""
        table = self._table
        self._row_count += len(chunk.line_numbers)
        for name, column in list(self.blank_columns.items()):
            markers = MISSING_MARKERS - set(column.categories or ())
            if any(normalize_name(cell) not in markers for cell in table.get_cells(chunk, column)):
                del self.blank_columns[name]
        parts = [
            _encode_one_hot(
                table.get_cells(chunk, column),
                column.categories,
                self._unknown_counts[column.name],
                self._contract,
            )
            if column.categories
            else table.standardize(chunk, column)[:, None]
            for column in self._columns
        ]
        return np.hstack(parts)

    def find_blank_lines(self, chunk: TableChunk, inputs: Array) -> list[int]:
        """Returns the line numbers of the rows without a value in `chunk`, encoded as `inputs`."""
        return [
            chunk.line_numbers[row]
            for row in np.flatnonzero(~inputs.any(1)).tolist()  # a blank is encoded as zeros
            if all(
                normalize_name(self._table.get_cells(chunk, column)[row]) in MISSING_MARKERS
                for column in self._columns
            )
        ]

    def check_categories(self, min_row_count: int = 1) -> None:
        """Logs the unknown categories in the encoded rows, in one line for all columns.

        Raises `DataError` if they make up most of a column of at least `min_row_count` rows.
        """
        problems = []
        for column in self._columns:
            if not (counts := self._unknown_counts[column.name]):
                continue
            problem = (
                f"{counts.total()} of {self._row_count} values in the column {column.name!r} of "
                f"{self._table.path} are not among the run's categories, such as "
                f"{next(iter(counts))!r:.60}."
            )
            if min_row_count <= self._row_count < 2 * counts.total():
                expected = format_names(list(column.categories or ()))
                raise DataError(f"{problem} Use these spellings: {expected}.")
            problems.append((counts.total(), column.name, problem))
        if problems:
            (_, _, worst_problem), *others = sorted(problems, reverse=True)
            names = format_names([name for _, name, _ in others])
            suffix = f" So do unknown values in {names}." if others else ""
            log.warning("%s They count as blank.%s", worst_problem, suffix)


def _encode_one_hot(
    cells: Sequence[str],
    categories: Sequence[str],
    unknown_counts: Counter[str],
    contract: DataContract,
) -> Array:
    """One-hot encodes `cells`. An unknown value is all zeros, and counted in `unknown_counts`."""
    indices_by_category = {name: index for index, name in enumerate(categories)}
    # Format 2 also matches "7.0" to "7", as a table with blanks often spells its integers.
    keys = {
        labels.get_class_key(name): indices_by_category[name]
        for name in indices_by_category
        if contract.format > 1
    }
    indices = {}
    for cell, count in Counter(cells).items():
        indices[cell] = indices_by_category.get(
            normalize_name(cell), keys.get(labels.get_class_key(cell), -1)
        )
        if indices[cell] < 0 and normalize_name(cell) not in MISSING_MARKERS:
            unknown_counts[next(iter(unknown_counts), cell)] += count  # one example is enough
    cell_indices = np.array([indices[cell] for cell in cells])
    return np.asarray(cell_indices[:, None] == np.arange(len(categories)), np.float32)
