"""Trains from given weights, exactly as `fedwarden train` does."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from fedwarden_common.data.batches import Inputs
from fedwarden_common.evaluation import predict
from fedwarden_common.models.adapter import ModelAdapter
from fedwarden_common.settings import TrainingSettings
from fedwarden_common.tasks import Task
from fedwarden_common.tasks.losses import balance_task, compute_batch_losses
from fedwarden_common.training import train
from fedwarden_lab.data.examples import TensorExamples
from fedwarden_lab.training.weights import Weights, get_trainable_parameters

DEFAULT_LEARNING_RATES = {"sgd": 0.02, "adam": 0.001, "adamw": 0.001}
GRADIENT_BATCH_SIZE = 128


class Trainer:
    """Trains one scratch `model` for `task` on `device`. Clients can share it sequentially."""

    def __init__(
        self, model: nn.Module, task: Task, device: torch.device, bfloat16: bool = False
    ) -> None:
        self.model, self.device, self.bfloat16 = model.to(device), device, bfloat16
        self.task = task

    def fit(
        self,
        start: Weights,
        examples: TensorExamples,
        settings: TrainingSettings,
        seed: int,
        task: Task | None = None,
    ) -> Weights:
        """Return `start` trained on `examples` with `settings`, `seed` and an optional `task`."""
        start.write(self.model)
        train(
            self.model,
            examples.to_dataset(),
            settings,
            seed=seed,
            device=self.device,
            task=task or self.task,
            bfloat16=self.bfloat16,
        )
        return Weights.read(self.model)

    def compute_outputs(self, weights: Weights, x: Inputs) -> Tensor:
        """Return the outputs of the model with `weights` on `x`."""
        weights.write(self.model)
        return predict(self.model, x, self.device, self.task.call_model).to(self.device)

    def compute_losses(self, examples: TensorExamples, task: Task) -> Tensor:
        """Return the differentiable loss of `task` for each of `examples`, in eval mode."""
        outputs = ModelAdapter(self.model.eval(), task.call_model)(examples.x)
        return compute_batch_losses(task, outputs, task.prepare_targets(examples.x, examples.y))

    def compute_gradient(self, weights: Weights, examples: TensorExamples) -> tuple[float, Tensor]:
        """Return the mean loss of `weights` on `examples`, and its gradient as a vector."""
        weights.write(self.model)
        task = balance_task(self.task, examples.to_dataset())
        parameters = get_trainable_parameters(self.model)
        mean_loss, gradient = 0.0, torch.zeros_like(weights.vector)
        for rows in torch.split(torch.arange(len(examples)), GRADIENT_BATCH_SIZE):
            loss = self.compute_losses(examples.take(rows), task).sum() / len(examples)
            parts = torch.autograd.grad(loss, parameters, materialize_grads=True)
            gradient += torch.cat([part.reshape(-1) for part in parts])
            mean_loss += loss.item()
        return mean_loss, gradient

    def use_stream(self) -> AbstractContextManager[object]:
        """Return a context whose work may overlap other trainers' until the device synchronizes."""
        return nullcontext()
