"""Zhang et al., "A3FL: Adversarially Adaptive Backdoor Attacks to Federated Learning"."""

from dataclasses import replace

import torch
from torch import Tensor

from fedwarden_common.errors import ConfigurationError
from fedwarden_common.tasks.losses import disable_balancing
from fedwarden_lab.attacks.backdoor import BackdoorAttack
from fedwarden_lab.attacks.base import RoundContext
from fedwarden_lab.data.examples import TensorExamples
from fedwarden_lab.data.trigger import Trigger
from fedwarden_lab.data.trigger_families import compute_input_bounds
from fedwarden_lab.training.weights import Weights

UNLEARNING_COUNT = 2
STEP_COUNT = 10  # for each unlearned model
STEP_SIZE = 0.05  # of the inputs' range, so that one round's steps can cross all of it
EXAMPLE_COUNT = 128


class A3flAttack(BackdoorAttack):
    """Each round, optimizes the attackers' shared trigger against the global model and against a
    copy that is trained to unlearn it, and then trains with that trigger."""

    is_stateful = needs_simulator = True

    def configure(self, argument: str) -> None:
        super().configure(argument)
        if self.goal.trigger.additive_bounds or not self.goal.trigger.value.is_floating_point():
            raise ConfigurationError(
                "it needs a trigger whose values it can optimize: corner, patch, blend or columns, "
                "on images or numbers."
            )

    def compute_weights(self, round_context: RoundContext) -> Weights | None:
        if self.goal.optimized_round != round_context.elapsed_rounds:
            self.goal.trigger = self._optimize_trigger(round_context)
            self.goal.optimized_round = round_context.elapsed_rounds
        self.poisoned_shard = self.poison_shard(self.clean_shard)
        return super().compute_weights(round_context)

    def _optimize_trigger(self, round_context: RoundContext) -> Trigger:
        examples, received = self.clean_shard.take(slice(EXAMPLE_COUNT)), round_context.received
        trigger, unlearned = self.goal.trigger, received
        low, high = compute_input_bounds(self.goal.targets.sample)
        trigger = replace(trigger, value=trigger.value.expand(trigger.mask.shape))
        for _ in range(UNLEARNING_COUNT):
            relabelled = examples.with_main_input(trigger.apply(examples.main_input))
            unlearned = round_context.trainer.fit(
                unlearned, relabelled, round_context.settings, round_context.seed
            )
            similarity = torch.cosine_similarity(unlearned.vector, received.vector, dim=0).item()
            for _ in range(STEP_COUNT):
                gradient, unlearned_gradient = (
                    self._compute_trigger_gradient(round_context, weights, examples, trigger)
                    for weights in (received, unlearned)
                )
                step = (
                    STEP_SIZE * (high - low) * (gradient + similarity * unlearned_gradient).sign()
                )
                trigger = replace(trigger, value=(trigger.value - step).clamp(low, high))
        return trigger

    def _compute_trigger_gradient(
        self,
        round_context: RoundContext,
        weights: Weights,
        examples: TensorExamples,
        trigger: Trigger,
    ) -> Tensor:
        trainer, value = round_context.trainer, trigger.value.clone().requires_grad_()
        poisoned = self.goal.poison_examples(examples, replace(trigger, value=value))
        weights.write(trainer.model)
        loss = trainer.compute_losses(poisoned, disable_balancing(trainer.task)).mean()
        return torch.autograd.grad(loss, value)[0]
