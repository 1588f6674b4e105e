"""The data contract: the input and target format that a coordinator and its clients share.

`init` stores the contract and every client receives it, so it holds no code and no examples.
"""

import json
import unicodedata
from collections import Counter
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, field_validator

from fedwarden_common.errors import ConfigurationError

Split = Literal["train", "test"]
type TaskName = Literal[
    "classification", "binary", "multilabel", "regression", "segmentation", "causal-lm", "custom"
]
type ValueRange = tuple[float, float]

DENSE_TASK_NAMES = ("multilabel", "segmentation", "causal-lm", "custom")
"""The tasks that receive their targets unchanged."""
FEATURES = ("value_range", "tasks", "wrapped_submodules", "quantization_observers", "label_columns")
"""The entries of `DataContract.requires` that this version implements."""


def normalize_name(name: str) -> str:
    """Returns `name` with case, spacing and Unicode composition normalized, for comparison."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Column(_FrozenModel):
    """A table column: one-hot over `categories`, or else a number as (value - mean) / scale."""

    name: str
    categories: tuple[str, ...] | None = None
    mean: float = 0.0
    scale: float = Field(1.0, gt=0)
    sparse: bool = Field(False, exclude_if=lambda value: not value)
    """Mostly blank in the validation data, so that a client's column may be wholly blank."""

    @property
    def width(self) -> int:
        """The number of input features that encode this column."""
        return 1 if self.categories is None else len(self.categories)


class DataContract(_FrozenModel):
    """The format of a run's inputs and targets. Every field is optional."""

    classes: tuple[str, ...] | None = None
    """The class names, in the order of the logits. None unless the task has classes."""
    class_origin: Literal["given", "data", "assumed"] = "given"
    """Listed by the operator, found in the validation data, or a built-in model's default."""
    input_shape: tuple[PositiveInt, ...] | None = None
    """The shape of one example, as the model receives it."""
    images: bool | None = None
    """Whether inputs are pixels in [0, 1], resized and recoloured to `input_shape`."""
    outputs: PositiveInt | None = None
    """The number of values that a regression predicts."""
    columns: tuple[Column, ...] | None = None
    """The table columns that make up the input, in order."""
    label: Column | None = None
    """The table column to predict."""
    labels: tuple[Column, ...] = Field((), exclude_if=lambda value: not value)
    """Instead of `label`, the table columns of a multi-label task or a multi-output regression."""
    format: Literal[1, 2] = 1
    """1 scales by each client's dtype and decodes images to 8 bits. 2 uses the fields below."""
    requires: tuple[str, ...] = ()
    """The features without which a reader would misread the run's data or model."""
    value_range: ValueRange | None = None
    """The stored values that map to 0 and 1."""
    value_range_origin: Literal["given", "data"] = "data"
    """Stated by the operator, or inferred from the validation data."""
    input_dtype: Literal["float32", "int64"] | None = None
    """The dtype in which unscaled arrays reach the model."""
    input_bounds: ValueRange | None = None
    """Powers of two that enclose the sampled values of unscaled validation arrays."""
    identifiers: tuple[str, ...] = ()
    """The names of the table's columns that identify a row or a person. They are never inputs."""
    task: TaskName | None = None
    """The built-in task, or the one that a custom task extends. None: each reader infers it."""
    custom_task: bool = False
    """Whether the task is the user's own, so that each client needs its file."""
    dense_targets: bool = False
    """Whether targets are arrays that reach the task unchanged: multi-hot rows, masks or tokens."""
    balance_classes: bool = False
    """Whether the loss compensates for class imbalance, so that outputs assume equal priors."""
    positive_class: Literal[0, 1] = 1
    """In a binary task, the index of the class whose precision and recall are reported."""
    inputs_only: bool = Field(False, exclude=True)
    """Set by `predict`, and never stored: readers accept a few examples, and no targets."""

    @property
    def label_columns(self) -> tuple[Column, ...]:
        """The table columns to predict, in the order of the targets."""
        return (self.label,) if self.label else self.labels

    @property
    def has_class_targets(self) -> bool:
        """Whether each example's target is one index into `classes`."""
        return bool(self.classes) and not self.dense_targets

    @property
    def classifier_classes(self) -> tuple[str, ...] | None:
        """The classes if the model gives each example one logit per class, or else None."""
        return self.classes if self.has_class_targets and self.task != "custom" else None

    @field_validator("value_range")
    @classmethod
    def _check_order(cls, value_range: ValueRange | None) -> ValueRange | None:
        if value_range and value_range[0] >= value_range[1]:
            raise ValueError("the lower limit must be below the upper limit")
        return value_range

    @field_validator("classes")
    @classmethod
    def _check_distinct(cls, classes: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if classes is not None and not (classes and all(map(normalize_name, classes))):
            raise ValueError("a class name is empty")
        for name, count in Counter(map(normalize_name, classes or ())).items():
            if count > 1:
                raise ValueError(f"the class {name!r} is listed {count} times")
        return classes

    def format_summary(self) -> str:
        """Returns a one-line summary of the inferred format, for the operator to check."""
        parts = []
        if self.columns:
            parts.append(f"columns {format_names([column.name for column in self.columns])}")
        elif self.input_shape:
            parts.append(
                f"{'images' if self.images else 'inputs'} of {format_shape(self.input_shape)}"
            )
        if self.value_range:
            parts.append(f"values {format_range(self.value_range)} scaled to [0, 1]")
        elif self.input_dtype:
            parts.append(f"unscaled {self.input_dtype} values")
        if self.label_columns and not self.dense_targets:
            parts.append(f"label {format_names([column.name for column in self.label_columns])}")
        if self.classes:
            assumed = " assumed" if self.class_origin == "assumed" else ""
            noun = "labels" if self.task == "multilabel" else "classes"
            parts.append(f"{len(self.classes)} {noun}{assumed}: {format_names(list(self.classes))}")
        elif self.outputs:
            parts.append(f"regression with {self.outputs} output(s)")
        elif self.dense_targets:
            parts.append("targets for each position")
        return "; ".join(parts) or "nothing is known about the data"


def decode_contract(text: str) -> DataContract:
    """Parses the JSON of a contract.

    Raises `ConfigurationError` if the contract requires a feature that is not in `FEATURES`.
    """
    fields = json.loads(text)
    if missing := [name for name in fields.get("requires", ()) if name not in FEATURES]:
        raise ConfigurationError(
            f"The run's data contract needs {format_names(missing)}, which this version lacks. "
            "Upgrade fedwarden."
        )
    return DataContract.model_validate(fields)


def format_range(value_range: ValueRange) -> str:
    """Returns `value_range` as "LOW to HIGH"."""
    return f"{value_range[0]:g} to {value_range[1]:g}"


def format_shape(shape: tuple[int, ...]) -> str:
    """Returns `shape` as in "3x32x32"."""
    return "x".join(map(str, shape)) or "one number"


def format_names(names: list[str], max_count: int = 12) -> str:
    """Returns the first `max_count` of `names`, quoted and separated by commas."""
    return ", ".join(map(repr, names[:max_count])) + (", ..." if len(names) > max_count else "")
