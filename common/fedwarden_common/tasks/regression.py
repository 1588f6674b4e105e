"""Prediction of one or more numbers for each example."""

from collections.abc import Mapping
from math import nan
from typing import ClassVar

import torch
from torch import Tensor

from fedwarden_common.data.batches import Inputs
from fedwarden_common.data.contract import TaskName
from fedwarden_common.tasks.base import Predictions, Task, tabulate_outputs


class RegressionTask(Task):
    """Mean squared error. RMSE and MAE are in the units of the data, before standardization."""

    name: ClassVar[TaskName] = "regression"
    primary_metric = "r2"
    lower_is_better: ClassVar[tuple[str, ...]] = ("loss", "rmse", "mae")

    def compute_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        errors = outputs - targets.to(outputs.dtype).reshape(outputs.shape)
        return errors.square().reshape(len(errors), -1).mean(1)

    def summarize_batch(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
        # Sums, because the targets may be whole images. A row merges with others without loss.
        targets = targets.double().reshape(len(targets), -1)
        errors = outputs.double().reshape(targets.shape) - targets
        means = targets.mean(0)
        scales = [column.scale for column in self.contract.label_columns] or [1]
        raw_errors = errors * errors.new_tensor(scales)
        totals = [errors.square().sum(), (targets - means).square().sum()]
        totals += [raw_errors.square().sum(), raw_errors.abs().sum()]
        return torch.tensor([len(targets)]), torch.stack(totals)[None], means[None]

    def compute_metrics(self, *summaries: Tensor) -> Mapping[str, float]:
        row_counts, totals, means = summaries
        squared_error, within_batches, raw_squared_error, raw_absolute_error = totals.sum(
            0
        ).tolist()
        mean = (row_counts[:, None] * means).sum(0) / row_counts.sum()
        variation = within_batches + (row_counts[:, None] * (means - mean).square()).sum().item()
        value_count = row_counts.sum().item() * means.shape[1]
        return {
            "r2": 1 - squared_error / variation if variation else nan,
            "rmse": (raw_squared_error / value_count) ** 0.5,
            "mae": raw_absolute_error / value_count,
        }

    def compute_predictions(self, inputs: Inputs, outputs: Tensor) -> Predictions:
        if not (labels := self.contract.label_columns):
            return tabulate_outputs(outputs, "prediction")
        names = [
            f"prediction_{label.name}" if len(labels) > 1 else "prediction" for label in labels
        ]
        columns = outputs.double().reshape(len(outputs), -1).T
        return {
            name: column * label.scale + label.mean
            for name, label, column in zip(names, labels, columns, strict=True)
        }
