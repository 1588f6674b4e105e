"""The coordinator's own values of the local tensors, which no client uploads.

The coordinator acts as one more site. The values are a function of the shared weights and the
calibration examples alone, so they need no storage and no retraction.
"""

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from fedwarden_common.data.batches import Batch, select_rows
from fedwarden_common.data.dataset import wrap_batch
from fedwarden_common.layout import Layout
from fedwarden_common.models.adapter import ModelAdapter, preserve_training_modes
from fedwarden_common.models.observers import freeze_observers
from fedwarden_common.tasks import Task
from fedwarden_common.tasks.losses import balance_task, compute_batch_losses
from fedwarden_common.weights import open_checked_state

MAX_EXAMPLE_COUNT = 512
BATCH_SIZE = 64
STEP_COUNT = 48
INITIAL_LEARNING_RATE = 0.03  # of Adam; it decays linearly to 0
MAX_CACHE_BYTES, MAX_CACHE_ENTRIES = 64 << 20, 256  # an update is run on several sets of inputs


class LocalCalibrator:
    """Fits the local tensors of `model`, which must hold their initial values, to `examples`."""

    def __init__(self, model: nn.Module, layout: Layout, task: Task, examples: Batch) -> None:
        with open_checked_state(model, layout) as state:
            tensors = [state.tensors[spec.name] for spec in layout.local_tensors]
        self._tensors, self._initial_values = tensors, [t.detach().clone() for t in tensors]
        self._cache: dict[str, list[Tensor]] = {}
        self._cache_size = min(
            MAX_CACHE_ENTRIES, MAX_CACHE_BYTES // max(1, sum(t.nbytes for t in tensors))
        )
        identities = set(map(id, tensors))
        self._parameters = [p for p in model.parameters() if id(p) in identities]
        self._norm_layers = [
            module
            for module in model.modules()
            if isinstance(module, _NormBase) and id(module.running_var) in identities
        ]
        self._model, self._adapter = model, ModelAdapter(model, task.call_model)
        self._task = balance_task(task, wrap_batch(examples))
        count = min(len(examples[1]), MAX_EXAMPLE_COUNT)
        self._batches = [
            (select_rows(examples[0], rows), examples[1][rows])
            for rows in torch.arange(count).tensor_split(max(1, count // BATCH_SIZE))
        ]

    def calibrate_tensors(self, digest: str | None = None) -> None:
        """Sets the local tensors for the model's shared weights, cached by their `digest`."""
        if digest in self._cache:
            self._write_values(self._cache[digest])
            return
        self._write_values(self._initial_values)
        with preserve_training_modes(self._model), freeze_observers(self._model):
            self._model.eval()
            for layer in self._norm_layers:
                layer.train()
            if self._parameters:
                self._train_parameters()
            if self._norm_layers:
                self._estimate_statistics()
        if digest:
            self._cache[digest] = [tensor.detach().clone() for tensor in self._tensors]
            if len(self._cache) > self._cache_size:
                del self._cache[next(iter(self._cache))]

    @torch.no_grad()
    def _write_values(self, values: list[Tensor]) -> None:
        for tensor, value in zip(self._tensors, values, strict=True):
            tensor.copy_(value)

    @torch.enable_grad()
    def _train_parameters(self) -> None:
        # Adam updates float32 copies, because its moments underflow in 16 bits.
        copies = [parameter.detach().float().clone() for parameter in self._parameters]
        optimizer = torch.optim.Adam(copies)
        for step in range(STEP_COUNT):
            x, y = self._batches[step % len(self._batches)]
            targets = self._task.prepare_targets(x, y)
            loss = compute_batch_losses(self._task, self._adapter(x), targets).mean()
            gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
            for copy, gradient in zip(copies, gradients, strict=True):
                copy.grad = gradient.to_dense().float()
            optimizer.param_groups[0]["lr"] = INITIAL_LEARNING_RATE * (1 - step / STEP_COUNT)
            optimizer.step()
            for copy, parameter in zip(copies, self._parameters, strict=True):
                parameter.detach().copy_(copy)

    @torch.no_grad()
    def _estimate_statistics(self) -> None:
        momenta = [layer.momentum for layer in self._norm_layers]
        for index, (x, _) in enumerate(self._batches):
            for layer in self._norm_layers:
                layer.momentum = 1 / (index + 1)  # the mean over the batches
            self._adapter(x)
        for layer, momentum in zip(self._norm_layers, momenta, strict=True):
            layer.momentum = momentum
