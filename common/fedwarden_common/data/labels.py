"""Maps a source's labels to the run's class indices.

Names are matched against the contract, never numbered locally: a client that lacks one class would
otherwise shift all later indices, which looks like a label-flipping attack.
"""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from fedwarden_common.data.contract import (
    DENSE_TASK_NAMES,
    DataContract,
    TaskName,
    format_names,
    normalize_name,
)
from fedwarden_common.data.csv_numbers import MISSING_MARKERS
from fedwarden_common.data.dataset import Array
from fedwarden_common.errors import DataError, suggest_choice

MAX_CLASSES = 100_000
_SELF_SUPERVISED_TASKS = (None, "causal-lm", "custom")  # None: still to be inferred
_INTEGER = re.compile(r"([+-]?\d{1,18})(?:[.,]0+)?")


def get_class_key(name: str) -> str | int:
    """Returns a key that equates spellings of `name`: "Cat" and "cat", or "07", "7" and "7.0"."""
    normalized = normalize_name(name)
    return int(match[1]) if (match := _INTEGER.fullmatch(normalized)) else normalized


def sort_classes(names: Iterable[str]) -> tuple[str, ...]:
    """Returns the distinct `names`: integers by value, then the others alphabetically."""
    spellings = {get_class_key(name): name.strip() for name in sorted(names, reverse=True)}
    keys = sorted(spellings, key=lambda key: (isinstance(key, str), key))
    return tuple(spellings[key] if isinstance(key, str) else str(key) for key in keys)


def check_missing_labels(names: Iterable[str], location: str) -> None:
    """Raises `DataError`, naming `location`, if one of `names` marks a missing value."""
    for name in names:
        if normalize_name(name) in MISSING_MARKERS:
            raise DataError(
                f"{location}: the label {name!r} marks a missing value. Fill it in or remove the "
                "example. If it is a class, list it in `init --classes`."
            )


def create_numeric_classes(count: int) -> tuple[str, ...]:
    """Returns the class names "0" to `count` - 1."""
    return tuple(map(str, range(count)))


def get_class_indices(names: Sequence[str], contract: DataContract, source_name: str) -> list[int]:
    """Returns the index in `contract.classes` of each of `names`.

    Raises `DataError`, naming `source_name`, if a class is unknown.
    """
    keys = [get_class_key(name) for name in names]
    indices_by_key = {
        get_class_key(name): index for index, name in enumerate(contract.classes or ())
    }
    if all(key in indices_by_key for key in keys):
        return [indices_by_key[key] for key in keys]
    indices = [key for key in keys if isinstance(key, int) and key >= 0]
    # Integers index the class names only if the operator gave their order.
    if len(indices) == len(keys) and (
        contract.classes is None
        or (
            contract.class_origin == "given"
            and _has_named_classes(contract)
            and max(indices) < len(indices_by_key)
        )
    ):
        return indices
    unknown_names = [
        name for name, key in zip(names, keys, strict=True) if key not in indices_by_key
    ]
    if contract.classes is None or contract.class_origin == "assumed":
        raise DataError(
            f"{source_name} has the classes {format_names(unknown_names)}, but the run has no "
            "class names, so clients could index them differently. Its operator can run `init` "
            "with --validation or --classes. Or name the classes by their indices"
            + (f", 0 to {len(indices_by_key) - 1}." if indices_by_key else ", from 0.")
        )
    raise DataError(
        f"{source_name} has the class {unknown_names[0]!r}, which the run does not have. "
        f"{suggest_choice(unknown_names[0], contract.classes)} Rename it or leave it out."
    )


def _has_named_classes(contract: DataContract) -> bool:
    return any(isinstance(get_class_key(name), str) for name in contract.classes or ())


def describe_targets(
    y: Array, names: Sequence[str] | None, source_name: str, task: TaskName | None = None
) -> DataContract:
    """Returns a contract with the classes, or the regression width, of the targets `y`.

    `names[i]` names the label i. `task` is the operator's choice, if there is one.
    """
    y = _normalize_targets(y, source_name)
    if task == "regression" and y.dtype.kind != "U":
        return DataContract(outputs=y[0].size)
    if _is_dense(y, task):
        is_multi_hot = y.ndim == 2 and y.size and _is_binary(y)
        classes = create_numeric_classes(y.shape[1]) if is_multi_hot else None
        return DataContract(classes=classes, class_origin="data", dense_targets=True)
    if names is not None:
        return DataContract(classes=tuple(names), class_origin="data")
    if y.dtype.kind == "U":
        return DataContract(classes=sort_classes(np.unique(y).tolist()), class_origin="data")
    if _is_one_hot(y):
        return DataContract(classes=create_numeric_classes(y.shape[1]), class_origin="data")
    if y.ndim == 1 and _is_integral(y):
        distinct_labels = np.unique(y).astype(np.int64).tolist()
        if y.dtype.kind != "f" or task or are_class_labels(distinct_labels, len(y)):
            if distinct_labels[0] >= 0 and distinct_labels[-1] < MAX_CLASSES:
                # A model's outputs are indexed by label.
                distinct_labels = [*range(max(2, distinct_labels[-1] + 1))]
            return DataContract(classes=tuple(map(str, distinct_labels)), class_origin="data")
    return DataContract(outputs=y[0].size) if y.dtype.kind == "f" else DataContract()


def _is_dense(y: Array, task: TaskName | None) -> bool:
    if y.dtype.kind == "U":
        return False
    if task in DENSE_TASK_NAMES:
        return True
    return y.ndim > 1 and not _is_one_hot(y) and (y.dtype.kind != "f" or _is_binary(y))


def are_class_labels(values: Sequence[int], example_count: int) -> bool:
    """Returns whether the sorted, distinct integers `values` are labels and not quantities."""
    is_consecutive = values[0] in (0, 1) and values[-1] - values[0] < len(values)
    if is_consecutive:
        return len(values) <= max(20, example_count // 5)
    return len(values) <= min(20, max(2, example_count // 2))


def to_targets(
    y: Array, names: Sequence[str] | None, contract: DataContract, source_name: str
) -> Tensor:
    """Returns the labels `y` as training targets under `contract`. `names[i]` names the label i.

    Raises `DataError`, naming `source_name`, if they violate the contract.
    """
    if contract.inputs_only:
        return torch.empty(len(y), 0)
    y = _normalize_targets(y, source_name)
    if not (y.size or (contract.dense_targets and contract.task in _SELF_SUPERVISED_TASKS)):
        raise DataError(
            f"The examples of {source_name} have no targets. Save them as y in an .npz, or "
            "return (input, target) pairs or dicts with the target under 'labels'."
        )
    if contract.dense_targets and y.dtype.kind != "U":
        # Masks stay at one byte for each pixel.
        dtype = y.dtype if y.itemsize == 1 else np.float32 if y.dtype.kind == "f" else np.int64
        return torch.from_numpy(y.astype(dtype, order="C"))
    if contract.outputs is not None:
        if y.dtype.kind == "U" or y[0].size != contract.outputs:
            raise DataError(
                f"The run predicts {contract.outputs} number(s) for each example, but the "
                f"first target in {source_name} is {y[0].tolist()!r:.60}."
            )
        return torch.from_numpy(y.astype(np.float32))
    if y.dtype.kind != "U" and contract.classes is None:
        return torch.from_numpy(y.astype(np.float32 if y.dtype.kind == "f" else np.int64))
    if _is_one_hot(y) and y.shape[1] == len(contract.classes or ()):
        return torch.from_numpy(y.argmax(axis=1))
    if y.ndim != 1 or not (y.dtype.kind == "U" or _is_integral(y)):
        raise DataError(
            f"The run trains a classifier, but the targets in {source_name} are not class "
            "labels. Give one integer or name for each example."
        )
    distinct_labels, inverse = np.unique(y, return_inverse=True)
    if y.dtype.kind == "U":
        indices = get_class_indices(distinct_labels.tolist(), contract, source_name)
    else:
        indices = _remap_labels(
            distinct_labels.astype(np.int64).tolist(), names, contract, source_name
        )
    return torch.tensor(indices)[torch.from_numpy(inverse)]


def _remap_labels(
    labels: list[int], names: Sequence[str] | None, contract: DataContract, source_name: str
) -> list[int]:
    classes = contract.classes or ()
    if names is not None and labels[0] >= 0 and labels[-1] < len(names):
        # MNIST calls its classes "0 - zero" and so on; a complete list needs no matching to
        # bare numbers.
        source_contract = DataContract.model_construct(classes=tuple(names))
        if (
            _has_named_classes(contract)
            or not _has_named_classes(source_contract)
            or len(names) != len(classes)
        ):
            return get_class_indices([names[label] for label in labels], contract, source_name)
        return labels
    if not _has_named_classes(contract) and contract.class_origin != "assumed":
        return get_class_indices([str(label) for label in labels], contract, source_name)
    if labels[0] < 0 or labels[-1] >= len(classes):
        raise DataError(
            f"{source_name} has labels from {labels[0]} to {labels[-1]}, but the run's classes "
            f"are numbered 0 to {len(classes) - 1}. Renumber them, or have the coordinator set up "
            "with --validation or --classes that cover them."
        )
    return labels


def _normalize_targets(y: Array, source_name: str) -> Array:
    if y.dtype.kind not in "biufUS":
        raise DataError(f"The targets in {source_name} are {y.dtype}. Use numbers or class names.")
    if y.dtype.kind == "f" and not np.isfinite(y).all():
        raise DataError(
            f"Some targets in {source_name} are NaN or infinite. Remove those examples."
        )
    y = np.char.decode(y, "utf-8") if y.dtype.kind == "S" else y
    return y[:, 0] if y.shape[1:] == (1,) else y


def _is_integral(y: Array) -> bool:
    return y.dtype.kind != "f" or bool((y == np.round(y)).all())


def _is_binary(y: Array) -> bool:
    return bool(((y == 0) | (y == 1)).all())


def _is_one_hot(y: Array) -> bool:
    if y.ndim != 2 or y.dtype.kind == "U":
        return False
    return _is_binary(y) and bool((y.sum(axis=1) == 1).all())
