"""Writes predictions as CSV that is safe to open in a spreadsheet, with arrays in files."""

import csv
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image
from torch import Tensor

from fedwarden_common.errors import ConfigurationError, ModelError
from fedwarden_common.files import replace_atomically
from fedwarden_common.tasks.base import Predictions

# What a spreadsheet would evaluate, except a signed number.
_FORMULA = re.compile(r"(?![+-](\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?\Z)\s*[=+\-@]|[\t\r]")


def escape_formulas(cells: Sequence[str]) -> list[str]:
    """Returns `cells` with an apostrophe before each that a spreadsheet would evaluate."""
    match = _FORMULA.match
    return [f"'{cell}" if match(cell) else cell for cell in cells]


class PredictionWriter:
    """Writes batches of columns to `stream`, which becomes the file `path` unless that is None.

    A column of arrays goes to a directory beside `path`, which appears when `resources` closes.
    """

    def __init__(
        self, stream: IO[str], path: Path | None, input_paths: Sequence[Path], resources: ExitStack
    ) -> None:
        self._writer, self._path = csv.writer(stream), path
        self._input_paths, self._resources = input_paths, resources
        self._names: list[str] | None = None
        self._row_count = 0
        self._directories: dict[str, tuple[str, Path]] = {}

    def write_columns(self, columns: Predictions) -> None:
        """Writes one batch. Raises `ModelError` if its names differ from the first batch's."""
        cells = [self._format_column(name, values) for name, values in columns.items()]
        if self._names is None:
            self._names = list(columns)
            self._writer.writerow(escape_formulas(self._names))
        elif self._names != list(columns):
            raise ModelError("compute_predictions must return the same columns for every batch.")
        self._writer.writerows(zip(*cells, strict=True))
        self._row_count += len(cells[0])

    def _format_column(self, name: str, values: Tensor | Sequence[str]) -> Sequence[str | int]:
        if not isinstance(values, Tensor):
            return escape_formulas(list(map(str, values)))
        if values.shape[1:] not in ((), (1,)):
            return escape_formulas(self._save_arrays(name, values))
        if not values.is_floating_point():
            return values.flatten().long().tolist()
        return [f"{value:.10g}" if value == value else "" for value in values.flatten().tolist()]

    def _save_arrays(self, name: str, arrays: Tensor) -> list[str]:
        """Saves each of `arrays`, and returns the paths relative to the CSV file."""
        if name not in self._directories:
            self._directories[name] = self._create_directory(name)
        directory_name, temporary_directory = self._directories[name]
        is_mask = arrays.ndim == 3 and not arrays.is_floating_point()
        paths = []
        for number, array in enumerate(arrays.numpy(force=True), self._row_count + 1):
            is_png = is_mask and array.min() >= 0 and array.max() < 1 << 16
            file_name = f"{number:06}.{'png' if is_png else 'npy'}"
            if is_png:
                image = Image.fromarray(array.astype(np.uint8 if array.max() < 256 else np.uint16))
                image.save(temporary_directory / file_name, compress_level=1)
            else:
                np.save(temporary_directory / file_name, array)
            paths.append(f"{directory_name}/{file_name}")
        return paths

    def _create_directory(self, name: str) -> tuple[str, Path]:
        if self._path is None:
            raise ConfigurationError(
                f"Each example's {name} is saved as a file beside the CSV. Add --output FILE.csv."
            )
        directory = self._path.with_name(f"{self._path.stem}-{re.sub(r'\W', '_', name)}")
        if directory.exists():
            raise ConfigurationError(f"{directory} exists. Remove it, or choose another --output.")
        for path in self._input_paths:
            if path.is_dir() and directory.resolve().is_relative_to(path.resolve()):
                raise ConfigurationError(
                    f"The files in {directory} would become part of the data in {path}. Choose an "
                    "--output outside it."
                )
        temporary_directory = self._resources.enter_context(replace_atomically(directory))
        temporary_directory.mkdir()
        return directory.name, temporary_directory


@contextmanager
def open_output(path: Path | None, input_paths: Sequence[Path]) -> Iterator[PredictionWriter]:
    """Yields a writer to stdout, or to `path`, which an error leaves as it was.

    Raises `ConfigurationError` if `path` is one of `input_paths`, or may be a file in one.
    """
    with ExitStack() as resources:
        target: Path | int
        if path is None:
            target = sys.stdout.fileno()
        elif path.is_char_device() or path.is_fifo():  # a rename would replace the device
            target, path = path, None
        else:
            _check_distinct(path, input_paths)
            target = resources.enter_context(replace_atomically(path.resolve()))
        # A file's name need not be valid UTF-8.
        with open(
            target,
            "w",
            encoding="utf-8",
            errors="backslashreplace",
            newline="",
            closefd=isinstance(target, Path),
        ) as stream:
            yield PredictionWriter(stream, path, input_paths, resources)


def _check_distinct(path: Path, input_paths: Sequence[Path]) -> None:
    for input_path in filter(Path.exists, input_paths if path.exists() else ()):
        is_inside = path.suffix.lower() != ".csv" and input_path.resolve() in path.resolve().parents
        if is_inside or path.samefile(input_path):
            raise ConfigurationError(f"--output {path} would replace an input. Name a new file.")
