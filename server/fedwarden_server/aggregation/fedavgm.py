"""FedAvgM (Hsu et al., 2019): SGD with momentum on the aggregated update."""

from pydantic import Field

from fedwarden_common.tensors import Array
from fedwarden_server.aggregation.server_optimizer import ServerOptimizer
from fedwarden_server.plugins import PluginOptions


class FedAvgM(ServerOptimizer):
    """Heavy-ball momentum without dampening, as in `torch.optim.SGD`."""

    class Options(PluginOptions):
        """`server_learning_rate` and `server_momentum` in Flower."""

        learning_rate: float = Field(1.0, gt=0, le=1000)
        momentum: float = Field(0.9, ge=0, lt=1)

    options: Options
    state_names = ("velocity",)

    def compute_step(
        self, delta: Array, parameter: Array, state: dict[str, Array], step_number: int
    ) -> Array:
        """Returns the learning rate times the velocity, to which `delta` is added first."""
        state["velocity"] = self.options.momentum * state["velocity"] + delta
        return self.options.learning_rate * state["velocity"]
