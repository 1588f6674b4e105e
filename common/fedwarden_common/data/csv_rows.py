"""Reads the header and rows of a CSV file as spreadsheets save it, in chunks."""

import csv
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from charset_normalizer import from_bytes

from fedwarden_common.data.contract import Column, normalize_name
from fedwarden_common.data.csv_numbers import MISSING_MARKERS, is_number
from fedwarden_common.errors import DataError

log = logging.getLogger(__name__)

_HEAD_BYTES = 1 << 20
_HEAD_ROWS = 50
_HEADER_CHECK_ROWS = 1000
_CHUNK_ROWS = 500  # few enough to stay in the cache
_DELIMITERS = "\t;|,"  # the comma is last in a tie, since it is also a decimal mark
_TOTAL_LABELS = {"total", "totals", "grand total", "sum"}


@dataclass
class TableChunk:
    """Consecutive rows of a table: the cells of each column, and each row's line number."""

    line_numbers: list[int]
    columns: list[tuple[str, ...]]


class CsvFile:
    """The CSV file at `path`, with its encoding, delimiter and header detected.

    `expected_columns`, from a contract, identify the header however few rows follow it. Raises
    `DataError` if the file is not text or has no valid header.
    """

    def __init__(self, path: Path, expected_columns: Sequence[Column] = ()) -> None:
        self.path = path
        self._expected = {normalize_name(column.name): column for column in expected_columns}
        self._total_line = 0
        with path.open("rb") as file:
            head = b"".join(file.readlines(_HEAD_BYTES))
        if len(head) > _HEAD_BYTES:
            head = head[: head.rfind(b"\n")] or head
        match = from_bytes(head, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=9).best()
        if match is None or "\0" in str(match):
            raise DataError(f"{path} is not text. Save it as CSV UTF-8.")
        self.encoding = "utf-8-sig" if match.encoding == "utf_8" else match.encoding
        if not (expected_columns and self._match_header()):
            self.delimiter = max(_DELIMITERS, key=self._score_delimiter)
            self.header_line, self.header = self._find_header()

    def format_location(self, line_number: int) -> str:
        """Returns the path and the line's number, for an error message."""
        return f"{self.path}, line {line_number}"

    def check_header(self) -> None:
        """Raises `DataError` if the header's cells resemble the values below them."""
        rows = [row for _, row in islice(self._iter_data_rows(), _HEADER_CHECK_ROWS)]
        recurring_count = number_count = 0
        for name, cells in zip(self.header, zip(*rows, strict=True), strict=True):
            values = set(map(normalize_name, cells)) - MISSING_MARKERS
            if normalize_name(name) in MISSING_MARKERS or not values:
                continue
            if sum(map(is_number, values)) < 0.8 * len(values):
                recurring_count += normalize_name(name) in values
            elif is_number(name):
                number_count += 1
            else:
                return  # text above numbers
        is_numbered = self.header[:2] == ["0", "1"]  # pandas's default names
        if recurring_count + (0 if is_numbered else 2 * number_count) >= 2 - is_numbered:
            raise DataError(
                f"{self.format_location(self.header_line)}: this looks like an example, not a "
                "header. Add a first row that names every column. If it is the header, confirm "
                "that by naming the column to predict with --label."
            )

    def iter_chunks(self) -> Iterator[TableChunk]:
        """Yields the rows below the header. Raises `DataError` for a malformed row."""
        rows = self._iter_data_rows()
        while chunk := list(islice(rows, _CHUNK_ROWS)):
            columns = list(zip(*(row for _, row in chunk), strict=True))
            yield TableChunk([line for line, _ in chunk], columns)

    def _iter_data_rows(self) -> Iterator[tuple[int, list[str]]]:
        width, previous, is_first = len(self.header), None, True
        for line, row in self._iter_rows(self.delimiter, strict=True):
            if line <= self.header_line or (
                row[0].strip() == self.header[0] and self._is_header(row)
            ):
                continue
            if previous:
                is_first = False
                yield previous if len(previous[1]) == width else self._trim_row(*previous)
            previous = line, row
        if previous is None:
            raise DataError(f"{self.path} has a header but no rows below it.")
        if is_first or not self._is_total(*previous):
            yield self._trim_row(*previous)
        elif previous[0] != self._total_line:
            self._total_line = previous[0]
            log.warning("%s: skipped as a row of totals", self.format_location(previous[0]))

    def _is_total(self, line: int, row: list[str]) -> bool:
        """Returns whether `row` starts with a word such as "Total" that is not a category."""
        index, word = next((i, normalize_name(cell)) for i, cell in enumerate(row) if cell.strip())
        if word.rstrip(":") not in _TOTAL_LABELS:
            return False
        column = self._expected.get(normalize_name("".join(self.header[index : index + 1])))
        return not (column and word in (column.categories or ())) and not any(
            self.header_line < other_line < line and normalize_name(cell) == word
            for other_line, other_row in islice(self._iter_rows(self.delimiter), _HEADER_CHECK_ROWS)
            for cell in other_row[index : index + 1]
        )

    def _is_header(self, row: list[str]) -> bool:
        """Returns whether `row` repeats the header, as it does in concatenated exports."""
        return [cell.strip() for cell in row[: len(self.header)]] == self.header

    def _trim_row(self, line: int, row: list[str]) -> tuple[int, list[str]]:
        width = len(self.header)
        if len(row) < width or "".join(row[width:]).strip():
            raise DataError(
                f"{self.path}, line {line}: {len(row)} cell(s), but the header on line "
                f"{self.header_line} has {width}. Remove the line unless it is data, and quote "
                f"any cell that contains {self.delimiter!r}."
            )
        return line, row[:width]

    def _iter_rows(self, delimiter: str, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
        """Yields each non-blank row with the number of the line on which it starts."""
        with self.path.open(encoding=self.encoding, newline="") as file:
            reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
            line = 1
            try:
                for row in reader:
                    if strict and reader.line_num > line:
                        self._check_quotes(line, row)
                    if row and (row[0].strip() or "".join(row).strip()):
                        yield line, row
                    line = reader.line_num + 1
            except UnicodeError as error:
                raise DataError(
                    f"{self.path} is not all in one encoding. Save it as CSV UTF-8."
                ) from error
            except csv.Error as error:
                if strict:
                    raise DataError(
                        f"{self.path}, line {line}: {error}. Look for a quote that is not closed."
                    ) from error

    def _check_quotes(self, line: int, row: list[str]) -> None:
        """Rejects an unclosed quote, which would silently merge later rows into one cell."""
        rows_inside = (text for cell in row for text in cell.splitlines()[1:])
        if any(text.count(self.delimiter) == len(self.header) - 1 > 1 for text in rows_inside):
            raise DataError(
                f"{self.path}, line {line}: a quote spans the following rows. Close or remove it."
            )

    def _score_delimiter(self, delimiter: str) -> int:
        """Returns how many of the first rows `delimiter` splits into the modal cell count."""
        widths = Counter(len(row) for _, row in islice(self._iter_rows(delimiter), _HEAD_ROWS))
        return max((count for width, count in widths.items() if width > 1), default=0)

    def _match_header(self) -> bool:
        """Selects the first row that names all expected columns. Returns whether there is one."""
        for delimiter in sorted(_DELIMITERS, key=self._score_delimiter, reverse=True):
            for line, row in islice(self._iter_rows(delimiter), _HEAD_ROWS):
                if self._expected.keys() <= set(map(normalize_name, row)):
                    self.delimiter, self.header_line = delimiter, line
                    self.header = _trim_names(row)
                    check_unique_names(self.path, [name for name in self.header if name])
                    return True
        return False

    def _find_header(self) -> tuple[int, list[str]]:
        """Returns the first row with the modal number of filled cells. Titles have fewer."""
        rows = list(islice(self._iter_rows(self.delimiter), _HEAD_ROWS))
        filled_counts = [sum(bool(cell.strip()) for cell in row) for _, row in rows]
        modal_count = max(sorted(filled_counts, reverse=True), key=filled_counts.count, default=0)
        for (line, row), count in zip(rows, filled_counts, strict=True):
            # pandas leaves its index column unnamed.
            if count >= 2 and count + (not row[0].strip()) >= modal_count:
                names = _trim_names(row)
                self._check_names(line, [name for name in names if name])
                return line, names
        raise DataError(
            f"{self.path} holds no table. It needs a header that names every column, and at least "
            "two columns, separated by commas, semicolons or tabs."
        )

    def _check_names(self, line: int, names: list[str]) -> None:
        numbers = [name for name in names if is_number(name)]
        is_consecutive = numbers == [str(number) for number in range(len(numbers))]
        if len(numbers) >= len(names) / 2 and not (is_consecutive and len(numbers) > 1):
            raise DataError(
                f"{self.path}, line {line}: this looks like an example, not a header. "
                "Add a first row that names every column."
            )
        check_unique_names(self.path, names)


def _trim_names(row: list[str]) -> list[str]:
    names = [cell.strip() for cell in row]
    while not names[-1]:
        names.pop()
    return names


def check_unique_names(path: Path, names: list[str]) -> None:
    """Raises `DataError` if two of the column `names` in the file at `path` match."""
    name, count = Counter(map(normalize_name, names)).most_common(1)[0]
    if count > 1:
        raise DataError(
            f"{path} has {count} columns named {name!r}. Rename them, or add a header if the file "
            "has none."
        )
