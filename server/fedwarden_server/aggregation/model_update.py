"""The server's step: (model, optimizer state, weighted updates) to (model, optimizer state).

The step is a pure function, so replaying a round's stored inputs reproduces its result exactly.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fedwarden_common.layout import Block, Layout, TensorRole, TensorSpec
from fedwarden_common.tensors import Array, TensorFile, cast_to_spec, split_into_windows
from fedwarden_server.aggregation.clipping import clip_buffer_values, compute_median_element
from fedwarden_server.aggregation.cohort import (
    AggregationRule,
    Cohort,
    ParameterDelta,
    get_stack_width,
)
from fedwarden_server.aggregation.server_optimizer import NamedOptimizer


class StepResult(NamedTuple):
    """The tensors that a server step produces."""

    model: dict[str, Array]
    optimizer_state: dict[str, Array]  # empty if the next step needs none


def apply_step(
    model: TensorFile,
    optimizer_state: TensorFile | None,
    cohort: Cohort,
    rule: AggregationRule,
    *,
    clip_buffers: bool,
    momentum: float | None = None,
    optimizer: NamedOptimizer | None = None,
) -> StepResult:
    """Adds `rule(cohort)` to the parameters of `model`, and takes the buffers from `cohort`.

    Unless `momentum` is None, that multiple of the previous step is added too, and the sum is kept
    in the optimizer state. A 16-bit parameter would lose every step below half its resolution, so
    its rounding error is kept there as well, and added to the next step.

    An `optimizer` computes the step from `rule(cohort)`, and `momentum` is then ignored.
    """
    layout = cohort.layout
    tensors = {
        spec.name: model.read_tensor(spec.name).reshape(-1) for spec in layout.exchanged_tensors
    }
    low_precision = [spec for spec in layout.parameters if tensors[spec.name].itemsize < 4]
    for spec in low_precision:
        tensors[spec.name] = tensors[spec.name].astype(np.float32)
        if optimizer_state:
            tensors[spec.name] += optimizer_state.read_tensor(_get_residual_name(spec))
    if optimizer:
        deltas = {spec.name: np.zeros_like(tensors[spec.name]) for spec in layout.parameters}
        _add_delta(layout, deltas, rule(cohort), None, None)
        next_state = optimizer.update_parameters(
            layout.parameters, tensors, deltas, optimizer_state
        )
    else:
        next_state = _add_delta(layout, tensors, rule(cohort), optimizer_state, momentum)
    for role in (TensorRole.BUFFER, TensorRole.COUNTER):
        for block, values in _aggregate_buffers(cohort, role, clip_buffers):
            tensors[block.name][block.start : block.stop] = values

    residuals = {_get_residual_name(spec): tensors[spec.name] for spec in low_precision}
    rounded = {
        spec.name: cast_to_spec(tensors.pop(spec.name), spec) for spec in layout.exchanged_tensors
    }
    for spec in low_precision:
        residual = residuals[_get_residual_name(spec)]
        stored = rounded[spec.name].reshape(-1).astype(np.float32)
        residual -= stored
        # An error this large is saturation at the type's maximum, which must not accumulate.
        residual[np.abs(residual) > np.abs(stored) / 128 + 2**-24] = 0
    return StepResult(rounded, residuals | next_state)


def _add_delta(
    layout: Layout,
    tensors: dict[str, Array],
    delta: ParameterDelta,
    optimizer_state: TensorFile | None,
    momentum: float | None,
) -> dict[str, Array]:
    """Adds `delta` and the momentum term to `tensors`. Returns the state that momentum needs."""
    steps = {}
    if momentum is not None:
        steps = {_get_step_name(s.name): np.zeros(s.size, np.float32) for s in layout.parameters}
    for block, values in delta:
        if momentum and (previous_step := read_previous_step(optimizer_state, block)) is not None:
            values = values + momentum * previous_step
        if steps:
            steps[_get_step_name(block.name)][block.start : block.stop] = values
        tensors[block.name][block.start : block.stop] += values
    return steps


def read_previous_step(optimizer_state: TensorFile | None, block: Block) -> Array | None:
    """Returns `block` of the step that led to `optimizer_state`, or None if it kept none."""
    name = _get_step_name(block.name)
    if optimizer_state is None or name not in optimizer_state.tensor_types:
        return None
    return optimizer_state.read(block._replace(name=name))


def add_offsets(
    layout: Layout, model: TensorFile, offsets: Mapping[str, Sequence[float]]
) -> dict[str, Array]:
    """Returns the tensors of `model`, with each of `offsets` added to the tensor of its name."""
    tensors = {spec.name: model.read_tensor(spec.name) for spec in layout.exchanged_tensors}
    for spec in layout.parameters:
        if spec.name in offsets:
            values = tensors[spec.name].astype(np.float64) + offsets[spec.name]
            tensors[spec.name] = cast_to_spec(values, spec)
    return tensors


def _get_step_name(tensor_name: str) -> str:
    return f"step/{tensor_name}"


def _get_residual_name(spec: TensorSpec) -> str:
    return f"residual/{spec.name}"


def _aggregate_buffers(cohort: Cohort, role: TensorRole, clip: bool) -> ParameterDelta:
    weights = [update.weight for update in cohort.updates]
    for window in split_into_windows(
        cohort.layout.filter_by_role(role), get_stack_width(len(weights))
    ):
        # Copied, so that only one file is mapped at a time.
        copies = [
            [v.copy() for v in update.tensors.map_blocks(window)] for update in cohort.updates
        ]
        for block, base, *uploaded in zip(
            window, cohort.base.map_blocks(window), *copies, strict=True
        ):
            if role is TensorRole.COUNTER:
                yield block, compute_median_element(np.stack(uploaded), base)
                continue
            dtype = np.promote_types(base.dtype, np.float32)
            rows = np.stack(uploaded).astype(dtype)
            rows = clip_buffer_values(rows, base.astype(dtype)) if clip else rows
            # Without the limits, rounding would let the mean of equal values drift.
            yield block, np.average(rows, axis=0, weights=weights).clip(rows.min(0), rows.max(0))
