"""DP-SGD (Abadi et al., 2016), with Opacus's per-example gradients and clipping.

Sampling and noise take their randomness from a byte source, not from torch: its CPU generator uses
32 bits of a seed, so a coordinator could search for the seed and subtract the noise.
"""

import math
import os
import warnings
from collections.abc import Callable, Collection, Iterable
from copy import deepcopy
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.data import Dataset

from fedwarden_common.data.dataset import get_length, read_batch
from fedwarden_common.errors import ConfigurationError, ModelError
from fedwarden_common.models.adapter import ModelAdapter
from fedwarden_common.privacy import PrivacySettings
from fedwarden_common.settings import TrainingSettings
from fedwarden_common.tasks.base import Task
from fedwarden_common.tasks.losses import compute_batch_losses
from fedwarden_common.training import ProximalTerm, build_optimizer

type ByteSource = Callable[[int], bytes]


def check_privacy_support(model: nn.Module) -> None:
    """Raises `ConfigurationError` without Opacus, and `ModelError` if `model` rules out DP-SGD."""
    if find_spec("opacus") is None:
        raise ConfigurationError(
            "differential privacy needs Opacus. Install it with: pip install 'fedwarden[privacy]'"
        )
    from opacus.validators import ModuleValidator

    causes = [str(error).partition(". ")[0] for error in ModuleValidator.validate(model.train())]
    # Opacus validates only the layers that have trainable parameters.
    if any(isinstance(module, _BatchNorm) for module in model.modules()):
        causes.insert(0, "BatchNorm mixes the examples of a batch, unlike GroupNorm and LayerNorm")
    if any(getattr(module, "max_norm", None) for module in model.modules()):
        causes.append("an embedding with max_norm rescales the rows that the data selects")
    if any(p.requires_grad and p.dtype.itemsize < 4 for p in model.parameters()):
        causes.append("16-bit parameters round the clipped gradients and the noise")
    if causes:
        raise ModelError(f"DP-SGD cannot train this model: {causes[0]}. Use another model.")


def plan_sampling(example_count: int, settings: TrainingSettings) -> tuple[float, int]:
    """Returns the Poisson sampling rate and the step count of a round on `example_count`."""
    steps_per_epoch = math.ceil(example_count / settings.batch_size)
    return 1 / steps_per_epoch, steps_per_epoch * settings.epochs


def train_privately(
    model: nn.Module,
    dataset: Dataset[Any],
    settings: TrainingSettings,
    privacy: PrivacySettings,
    task: Task,
    *,
    local_names: Collection[str] = (),
    read_random_bytes: ByteSource = os.urandom,
) -> None:
    """Trains the parameters of `model` in place, on its device, for the steps of `plan_sampling`.

    `privacy` sets the clipping and the noise. The loss of `task` for an example must not depend on
    other examples. Only a simulation may replace `read_random_bytes`. The other parameters are as
    in `train`.
    """
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    replica = deepcopy(model).train()  # Opacus leaves hooks and attributes on it
    for module in replica.modules():
        if getattr(module, "inplace", False):
            vars(module)["inplace"] = False  # it would overwrite the outputs that Opacus hooks
    proximal_term = ProximalTerm(replica, settings.proximal_mu, local_names)
    GradSampleModule(replica, loss_reduction="sum")
    adapter, example_count = ModelAdapter(replica, task.call_model), get_length(dataset)
    sample_rate, step_count = plan_sampling(example_count, settings)
    optimizer = DPOptimizer(
        build_optimizer(replica, settings),
        noise_multiplier=0,  # the step hook adds the noise
        max_grad_norm=privacy.max_grad_norm,
        expected_batch_size=None,
        loss_reduction="sum",
    )

    def finish_gradients(_optimizer: object) -> None:
        for parameter in optimizer.params:
            noise = torch.special.ndtri(_draw_uniform(parameter.numel(), read_random_bytes))
            noise *= privacy.noise_multiplier * privacy.max_grad_norm
            noisy_sum = noise.to(parameter.device).view(parameter.shape) + parameter.grad
            parameter.grad.copy_(noisy_sum / (sample_rate * example_count))
        proximal_term.add_gradients()  # it depends on no example, so it is not clipped

    optimizer.attach_step_hook(finish_gradients)
    devices = [adapter.device] if adapter.device.type == "cuda" else []
    with torch.random.fork_rng(devices), torch.enable_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Full backward hook is firing")  # for the first layer
        torch.manual_seed(int.from_bytes(read_random_bytes(7)))  # for dropout
        for _ in range(step_count):
            optimizer.zero_grad()
            indices = (_draw_uniform(example_count, read_random_bytes) < sample_rate).nonzero()
            if len(indices):
                x, y = read_batch(dataset, indices[:, 0])
                losses = compute_batch_losses(task, adapter(x), task.prepare_targets(x, y))
                torch.autograd.backward(losses.sum())
            for parameter in optimizer.params:
                _sanitize_gradients(parameter, len(indices))
            optimizer.step()  # also for an empty batch, or the update would reveal it
            _copy_tensors(model.buffers(), replica.buffers())  # a buffer gets no noise
    _copy_tensors(replica.parameters(), model.parameters())


def _draw_uniform(count: int, read_random_bytes: ByteSource) -> Tensor:
    """Returns `count` float64 values in the open interval (0, 1), with 52 random bits each."""
    integers = np.frombuffer(read_random_bytes(8 * count), np.uint64) >> 12
    return torch.from_numpy((integers + 0.5) * 2.0**-52)


def _sanitize_gradients(parameter: Any, example_count: int) -> None:
    if parameter.grad_sample is None:  # an empty batch, or a layer that it did not reach
        parameter.grad_sample = parameter.new_zeros(example_count, *parameter.shape)
    # NaN passes clipping, and a coordinator can choose weights that overflow on one example only.
    parameter.grad_sample = parameter.grad_sample.nan_to_num(0, 0, 0)


@torch.no_grad()
def _copy_tensors(sources: Iterable[Tensor], targets: Iterable[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)
