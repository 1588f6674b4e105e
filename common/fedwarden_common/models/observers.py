"""The observers of quantization-aware training, which record the range of a tensor.

Until its first forward pass an observer is uncalibrated: its range is (inf, -inf), or empty if it
is per-channel. A run needs finite tensors of a fixed shape, so it stores that state as the range
(0, 0) in the final shape. Each client then calibrates on its own first batch.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.ao.quantization import FakeQuantize, ObserverBase

from fedwarden_common.errors import ModelError


def _is_calibrated(observer: nn.Module) -> bool:
    low, high = observer.get_buffer("min_val"), observer.get_buffer("max_val")
    return bool((low.any() or high.any()) and not (low > high).any())


def _has_range(module: nn.Module) -> bool:
    return isinstance(module, ObserverBase) and "min_val" in module._buffers


def _fill_buffer(module: nn.Module, name: str, shape: tuple[int, ...], value: float) -> None:
    with torch.inference_mode(False):  # a later forward pass updates the buffer in place
        setattr(module, name, module.get_buffer(name).new_full(shape, value))


def _get_range_shapes(model: nn.Module) -> dict[nn.Module, tuple[int, ...]]:
    """Returns the final shape of each observer's range, where it is known without any input."""
    shapes: dict[nn.Module, tuple[int, ...]] = {}
    for name, module in model.named_modules():
        if (quantizer := module._modules.get("weight_fake_quant")) is not None:
            for observer in filter(_has_range, quantizer.modules()):
                if isinstance(axis := getattr(observer, "ch_axis", None), int):
                    shapes[observer] = (module.weight.shape[axis],)
        if not _has_range(module) or module in shapes:
            continue
        if module.get_buffer("min_val").ndim == 0:
            shapes[module] = ()
        elif not module.get_buffer("min_val").numel():
            raise ModelError(
                f"the per-channel quantization observer {name!r} has no shape before its first "
                "forward pass. Run one batch through the model where it is built."
            )
    return shapes


def _list_fake_quantizers(model: nn.Module) -> list[FakeQuantize]:
    return [
        module
        for module in model.modules()
        if isinstance(module, FakeQuantize) and _has_range(module.activation_post_process)
    ]


def list_observer_buffers(model: nn.Module) -> list[tuple[nn.Module, str, Tensor]]:
    """Returns the owner, name and value of each buffer that calibrating `model` may change."""
    return [
        (owner, name, buffer)
        for owner in (*_list_fake_quantizers(model), *filter(_has_range, model.modules()))
        for name, buffer in owner.named_buffers(recurse=False)
    ]


@contextmanager
def encode_observers(model: nn.Module) -> Iterator[None]:
    """Gives the uncalibrated observers of `model` their stored form, and decodes it on exit.

    Raises `ModelError` for a per-channel observer whose channel count is unknown.
    """
    shapes = _get_range_shapes(model)
    for observer, shape in shapes.items():
        if not _is_calibrated(observer):
            _fill_buffer(observer, "min_val", shape, 0)
            _fill_buffer(observer, "max_val", shape, 0)
    for quantizer in _list_fake_quantizers(model) if shapes else ():
        shape = shapes.get(quantizer.activation_post_process, ())
        if shape and quantizer.scale.shape != shape:
            _fill_buffer(quantizer, "scale", shape, 1)
            _fill_buffer(quantizer, "zero_point", shape, 0)
    try:
        yield
    finally:
        for observer, shape in shapes.items():
            if not _is_calibrated(observer):
                _fill_buffer(observer, "min_val", (0,) if shape else (), torch.inf)
                _fill_buffer(observer, "max_val", (0,) if shape else (), -torch.inf)


@contextmanager
def freeze_observers(model: nn.Module) -> Iterator[bool]:
    """For inference: calibrated ranges stay fixed, and calibration in the block is undone on exit.

    Yields whether `model` simulates quantization.
    """
    quantizers = _list_fake_quantizers(model)
    originals = list_observer_buffers(model)
    try:
        for owner, name, buffer in originals:
            setattr(owner, name, buffer.clone())
        for quantizer in quantizers:
            observer = quantizer.activation_post_process
            quantizer.enable_observer(not _is_calibrated(observer))
            if not quantizer.zero_point.is_floating_point():
                # The value may come from a client, and torch raises if it is out of range.
                quantizer.zero_point.clamp_(observer.quant_min, observer.quant_max)
        yield bool(quantizers)
    finally:
        for owner, name, buffer in originals:
            setattr(owner, name, buffer)
