"""The change in validation loss from a base model to a client's, for any task.

Honest clients differ in their class priors, which shift each output by a constant, and in their
confidence, which scales all outputs. Both are refitted for each model before the comparison.
"""

from collections.abc import Callable

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from fedwarden_common.tensors import Array
from fedwarden_server.detection.base import LossChange

SCALE_BOUNDS = (0.5, 2)  # a wider range would let a model that knows nothing look harmless
MAX_ITERATIONS = 15
MAX_FIT_ELEMENTS = 1 << 21  # outputs on which the offsets and the scale are fitted
MAX_OUTPUT = 1e15  # a client chooses its weights, and so its outputs
MIN_DEVIATION = 1e-6  # of the outputs, which are constant in a model whose last layer starts at 0

type LossFunction = Callable[[Tensor, Tensor], Tensor]


class LossComparison:
    """Compares outputs with `base_outputs` by `compute_losses(outputs, targets)`.

    `class_dimension` is the dimension of the outputs that gets one offset for each index.
    """

    def __init__(
        self,
        compute_losses: LossFunction,
        targets: Tensor,
        base_outputs: Array,
        class_dimension: int = 1,
    ) -> None:
        self._compute_losses, self._targets = compute_losses, targets
        rank = base_outputs.ndim
        self._mean_dimensions = [0, *(d for d in range(1, rank) if d != class_dimension % rank)]
        centered, self._base_mean = self._center(base_outputs)
        self._base_deviation = float(centered.square().mean().sqrt()) + MIN_DEVIATION
        self._regressor = centered.flatten() / (self._base_deviation**2 * centered.numel())
        self._base = self._calibrate(centered, self._base_mean)
        self._best_slope = float(self._base.flatten() @ self._regressor)
        self._base_losses = self._compute_example_losses(self._base)
        constant = self._calibrate(torch.zeros_like(centered), self._base_mean)
        self._constant_loss = float(self._compute_example_losses(constant).mean())

    @property
    def is_finite(self) -> bool:
        """Whether the base model's loss is finite, without which nothing can be measured."""
        return bool(np.isfinite(float(self._base_losses.sum()) + self._constant_loss))

    def measure(self, outputs: Array) -> LossChange | None:
        """Returns the change for a model with `outputs`, or None if a loss is not finite."""
        centered, mean = self._center(outputs)
        start = self._base.mean(self._mean_dimensions, keepdim=True)
        changes = self._compute_example_losses(self._calibrate(centered, start)) - self._base_losses
        offsets = mean - self._base_mean
        shifted_losses = self._compute_example_losses(self._base + offsets)
        base_loss = float(self._base_losses.mean())
        change = LossChange(
            mean=float(changes.mean()),
            standard_error=float(changes.std(correction=0)) / max(1, len(changes) - 1) ** 0.5,
            example_count=len(changes),
            offset_effect=max(0, float(shifted_losses.mean()) - base_loss),
            base_loss=base_loss,
            constant_loss=self._constant_loss,
            slope=float(centered.flatten() @ self._regressor),
            best_slope=self._best_slope,
            relative_offset=float(offsets.square().mean().sqrt()) / self._base_deviation,
        )
        return change if np.isfinite(change).all() else None

    def _center(self, outputs: Array) -> tuple[Tensor, Tensor]:
        values = torch.tensor(outputs).nan_to_num_().clamp_(-MAX_OUTPUT, MAX_OUTPUT)
        mean = values.mean(self._mean_dimensions, keepdim=True)
        return values.sub_(mean), mean

    def _compute_example_losses(self, outputs: Tensor) -> Tensor:
        return self._compute_losses(outputs, self._targets).double()

    def _calibrate(self, centered: Tensor, mean: Tensor) -> Tensor:
        """Returns `scale * centered + mean + offsets` with the scale and offsets of least loss."""
        count = min(len(centered), max(1, MAX_FIT_ELEMENTS // centered[0].numel()))

        def transform(variables: Tensor, rows: slice) -> Tensor:
            return variables[-1] * centered[rows] + (mean + variables[:-1].view_as(mean))

        def compute_objective(values: Array) -> tuple[float, Array]:
            variables = torch.tensor(values, dtype=centered.dtype, requires_grad=True)
            losses = self._compute_losses(transform(variables, slice(count)), self._targets[:count])
            # A standard normal prior keeps the offset of a class without examples finite.
            objective = losses.double().mean() + variables[:-1].square().sum() / (2 * count)
            return objective.item(), torch.autograd.grad(objective, variables)[0].double().numpy()

        result = minimize(
            compute_objective,
            np.append(np.zeros(mean.numel()), 1),
            jac=True,
            method="L-BFGS-B",
            bounds=[*[(None, None)] * mean.numel(), SCALE_BOUNDS],
            tol=1e-4,
            options={"maxiter": MAX_ITERATIONS},
        )
        return transform(torch.tensor(result.x, dtype=centered.dtype), slice(None))
