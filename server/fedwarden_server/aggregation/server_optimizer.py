"""The plug-in interface of server optimizers, and the storage of their state."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fedwarden_common.layout import TensorSpec
from fedwarden_common.tensors import Array, TensorFile
from fedwarden_server.plugins import Plugin, report_plugin_errors

_MAX_VALUE = float(np.finfo(np.float32).max)


class ServerOptimizer(Plugin, ABC):
    """Base class of server optimizers. All that persists between steps must be in `state`."""

    kind = "server optimizer"
    entry_point_group = "fedwarden.server_optimizers"
    state_names: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def compute_step(
        self, delta: Array, parameter: Array, state: dict[str, Array], step_number: int
    ) -> Array:
        """Returns what to add to one parameter tensor. All arrays are float64, in its shape.

        Args:
            delta: The aggregated update, which is the negative of the pseudo-gradient.
            parameter: The tensor's current value. Read-only.
            state: An array for each of `state_names`, zero at first. Update it in place.
            step_number: 1 for the first step with this optimizer.
        """


@dataclass(frozen=True)
class NamedOptimizer:
    """`optimizer`, whose state is stored under `name`, so that no other optimizer reads it."""

    name: str
    optimizer: ServerOptimizer

    def update_parameters(
        self,
        specs: list[TensorSpec],
        parameters: dict[str, Array],
        deltas: dict[str, Array],
        previous_state: TensorFile | None,
    ) -> dict[str, Array]:
        """Updates the flat `parameters` in place, consumes `deltas` and returns the next state.

        Raises `PluginError` if the optimizer raises or returns an invalid step or state.
        """

        def read_state(key: str, shape: tuple[int, ...]) -> Array:
            if previous_state and key in previous_state.tensor_types:
                return previous_state.read_tensor(key).astype(np.float64)
            return np.zeros(shape)

        prefix, optimizer = f"optimizer/{self.name}", self.optimizer
        step_count = read_state(f"{prefix}/step_count", (1,)) + 1
        next_state = {f"{prefix}/step_count": step_count}
        for spec in specs:
            keys = {name: f"{prefix}/{name}/{spec.name}" for name in optimizer.state_names}
            state = {name: read_state(key, spec.shape) for name, key in keys.items()}
            # In float64, the square of any float32 delta is finite.
            delta = deltas.pop(spec.name).astype(np.float64).reshape(spec.shape)
            parameter = parameters[spec.name].astype(np.float64).reshape(spec.shape)
            parameter.flags.writeable = False
            with report_plugin_errors(f"the server optimizer {self.name}", type(optimizer)):
                step = optimizer.compute_step(delta, parameter, state, int(step_count[0]))
                if state.keys() != keys.keys():
                    raise ValueError(f"its state has {list(state)}, not `state_names` {list(keys)}")
                result = parameter + _validate_array(step, spec, "step")
                parameters[spec.name][:] = np.clip(result, -_MAX_VALUE, _MAX_VALUE).reshape(-1)
                for name, key in keys.items():
                    values = _validate_array(state[name], spec, f"state {name!r}")
                    next_state[key] = np.array(
                        values.clip(-_MAX_VALUE, _MAX_VALUE), np.float32, order="C"
                    )
        return next_state


def _validate_array(result: object, spec: TensorSpec, description: str) -> Array:
    values = np.asarray(result, np.float64)
    if values.shape != spec.shape:
        raise ValueError(
            f"its {description} of {spec.name} has shape {values.shape}, not {spec.shape}"
        )
    if not np.isfinite(values).all():
        raise ValueError(f"its {description} of {spec.name} is not finite")
    return values
