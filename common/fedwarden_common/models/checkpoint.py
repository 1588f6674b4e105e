"""Loads a safetensors file, such as an export or a user's checkpoint, into a model."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from fedwarden_common.errors import ModelError
from fedwarden_common.layout import TensorType, find_first_difference
from fedwarden_common.models.observers import list_observer_buffers
from fedwarden_common.models.roles import derive_layout
from fedwarden_common.models.state import open_state


def load_checkpoint(model: nn.Module, path: Path) -> None:
    """Loads the tensors at `path` into `model`. Raises `ModelError` if they do not fit it."""
    try:
        loaded_tensors = load_file(path)
    except SafetensorError:
        raise ModelError(
            f"{path} is not a safetensors file. Save the weights with "
            "`safetensors.torch.save_model(model, FILE)`: a pickle could run code."
        ) from None
    with open_state(model, loaded_tensors) as state:
        specs, loaded_types, entries = derive_layout(state).tensors, {}, []
        # A tied tensor may come under any of its names, and any type is converted.
        specs_by_name = {name: spec for spec in specs for name in (spec.name, *spec.aliases)}
        observer_ids = {id(buffer) for _, _, buffer in list_observer_buffers(model)}
        for name, tensor in loaded_tensors.items():
            current = state.tensors.get(name, tensor)
            if id(current) in observer_ids and tensor.numel() <= 1 < current.numel():
                tensor = current  # a per-channel observer that was saved before calibration
            spec = specs_by_name.get(name)
            loaded_types[spec.name if spec else name] = TensorType(
                spec.dtype if spec else "", tuple(tensor.shape)
            )
            entries.append(((spec.name, *spec.aliases) if spec else (), tensor))
        if difference := find_first_difference(specs, loaded_types):
            raise ModelError(f"{path} does not fit the model: {difference}.")
        state.write_tensors(entries)
