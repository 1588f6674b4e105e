"""Derives a run's layout from a model's state: the role of each tensor, and the ties."""

from collections.abc import Collection, Hashable

import torch
from torch import Tensor, nn

from fedwarden_common.errors import ModelError
from fedwarden_common.layout import Layout, TensorRole, TensorSpec
from fedwarden_common.models.state import ModelState, compute_digest, get_tensor_type


def derive_layout(state: ModelState) -> Layout:
    """Returns the layout of `state`. Raises `ModelError` if a parameter is not finite."""
    traced = _trace_hook_outputs(state)
    buffers = dict(state.module.named_buffers(remove_duplicate=False))
    specs: dict[Hashable, TensorSpec] = {}
    for name, tensor in state.tensors.items():
        source = buffers.get(name, tensor)
        memory = (source.data_ptr(), source.stride()) if source.numel() else name
        role, identity = traced.get(name) or (_get_role(tensor), memory)
        is_parameter = name in traced or isinstance(tensor, nn.Parameter)
        if is_parameter and not tensor.isfinite().all():
            raise ModelError(f"the model's {name!r} is not finite. Start from finite weights.")
        key = (identity, get_tensor_type(tensor))
        if spec := specs.get(key):
            specs[key] = spec.model_copy(update={"aliases": (*spec.aliases, name)})
        else:
            specs[key] = TensorSpec(name=name, **get_tensor_type(tensor)._asdict(), role=role)
    return Layout(tensors=tuple(specs.values()))


def _get_role(tensor: Tensor) -> TensorRole:
    if isinstance(tensor, nn.Parameter):
        return TensorRole.PARAMETER if tensor.requires_grad else TensorRole.FROZEN
    if not tensor.is_floating_point():
        return TensorRole.COUNTER
    # A buffer that starts with infinities is a constant, such as an attention mask.
    return TensorRole.BUFFER if tensor.isfinite().all() else TensorRole.FROZEN


def _trace_hook_outputs(state: ModelState) -> dict[str, tuple[TensorRole, Hashable]]:
    """Finds the entries that a `state_dict` hook computes from parameters.

    Such an entry may have any name and no `requires_grad`, so it is identified by changing when
    the parameters do. Returns its role, and an identity that tied entries share.
    """
    registered = set(map(id, state.list_registered_tensors()))
    digests = {
        name: compute_digest(tensor)
        for name, tensor in state.tensors.items()
        if id(tensor) not in registered and tensor.is_floating_point()
    }
    traced: dict[str, tuple[TensorRole, Hashable]] = {}
    for role in (TensorRole.FROZEN, TensorRole.PARAMETER) if digests else ():
        for name, digest in _hash_with_random_parameters(state.module, role, digests).items():
            if digest != digests[name]:
                traced[name] = role, (digests[name], digest)
    return traced


def _hash_with_random_parameters(
    module: nn.Module, role: TensorRole, names: Collection[str]
) -> dict[str, bytes]:
    generator = torch.Generator().manual_seed(0)
    originals = [
        (parameter, parameter.data)
        for parameter in module.parameters()
        if parameter.is_floating_point() and _get_role(parameter) is role
    ]
    try:
        for parameter, data in originals:
            parameter.data = torch.randn(data.shape, generator=generator).to(data)
        tensors = module.state_dict(keep_vars=True)
        return {name: compute_digest(tensors[name]) for name in names}
    finally:
        for parameter, data in originals:
            parameter.data = data
