"""The interface through which training, validation and prediction use a model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from fedwarden_common.data.batches import Batch, Collate, Inputs, collate_items
from fedwarden_common.data.contract import DataContract, TaskName
from fedwarden_common.models.adapter import call_model

type Predictions = Mapping[str, Tensor | Sequence[str]]
"""Named columns with one entry per example: a number, a text, or an array to save as a file."""

MAX_OUTPUT_COLUMNS = 1024


class Task(ABC):
    """A learning task. A subclass must define `compute_losses`; the rest has defaults.

    Attributes:
        contract: The run's data contract, with the class names.
        primary_metric: The metric that ranks models, unless the operator chooses another.
        lower_is_better: The metrics that improve as they fall. All others improve as they rise.
    """

    name: ClassVar[TaskName] = "custom"
    primary_metric = "loss"
    lower_is_better: ClassVar[tuple[str, ...]] = ("loss",)

    def __init__(self, contract: DataContract) -> None:
        self.contract = contract
        self.class_counts: Tensor | None = None

    def collate(self, items: Sequence[Any]) -> Batch:
        """Returns `(inputs, targets)` for `items` of a data set given as `file.py:function`.

        The inputs are a tensor, or a tuple or dict of tensors. Each tensor has one row per item.
        """
        return collate_items(items)

    @property
    def custom_collate(self) -> Collate | None:
        """`collate` if a subclass overrides it, for `describe` and `load`."""
        return None if type(self).collate is Task.collate else self.collate

    def call_model(self, model: nn.Module, inputs: Inputs) -> Tensor:
        """Returns the outputs of `model`, one row per example. `inputs` are on its device."""
        return call_model(model, inputs)

    def prepare_targets(self, inputs: Inputs, targets: Tensor) -> Tensor:
        """Returns the targets that the losses and metrics receive for a collated batch."""
        return targets

    @abstractmethod
    def compute_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Returns a differentiable loss for each example, as a vector."""

    def summarize_batch(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
        """Returns what `compute_metrics` needs of one batch. Only this outlives the batch."""
        return () if type(self).compute_metrics is Task.compute_metrics else (outputs, targets)

    def compute_metrics(self, *summaries: Tensor) -> Mapping[str, float]:
        """Returns metrics besides the mean loss, with NaN for one that is undefined on the data.

        `summaries` are the results of `summarize_batch`, concatenated over all batches.
        """
        return {}

    def compute_predictions(self, inputs: Inputs, outputs: Tensor) -> Predictions:
        """Returns the columns that `fedwarden predict` writes for a batch, by default `outputs`."""
        return tabulate_outputs(outputs)

    def choose_primary_metric(self, targets: Tensor) -> str:
        """Returns the default primary metric for validation data with these `targets`."""
        return self.primary_metric

    def count_classes(self, targets: Tensor) -> Tensor | None:
        """Returns the class frequencies in `targets`, or None if the loss does not use them."""
        return None

    def adapt_to_targets(self, targets: Tensor) -> Self:
        """Returns a copy whose loss compensates for the class imbalance of `targets`."""
        adapted = copy(self)
        adapted.class_counts = self.count_classes(targets)
        return adapted


def tabulate_outputs(outputs: Tensor, name: str = "output") -> Predictions:
    """Returns the columns `name`_0 and so on, or one column `name` for a scalar or an array."""
    if outputs[0].numel() == 1:
        return {name: outputs.flatten()}
    if outputs.ndim > 2 or outputs.shape[1] > MAX_OUTPUT_COLUMNS:
        return {name: outputs}
    return {f"{name}_{index}": column for index, column in enumerate(outputs.T)}
