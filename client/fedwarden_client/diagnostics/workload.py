"""Checks a client's model and data against the run's, as `train` would, and reads the data."""

import time
from dataclasses import dataclass
from pathlib import Path

import torch

from fedwarden_client.trainer import build_run_model, check_held_out, load_run_data
from fedwarden_common.data.contract import DataContract, decode_contract
from fedwarden_common.data.dataset import BatchDataset
from fedwarden_common.diagnostics import DiagnosticReport, count_tensor_bytes
from fedwarden_common.layout import Layout
from fedwarden_common.proto_conversion import decode_layout
from fedwarden_proto.v1.federation_pb2 import RunDescription

READ_TIMEOUT_SECONDS = 20
_BATCH_SIZE = 32


@dataclass
class _DecodedRunSpec:
    builtin_model: str | None
    contract: DataContract
    layout: Layout


def check_workload(
    report: DiagnosticReport,
    directory: Path,
    description: RunDescription,
    model_spec: str | None,
    data_spec: str | None,
    eval_data_spec: str | None,
    task_spec: str | None,
) -> None:
    """Adds checks of `model_spec`, both data specs and the space in `directory` to `report`."""
    contract = decode_contract(description.data_contract)
    run = _DecodedRunSpec(description.builtin_model or None, contract, decode_layout(description))
    # The round's model, the update and the final model may be on disk at the same time.
    report.check_disk_space(directory, 3 * count_tensor_bytes(run.layout.tensors))
    model = None
    with report.catch_errors("model"):
        model = build_run_model(run, model_spec)
        report.add("model", f"{model_spec or run.builtin_model} has the run's tensors")
    if data_spec is not None:
        with report.catch_errors("data"):
            data, _ = load_run_data(contract, model, data_spec, task_spec)
            report.add("data", _check_examples(data))
    if eval_data_spec is not None:
        with report.catch_errors("eval data"):
            check_held_out(data_spec, eval_data_spec)
            data, _ = load_run_data(contract, model, eval_data_spec, task_spec, "test")
            report.add("eval data", _check_examples(data))


def _check_examples(data: BatchDataset) -> str:
    return f"matches the run; read {_read_examples(data):,} of {len(data):,} examples"


def _read_examples(data: BatchDataset) -> int:
    """Returns the count read before the timeout. Lazy data would otherwise fail mid-round."""
    example_count, deadline = 0, time.monotonic() + READ_TIMEOUT_SECONDS
    for indices in torch.split(torch.randperm(len(data)), _BATCH_SIZE):
        example_count += len(data.read_batch(indices)[1])
        if time.monotonic() > deadline:
            break
    return example_count
