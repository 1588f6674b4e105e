"""Selects the `ModelBinding` for a user's model."""

import sys
from collections.abc import MutableMapping

from fedwarden_client.bindings.array_dict import ArrayBinding
from fedwarden_client.bindings.base import ModelBinding
from fedwarden_common.errors import ModelError
from fedwarden_common.layout import Layout


def bind_model(model: object, layout: Layout) -> ModelBinding:
    """Binds `model` to `layout`. Raises `ModelError` for another type or a mismatch."""
    if isinstance(model, MutableMapping):
        return ArrayBinding(model, layout)
    # A caller that has a module has imported torch. Any other caller may not have it installed.
    if (torch := sys.modules.get("torch")) and isinstance(model, torch.nn.Module):
        from fedwarden_client.bindings.torch_module import ModuleBinding

        return ModuleBinding(model, layout)
    raise ModelError(
        f"the model is a {type(model).__name__}. Pass a torch.nn.Module, or a dict of NumPy arrays "
        "by name."
    )
