"""A CSV or Parquet file whose columns are found by name."""

import shlex
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from fedwarden_common.data import csv_numbers
from fedwarden_common.data.contract import Column, normalize_name
from fedwarden_common.data.csv_rows import CsvFile, TableChunk
from fedwarden_common.data.dataset import Array
from fedwarden_common.data.parquet import ParquetFile
from fedwarden_common.errors import DataError, suggest_choice

_DECIMAL_MARK_SAMPLE_COUNT = 20_000
_PARQUET_SUFFIXES = (".parquet", ".pq")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *_PARQUET_SUFFIXES)


class Table:
    """The file at `path`, with the contract's `expected_columns` if there is a contract.

    Raises `DataError` if it is not a table.
    """

    def __init__(self, path: Path, expected_columns: Sequence[Column] = ()) -> None:
        self.path = path
        is_parquet = path.suffix.lower() in _PARQUET_SUFFIXES
        self.file = ParquetFile(path) if is_parquet else CsvFile(path, expected_columns)
        self.indices_by_name = {name: index for index, name in enumerate(self.file.header) if name}
        self.indices_by_key = {
            normalize_name(name): index for name, index in self.indices_by_name.items()
        }
        self.decimal_mark: str | None = "."
        if isinstance(self.file, CsvFile):
            columns = next(self.file.iter_chunks()).columns
            row_count = max(1, _DECIMAL_MARK_SAMPLE_COUNT // len(columns))
            cells = set(chain.from_iterable(column[:row_count] for column in columns))
            self.decimal_mark = csv_numbers.infer_decimal_mark(cells, self.file.delimiter)

    def get_column_index(self, name: str) -> int:
        """Returns the index of the column `name`. Raises `DataError` if there is none."""
        if normalize_name(name) not in self.indices_by_key:
            location = str(self.path)
            if isinstance(self.file, CsvFile):
                location = f"{self.file.format_location(self.file.header_line)}: the header"
            raise DataError(
                f"{location} has no column {name!r}. {suggest_choice(name, self.indices_by_name)}"
            )
        return self.indices_by_key[normalize_name(name)]

    def get_cells(self, chunk: TableChunk, column: Column) -> Sequence[str]:
        """Returns the cells of `column` in `chunk`. Raises `DataError` if the table lacks it."""
        return chunk.columns[self.get_column_index(column.name)]

    def standardize(
        self,
        chunk: TableChunk,
        column: Column,
        *,
        is_required: bool = False,
    ) -> Array:
        """Returns `column` of `chunk` as z-scores. A blank is imputed with the mean, so it is 0.

        Raises `DataError` for a cell that is not a number, or is blank although it `is_required`.
        """
        cells, line_numbers = self.get_cells(chunk, column), chunk.line_numbers
        with np.errstate(over="ignore"):
            scaled = (
                csv_numbers.parse_numbers(cells, self.decimal_mark) - column.mean
            ) / column.scale
            values: Array = scaled.astype(np.float32)
        if len(
            invalid_indices := np.flatnonzero(
                ~np.isfinite(values) if is_required else np.isinf(values)
            )
        ):
            index = int(invalid_indices[0])
            raise self.create_number_error(column.name, line_numbers[index], cells[index])
        return np.nan_to_num(values)

    def create_number_error(self, column: str, line_number: int, cell: str) -> DataError:
        """Returns the error for a `cell` of `column` that does not parse as a number."""
        problem = (
            "is not a finite number. Correct it, or leave an input blank. If the column holds "
            f"categories, run `init` with --column {shlex.quote(f'{column}=category')}."
        )
        if csv_numbers.is_number(cell) and np.isinf(
            csv_numbers.parse_numbers([cell], self.decimal_mark)[0]
        ):
            problem = (
                "could have a decimal mark or a thousands separator. Save the numbers with one "
                "decimal more, or without separators."
            )
        return DataError(
            f"{self.file.format_location(line_number)}, column {column!r}: {cell!r:.60} {problem}"
        )
