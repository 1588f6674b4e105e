"""Builds the model that a MODEL argument names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from fedwarden_common import user_code
from fedwarden_common.data.contract import DataContract, format_shape
from fedwarden_common.data.labels import create_numeric_classes
from fedwarden_common.errors import ModelError, suggest_choice
from fedwarden_common.models import networks
from fedwarden_common.models.adapter import compute_trial_outputs
from fedwarden_common.models.array_module import ArrayModule
from fedwarden_common.models.resnet import build_resnet18
from fedwarden_common.models.state import read_state


@dataclass(frozen=True)
class BuiltinModel:
    """A built-in network. `build` takes the shape of one example and the output count."""

    build: Callable[[tuple[int, ...], int], nn.Module]
    default_shape: tuple[int, ...]
    min_image_size: int | None = 1
    """The minimum height and width. None means that it accepts inputs of any shape."""


BUILTIN_MODELS = {
    "small-cnn": BuiltinModel(networks.build_small_cnn, (1, 28, 28)),
    "small-cnn-bn": BuiltinModel(partial(networks.build_small_cnn, batch_norm=True), (1, 28, 28)),
    "mlp": BuiltinModel(networks.build_mlp, (1, 28, 28), min_image_size=None),
    "aadd-cnn": BuiltinModel(networks.build_aadd_cnn, (3, 32, 32), min_image_size=8),
    "median-cnn": BuiltinModel(networks.build_median_cnn, (1, 28, 28), min_image_size=6),
    "resnet18": BuiltinModel(build_resnet18, (3, 32, 32)),
}


def is_builtin(spec: str) -> bool:
    """Returns whether `spec` names a built-in model."""
    return spec in BUILTIN_MODELS


def complete_contract(spec: str, contract: DataContract) -> DataContract:
    """Returns `contract` with its unset fields taken from the defaults of the built-in `spec`."""
    if not is_builtin(spec):
        return contract
    if contract.input_shape is None:
        shape = BUILTIN_MODELS[spec].default_shape
        contract = contract.model_copy(update={"input_shape": shape, "images": True})
    if contract.classes is None and contract.outputs is None:
        if contract.task == "regression":
            return contract.model_copy(update={"outputs": 1})
        classes = create_numeric_classes(2 if contract.task == "binary" else 10)
        contract = contract.model_copy(update={"classes": classes, "class_origin": "assumed"})
    return contract


def build_model(spec: str, contract: DataContract) -> nn.Module:
    """Returns a new model, initialized from torch's global random state.

    Args:
        spec: The name of a built-in model, or `file.py:function`.
        contract: Gives a built-in model its input shape and output count.

    Raises:
        ModelError: The model is unknown, fails to build or does not accept the contract's inputs.
    """
    if user_code.is_function_spec(spec):
        model = user_code.call_function(spec, ModelError)
        if isinstance(model, Mapping | list | tuple):
            model = ArrayModule(model)
        if not isinstance(model, nn.Module):
            raise ModelError(
                f"{spec} returned {type(model).__name__}. It must return a torch.nn.Module, or "
                "a dict or list of NumPy arrays."
            )
        _initialize_lazy_layers(model, contract)
        read_state(model)  # rejects unsupported tensors before a forward pass fails on them
        return model
    if not is_builtin(spec):
        raise ModelError(
            f"Unknown model {spec!r}. {suggest_choice(spec, BUILTIN_MODELS)} "
            "Your own model is given as file.py:function."
        )
    builtin, contract = BUILTIN_MODELS[spec], complete_contract(spec, contract)
    shape = contract.input_shape or ()
    if (min_size := builtin.min_image_size) and (len(shape) != 3 or min(shape[1:]) < min_size):
        requirement = f" of at least {min_size}x{min_size}" if min_size > 1 else ""
        raise ModelError(
            f"{spec} takes images{requirement}, but the inputs are {format_shape(shape)}. "
            "Use mlp, or your own file.py:function."
        )
    return builtin.build(shape, contract.outputs or len(contract.classes or ()))


def _initialize_lazy_layers(model: nn.Module, contract: DataContract) -> None:
    if not any(map(nn.parameter.is_lazy, model.state_dict(keep_vars=True).values())):
        return
    if contract.input_shape is None:
        raise ModelError(
            "The model has lazy layers, whose sizes depend on the data. Give them sizes, or set "
            "the coordinator up with --validation."
        )
    compute_trial_outputs(model, torch.zeros(2, *contract.input_shape))
