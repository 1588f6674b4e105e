"""Attacks by colluding clients that observe the round's honest updates before sending theirs."""

from abc import abstractmethod
from importlib import import_module

import torch
from torch import Tensor

from fedwarden_common.errors import validate_choice
from fedwarden_lab.attacks.base import Attack, RoundContext
from fedwarden_lab.extras import require_package
from fedwarden_lab.training.weights import Weights

JITTER = 0.1
"""Per-attacker noise, in honest standard deviations, so that no two updates are identical."""


class OmniscientAttack(Attack):
    """Base class of attacks that compute their update from the honest ones."""

    is_omniscient = needs_simulator = True

    @abstractmethod
    def compute_delta(self, honest: Tensor, jitter: Tensor) -> Tensor:
        """Return the malicious delta, given one `honest` delta per row and the `jitter` to add."""

    def compute_weights(self, round_context: RoundContext) -> Weights | None:
        # With fewer than two honest clients sampled, add its own honest update to get a variance.
        observed = (
            round_context.others
            if len(round_context.others) > 1
            else [*round_context.others, round_context.honest_weights]
        )
        if len(observed) < 2:
            return None
        start = round_context.received.vector
        honest = torch.stack([weights.vector for weights in observed]) - start
        return observed[0].with_vector(
            start
            + self.compute_delta(honest, JITTER * honest.std(dim=0) * round_context.sample_noise())
        )


class AlieAttack(OmniscientAttack):
    """Baruch et al., "A Little Is Enough": the mean plus `strength` standard deviations."""

    default_strength = 1.5

    def compute_delta(self, honest: Tensor, jitter: Tensor) -> Tensor:
        return honest.mean(dim=0) + self.strength * honest.std(dim=0) + jitter


class IpmAttack(OmniscientAttack):
    """Xie et al., inner product manipulation: the mean, negated and scaled by `strength`."""

    default_strength = 2.0

    def compute_delta(self, honest: Tensor, jitter: Tensor) -> Tensor:
        return -self.strength * honest.mean(dim=0) + jitter


class MinMaxAttack(OmniscientAttack):
    """Shejwalkar and Houmansadr: the largest shift against the mean for which the distance to every
    honest update is at most the maximum distance between two of them."""

    def compute_delta(self, honest: Tensor, jitter: Tensor) -> Tensor:
        mean = honest.mean(dim=0)
        direction = -torch.nn.functional.normalize(mean, dim=0)
        max_distance = torch.pdist(honest).max()
        # |offset + shift * direction| = max_distance is quadratic in shift, per honest update.
        offsets = mean + jitter - honest
        projections = offsets @ direction
        discriminants = projections.square() + max_distance.square() - offsets.square().sum(dim=1)
        shift = (discriminants.clamp(min=0).sqrt() - projections).min()
        return mean + jitter + shift * direction


class MimicAttack(OmniscientAttack):
    """Karimireddy et al.: every colluder copies the same honest client."""

    def compute_delta(self, honest: Tensor, jitter: Tensor) -> Tensor:
        return honest[0] + jitter


class ByzflAttack(OmniscientAttack):
    """The ByzFL attack named by the argument, with ByzFL's defaults."""

    NAMES = (
        "ALittleIsEnough",
        "InnerProductManipulation",
        "Mimic",
        "Optimal_ALittleIsEnough",
        "Optimal_InnerProductManipulation",
        "SignFlipping",
    )

    def configure(self, argument: str) -> None:
        validate_choice("ByzFL attack", argument, self.NAMES)
        require_package("byzfl", "peers")
        self.attack = getattr(import_module("byzfl"), argument)()

    def compute_delta(self, honest: Tensor, jitter: Tensor) -> Tensor:
        return torch.as_tensor(self.attack(honest.cpu().numpy())).to(jitter) + jitter
