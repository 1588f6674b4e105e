"""The compact encoding: int8 quantization of the weights, in both directions.

A download holds the quantized model. An upload holds the quantized delta from that model, which the
coordinator adds to its exact model, so the quantization error of downloads never accumulates. The
client adds the residual of each upload to its next one (error feedback).
"""

from collections.abc import Mapping
from math import ceil
from pathlib import Path

import numpy as np

from fedwarden_common.layout import Block, Layout, TensorRole, TensorSpec
from fedwarden_common.tensors import Array, TensorFile, cast_to_spec, write_tensors

GROUP_SIZE = 128  # weights that share a scale
MIN_QUANTIZED_SIZE = 1024  # smaller tensors, such as biases, save little and are sent exactly
_MAX_LEVEL = 127


def _is_quantized(spec: TensorSpec) -> bool:
    return spec.role is TensorRole.PARAMETER and spec.size >= MIN_QUANTIZED_SIZE


def _get_scale_name(spec: TensorSpec) -> str:
    return f"{spec.name}:scale"


def _read_flattened(file: TensorFile, spec: TensorSpec) -> Array:
    return file.read(Block(spec.name, 0, spec.size))


def get_quantized_specs(layout: Layout) -> list[TensorSpec]:
    """Returns the tensors that a quantized file holds for a model with `layout`."""
    specs = []
    for spec in layout.exchanged_tensors:
        if _is_quantized(spec):
            group_count, role = ceil(spec.size / GROUP_SIZE), spec.role
            scale_name = _get_scale_name(spec)
            specs += [
                TensorSpec(name=spec.name, dtype="I8", shape=(group_count, GROUP_SIZE), role=role),
                TensorSpec(name=scale_name, dtype="F32", shape=(group_count, 1), role=role),
            ]
        else:
            specs.append(spec)
    return specs


def quantize_weights(layout: Layout, weights: TensorFile, target: Path) -> None:
    """Writes the quantized `weights` of a model with `layout` to `target`."""
    _quantize(layout, weights, target, None, {})


class UpdateQuantizer:
    """Quantizes the successive updates of one client, and keeps the residual between them."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._residuals: dict[str, Array] = {}

    def quantize_update(self, weights: TensorFile, base: TensorFile, target: Path) -> None:
        """Writes `weights - base`, plus the previous residual, to `target` in quantized form."""
        self._residuals = _quantize(self._layout, weights, target, base, self._residuals)

    def clear_residual(self) -> None:
        """Discards the quantization error of earlier updates."""
        self._residuals = {}


@np.errstate(all="ignore")  # a NaN propagates to its group's scale, which the coordinator rejects
def _quantize(
    layout: Layout,
    weights: TensorFile,
    target: Path,
    base: TensorFile | None,
    residuals: Mapping[str, Array],
) -> dict[str, Array]:
    quantized, next_residuals = {}, {}
    for spec in layout.exchanged_tensors:
        if not _is_quantized(spec):
            quantized[spec.name] = weights.read_tensor(spec.name)
            continue
        values = _read_flattened(weights, spec)
        if base:
            values -= _read_flattened(base, spec)
        groups = np.pad(values, (0, -spec.size % GROUP_SIZE)).reshape(-1, GROUP_SIZE)
        if residuals:
            groups += residuals[spec.name]
        scales = (np.abs(groups).max(axis=1, keepdims=True) / _MAX_LEVEL).astype(np.float32)
        levels = np.rint(groups / np.where(scales > 0, scales, 1)).clip(-_MAX_LEVEL, _MAX_LEVEL)
        quantized[spec.name], quantized[_get_scale_name(spec)] = levels.astype(np.int8), scales
        if base:
            next_residuals[spec.name] = np.nan_to_num(groups - levels * scales, posinf=0, neginf=0)
    write_tensors(quantized, target)
    return next_residuals


@np.errstate(all="ignore")
def dequantize_weights(
    layout: Layout, quantized: TensorFile, target: Path, base: TensorFile | None = None
) -> None:
    """Decodes `quantized` to `target`. With `base`, the quantized tensors are deltas from it."""
    weights = {}
    for spec in layout.exchanged_tensors:
        values = quantized.read_tensor(spec.name)
        if _is_quantized(spec):
            scales = quantized.read_tensor(_get_scale_name(spec))
            values = (values * scales).reshape(-1)[: spec.size]
            values = cast_to_spec(values + _read_flattened(base, spec) if base else values, spec)
        weights[spec.name] = values
    write_tensors(weights, target)
