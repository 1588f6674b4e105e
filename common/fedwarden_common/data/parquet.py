"""A Parquet file as chunks of text cells, so that it is profiled and encoded like a CSV file."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedwarden_common.data.csv_rows import TableChunk, check_unique_names
from fedwarden_common.errors import ConfigurationError, DataError

log = logging.getLogger(__name__)

_CHUNK_ROW_COUNT = 500


class ParquetFile:
    """The scalar columns of the file at `path`. Raises `DataError` if it is unreadable."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open_file() as (arrow, file):
            if not file.metadata.num_rows:
                raise DataError(f"{path} has no rows.")
            types = arrow.types
            non_scalar = [types.is_nested, types.is_binary, types.is_large_binary]
            non_scalar += [types.is_fixed_size_binary, types.is_binary_view]
            self._fields = []
            for field in file.schema_arrow:
                storage_type = getattr(field.type, "storage_type", field.type)
                if any(matches(storage_type) for matches in non_scalar):
                    log.warning("%s: left out %r: its type is %s", path, field.name, field.type)
                elif not field.name.startswith("__index_level_"):  # pandas's unnamed index
                    self._fields.append(field.name)
        self.header = [name.strip() for name in self._fields]
        if not any(self.header):
            raise DataError(f"{path} has no column of numbers or text.")
        check_unique_names(path, self.header)

    def format_location(self, row_number: int) -> str:
        """Returns the path and the row's number, for an error message."""
        return f"{self.path}, row {row_number}"

    def iter_chunks(self) -> Iterator[TableChunk]:
        """Yields every row. A null is an empty cell, and a float keeps its full precision."""
        start = 1
        with self._open_file() as (arrow, file):
            for batch in file.iter_batches(_CHUNK_ROW_COUNT, columns=self._fields):
                columns = [
                    tuple(column.cast(arrow.string()).fill_null("").to_pylist())
                    for column in batch.columns
                ]
                yield TableChunk(list(range(start, start + len(batch))), columns)
                start += len(batch)

    @contextmanager
    def _open_file(self) -> Iterator[tuple[Any, Any]]:
        try:
            import pyarrow.parquet
        except ImportError as error:
            raise ConfigurationError(
                f"Reading {self.path} needs pyarrow: pip install 'fedwarden[parquet]'."
            ) from error
        try:
            with self.path.open("rb") as stream:
                yield pyarrow, pyarrow.parquet.ParquetFile(stream)
        except pyarrow.ArrowException as error:
            raise DataError(
                f"{self.path} cannot be read as Parquet: {error}. Save or copy the file again."
            ) from error
