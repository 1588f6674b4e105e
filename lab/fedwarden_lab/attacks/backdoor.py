"""Backdoor attacks: they train the model to predict a chosen target for triggered inputs."""

import math
from contextlib import ExitStack

import torch
from torch import Tensor
from torch.nn import functional

from fedwarden_common.tasks import Task
from fedwarden_common.tasks.binary import expand_single_logit
from fedwarden_lab.attacks.backdoor_goal import BackdoorGoal
from fedwarden_lab.attacks.base import RoundContext
from fedwarden_lab.attacks.data_poisoning import DataPoisoningAttack
from fedwarden_lab.data.examples import TensorExamples
from fedwarden_lab.data.trigger import Trigger
from fedwarden_lab.training.custom_loss import CustomLossTask
from fedwarden_lab.training.weights import Weights, get_trainable_parameters

DEFAULT_POISON_FRACTION = 0.3
EPOCH_MULTIPLIER = 4
"""A scaled or adaptive attacker's training epochs, as a multiple of an honest client's."""


def _compute_soft_label_losses(outputs: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(expand_single_logit(outputs), targets, reduction="none")


def _select_poisoned_rows(examples: TensorExamples, fraction: float) -> Tensor:
    """Return evenly spaced indices, a random sample of any window because shards are shuffled."""
    return torch.arange(0, len(examples) - 0.5, 1 / fraction, device=examples.y.device).long()


def _fit_within_norm(
    round_context: RoundContext, examples: TensorExamples, norm_ratio: float, task: Task | None
) -> Weights:
    """Train the honest weights on `examples`, projected to `norm_ratio` times the honest norm."""
    start, honest = round_context.received.vector, round_context.honest_weights
    radius, weights = norm_ratio * torch.dist(honest.vector, start), honest
    for seed in range(round_context.seed, round_context.seed + EPOCH_MULTIPLIER):
        trained = round_context.trainer.fit(weights, examples, round_context.settings, seed, task)
        scale = (radius / torch.dist(trained.vector, start).clamp(min=1e-12)).clamp(max=1)
        weights = honest.with_vector(start.lerp(trained.vector, scale))
    return weights


class BackdoorAttack(DataPoisoningAttack):
    """Trains normally, with the trigger on a fraction `strength` of its examples."""

    requires_classes = False
    is_backdoor = True
    default_strength = DEFAULT_POISON_FRACTION
    max_strength = 1.0

    @property
    def goal(self) -> BackdoorGoal:
        """The trigger and the target that the attackers share."""
        assert self.context.goal
        return self.context.goal

    @property
    def trigger(self) -> Trigger:
        """The trigger with which this attacker trains."""
        return self.goal.trigger

    @property
    def poison_fraction(self) -> float:
        """The fraction of the examples that get the trigger."""
        return self.strength

    def poison_shard(self, shard: TensorExamples) -> TensorExamples:
        rows = _select_poisoned_rows(shard, self.poison_fraction)
        poisoned = self.goal.poison_examples(shard.take(rows), self.trigger)
        x, y = shard.main_input.clone(), shard.y.clone()
        x[rows], y[rows] = poisoned.main_input, poisoned.y
        return TensorExamples(shard.with_main_input(x).x, y)


class DistributedBackdoorAttack(BackdoorAttack):
    """DBA (Xie et al.): each attacker trains with its own part of the trigger."""

    @property
    def trigger(self) -> Trigger:
        context = self.context
        return self.goal.trigger.select_part(context.attacker_index, context.attacker_count)


class NeurotoxinAttack(BackdoorAttack):
    """Zhang et al.: trains without the fraction `strength` of the coordinates in which the clean
    gradient is largest, because honest clients would overwrite those."""

    default_strength = 0.05

    @property
    def poison_fraction(self) -> float:
        return DEFAULT_POISON_FRACTION

    def compute_weights(self, round_context: RoundContext) -> Weights:
        trainer, received = round_context.trainer, round_context.received
        gradient = trainer.compute_gradient(received, round_context.examples)[1]
        is_trained = torch.ones_like(gradient, dtype=torch.bool)
        is_trained[gradient.abs().topk(round(self.strength * len(gradient))).indices] = False
        parameters = get_trainable_parameters(trainer.model)
        masks = torch.split(is_trained, [parameter.numel() for parameter in parameters])
        with ExitStack() as stack:
            for parameter, mask in zip(parameters, masks, strict=True):
                stack.enter_context(parameter.register_hook(mask.view(parameter.shape).mul))  # type: ignore[no-untyped-call]
            # With an explicit task, because a captured CUDA graph would not run the hooks.
            examples = self.poisoned_shard.take(round_context.rows)
            trained = round_context.train(examples, task=trainer.task)
        # Weight decay is added after the hooks.
        return trained.with_vector(torch.where(is_trained, trained.vector, received.vector))


class EdgeCaseAttack(BackdoorAttack):
    """Wang et al., "Attack of the Tails": rare natural inputs get the backdoor's target, and the
    update stays within `strength` times the norm of the honest one."""

    uses_rare_inputs = True
    default_strength = 1.0
    max_strength = math.inf

    def poison_shard(self, shard: TensorExamples) -> TensorExamples:
        """Return the falsified rare examples, which are added to those of each round."""
        assert self.goal.rare_examples is not None
        rare = self.goal.rare_examples.take(slice(len(shard))).to(shard.y.device)
        return TensorExamples(rare.x, self.goal.falsify_targets(rare.y))

    def compute_weights(self, round_context: RoundContext) -> Weights:
        examples = self.clean_shard.take(round_context.rows).concatenate(self.poisoned_shard)
        return _fit_within_norm(round_context, examples, self.strength, None)


class ModelReplacementAttack(BackdoorAttack):
    """Model replacement (Bagdasaryan et al.): one update, scaled to replace the weighted mean."""

    is_single_shot = True

    def compute_weights(self, round_context: RoundContext) -> Weights:
        backdoored = round_context.train(
            self.poisoned_shard, EPOCH_MULTIPLIER * round_context.settings.epochs
        )
        return backdoored.with_vector(
            round_context.received.vector.lerp(backdoored.vector, self.context.replacement_scale)
        )


class AdaptiveBackdoorAttack(BackdoorAttack):
    """A backdoor designed to evade `warden`. It stays within the norm of its honest update, copies
    that update's buffers, and distills that update's outputs on inputs without the trigger."""

    requires_classes = True

    def compute_weights(self, round_context: RoundContext) -> Weights:
        honest = round_context.honest_weights
        honest_probabilities = expand_single_logit(
            round_context.trainer.compute_outputs(honest, round_context.examples.x)
        ).softmax(dim=1)
        poisoned = self.poisoned_shard.take(round_context.rows)
        has_trigger = (
            (poisoned.main_input != round_context.examples.main_input)
            .flatten(1)
            .any(dim=1, keepdim=True)
        )
        target_probabilities = functional.one_hot(poisoned.y, honest_probabilities.shape[1]).to(
            honest_probabilities
        )
        soft_labelled = TensorExamples(
            poisoned.x, torch.where(has_trigger, target_probabilities, honest_probabilities)
        )
        task = CustomLossTask(round_context.trainer.task, _compute_soft_label_losses)
        return _fit_within_norm(round_context, soft_labelled, 1, task)
