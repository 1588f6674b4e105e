"""Splits a dataset into training, validation and test data."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import numpy as np
import torch
import xxhash
from torch.utils.data import Dataset, Subset

from fedwarden_common.data.batches import list_tensors
from fedwarden_common.data.collated import CollatedDataset
from fedwarden_common.data.contract import DataContract, ValueRange
from fedwarden_common.data.dataset import get_length, read_batch
from fedwarden_common.data.loading import describe, has_test_split, load, to_tensors
from fedwarden_common.errors import DataError
from fedwarden_common.tasks.selection import load_task_class
from fedwarden_lab.data.examples import TensorExamples, create_rng

HOLDOUT_FRACTION = 0.3
MAX_TEST_EXAMPLES = 10_000
_CHUNK_SIZE = 1024


@dataclass(frozen=True)
class DataOptions:
    """The options of `init` that decide how data is read."""

    task: str | None = None
    label: str | None = None
    columns: tuple[tuple[str, str], ...] = ()
    value_range: ValueRange | Literal["none"] | None = None


@dataclass(frozen=True)
class DataSplits:
    """Disjoint training, validation and test data."""

    contract: DataContract
    source: Dataset[Any]
    pool: np.ndarray
    """The rows of `source` that may be assigned to clients."""
    validation: TensorExamples | None
    test: TensorExamples
    """Used by neither training nor detection."""

    @property
    def class_count(self) -> int:
        """The number of classes; 0 unless each example's target is one class."""
        return len(self.contract.classes or ()) if self.contract.has_class_targets else 0

    def read(self, rows: np.ndarray) -> TensorExamples:
        """Return the examples at `rows` of `source`."""
        return _read_examples(self.source, rows)

    def iter_chunks(self, rows: np.ndarray) -> Iterator[TensorExamples]:
        """Yield the examples at `rows` of `source` in order, few enough at a time for memory."""
        return map(self.read, np.array_split(rows, len(rows) // _CHUNK_SIZE + 1))

    @property
    def is_collated(self) -> bool:
        """Whether the task collates the examples, and so may pad them."""
        return isinstance(self.source, CollatedDataset)


def _read_examples(dataset: Dataset[Any], rows: np.ndarray) -> TensorExamples:
    if isinstance(dataset, CollatedDataset):  # as one batch, so that it is padded to one length
        return TensorExamples(*read_batch(dataset, torch.from_numpy(rows)))
    return TensorExamples(*to_tensors(Subset(dataset, rows.tolist())))


def _exclude_duplicates(
    dataset: Dataset[Any], rows: np.ndarray, excluded: TensorExamples
) -> np.ndarray:
    def compute_digests(examples: TensorExamples) -> list[int]:
        tensors = [
            x.reshape(len(x), -1).view(torch.uint8).numpy() for x in list_tensors(examples.x)
        ]
        # Without trailing zeros, because the padding of a sequence depends on its batch.
        return [
            xxhash.xxh3_64_intdigest(b"|".join(row.tobytes().rstrip(b"\0") for row in rows))
            for rows in zip(*tensors, strict=True)
        ]

    excluded_digests = set(compute_digests(excluded))
    parts = np.array_split(rows, len(rows) // 4096 + 1)
    return rows[
        [
            digest not in excluded_digests
            for part in parts
            for digest in compute_digests(_read_examples(dataset, part))
        ]
    ]


@lru_cache(maxsize=8)  # `bench tasks` alternates between eight data sets
def load_splits(
    data: str, validation: str | None, validation_size: int, options: DataOptions | None = None
) -> DataSplits:
    """Load `data` and split it independently of any seed, so that all runs share a test set.

    `validation` is a separate dataset, "none", or None to hold it out of `data`; it is limited to
    `validation_size` examples. `options` are as in `init`. Raises `DataError` if the data is
    unreadable or too small.
    """
    options = options or DataOptions()
    task = load_task_class(options.task)(DataContract()) if options.task else None
    task_name, collate = (task.name, task.custom_collate) if task else (None, None)
    contract = describe(
        data,
        label=options.label,
        columns=dict(options.columns),
        value_range=options.value_range,
        task=task_name,
        collate=collate,
    ).model_copy(update={"task": task_name})
    source: Dataset[Any] = load(data, contract, collate=collate)
    pool = create_rng("pool").permutation(get_length(source))
    holdout_source, holdout_rows = source, pool[:0]
    if has_test_split(data):
        holdout_source = load(data, contract, "test")
        holdout_rows = create_rng("held out").permutation(get_length(holdout_source))

    validation_examples = None
    if validation not in (None, "none"):
        assert validation
        validation_source = load(
            validation, contract, "test" if has_test_split(validation) else "train", collate=collate
        )
        validation_examples = TensorExamples(*to_tensors(validation_source, validation_size))
        # It may overlap with `data`; the shared examples are used for validation only.
        pool = _exclude_duplicates(source, pool, validation_examples)
        holdout_rows = (
            _exclude_duplicates(holdout_source, holdout_rows, validation_examples)
            if len(holdout_rows)
            else holdout_rows
        )

    if not len(holdout_rows):
        count = min(round(HOLDOUT_FRACTION * len(pool)), MAX_TEST_EXAMPLES + validation_size)
        holdout_source, holdout_rows, pool = source, pool[:count], pool[count:]
    if len(holdout_rows) < 2:
        raise DataError(
            f"Too little of {data} is left to train and test on. Use more data, and validation "
            "data that is not a copy of it."
        )
    if validation is None:
        count = min(validation_size, len(holdout_rows) // 2)
        validation_examples = _read_examples(holdout_source, holdout_rows[:count])
        holdout_rows = holdout_rows[count:]

    test = _read_examples(holdout_source, holdout_rows[:MAX_TEST_EXAMPLES])
    return DataSplits(contract, source, pool, validation_examples, test)
