"""FedAdam and FedYogi (Reddi et al., 2021), in the form that Flower implements."""

from abc import abstractmethod
from math import sqrt

import numpy as np
from pydantic import Field

from fedwarden_common.tensors import Array
from fedwarden_server.aggregation.server_optimizer import ServerOptimizer
from fedwarden_server.plugins import PluginOptions


class AdaptiveOptimizer(ServerOptimizer):
    """Divides the first moment of the deltas by the square root of their second moment."""

    class Options(PluginOptions):
        """The paper's parameters. `learning_rate` is its eta."""

        learning_rate: float = Field(0.01, gt=0, le=1000)
        beta_1: float = Field(0.9, ge=0, lt=1)
        beta_2: float = Field(0.99, ge=0, lt=1)
        tau: float = Field(1e-3, ge=1e-30)

    options: Options
    state_names = ("first_moment", "second_moment")

    def compute_step(
        self, delta: Array, parameter: Array, state: dict[str, Array], step_number: int
    ) -> Array:
        """Updates both moments in `state` with `delta`, and returns their scaled ratio."""
        beta_1 = self.options.beta_1
        first = beta_1 * state["first_moment"] + (1 - beta_1) * delta
        second = self._update_second_moment(state["second_moment"], delta * delta)
        state.update(first_moment=first, second_moment=second)
        step: Array = (
            self._get_learning_rate(step_number) * first / (np.sqrt(second) + self.options.tau)
        )
        return step

    @abstractmethod
    def _update_second_moment(self, moment: Array, square: Array) -> Array: ...

    def _get_learning_rate(self, step_number: int) -> float:
        return self.options.learning_rate


class FedAdam(AdaptiveOptimizer):
    """The second moment is an exponential moving average. The learning rate is bias-corrected."""

    def _update_second_moment(self, moment: Array, square: Array) -> Array:
        result: Array = self.options.beta_2 * moment + (1 - self.options.beta_2) * square
        return result

    def _get_learning_rate(self, step_number: int) -> float:
        options, exponent = self.options, step_number + 1  # Flower's exponent; Adam's has no + 1
        correction = sqrt(1 - options.beta_2**exponent) / (1 - options.beta_1**exponent)
        return options.learning_rate * correction


class FedYogi(AdaptiveOptimizer):
    """The second moment changes additively, so it decays more slowly than FedAdam's."""

    def _update_second_moment(self, moment: Array, square: Array) -> Array:
        result: Array = moment - (1 - self.options.beta_2) * square * np.sign(moment - square)
        return result
