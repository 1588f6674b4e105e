"""The attacks of Shalom, Leshem and Bajwa, "Mitigating Data Injection Attacks on Federated
Learning": a false model is blended into the honest one with increasing weight."""

import math
from abc import abstractmethod

import torch

from fedwarden_common.tasks.losses import disable_balancing
from fedwarden_lab.attacks.base import Attack, RoundContext
from fedwarden_lab.attacks.data_poisoning import permute_labels
from fedwarden_lab.data.examples import TensorExamples
from fedwarden_lab.training.trainer import DEFAULT_LEARNING_RATES
from fedwarden_lab.training.weights import Weights

PRETRAINING_STEPS = 400


class ModelBlendingAttack(Attack):
    """Sends g(t) W_honest + (1 - g(t)) W_false, with g(t) = 1 / sqrt(t + 1)."""

    requires_classes = is_stateful = True
    false_model: Weights | None = None

    @abstractmethod
    def relabel_shard(self, shard: TensorExamples) -> TensorExamples:
        """Return the training data of the false model, derived from `shard`."""

    def compute_weights(self, round_context: RoundContext) -> Weights | None:
        if self.false_model is None:
            self.false_model = self._pretrain(round_context)
        if round_context.elapsed_rounds == 0:
            return None
        return round_context.honest_weights.interpolate(
            self.false_model, 1 - 1 / math.sqrt(round_context.elapsed_rounds + 1)
        )

    def _pretrain(self, round_context: RoundContext) -> Weights:
        """Train the false model for PRETRAINING_STEPS, at no less than the default learning
        rate."""
        shard, settings = self.context.shard, round_context.settings
        steps_per_epoch = math.ceil(len(shard) / settings.batch_size)
        overrides = {
            "epochs": math.ceil(PRETRAINING_STEPS / steps_per_epoch),
            "learning_rate": max(
                settings.learning_rate, DEFAULT_LEARNING_RATES[settings.optimizer]
            ),
        }
        settings = settings.model_copy(update=overrides)
        run_task = round_context.trainer.task
        # Class balancing would explain a constant label by its prior, and leave nothing to learn.
        task = disable_balancing(run_task) if run_task.contract.balance_classes else None
        return round_context.trainer.fit(
            round_context.received, self.relabel_shard(shard), settings, round_context.seed, task
        )


class ConstantOutputAttack(ModelBlendingAttack):
    """The false model always predicts the last class."""

    def relabel_shard(self, shard: TensorExamples) -> TensorExamples:
        return TensorExamples(shard.x, torch.full_like(shard.y, self.context.class_count - 1))


class PermuteLabelsAttack(ModelBlendingAttack):
    """The false model predicts permuted labels."""

    def relabel_shard(self, shard: TensorExamples) -> TensorExamples:
        return permute_labels(shard, self.context.class_count)
