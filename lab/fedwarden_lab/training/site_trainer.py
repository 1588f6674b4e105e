"""The ways in which an honest site's own training loop departs from `fedwarden train`."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor
from torch.nn import functional

from fedwarden_common.errors import ConfigurationError
from fedwarden_common.privacy import PrivacySettings
from fedwarden_common.private_training import train_privately
from fedwarden_common.settings import TrainingSettings
from fedwarden_common.tasks import ClassificationTask, Task
from fedwarden_common.tasks.losses import disable_balancing
from fedwarden_lab.data.examples import TensorExamples
from fedwarden_lab.training.custom_loss import CustomLossTask
from fedwarden_lab.training.trainer import Trainer
from fedwarden_lab.training.weights import Weights


@dataclass(frozen=True)
class SiteVariation:
    """One site's departures. The defaults are none."""

    learning_rate_factor: float = 1.0
    is_class_weighted: bool = False
    privacy: PrivacySettings | None = None


def create_weighted_task(task: Task, targets: Tensor) -> Task:
    """Return `task` with a cross-entropy that weights classes inversely to their frequency in the
    prepared `targets`. Raises `ConfigurationError` if `task` has no classes or labels."""

    def compute_label_losses(outputs: Tensor, y: Tensor) -> Tensor:
        positive_counts = targets.to(outputs).sum(0)
        weights = (len(targets) - positive_counts).clamp(min=1) / positive_counts.clamp(min=1)
        return functional.binary_cross_entropy_with_logits(
            outputs, y.to(outputs), pos_weight=weights, reduction="none"
        ).mean(1)

    if task.name == "multilabel":
        return CustomLossTask(task, compute_label_losses)
    if not isinstance(task, ClassificationTask):
        raise ConfigurationError(
            f"--class-weighted needs classes or labels, and the task is {task.name}. Leave it out."
        )
    counts = targets[targets >= 0].bincount()

    def compute_class_losses(outputs: Tensor, y: Tensor) -> Tensor:
        logits = task.get_class_logits(outputs, y)
        weights = 1 / functional.pad(counts, (0, logits.shape[1] - len(counts))).clamp(min=1)
        losses = functional.cross_entropy(logits, y, weights.to(logits), reduction="none")
        # Their mean is that of `CrossEntropyLoss(weight)`, which divides by the batch's weight.
        return losses.reshape(len(y), -1).sum(1) * len(y) / weights[y[y >= 0]].sum().to(losses)

    return CustomLossTask(task, compute_class_losses)


class SiteTrainer(Trainer):
    """Trains with `trainer` as a site with `variation` would."""

    def __init__(self, trainer: Trainer, variation: SiteVariation) -> None:
        super().__init__(trainer.model, trainer.task, trainer.device, trainer.bfloat16)
        self._trainer, self._variation = trainer, variation

    def fit(
        self,
        start: Weights,
        examples: TensorExamples,
        settings: TrainingSettings,
        seed: int,
        task: Task | None = None,
    ) -> Weights:
        learning_rate = settings.learning_rate * self._variation.learning_rate_factor
        settings = settings.model_copy(update={"learning_rate": learning_rate})
        if self._variation.is_class_weighted and task is None:
            examples = TensorExamples(examples.x, self.task.prepare_targets(examples.x, examples.y))
            task = create_weighted_task(self.task, examples.y)
        if privacy := self._variation.privacy:
            start.write(self.model)
            train_privately(
                self.model,
                examples.to_dataset(),
                settings,
                privacy,
                task or disable_balancing(self.task),
                read_random_bytes=np.random.default_rng(seed).bytes,
            )
            return Weights.read(self.model)
        return self._trainer.fit(start, examples, settings, seed, task)
