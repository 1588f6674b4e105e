"""Samples some layers' inputs and gradients on the validation data, for `layer_whitening`."""

from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedwarden_common.data.batches import Batch, select_rows
from fedwarden_common.models.observers import freeze_observers
from fedwarden_common.tasks.losses import compute_batch_losses
from fedwarden_common.tensors import Array
from fedwarden_server.analysis.layer_whitening import LayerWhitening, fit_whitening, select_outputs
from fedwarden_server.analysis.task_model import TaskModel

MAX_LAYERS = 6
MAX_ROWS, MAX_RANK = 2048, 512  # of the sampled inputs, which bounds the factorization
MAX_CLASS_GROUPS, QUANTILE_GROUPS = 32, 4

type Layer = nn.Linear | nn.Conv2d | nn.Embedding


def fit_whitenings(model: TaskModel, examples: Batch) -> list[LayerWhitening]:
    """Returns the whitenings of up to MAX_LAYERS layers of `model`, from one pass over `examples`.

    Only trained layers count. The last is left out, because its update mostly shows the labels.
    """
    layers = [
        (name, layer)
        for prefix, layer in model.module.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.Embedding)
        and getattr(layer, "groups", 1) == 1
        and (name := f"{prefix}.weight") in model.parameters
        and layer.weight.requires_grad
    ][:-1]
    if not layers:
        return []
    inputs, targets = examples[0], model.task.prepare_targets(*examples)
    recorders = [
        _LayerRecorder(name, layer, len(targets))
        for name, layer in layers[:: -(-len(layers) // MAX_LAYERS)]
    ]
    weights = [recorder.layer.weight for recorder in recorders]
    with ExitStack() as stack:
        stack.enter_context(freeze_observers(model.module))
        for recorder in recorders:
            stack.enter_context(recorder.layer.register_forward_hook(recorder.record_call))
        for group in _group_examples(targets):
            for index, rows in enumerate(torch.split(group, model.batch_size)):
                for recorder in recorders:
                    recorder.batch_size = len(rows)
                outputs = model.compute_outputs(select_rows(inputs, rows))
                loss = compute_batch_losses(model.task, outputs, targets[rows]).sum()
                gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
                for recorder, gradient in zip(recorders, gradients, strict=True):
                    recorder.add_gradient(gradient, starts_group=index == 0)
    return [whitening for recorder in recorders if (whitening := recorder.fit_whitening())]


def _group_examples(targets: Tensor) -> Sequence[Tensor]:
    """Returns the indices of each class, or else of each range of the targets."""
    keys = targets.reshape(len(targets), -1).double().mean(1)
    counts = torch.unique(keys, return_counts=True)[1]
    order = keys.argsort(stable=True)
    if len(counts) <= MAX_CLASS_GROUPS:
        return torch.split(order, counts.tolist())
    return order.tensor_split(QUANTILE_GROUPS)


class _LayerRecorder:
    """Keeps a bounded sample of what `layer` sees in a pass over `example_count` examples."""

    def __init__(self, name: str, layer: Layer, example_count: int) -> None:
        self.name, self.layer, self.batch_size = name, layer, 0
        max_rows = MAX_ROWS if layer.weight[0].numel() <= MAX_RANK else MAX_RANK
        self._rows_per_example = max(1, max_rows // example_count)
        self._rng = np.random.default_rng(0)
        self._inputs: list[Array] = []
        self._output_gradients: list[Array] = []
        self._weight_gradients: list[Array] = []

    def record_call(self, layer: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        if not (arguments and output.requires_grad):
            return
        inputs = arguments[0].detach()
        if isinstance(layer, nn.Embedding):
            self._inputs.append(inputs.flatten().numpy(force=True))
        elif isinstance(layer, nn.Conv2d):
            self._inputs.append(self._sample_rows(_view_patches(layer, inputs), 3))
        else:
            self._inputs.append(self._sample_rows(inputs, 1))
        output.register_hook(self._record_output_gradient)  # type: ignore[no-untyped-call]

    def _record_output_gradient(self, gradient: Tensor) -> None:
        gradient = gradient.movedim(-3, -1) if isinstance(self.layer, nn.Conv2d) else gradient
        self._output_gradients.append(select_outputs(self._sample_rows(gradient, 1).T).T)

    def _sample_rows(self, values: Tensor, row_rank: int) -> Array:
        """Returns random rows of `values`, whose last `row_rank` dimensions make up a row."""
        values = values[None]
        positions = values.shape[:-row_rank]
        count = min(positions.numel(), self._rows_per_example * self.batch_size)
        indices = self._rng.choice(positions.numel(), count, replace=False)
        rows = values[tuple(map(torch.from_numpy, np.unravel_index(indices, positions)))]
        return rows.flatten(1).float().numpy(force=True)

    def add_gradient(self, gradient: Tensor, starts_group: bool) -> None:
        matrix = gradient.to_dense().flatten(1)
        matrix = select_outputs(matrix.T if isinstance(self.layer, nn.Embedding) else matrix)
        values = matrix.float().numpy(force=True)
        previous = 0 if starts_group else self._weight_gradients.pop()
        self._weight_gradients.append(previous + values)

    def fit_whitening(self) -> LayerWhitening | None:
        if not self._output_gradients:  # the model does not call the layer, or ignores its output
            return None
        inputs, gradients = map(np.concatenate, (self._inputs, self._output_gradients))
        return fit_whitening(self.name, inputs, gradients, np.stack(self._weight_gradients))


def _view_patches(layer: nn.Conv2d, inputs: Tensor) -> Tensor:
    """Returns a view of the patches of `inputs`, with a kernel's three dimensions last."""
    extents = [(k - 1) * d + 1 for k, d in zip(layer.kernel_size, layer.dilation, strict=True)]
    rows, columns = (
        [extent // 2 for extent in extents] if isinstance(layer.padding, str) else layer.padding
    )
    patches = functional.pad(inputs, (columns, columns, rows, rows))
    for extent, stride, dilation in zip(extents, layer.stride, layer.dilation, strict=True):
        patches = patches.unfold(-2, extent, stride)[..., ::dilation]
    return patches.movedim(-5, -3)
