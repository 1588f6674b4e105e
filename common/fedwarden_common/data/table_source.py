"""A table as a dataset. Columns match by name and are scaled with the coordinator's statistics."""

import csv
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedwarden_common.data import labels, table_labels
from fedwarden_common.data.array_buffer import buffer_blocks
from fedwarden_common.data.column_profile import ColumnProfile
from fedwarden_common.data.column_selection import select_inputs
from fedwarden_common.data.column_types import ColumnType, resolve_column_types
from fedwarden_common.data.contract import (
    Column,
    DataContract,
    TaskName,
    format_names,
    normalize_name,
)
from fedwarden_common.data.csv_rows import CsvFile
from fedwarden_common.data.dataset import Array, BatchDataset, take_inputs
from fedwarden_common.data.identifiers import find_identifiers
from fedwarden_common.data.table import Table
from fedwarden_common.data.table_inputs import InputEncoder
from fedwarden_common.errors import ConfigurationError, DataError

_LABEL_KINDS: dict[TaskName | None, Any] = {
    "regression": "number",
    "classification": "category",
    "binary": "category",
}
_LABEL_NAMES = ("label", "target", "class", "y")
# In fewer rows than this, a column may be wholly blank by chance.
_MIN_BLANK_ROW_COUNT = 10


class TableSource(Table):
    """The CSV or Parquet file at `path`. `column_types` holds the `--column` options."""

    def __init__(
        self, path: Path, column_types: Mapping[str, str], expected_columns: Sequence[Column] = ()
    ) -> None:
        super().__init__(path, expected_columns)
        self.types = resolve_column_types(column_types, self.indices_by_name, str(path))

    def describe(self, given: DataContract) -> DataContract:
        """Returns the contract inferred from the table and the operator's options in `given`.

        Raises `DataError` if the header, a label or a number is invalid.
        """
        if isinstance(self.file, CsvFile) and not given.labels:
            self.file.check_header()
        profiles = {
            index: ColumnProfile(name, self.decimal_mark)
            for name, index in self.indices_by_name.items()
        }
        label_indices = self._find_labels(given)
        target = profiles[label_indices[0]]
        target_type = self._get_label_type(target.name, given)
        classes = given.classes or target_type.categories
        for chunk in self.file.iter_chunks():
            for index in label_indices:
                table_labels.check_labels(self, chunk, index, classes)
            for index, profile in profiles.items():
                profile.add_cells(chunk.columns[index], chunk.line_numbers)
        stated_names = [name for name, type_ in self.types.items() if type_.kind == "identifier"]
        identifiers = find_identifiers(profiles.values(), stated_names)
        is_confirmed = given.labels or classes or target.name in self.types
        if target.name in identifiers and not (
            is_confirmed or normalize_name(target.name) in _LABEL_NAMES
        ):
            raise DataError(
                f"The last column of {self.path}, {target.name!r}, seems to be an identifier: "
                f"{identifiers[target.name]}. Name the column to predict with --label."
            )
        targets = [profiles.pop(index) for index in label_indices]
        columns, excluded_identifiers = select_inputs(
            profiles.values(), self.types, identifiers, self.path
        )
        for column in columns:
            if not column.categories:
                self._check_numbers(profiles[self.indices_by_name[column.name]])
        if len(targets) > 1 or given.task == "multilabel":
            label_fields = self._describe_labels(targets, given)
        else:
            label_fields = self._describe_label(target, target_type, classes)
        return DataContract(
            input_shape=(sum(column.width for column in columns),),
            images=False,
            columns=columns,
            identifiers=excluded_identifiers,
            **label_fields,
        )

    def _find_labels(self, given: DataContract) -> list[int]:
        excluded = {
            self.indices_by_name[name]
            for name, type_ in self.types.items()
            if type_.kind in ("identifier", "ignored")
        }
        if given.labels:
            names = [name for label in given.labels for name in self._split_names(label.name)]
            indices = list(dict.fromkeys(map(self.get_column_index, names)))
        else:
            candidates = [
                self.indices_by_key[name] for name in _LABEL_NAMES if name in self.indices_by_key
            ]
            candidates += reversed(self.indices_by_name.values())
            indices = [index for index in candidates if index not in excluded][:1]
        if not indices or excluded.intersection(indices):
            raise DataError(
                f"--column excludes the label of {self.path}. State it as number or category."
            )
        return indices

    def _split_names(self, text: str) -> list[str]:
        """Returns `text` if it names a column, or else its comma-separated parts."""
        if normalize_name(text) in self.indices_by_key:
            return [text]
        return next(csv.reader([normalize_name(text)], skipinitialspace=True)) or [text]

    def _get_label_type(self, name: str, given: DataContract) -> ColumnType:
        """Returns how to read the label `name`. The task overrides `--column`."""
        if given.task == "regression" and given.classes:
            raise ConfigurationError("--classes does not apply to --task regression.")
        stated_type = self.types.get(name, ColumnType("inferred"))
        kind = _LABEL_KINDS.get(given.task, stated_type.kind)
        return stated_type if kind == stated_type.kind else ColumnType(kind)

    def _describe_label(
        self, target: ColumnProfile, target_type: ColumnType, stated_classes: tuple[str, ...] | None
    ) -> dict[str, Any]:
        classes = stated_classes or self._infer_classes(target, target_type)
        return {
            "classes": classes,
            "class_origin": "given" if stated_classes else "data",
            "outputs": None if classes else 1,
            "label": Column(name=target.name) if classes else target.create_numeric_column(),
        }

    def _describe_labels(self, targets: list[ColumnProfile], given: DataContract) -> dict[str, Any]:
        """Returns the contract's fields for a multi-label task or a multi-output regression."""
        names = tuple(target.name for target in targets)
        if given.classes or given.task not in (None, "multilabel", "regression", "custom"):
            option = "--classes" if given.classes else f"--task {given.task}"
            raise ConfigurationError(
                f"{option} does not apply to the label columns {format_names(list(names))}, which "
                "make a multi-label task or a regression. Leave it out, or name one column."
            )
        fields: dict[str, Any] = {"requires": ("label_columns",)}
        is_stated_numeric = any(self._get_label_type(n, given).kind == "number" for n in names)
        are_quantities = all(target.is_numeric for target in targets) and not any(
            map(table_labels.holds_flags, targets)
        )
        if given.task == "multilabel" or not (is_stated_numeric or are_quantities):
            columns = tuple(Column(name=name) for name in names)
            return fields | {"labels": columns, "classes": names, "dense_targets": True}
        for target in targets:
            self._check_numbers(target)
        columns = tuple(target.create_numeric_column() for target in targets)
        return fields | {"labels": columns, "outputs": len(columns)}

    def _infer_classes(
        self, target: ColumnProfile, target_type: ColumnType
    ) -> tuple[str, ...] | None:
        """Returns the class names in `target`, or None for a regression."""
        if target_type.kind == "category" and not target.has_overflowed:
            return labels.sort_classes(target.cell_counts)
        if target_type.kind == "number" or (target.is_numeric and target_type.kind != "category"):
            self._check_numbers(target)
            return None if target_type.kind == "number" else target.infer_classes()
        classes = target.infer_classes()
        if len(classes or ()) in (0, target.row_count):
            raise DataError(
                f"The column {target.name!r} of {self.path} has too many different values to be "
                "classes. Name the column to predict with --label."
            )
        stems = Counter(normalize_name(name).rstrip(".,;:") for name in classes or ())
        stem, count = stems.most_common(1)[0]
        if count > 1 or len(stems) == 1:
            problem = f"{count} spellings of" if count > 1 else "only the value"
            raise DataError(
                f"The label column {target.name!r} of {self.path} has {problem} {stem!r}. Correct "
                "it, list the classes with --classes, or name another column with --label."
            )
        return classes

    def _check_numbers(self, profile: ColumnProfile) -> None:
        if profile.first_invalid_cell:
            raise self.create_number_error(profile.name, *profile.first_invalid_cell)

    def load(self, contract: DataContract) -> BatchDataset:
        """Returns the dataset under `contract`. Raises `DataError` if the table violates it."""
        encoder = InputEncoder(self, contract)
        targets: list[Array] = []

        def iter_blocks() -> Iterator[bytes]:
            for chunk in self.file.iter_chunks():
                targets.append(table_labels.encode_targets(self, chunk, contract))
                yield encoder.encode_chunk(chunk).tobytes()

        x = buffer_blocks(iter_blocks()).view(np.float32).reshape(-1, encoder.width)
        # Format 1 imputes a wholly blank column.
        if contract.format > 1 and encoder.blank_columns and len(x) >= _MIN_BLANK_ROW_COUNT:
            names = list(encoder.blank_columns)
            raise DataError(
                f"All {len(x):,} rows of {self.path} are blank in {format_names(names)}. "
                "Export the table with these values, or ask the operator for a run with "
                f"--column {shlex.quote(f'{names[0]}=ignored')}."
            )
        encoder.check_categories()
        return BatchDataset(partial(take_inputs, x), torch.from_numpy(np.concatenate(targets)))
