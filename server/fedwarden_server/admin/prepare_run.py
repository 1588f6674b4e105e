"""Builds a model, a data contract and validation tensors from the arguments of `init`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import torch
from pydantic import ValidationError

from fedwarden_common.data.batches import list_tensors
from fedwarden_common.data.contract import DENSE_TASK_NAMES, DataContract, Split, ValueRange
from fedwarden_common.data.dataset import read_sample
from fedwarden_common.data.loading import describe, load, to_tensors
from fedwarden_common.errors import ConfigurationError, format_validation_error
from fedwarden_common.models.catalogue import (
    build_model,
    complete_contract,
)
from fedwarden_common.models.checkpoint import load_checkpoint
from fedwarden_common.tasks.selection import configure_task, load_task_class
from fedwarden_server.admin.create_run import create_run
from fedwarden_server.engine.scheduling import derive_training_seed
from fedwarden_server.settings.schema import Settings
from fedwarden_server.storage.directory import RunDirectory

MAX_VALIDATION_EXAMPLES = 10_000
MAX_VALIDATION_BYTES = 1 << 30
# Clients train on the training split of a dataset that has both splits.
_SPLIT: Split = "test"


def prepare_run(
    root: Path,
    settings: Settings,
    model_spec: str,
    data_spec: str | None,
    weights: Path | None,
    classes: list[str] | None,
    label: list[str] | None,
    shape: tuple[int, ...] | None,
    *,
    columns: Mapping[str, str] | None = None,
    value_range: ValueRange | Literal["none"] | None = None,
    task_spec: str | None = None,
    balance_classes: bool | None = None,
    clients_from: RunDirectory | None = None,
    lift_bans: bool = False,
) -> None:
    """Creates a run in `root` for the model `model_spec`, validated on `data_spec` if given.

    `weights` is a safetensors file with the initial weights. `clients_from` and `lift_bans` are as
    for `create_run`. The remaining parameters override what would be inferred from the data and
    the model. Raises `FedwardenError` if the model, weights, task or data cannot be loaded or do
    not match.
    """
    task = load_task_class(task_spec)(DataContract()) if task_spec else None
    task_name, collate = (task.name, task.custom_collate) if task else (None, None)
    if data_spec:
        contract = describe(
            data_spec,
            classes=classes,
            label=label,
            input_shape=shape,
            split=_SPLIT,
            columns=columns,
            value_range=value_range,
            task=task_name,
            collate=collate,
        )
    elif label or columns or value_range == "none":
        raise ConfigurationError(
            "--label, --column and `--value-range none` describe the validation data. "
            "Add --validation."
        )
    else:
        fields: dict[str, object] = {"classes": classes, "input_shape": shape, "format": 2}
        fields["dense_targets"] = task_name in DENSE_TASK_NAMES
        if value_range:
            fields |= {"value_range": value_range, "value_range_origin": "given"}
            fields["requires"] = ("value_range",)
        try:
            contract = DataContract.model_validate(fields)
        except ValidationError as error:
            message = format_validation_error(error, lambda _: "--classes")
            raise ConfigurationError(f"{message}.") from None
    contract = complete_contract(model_spec, contract.model_copy(update={"task": task_name}))

    # Clients could recover this seed from the initial weights, so it must differ from run.seed.
    seed = derive_training_seed(settings.run.seed, 0, "")
    torch.manual_seed(seed)
    model = build_model(model_spec, contract)
    if weights:
        load_checkpoint(model, weights)
    validation = None
    if data_spec:
        dataset = load(data_spec, contract, _SPLIT, collate=collate)
        inputs, targets = read_sample(dataset, 1)
        example_bytes = sum(tensor[0].nbytes for tensor in (*list_tensors(inputs), targets))
        max_count = max(1, min(MAX_VALIDATION_EXAMPLES, MAX_VALIDATION_BYTES // example_bytes))
        validation = to_tensors(dataset, max_count, settings.run.seed)
    task = type(task)(contract) if task else None
    task = configure_task(contract, model, validation, task, balance_classes=balance_classes)
    create_run(
        root,
        settings,
        model,
        task.contract if task else contract,
        validation,
        task,
        clients_from=clients_from,
        lift_bans=lift_bans,
    )
