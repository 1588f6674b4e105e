"""Compares a model's BatchNorm statistics with those of the validation inputs."""

from contextlib import suppress

import numpy as np
import torch
from torch import Tensor, nn

from fedwarden_common.models.adapter import ModelAdapter
from fedwarden_common.tensors import Array

MAX_INPUT_ELEMENTS = 1 << 18  # input elements per forward pass
MAX_CHANNELS = 256
NOISE_SCALE = 0.4  # relative to the inputs' standard deviation
CONTRAST_FACTOR = 1.2


class _LayerReachedError(Exception):
    """Raised by the hook to end the forward pass at the BatchNorm layer."""


def find_first_batch_norm(model: nn.Module) -> nn.BatchNorm2d | None:
    """Return the first BatchNorm2d of `model` that tracks running statistics, or None."""
    layers = (module for module in model.modules() if isinstance(module, nn.BatchNorm2d))
    return next((layer for layer in layers if layer.track_running_stats), None)


def measure_variances(model: nn.Module, layer: nn.BatchNorm2d, inputs: Tensor) -> Array:
    """Return the per-channel variances at `layer` of `model`, in four rows.

    The rows are the running variances from training, then the variances measured on `inputs`
    unmodified, with added noise, and with increased contrast.
    """
    assert layer.running_var is not None
    rows = [layer.running_var]

    def record_variances(_: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        activations = arguments[0].float().flatten(2)
        rows.append(
            activations.square().mean(dim=2).mean(dim=0) - activations.mean(dim=2).mean(dim=0) ** 2
        )
        raise _LayerReachedError

    batch = inputs[: max(2, MAX_INPUT_ELEMENTS // inputs[0].numel())]
    noise = torch.randn(batch.shape, generator=torch.Generator().manual_seed(0)).to(batch)
    variants = (
        batch,
        batch + NOISE_SCALE * batch.std() * noise,
        batch.mean().lerp(batch, CONTRAST_FACTOR),
    )
    with layer.register_forward_pre_hook(record_variances), torch.no_grad():
        for variant in variants:
            with suppress(_LayerReachedError):
                ModelAdapter(model.eval())(variant)
    # Repeat the running variances if the forward pass never calls `layer`.
    rows += rows[:1] * (1 + len(variants) - len(rows))
    return np.stack([row[:MAX_CHANNELS].float().cpu().numpy() for row in rows])
