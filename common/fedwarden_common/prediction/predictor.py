"""Rebuilds an export's model and task, and streams their predictions."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from fedwarden_common.data.contract import DataContract, format_names
from fedwarden_common.data.dataset import read_sample
from fedwarden_common.data.unlabelled import iter_unlabelled
from fedwarden_common.errors import ConfigurationError, ModelError
from fedwarden_common.evaluation import iter_outputs
from fedwarden_common.exports import contract_of, read_metadata
from fedwarden_common.models.adapter import call_model, compute_trial_outputs
from fedwarden_common.models.catalogue import build_model, is_builtin
from fedwarden_common.models.checkpoint import load_checkpoint
from fedwarden_common.tasks import BinaryTask, ClassificationTask, RegressionTask, Task
from fedwarden_common.tasks.base import Predictions, tabulate_outputs
from fedwarden_common.tasks.selection import create_task
from fedwarden_common.training import select_device

log = logging.getLogger(__name__)


class Predictor:
    """The model in the export at `path`. The other parameters are the options of `predict`.

    Raises `FedwardenError` if the file is not an export, or the options do not suit it.
    """

    def __init__(
        self,
        path: Path,
        model_spec: str | None = None,
        task_spec: str | None = None,
        device_name: str = "auto",
        prevalence: float | None = None,
    ) -> None:
        self._contract, metadata = contract_of(path), read_metadata(path)
        # A name in the file may select a built-in model, but never a file to execute.
        recorded_name = metadata.get("builtin_model", "")
        if not (spec := model_spec or (recorded_name if is_builtin(recorded_name) else None)):
            raise ModelError(
                f"{path} names no built-in model. Pass the run's model: --model file.py:function, "
                "or a built-in name such as --model mlp."
            )
        self._task = create_task(self._contract, task_spec) or _infer_task(self._contract)
        if prevalence is not None:
            if not (isinstance(self._task, BinaryTask) and self._contract.balance_classes):
                raise ConfigurationError(
                    f"--prevalence needs a binary model trained with balanced classes; {path} is "
                    "not one. Leave the option out."
                )
            self._task.prevalence = prevalence
        self._device = select_device(device_name)
        self._model = build_model(spec, self._contract)
        load_checkpoint(self._model, path)
        if caution := metadata.get("caution"):
            log.warning("%s: %s", path, caution)

    def iter_rows(self, data_spec: str, kept_names: Sequence[str] = ()) -> Iterator[Predictions]:
        """Yields the output's columns for each batch of `data_spec`, in order.

        They are the identifiers or a row number, the table's `kept_names`, then the predictions.
        Raises `DataError` for invalid data, and `ModelError` if the model fails on it.
        """
        task, row_count = self._task, 0
        call, collate = (task.call_model, task.custom_collate) if task else (call_model, None)
        for block in iter_unlabelled(data_spec, self._contract, kept_names, collate):
            if not row_count:
                compute_trial_outputs(self._model, read_sample(block.dataset, 2)[0], call)
            block_start = row_count
            for (inputs, _), outputs in iter_outputs(
                self._model, block.dataset, self._device, call
            ):
                row_numbers = torch.arange(len(outputs)) + row_count + 1
                rows = slice(row_count - block_start, row_count - block_start + len(outputs))
                row_count += len(outputs)
                columns: dict[str, Tensor | Sequence[str]] = {
                    name: cells[rows] for name, cells in block.copied_columns.items()
                }
                if not (block.has_identifiers or "row" in columns):
                    columns = {"row": row_numbers, **columns}
                outputs = outputs.cpu()
                _check_outputs(outputs, row_numbers)
                predictions = (
                    task.compute_predictions(inputs, outputs) if task else tabulate_outputs(outputs)
                )
                _check_predictions(predictions, list(columns), len(outputs))
                yield {**columns, **predictions}


def _infer_task(contract: DataContract) -> Task | None:
    """Returns the task of a contract that records none, or None if it has no targets either."""
    if contract.outputs:
        return RegressionTask(contract)
    return ClassificationTask(contract) if contract.has_class_targets else None


def _check_outputs(outputs: Tensor, row_numbers: Tensor) -> None:
    is_invalid = (outputs.isnan() | outputs.isposinf()).reshape(len(outputs), -1).any(1)
    if is_invalid.any():
        raise ModelError(
            f"The model's output for example {row_numbers[is_invalid][0]} is NaN or infinite. "
            "Check that example for extreme values."
        )


def _check_predictions(predictions: Predictions, copied_names: list[str], row_count: int) -> None:
    if names := [name for name in copied_names if name in predictions]:
        raise ConfigurationError(
            f"The output would have two columns named {format_names(names)}. Rename the table's."
        )
    if names := [name for name, values in predictions.items() if len(values) != row_count]:
        raise ModelError(
            f"compute_predictions must return one entry per example, {row_count} for this batch, "
            f"but does not in {format_names(names)}."
        )
