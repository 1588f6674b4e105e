"""A task whose loss is replaced, for attackers and for sites with their own training loop."""

from collections.abc import Callable

from torch import Tensor, nn

from fedwarden_common.data.batches import Inputs
from fedwarden_common.tasks import Task
from fedwarden_common.tasks.losses import disable_balancing

type LossFunction = Callable[[Tensor, Tensor], Tensor]


class CustomLossTask(Task):
    """Calls the model as `task` does, and takes each example's loss from `loss_function`."""

    def __init__(self, task: Task, loss_function: LossFunction) -> None:
        super().__init__(disable_balancing(task).contract)
        self._task, self._loss_function = task, loss_function

    def call_model(self, model: nn.Module, inputs: Inputs) -> Tensor:
        return self._task.call_model(model, inputs)

    def compute_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._loss_function(outputs, targets)
