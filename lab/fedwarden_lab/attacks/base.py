"""The attack interface and its inputs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from fedwarden_common.errors import ConfigurationError
from fedwarden_common.settings import TrainingSettings
from fedwarden_common.tasks import Task
from fedwarden_lab.attacks.backdoor_goal import BackdoorGoal
from fedwarden_lab.data.examples import TensorExamples
from fedwarden_lab.data.target_space import TargetSpace
from fedwarden_lab.training.trainer import Trainer
from fedwarden_lab.training.weights import Weights


@dataclass(frozen=True)
class AttackContext:
    """An attacker's inputs that are constant over the run."""

    shard: TensorExamples
    class_count: int
    """0 unless each example's target is one class."""
    targets: TargetSpace
    goal: BackdoorGoal | None
    """Shared by all attackers, if the attack is a backdoor."""
    replacement_scale: float
    """The reciprocal of the attackers' total weight: the scale at which they replace the mean."""
    rng: np.random.Generator
    shared_rng: np.random.Generator
    """Gives every attacker the same numbers."""
    attacker_index: int
    attacker_count: int
    create_model: Callable[[], nn.Module]


@dataclass(frozen=True)
class RoundContext:
    """A client's inputs in one round."""

    trainer: Trainer
    settings: TrainingSettings
    received: Weights
    examples: TensorExamples
    rows: slice | np.ndarray
    """The indices of `examples` in the shard."""
    seed: int
    elapsed_rounds: int
    """Rounds since the attack started."""
    last_step: Tensor | None
    """The global model's mean delta per round since this client last trained."""
    others: list[Weights]
    """This round's honest updates, which are available only in the simulator."""

    def train(
        self, examples: TensorExamples, epochs: int | None = None, task: Task | None = None
    ) -> Weights:
        """Return the received weights trained on `examples`, with `epochs` and `task` if given."""
        settings = self.settings.model_copy(update={"epochs": epochs or self.settings.epochs})
        return self.trainer.fit(self.received, examples, settings, self.seed, task)

    @cached_property
    def honest_weights(self) -> Weights:
        """The weights that this client would send without the attack."""
        return self.train(self.examples)

    def sample_noise(self) -> Tensor:
        """Return one standard normal value per parameter, determined by `seed`."""
        generator = torch.Generator().manual_seed(self.seed)
        vector = self.received.vector
        return torch.randn(len(vector), generator=generator).to(vector.device)


class Attack(ABC):
    """Base class of attacks. `argument` is the text after the colon in `NAME:ARGUMENT`.

    Raises `ConfigurationError` if the argument is invalid or the data in `context` is unsuitable.
    """

    requires_classes: ClassVar[bool] = False
    is_stateful: ClassVar[bool] = False  # keeps state between rounds
    is_omniscient: ClassVar[bool] = False
    needs_simulator: ClassVar[bool] = False  # attackers share state or honest clients' updates
    uses_rare_inputs: ClassVar[bool] = False
    is_backdoor: ClassVar[bool] = False
    is_single_shot: ClassVar[bool] = False
    default_strength: ClassVar[float | None] = None
    """The strength without an argument; None if the attack has no strength."""
    max_strength: ClassVar[float] = math.inf

    def __init__(self, context: AttackContext, argument: str) -> None:
        if self.requires_classes and context.class_count < 2:
            raise ConfigurationError(
                "it needs one of two classes or more for each example. Choose another."
            )
        self.context = context
        self.configure(argument)

    def configure(self, argument: str) -> None:
        """Parse `argument` as the strength. Raises `ConfigurationError` if it is out of range."""
        if argument and self.default_strength is None:
            raise ConfigurationError("it takes no argument.")
        try:
            self.strength = float(argument) if argument else self.default_strength or 0.0
        except ValueError:
            self.strength = math.nan
        if argument and not (0 < self.strength <= self.max_strength and self.strength < math.inf):
            limit = f" and at most {self.max_strength:g}" if self.max_strength < math.inf else ""
            raise ConfigurationError(
                f"its strength is a number above 0{limit}, such as {self.default_strength:.2g}."
            )

    @abstractmethod
    def compute_weights(self, round_context: RoundContext) -> Weights | None:
        """Return the poisoned weights for `round_context`, or None to send an honest update."""
