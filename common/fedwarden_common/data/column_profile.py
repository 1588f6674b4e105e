"""Statistics of a table's column, computed in one pass and bounded memory."""

import math
from array import array
from collections import Counter
from collections.abc import Sequence

import numpy as np

from fedwarden_common.data import labels
from fedwarden_common.data.contract import Column, normalize_name
from fedwarden_common.data.csv_numbers import MISSING_MARKERS, is_number, parse_numbers
from fedwarden_common.data.dataset import Array

_MAX_DISTINCT_COUNT = 10_000
_HASHED_ROW_COUNT = 1000


class ColumnProfile:
    """Accumulates the statistics of the column `name`, whose numbers use `decimal_mark`.

    `has_overflowed` is set, and `cell_counts` stops growing, above `_MAX_DISTINCT_COUNT` values.
    """

    def __init__(self, name: str, decimal_mark: str | None) -> None:
        self.name = name
        self.decimal_mark = decimal_mark
        self.row_count = 0
        self.number_count = 0
        self.text_count = 0
        self.mean = 0.0
        self.squared_deviation_sum = 0.0
        self.first_invalid_cell: tuple[int, str] | None = None
        self.cell_counts: Counter[str] = Counter()
        self.has_overflowed = False
        self.first_value: float | None = None
        self.is_consecutive = True
        self.is_integral = True
        self.cell_hashes = array("q")
        """Hashes of the first cells, to compare this column with another."""

    def add_cells(self, cells: Sequence[str], line_numbers: Sequence[int]) -> None:
        """Adds the next `cells` of the column, which are on `line_numbers` of the file."""
        self.cell_hashes.extend(map(hash, cells[: max(0, _HASHED_ROW_COUNT - self.row_count)]))
        self.row_count += len(cells)
        if self.has_overflowed and not self.number_count:
            return  # free text
        if not self.has_overflowed:
            self.cell_counts.update(cells)
            self.has_overflowed = len(self.cell_counts) > _MAX_DISTINCT_COUNT
        values = parse_numbers(cells, self.decimal_mark)
        invalid_indices = np.flatnonzero(np.isinf(values))
        if len(invalid_indices):
            index = int(invalid_indices[0])
            self.first_invalid_cell = self.first_invalid_cell or (line_numbers[index], cells[index])
            self.text_count += 0 if is_number(cells[index]) else len(invalid_indices)
        if self.first_value is None:
            self.first_value = values[0]
        row_numbers = self.first_value + np.arange(self.row_count - len(cells), self.row_count)
        self.is_consecutive &= not len(invalid_indices) and np.array_equal(values, row_numbers)
        self._add_numbers(values[np.isfinite(values)])

    def _add_numbers(self, values: Array) -> None:
        """Chan's variance update, which is stable when the mean is far larger than the spread."""
        if len(values):
            self.is_integral &= bool((values == np.round(values)).all())
            total_count, mean_difference = (
                self.number_count + len(values),
                values.mean() - self.mean,
            )
            self.squared_deviation_sum += len(values) * (
                values.var() + mean_difference**2 * self.number_count / total_count
            )
            self.mean += mean_difference * len(values) / total_count
            self.number_count = total_count

    @property
    def is_numeric(self) -> bool:
        """Whether the column holds numbers. A few text cells among them are typos to report."""
        return self.number_count >= 4 * self.text_count and bool(
            self.number_count or self.first_invalid_cell
        )

    def create_numeric_column(self) -> Column:
        """Returns this column as a number, standardised by its mean and standard deviation."""
        deviation = math.sqrt(self.squared_deviation_sum / max(1, self.number_count))
        is_constant = deviation <= 1e-12 * abs(self.mean)
        scale = max(1.0, abs(self.mean)) if is_constant else deviation
        return Column(
            name=self.name,
            mean=self.mean,
            scale=scale,
            sparse=self.number_count < self.row_count / 2,
        )

    def count_values(self) -> Counter[str]:
        """Returns the row count of each normalized value, except missing-value markers."""
        counts: Counter[str] = Counter()
        for cell, count in self.cell_counts.items():
            counts[normalize_name(cell)] += count
        return Counter(
            {name: count for name, count in counts.items() if name not in MISSING_MARKERS}
        )

    def list_categories(self, min_row_count: int) -> tuple[str, ...]:
        """Returns the sorted, normalized values in `min_row_count` or more rows, "NA" included."""
        counts: Counter[str] = Counter()
        for cell, count in self.cell_counts.items():
            counts[
                str(labels.get_class_key(cell)) if self.is_numeric else normalize_name(cell)
            ] += count
        excluded = MISSING_MARKERS if self.is_numeric else {""}
        return tuple(
            sorted(name for name in counts.keys() - excluded if counts[name] >= min_row_count)
        )

    def create_category_column(self, categories: Sequence[str]) -> Column:
        """Returns this column, one-hot encoded over `categories`."""
        is_sparse = not self.has_overflowed and self.count_values().total() < self.row_count / 2
        return Column(
            name=self.name, categories=tuple(map(normalize_name, categories)), sparse=is_sparse
        )

    def infer_classes(self) -> tuple[str, ...] | None:
        """Returns the class names, or None if the values are continuous or too many."""
        if self.has_overflowed:
            return None
        if not self.is_numeric:
            return labels.sort_classes(filter(str.strip, self.cell_counts))
        values = np.unique(parse_numbers(list(self.cell_counts), self.decimal_mark))
        values = values[np.isfinite(values)]
        integers = [int(value) for value in values if value.is_integer()]
        if (
            integers
            and len(integers) == len(values)
            and labels.are_class_labels(integers, self.row_count)
        ):
            return tuple(map(str, integers))
        return None
