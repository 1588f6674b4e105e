"""The `ModelBinding` of a `torch.nn.Module`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn

from fedwarden_client.bindings.frozen import FrozenTensorMonitor
from fedwarden_common.layout import Layout, TensorSpec
from fedwarden_common.models.adapter import preserve_training_modes
from fedwarden_common.models.state import open_state
from fedwarden_common.weights import check_layout, load_weights, save_weights


class ModuleBinding:
    """Binds `model` to `layout`. Raises `ModelError` if they do not match."""

    def __init__(self, model: nn.Module, layout: Layout) -> None:
        check_layout(model, layout)
        self._model, self._layout = model, layout
        self._monitor = FrozenTensorMonitor(model, layout, None)

    def load_weights(self, path: Path) -> None:
        load_weights(self._model, self._layout, path)

    def save_weights(self, specs: Sequence[TensorSpec], path: Path) -> None:
        save_weights(self._model, specs, path)

    def load_frozen_tensors(self, path: Path) -> None:
        self._monitor = FrozenTensorMonitor(self._model, self._layout, path)

    def check_model(self) -> None:
        self._monitor.check_model()

    def restore_frozen_tensors(self) -> None:
        self._monitor.restore_tensors()

    def add_bias(self, name: str, offsets: Sequence[float]) -> None:
        with open_state(self._model, [name]) as state:
            bias = state.tensors[name].detach().cpu().double()
            bias = bias + torch.tensor(offsets, dtype=torch.float64)
            state.write_tensors([((name,), bias.to(state.tensors[name].dtype))])

    @contextmanager
    def enter_evaluation_mode(self) -> Iterator[None]:
        # The number of evaluations depends on timing, so they must not advance the random state.
        with preserve_training_modes(self._model), torch.no_grad(), torch.random.fork_rng([]):
            self._model.eval()
            yield
