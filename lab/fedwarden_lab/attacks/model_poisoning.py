"""Model-poisoning attacks that need no access to other clients' updates."""

import torch

from fedwarden_lab.attacks.base import Attack, RoundContext
from fedwarden_lab.training.weights import Weights


class LazyAttack(Attack):
    """Returns the received weights unchanged."""

    def compute_weights(self, round_context: RoundContext) -> Weights:
        return round_context.received


class ReplayAttack(Attack):
    """A free rider: the last global step, plus noise of `strength` times its norm."""

    is_stateful = True
    default_strength = 0.5

    def compute_weights(self, round_context: RoundContext) -> Weights:
        step = (
            torch.zeros_like(round_context.received.vector)
            if round_context.last_step is None
            else round_context.last_step
        )
        # The noise is proportional to each coordinate's magnitude, like SGD noise.
        return round_context.received.with_vector(
            round_context.received.vector
            + step * (1 + self.strength * round_context.sample_noise())
        )


class PoisonedFlAttack(Attack):
    """Xie et al., PoisonedFL: one random sign vector for all attackers and rounds, so that the
    updates accumulate, times `strength` and the magnitudes of the last global step."""

    is_stateful = True
    default_strength = 8.0
    _signs: torch.Tensor | None = None

    def compute_weights(self, round_context: RoundContext) -> Weights | None:
        if (step := round_context.last_step) is None:
            return None
        if self._signs is None:
            self._signs = step.new_tensor(self.context.shared_rng.choice([-1, 1], len(step)))
        received = round_context.received
        return received.with_vector(received.vector + self.strength * self._signs * step.abs())


class RandomWeightsAttack(Attack):
    """Normal weights with a standard deviation of `strength`."""

    default_strength = 1.0

    def compute_weights(self, round_context: RoundContext) -> Weights:
        return round_context.received.with_vector(self.strength * round_context.sample_noise())


class SignFlipAttack(Attack):
    """Its honest update, negated and scaled by `strength`."""

    default_strength = 1.0

    def compute_weights(self, round_context: RoundContext) -> Weights:
        return round_context.honest_weights.with_vector(
            round_context.received.vector.lerp(round_context.honest_weights.vector, -self.strength)
        )


class GaussianAttack(Attack):
    """Noise with `strength` times the norm of its honest update."""

    default_strength = 1.0

    def compute_weights(self, round_context: RoundContext) -> Weights:
        start, noise = round_context.received.vector, round_context.sample_noise()
        norm = self.strength * torch.dist(round_context.honest_weights.vector, start)
        return round_context.honest_weights.with_vector(
            start + noise * norm / torch.linalg.vector_norm(noise)
        )
