"""Reads any form of DATA for prediction: in order, with identifiers and without targets."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched, chain, groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from fedwarden_common import user_code
from fedwarden_common.data import builtin, idx, npz
from fedwarden_common.data.batches import TARGET_KEYS, Collate, Inputs, collate_items, count_rows
from fedwarden_common.data.collated import collate_checked
from fedwarden_common.data.contract import DataContract, format_names, normalize_name
from fedwarden_common.data.custom import CustomSource, build_dataset, read_item
from fedwarden_common.data.dataset import Array, BatchDataset, wrap_batch
from fedwarden_common.data.image_directory import IMAGE_SUFFIXES, ImageFiles, iter_image_files
from fedwarden_common.data.loading import open_source, translate_errors
from fedwarden_common.data.table import TABLE_SUFFIXES, Table
from fedwarden_common.data.table_inputs import InputEncoder
from fedwarden_common.errors import ConfigurationError, DataError

log = logging.getLogger(__name__)

_BLOCK_CELL_COUNT = 1 << 19
_BLOCK_ITEM_COUNT = 64
# A smaller table may hold mostly new categories by chance, such as one new ward's patients.
_MIN_CATEGORY_CHECK_ROW_COUNT = 100


@dataclass
class ExampleBlock:
    """Consecutive examples, and the text columns that are copied beside their predictions.

    `has_identifiers` says whether those columns identify an example.
    """

    dataset: BatchDataset
    copied_columns: Mapping[str, Sequence[str]]
    has_identifiers: bool = False


def iter_unlabelled(
    spec: str,
    contract: DataContract,
    kept_names: Sequence[str] = (),
    collate: Collate | None = None,
) -> Iterator[ExampleBlock]:
    """Yields the examples at `spec` under `contract`, from its test split if it has two.

    `kept_names` are the columns of a table to copy besides its identifiers. `collate` batches the
    items of a `file.py:function`. Raises `DataError` if the inputs violate the contract.
    """
    contract = contract.model_copy(update={"inputs_only": True})
    path = Path(spec).expanduser()
    suffix = path.suffix.lower() if path.is_file() else ""
    with translate_errors(spec):
        if suffix in TABLE_SUFFIXES:
            yield from _iter_table(path, contract, kept_names)
        elif kept_names:
            raise ConfigurationError(f"--keep needs a CSV or Parquet file, and {spec} is neither.")
        elif user_code.is_function_spec(spec):
            yield from _iter_custom(spec, contract, collate)
        elif suffix == ".npz":
            source = npz.open_npz(path, "test", read_targets=False)
            yield ExampleBlock(source.load(contract), {})
        elif spec in builtin.NAMES or not (spec and (path.is_dir() or suffix in IMAGE_SUFFIXES)):
            yield ExampleBlock(open_source(spec, "test", None, None).load(contract), {})
        elif path.is_dir() and idx.find_image_files(path):
            source = idx.open_idx(path, "test", read_targets=False)
            yield ExampleBlock(source.load(contract), {})
        else:
            yield _read_images(path, contract)


def _wrap_inputs(inputs: Inputs) -> BatchDataset:
    return wrap_batch((inputs, torch.empty(count_rows(inputs), 0)))


def _iter_table(
    path: Path, contract: DataContract, kept_names: Sequence[str]
) -> Iterator[ExampleBlock]:
    table = Table(path, contract.columns or ())
    encoder = InputEncoder(table, contract)
    identifiers = [n for n in contract.identifiers if normalize_name(n) in table.indices_by_key]
    if contract.identifiers and not (identifiers or kept_names):
        log.warning(
            "%s has none of the identifier columns %s, so the output numbers the rows. To copy "
            "another column, add --keep COLUMN.",
            path,
            format_names(list(contract.identifiers)),
        )
    indices = {
        table.file.header[i]: i for i in map(table.get_column_index, [*identifiers, *kept_names])
    }
    blank_row_count = first_blank_line = 0
    parts: list[Array] = []
    copied: dict[str, list[str]] = {name: [] for name in indices}

    def create_block() -> ExampleBlock:
        dataset = _wrap_inputs(torch.from_numpy(np.concatenate(parts)))
        return ExampleBlock(dataset, copied, has_identifiers=bool(identifiers))

    for chunk in table.file.iter_chunks():
        if sum(map(len, parts)) * (encoder.width + 16 * len(indices)) > _BLOCK_CELL_COUNT:
            yield create_block()
            parts, copied = [], {name: [] for name in indices}
        parts.append(encoder.encode_chunk(chunk))
        blank_lines = encoder.find_blank_lines(chunk, parts[-1])
        blank_row_count += len(blank_lines)
        first_blank_line = first_blank_line or next(iter(blank_lines), 0)
        for name, index in indices.items():
            copied[name] += chunk.columns[index]
    encoder.check_categories(_MIN_CATEGORY_CHECK_ROW_COUNT)
    if blank_row_count:
        log.warning(
            "%s: every input is blank, so the prediction says nothing about this row (%d in all)",
            table.file.format_location(first_blank_line),
            blank_row_count,
        )
    if encoder.blank_columns:
        names = format_names(list(encoder.blank_columns))
        log.warning("%s: every row is blank in %s, so the model sees no such values", path, names)
    yield create_block()


def _read_images(path: Path, contract: DataContract) -> ExampleBlock:
    directory = path if path.is_dir() else path.parent
    paths = list(iter_image_files(path)) if path.is_dir() else [str(path)]
    if not paths:
        raise DataError(f"{path} holds no images. Pass a directory of images, or a data file.")
    fetch = ImageFiles(paths, str(path)).create_fetch(contract)
    names = [os.path.relpath(file, directory) for file in paths]
    dataset = BatchDataset(fetch, torch.empty(len(paths), 0), is_lazy=True)
    return ExampleBlock(dataset, {"file": names}, has_identifiers=True)


class _InputDataset(Dataset[tuple[Any, Array]]):
    """The input of each item of `dataset`, with an empty target in place of any that it has."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> tuple[Any, Array]:
        item = self._dataset[index]
        if isinstance(item, Mapping):
            target_key = next((key for key in TARGET_KEYS if key in item), None)
            item = {name: value for name, value in item.items() if name != target_key}
        elif isinstance(item, tuple | list) and item and not np.isscalar(item[0]):
            item = item[0]
        return item, np.empty(0, np.float32)


def _iter_custom(
    spec: str, contract: DataContract, collate: Collate | None
) -> Iterator[ExampleBlock]:
    dataset = build_dataset(spec)
    if not collate:
        dataset = _InputDataset(dataset)
        if _needs_conversion(read_item(dataset, 0, spec)[0], contract):
            yield ExampleBlock(CustomSource(dataset, spec).load(contract), {})
            return
    items = (read_item(dataset, index, spec) for index in range(len(dataset)))
    # Padding without an attention mask would make a prediction depend on its batch.
    groups = groupby(items, lambda item: None if collate else _get_unmasked_shapes(item[0]))
    for block in chain.from_iterable(
        batched(group, _BLOCK_ITEM_COUNT, strict=False) for _, group in groups
    ):
        inputs = collate_checked(block, collate or collate_items, spec)[0]
        yield ExampleBlock(_wrap_inputs(inputs), {})


def _needs_conversion(first_input: Any, contract: DataContract) -> bool:
    """Returns whether training scales and checks such inputs, rather than only collating them."""
    if isinstance(first_input, Mapping | tuple):
        return False
    is_bytes = getattr(first_input, "dtype", None) in (torch.uint8, np.uint8)
    is_image = is_bytes or isinstance(first_input, Image.Image)
    return bool(is_image or contract.input_shape or contract.value_range)


def _get_unmasked_shapes(inputs: Any) -> list[tuple[int, ...]]:
    if isinstance(inputs, Mapping):
        if inputs.keys() & {"input_ids", "attention_mask"}:
            return []
        inputs = tuple(inputs.values())
    values = inputs if isinstance(inputs, tuple) else (inputs,)
    return [tuple(x.shape if isinstance(x, Tensor) else np.shape(x)) for x in values]
