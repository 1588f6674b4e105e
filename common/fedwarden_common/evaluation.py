"""Runs a model without gradients: its outputs, or a task's metrics, one batch at a time."""

from collections.abc import Iterator
from math import inf, isfinite, nan
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from fedwarden_common.data.batches import Batch, Inputs, count_rows, list_tensors, select_rows
from fedwarden_common.data.dataset import get_length, read_batch, split_indices, wrap_batch
from fedwarden_common.errors import DataError
from fedwarden_common.metrics import Metrics
from fedwarden_common.models.adapter import CallModel, ModelAdapter, call_model
from fedwarden_common.models.observers import freeze_observers
from fedwarden_common.tasks.base import Task
from fedwarden_common.tasks.losses import balance_task, compute_batch_losses, promote_outputs
from fedwarden_common.training import has_bfloat16

MAX_BATCH_SIZE = 1024
MAX_OUTPUT_ELEMENTS = 1 << 24  # of one batch: 64 MiB, or 330 tokens of a 50,000-token vocabulary
MAX_TOKEN_COUNT = 1 << 12  # of one batch, because each token expands to wide activations


def iter_outputs(
    model: nn.Module,
    dataset: Dataset[Any],
    device: torch.device,
    call: CallModel = call_model,
    *,
    allow_bfloat16: bool = False,
) -> Iterator[tuple[Batch, Tensor]]:
    """Yields each batch of `dataset` in order, with the outputs of `call` for it on `device`.

    Leaves `model` on `device`, in eval mode. `allow_bfloat16` permits mixed precision for images.
    """
    adapter = ModelAdapter(model.to(device).eval(), call)
    first_inputs = read_batch(dataset, torch.arange(1))[0]
    is_image = adapter.has_convolution and list_tensors(first_inputs)[0].ndim == 4
    # bfloat16 is precise enough for pixels, but may not be for tabular features.
    use_bfloat16 = allow_bfloat16 and is_image and adapter.dtype == torch.float32
    with freeze_observers(model) as is_quantized:
        use_bfloat16 = use_bfloat16 and has_bfloat16(device) and not is_quantized

        @torch.no_grad()
        def compute_outputs(inputs: Inputs) -> Tensor:
            with torch.autocast(device.type, torch.bfloat16, enabled=use_bfloat16):
                return promote_outputs(adapter(inputs))

        adapter.select_memory_format(first_inputs)
        batch_size = choose_batch_size(adapter, first_inputs, compute_outputs(first_inputs))
        for indices in split_indices(dataset, batch_size):
            inputs, targets = read_batch(dataset, indices)
            # Sequences may be padded to many times the length of the first, which set the size.
            ratio = _count_row_elements(first_inputs) / _count_row_elements(inputs)
            row_count = max(1, int(batch_size * ratio))
            for start in range(0, len(indices), row_count):
                rows = slice(start, start + row_count)
                batch = select_rows(inputs, rows), targets[rows]
                yield batch, compute_outputs(batch[0])


def _count_row_elements(inputs: Inputs) -> int:
    return max(1, *(tensor[0].numel() for tensor in list_tensors(inputs)))


def choose_batch_size(adapter: ModelAdapter, inputs: Inputs, outputs: Tensor) -> int:
    """Returns a fast batch size of bounded memory, given the `inputs` and `outputs` of a batch."""
    # On a CPU, a batch whose activations stay in the cache is faster than a large one, unless
    # the weights, which every batch reads anew, outweigh them.
    parameter_count = sum(parameter.numel() for parameter in adapter.model.parameters())
    max_elements = 1 << 22
    if adapter.device.type == "cpu":
        max_elements = min(max_elements, max(1 << 17, parameter_count // 16))
    largest_input = max(list_tensors(inputs), key=Tensor.numel)
    if adapter.has_embedding and not largest_input.is_floating_point():
        max_elements = MAX_TOKEN_COUNT
    by_inputs = max(4, max_elements // max(1, largest_input[0].numel()))
    by_outputs = max(1, MAX_OUTPUT_ELEMENTS // max(1, outputs[0].numel()))
    return min(MAX_BATCH_SIZE, by_inputs, by_outputs)


def predict(
    model: nn.Module, inputs: Inputs, device: torch.device, call: CallModel = call_model
) -> Tensor:
    """Returns the float32 CPU outputs for `inputs`, in mixed precision if they are images."""
    dataset = wrap_batch((inputs, torch.empty(count_rows(inputs), 0)))
    batches = iter_outputs(model, dataset, device, call, allow_bfloat16=True)
    return torch.cat([outputs.float().cpu() for _, outputs in batches])


def evaluate(model: nn.Module, task: Task, dataset: Dataset[Any], device: torch.device) -> Metrics:
    """Returns the mean loss and the metrics of `task` on `dataset`, without the undefined ones.

    Only each batch's summary is kept, so the outputs never sit in memory together. Raises
    `DataError` if `dataset` is empty, and `ModelError` if the outputs do not match its targets.
    """
    metrics = compute_all_metrics(model, task, dataset, device)
    return {name: value for name, value in metrics.items() if isfinite(value)}


def compute_all_metrics(
    model: nn.Module, task: Task, dataset: Dataset[Any], device: torch.device
) -> dict[str, float]:
    """As `evaluate`, with NaN for undefined metrics. Non-finite outputs give only a NaN loss."""
    if not get_length(dataset):
        raise DataError("There are no examples to evaluate on. Check the data.")
    task, loss_sum, summaries = balance_task(task, dataset), 0.0, []
    for batch, outputs in iter_outputs(model, dataset, device, task.call_model):
        if outputs.numel() and not outputs.amax() < inf:  # the maximum propagates a NaN
            return {"loss": nan}
        outputs, targets = outputs.cpu(), task.prepare_targets(*batch)
        loss_sum += compute_batch_losses(task, outputs, targets).double().sum().item()
        summaries.append(task.summarize_batch(outputs, targets))
    if not isfinite(loss_sum):
        return {"loss": nan}
    metrics = task.compute_metrics(*map(torch.cat, zip(*summaries, strict=True)))
    return {name: float(value) for name, value in metrics.items()} | {
        "loss": loss_sum / get_length(dataset)
    }
