"""A free offset of the model's outputs, which takes class balance out of the fitted loss.

Without it, the fit would use poisoned updates to correct the balance of the classes. The offset
goes into the verified model only: in the one that clients train from, it accumulates and diverges.

The loss also forgives overconfidence, by a scale of at most 1 that goes into no model. Otherwise
the fit would stop while accuracy still improves, and favour wrong labels, which lower confidence.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from fedwarden_common.tasks import Task
from fedwarden_common.tasks.losses import compute_batch_losses
from fedwarden_common.tensors import Array

MIN_CLASS_EXAMPLES = 5  # a rarer class keeps its offset, which its few examples would only blur
MAX_ITERATIONS = 20
MIN_SCALE = 0.7  # limits how overconfident the fit may leave the model


class Calibration(NamedTuple):
    """The transformation `scale * (outputs + offset)`."""

    offset: Array
    scale: float


@torch.no_grad()
def find_output_bias(parameters: Mapping[str, Tensor], forward: Callable[[], Tensor]) -> str | None:
    """Returns the name among `parameters` of the one that is added to the outputs of `forward`."""
    before = forward().float()
    before = before[:, None] if before.ndim == 1 else before
    # Only the last one of the right shape is tried, because each trial is a forward pass.
    name = next(
        (n for n, p in reversed([*parameters.items()]) if p.shape == before.shape[1:]), None
    )
    if name is None or before.ndim != 2:
        return None
    parameter = parameters[name]
    original, shift = parameter.clone(), torch.linspace(1, 2, len(parameter)).to(parameter)
    parameter += shift
    change = forward().float().reshape(before.shape) - before
    parameter.copy_(original)
    return name if torch.allclose(change, shift.float(), atol=0.1) else None


def fit_output_bias(
    task: Task, outputs: Tensor, targets: Tensor, initial: Calibration | None
) -> Calibration:
    """Returns the offset and the scale of `outputs` that minimize the loss, from `initial` on.

    The outputs become `scale * (outputs + offset)`. A standard normal prior keeps offsets finite.
    """
    width = outputs[0].numel()
    is_free = _find_free_outputs(task, targets, width).to(outputs.device)
    is_softmax = task.contract.has_class_targets and width > 1

    def constrain(offsets: Tensor) -> Tensor:
        # Raising all free logits together would suppress the classes that validation lacks.
        center = (offsets * is_free).sum() / is_free.sum().clamp(min=1) if is_softmax else 0
        return (offsets - center) * is_free

    def compute_objective(values: Array) -> tuple[float, Array]:
        variables = torch.tensor(values, device=outputs.device, requires_grad=True)
        offsets, scale = variables[:-1], variables[-1]
        calibrated = scale * (outputs + constrain(offsets).to(outputs))
        losses = compute_batch_losses(task, calibrated, targets)
        objective = losses.double().mean() + offsets.square().sum() / (2 * len(outputs))
        return objective.item(), torch.autograd.grad(objective, variables)[0].numpy(force=True)

    result = minimize(
        compute_objective,
        np.append(*initial or (np.zeros(width), 1)),
        jac=True,
        method="L-BFGS-B",
        bounds=[*[(None, None)] * width, (1 if task.name == "regression" else MIN_SCALE, 1)],
        tol=1e-5,
        options={"maxiter": MAX_ITERATIONS},
    )
    offsets = constrain(torch.tensor(result.x[:-1], device=outputs.device))
    return Calibration(offsets.numpy(force=True), float(result.x[-1]))


def _find_free_outputs(task: Task, targets: Tensor, width: int) -> Tensor:
    counts = task.count_classes(targets)
    if counts is None:
        return torch.ones(width, dtype=torch.bool)
    if counts.ndim == 1:
        counts = torch.nn.functional.pad(counts, (0, max(2, width) - len(counts)))
    # A logit of one label against its absence needs examples of both.
    return counts.reshape(-1, width).amin(0) >= MIN_CLASS_EXAMPLES
