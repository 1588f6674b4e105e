"""Turns a DATA argument into a contract, or into a dataset that satisfies one."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Protocol

import torch
from pydantic import ValidationError
from torch import Tensor
from torch.utils.data import Dataset

from fedwarden_common import user_code
from fedwarden_common.data import builtin, idx, image_directory, npz
from fedwarden_common.data.batches import Collate
from fedwarden_common.data.collated import CollatedDataset
from fedwarden_common.data.contract import Column, DataContract, Split, TaskName, ValueRange
from fedwarden_common.data.custom import open_custom_source
from fedwarden_common.data.dataset import BatchDataset, get_length, read_batch, read_targets
from fedwarden_common.data.table import TABLE_SUFFIXES
from fedwarden_common.data.table_source import TableSource
from fedwarden_common.errors import (
    ConfigurationError,
    DataError,
    format_validation_error,
    suggest_choice,
)

_SUPPORTED_FORMS = (
    "DATA is a built-in name, a directory of IDX files, a directory of images by class, an .npz, "
    "a .csv, a .parquet, or file.py:function."
)


class DataSource(Protocol):
    """A reader for one form of DATA."""

    def describe(self, given: DataContract) -> DataContract:
        """Returns the contract inferred from the data and the operator's options in `given`."""

    def load(self, contract: DataContract) -> BatchDataset:
        """Returns the dataset under `contract`. Raises `DataError` if the data violates it."""


def describe(
    spec: str,
    *,
    classes: Sequence[str] | None = None,
    label: str | Sequence[str] | None = None,
    input_shape: tuple[int, ...] | None = None,
    split: Split = "train",
    columns: Mapping[str, str] | None = None,
    value_range: ValueRange | Literal["none"] | None = None,
    task: TaskName | None = None,
    collate: Collate | None = None,
) -> DataContract:
    """Returns the contract that `init` records from the `split` of the data at `spec`.

    The other keywords override what the data says. `classes` are in output order, `label` names the
    column or columns to predict and `input_shape` is that of one example. `columns` maps a name or
    a glob pattern to "number", "category", "category:a,b", "identifier" or "ignored". `value_range`
    holds the stored values that map to 0 and 1, or is "none" to leave arrays unscaled. `task`
    decides what the targets are, and `collate` batches the items of a `file.py:function`.

    Raises `DataError` if the data is unreadable, ambiguous or does not suit the keywords, and
    `ConfigurationError` if a keyword is invalid.
    """
    label_names = [label] if isinstance(label, str) else label or ()
    with translate_errors(spec):
        given = DataContract(
            classes=None if classes is None else tuple(name.strip() for name in classes),
            labels=tuple(Column(name=name) for name in label_names),
            input_shape=input_shape,
            images=False if value_range == "none" else None,
            value_range=None if value_range == "none" else value_range,
            task=task,
        )
        source = open_source(spec, split, columns, collate)
        contract = source.describe(given).model_copy(update={"format": 2})
        if (label_names or columns) and not contract.columns:
            raise ConfigurationError(
                f"Only a CSV or Parquet file has columns, and {spec} is neither."
            )
        if value_range and (contract.columns or contract.value_range != given.value_range):
            raise ConfigurationError(
                f"--value-range does not apply to {spec}: image files are always scaled, and "
                "tables are standardised by column."
            )
        overrides: dict[str, object] = {}
        if classes is not None:
            overrides |= {"classes": given.classes, "class_origin": "given", "outputs": None}
        if input_shape is not None:
            if contract.images and contract.input_shape and len(input_shape) == 2:
                input_shape = (contract.input_shape[0], *input_shape)
            overrides["input_shape"] = tuple(input_shape)
        if overrides or value_range or columns:
            contract = contract.model_copy(update=overrides)
            source.load(contract)  # the overrides must suit the data
        return contract


def load(
    spec: str, contract: DataContract, split: Split = "train", *, collate: Collate | None = None
) -> BatchDataset:
    """Returns the `split` of the data at `spec`, converted as `contract` prescribes.

    Data with a single split serves as either. `collate` is as in `describe`.
    Raises `DataError` if the data is unreadable or
    violates the contract.
    """
    with translate_errors(spec):
        return open_source(spec, split, None, collate, contract.columns or ()).load(contract)


def has_test_split(spec: str) -> bool:
    """Returns whether the data at `spec` has a test split apart from its training split."""
    if spec in builtin.NAMES or user_code.is_function_spec(spec):
        return spec in builtin.NAMES
    with translate_errors(spec):
        path = Path(spec).expanduser()
        if path.is_dir():
            return (
                len(idx.find_image_files(path) or image_directory.find_split_directories(path)) == 2
            )
        return path.suffix.lower() == ".npz" and npz.has_both_splits(path)


def to_tensors(
    dataset: Dataset[Any], limit: int | None = None, seed: int = 0
) -> tuple[Any, Tensor]:
    """Returns the inputs and targets of `dataset` as one batch, in order.

    If it has more than `limit` examples, returns a sample drawn with `seed` and stratified by
    class.
    """
    indices = torch.arange(get_length(dataset))
    if limit is not None and limit < len(indices):
        indices = _sample_stratified(read_targets(dataset), limit, seed)
    first_x, first_y = read_batch(dataset, indices[:1])
    if isinstance(dataset, CollatedDataset) or not isinstance(first_x, Tensor):
        return read_batch(dataset, indices)  # in one batch, so that it is padded to one length
    x: Any = first_x.new_empty((len(indices), *first_x.shape[1:]))
    y = first_y.new_empty((len(indices), *first_y.shape[1:]))
    step = max(1, (4 << 20) // first_x.nbytes)
    for start in range(0, len(indices), step):
        part = slice(start, start + step)
        x[part], y[part] = read_batch(dataset, indices[part])
    return x, y


def interleave_classes(order: Tensor, targets: Tensor, offset: float = 0) -> Tensor:
    """Reorders the indices `order` so that every prefix has the class proportions of `targets`.

    A class's first example comes after the fraction `offset` / its size of all examples. Returns
    `order` unchanged unless `targets` are class indices.
    """
    if targets.ndim != 1 or targets.is_floating_point():
        return order
    order = order[targets[order].argsort(stable=True)]
    counts = torch.unique(targets, return_counts=True)[1]
    starts = (counts.cumsum(0) - counts).repeat_interleave(counts)
    ranks = (torch.arange(len(order)) - starts).double() + offset
    return order[(ranks / counts.repeat_interleave(counts)).argsort(stable=True)]


def _sample_stratified(targets: Tensor, limit: int, seed: int) -> Tensor:
    order = torch.randperm(len(targets), generator=torch.Generator().manual_seed(seed))
    # Every class starts at offset 0, so the sample includes the rarest.
    return interleave_classes(order, targets)[:limit].sort().values


def open_source(
    spec: str,
    split: Split,
    columns: Mapping[str, str] | None,
    collate: Collate | None,
    expected_columns: Sequence[Column] = (),
) -> DataSource:
    """Returns the reader for `spec`. Raises `DataError` if it names no supported data."""
    if spec in builtin.NAMES:
        return builtin.open_builtin(spec, split)
    if user_code.is_function_spec(spec):
        return open_custom_source(spec, collate)
    path = Path(spec).expanduser()
    if not spec or not path.exists():
        hint = suggest_choice(spec, builtin.NAMES) if path.name == spec and not path.suffix else ""
        raise DataError(f"There is no data at {spec!r}. {_SUPPORTED_FORMS} {hint}".strip())
    if path.is_dir():
        if idx.find_image_files(path):
            return idx.open_idx(path, split)
        return image_directory.ImageDirectorySource(path, split)
    if path.suffix.lower() == ".npz":
        return npz.open_npz(path, split)
    if path.suffix.lower() in TABLE_SUFFIXES:
        return TableSource(path, columns or {}, expected_columns)
    raise DataError(f"{spec} has an unsupported file type. {_SUPPORTED_FORMS}")


@contextmanager
def translate_errors(spec: str) -> Iterator[None]:
    """Raises a `FedwardenError` that names `spec` in place of an I/O or validation error."""
    try:
        yield
    except OSError as error:
        raise DataError(
            f"Cannot read {error.filename or spec}: {error.strerror or error}."
        ) from error
    except ValidationError as error:
        raise ConfigurationError(
            f"Invalid option for {spec}: {format_validation_error(error)}."
        ) from error
