"""A model of which the coordinator has only the initial parameters, as NumPy arrays."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import nn

from fedwarden_common.errors import ModelError


class ArrayModule(nn.Module):
    """Holds `arrays` as its state dict, in their order. A list gets the names "0", "1" and so on.

    Floating-point arrays are parameters, and all others are counters. Raises `ModelError` for an
    entry that is not a numeric array.
    """

    def __init__(self, arrays: Mapping[str, Any] | Sequence[Any]) -> None:
        super().__init__()
        entries = arrays.items() if isinstance(arrays, Mapping) else enumerate(arrays)
        # torch forbids dots in attribute names, and would list buffers after parameters.
        self._attribute_names: dict[str, str] = {}
        for index, (name, values) in enumerate(entries):
            try:
                tensor = torch.from_numpy(np.array(values, order="C"))
            except TypeError, ValueError:
                raise ModelError(
                    f"the model's entry {name!r} is a {type(values).__name__}, not a numeric "
                    "array. Return a flat dict or list of NumPy arrays."
                ) from None
            attribute_name = self._attribute_names[str(name)] = f"tensor_{index}"
            if tensor.is_floating_point():
                self.register_parameter(attribute_name, nn.Parameter(tensor))
            else:
                self.register_buffer(attribute_name, tensor)

    def forward(self, *_arguments: object, **_options: object) -> NoReturn:
        raise ModelError(
            "a model given as NumPy arrays has no forward pass. Omit --validation, or give `init` "
            "a torch.nn.Module with the same tensors, such as nn.Linear for a logistic regression."
        )

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name, attribute_name in self._attribute_names.items():
            tensor = getattr(self, attribute_name)
            destination[prefix + name] = tensor if keep_vars else tensor.detach()
