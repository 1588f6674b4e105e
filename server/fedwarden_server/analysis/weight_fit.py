"""Fits a round's aggregation weights, step size and momentum to the validation loss.

With clipped updates u_i, their sample weights s_i and the previous step m, the next model is

    model + step_size * sum(p_i * u_i) + momentum * m

FedAvg is p = s, step_size = 1 and momentum = 0. Each departure from FedAvg costs one standard error
of the loss's slope in that direction, so a coefficient moves only as far as the validation data
supports it. That makes the fit independent of the scale of the loss and of the updates, and keeps
it at FedAvg where the validation data says nothing. The slope in each direction is an inner product
with one gradient, so the number of model passes does not depend on the number of clients.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from scipy.optimize import minimize

from fedwarden_common.tensors import Array
from fedwarden_server.aggregation.sample_counts import MAX_WEIGHT_FACTOR

PENALTY_STANDARD_ERRORS = 1  # at 2, attacks under label skew stay in the model for many rounds
MAX_STEP_SIZE = 2  # times the unclipped mean update; longer steps overfit the validation data
MAX_CLIPPING_COMPENSATION = 8  # limits how far an attacker's long update can raise that maximum
MAX_MOMENTUM = 0.9
# A model that stays put gets the same updates again, so a slight harm would stop training for good.
# Each unit by which the weights sum to less than the first costs the second fraction of the loss.
MIN_TOTAL_WEIGHT, STALL_PENALTY = 0.5, 0.1
# Of the loss and its gradient; the next round continues where this one stops.
MIN_EVALUATIONS, MAX_EVALUATIONS = 3, 8
# The fit ends when its last MIN_EVALUATIONS objectives agree to this fraction of its gain, or of
# the change in loss from one FedAvg step.
TOLERANCE = 0.02
# With an update whose slope is this far above 0, it never ends early: that leaves poison in.
HARM_STANDARD_ERRORS = 2
MINIBATCH_COUNT = 16  # for the standard errors, which then have a relative error of 18%


class LossEvaluation(NamedTuple):
    """The validation loss at one combination of the updates and the previous step."""

    loss: float
    slopes: Array  # minibatches x (updates + 1): derivatives in each weight, then in the momentum
    output_bias: Array | None  # the offset of the outputs that minimizes the loss there


class LossFunction(Protocol):
    """The validation loss as a function of the coefficients."""

    def __call__(self, weights: Array, momentum: float, minibatch_count: int) -> LossEvaluation:
        """Returns the loss at `weights` and `momentum`, with slopes for each minibatch."""


@dataclass(frozen=True)
class FittedStep:
    """The coefficients of a round's step. `weights` include the step size."""

    weights: Array
    momentum: float
    output_bias: Array | None


class _StopFitError(Exception):
    pass


def fit_step(
    evaluate_loss: LossFunction,
    sample_weights: Sequence[float],
    clipping_ratio: float,
    vouched_indices: Sequence[int] = (),
    budget_fraction: float = 1,
) -> FittedStep | None:
    """Returns the best coefficients found, or None if the loss is not finite at FedAvg.

    Args:
        sample_weights: The FedAvg weights, which sum to 1.
        clipping_ratio: The mean norm of the updates before clipping over the one after it. The
            step may grow by this much, for all clients alike, if that lowers the loss.
        vouched_indices: The updates whose weight must not fall below their sample weight.
        budget_fraction: The fraction of MAX_EVALUATIONS that the model's cost allows, unless an
            update is harmful.
    """
    nominal = np.array(sample_weights)
    count = len(nominal)
    # A small client may get the weight of an average one, so false counts cannot force poison in.
    units = np.maximum(nominal, 1 / count)
    # Each minibatch has its own gradient, which is most of the cost where they are tiny.
    minibatch_count = MINIBATCH_COUNT if budget_fraction >= 1 else MINIBATCH_COUNT // 2
    # Halfway along the step, the slope is the secant's: it includes the harm of curvature.
    halfway_loss, slopes, _ = evaluate_loss(nominal / 2, 0, minibatch_count)
    if not np.isfinite(slopes).all():
        return None
    directions = np.column_stack([slopes[:, :-1], slopes[:, :-1] @ nominal, slopes[:, -1]])
    errors = directions.std(axis=0, ddof=1) / np.sqrt(len(slopes))
    weight_costs, (step_cost, momentum_cost) = np.split(PENALTY_STANDARD_ERRORS * errors, [count])
    objective_scale = units @ (errors[:count] + np.abs(slopes[:, :-1].mean(axis=0))) or 1.0
    # Separate variables for an increase and a decrease make the absolute value smooth. Dividing
    # them by this factor equalizes the curvature in large and small clients' weights.
    variable_scales = np.sqrt(units)
    candidates: list[tuple[float, FittedStep]] = []
    objectives: list[float] = []
    has_harm = (slopes[:, :-1].mean(axis=0) > HARM_STANDARD_ERRORS * errors[:count]).any()

    def compute_objective(variables: Array) -> tuple[float, Array]:
        if len(objectives) == MAX_EVALUATIONS or (
            not has_harm and _can_stop(objectives, budget_fraction)
        ):
            raise _StopFitError
        increases, decreases = variables[:-2].reshape(2, count) * variable_scales
        step_size, momentum = np.exp(variables[-2]), float(variables[-1])
        weights = step_size * (nominal + increases - decreases).clip(min=0)
        loss, (slope,), output_bias = evaluate_loss(weights, momentum, 1)
        if not (np.isfinite(loss) and np.isfinite(slope).all()):
            raise _StopFitError
        penalty = weight_costs @ (increases + decreases)
        penalty += step_cost * (step_size - 1) + momentum_cost * momentum
        deficit = max(0, MIN_TOTAL_WEIGHT - weights.sum())
        stall_cost = STALL_PENALTY * min(abs(loss), abs(halfway_loss)) * (deficit > 0)
        penalty += stall_cost * deficit
        slope = slope - np.append(np.full(count, stall_cost), 0)
        # Where FedAvg diverges, its slopes overstate the sampling error at a far lower loss.
        cost = loss + min(penalty, abs(loss))
        candidates.append((cost, FittedStep(weights, momentum, output_bias)))
        gradient = np.concatenate(
            [
                (weight_costs + step_size * slope[:-1]) * variable_scales,
                (weight_costs - step_size * slope[:-1]) * variable_scales,
                [slope[:-1] @ weights + step_cost * step_size, slope[-1] + momentum_cost],
            ]
        )
        objectives.append((loss + penalty - candidates[0][0]) / objective_scale)
        return objectives[-1], gradient / objective_scale

    max_step_size = MAX_STEP_SIZE * min(clipping_ratio, MAX_CLIPPING_COMPENSATION)
    upper_bounds = [
        *(MAX_WEIGHT_FACTOR * units - nominal) / variable_scales,
        *np.where(np.isin(range(count), vouched_indices), 0, nominal) / variable_scales,
        np.log(max_step_size),
        MAX_MOMENTUM,
    ]
    with suppress(_StopFitError):
        bounds = [(0, upper) for upper in upper_bounds]
        minimize(
            compute_objective, np.zeros(len(bounds)), jac=True, method="L-BFGS-B", bounds=bounds
        )
    return min(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def _can_stop(objectives: Sequence[float], budget_fraction: float) -> bool:
    recent = objectives[-MIN_EVALUATIONS:]
    if len(recent) < MIN_EVALUATIONS:
        return False
    has_converged = max(recent) - min(recent) < TOLERANCE * max(1, -min(recent))
    return has_converged or len(objectives) >= budget_fraction * MAX_EVALUATIONS
