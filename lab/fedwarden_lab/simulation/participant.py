"""One honest or malicious client. The simulator and the networked client share this code, so a seed
gives the same update in both."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedwarden_common.settings import TrainingSettings
from fedwarden_lab.attacks.base import Attack, RoundContext
from fedwarden_lab.attacks.loss_evasion import evade_loss_test
from fedwarden_lab.data.examples import TensorExamples, create_rng
from fedwarden_lab.simulation.scenario import Scenario
from fedwarden_lab.training.site_trainer import SiteTrainer, SiteVariation
from fedwarden_lab.training.trainer import Trainer
from fedwarden_lab.training.weights import Weights


@dataclass(frozen=True)
class ParticipantUpdate:
    """A participant's response to one round."""

    weights: Weights
    sample_count: int
    poisoned: bool


@dataclass(eq=False)
class Participant:
    """Client `name` of `scenario`, which trains on `shard` and runs `attack` on its schedule."""

    scenario: Scenario
    name: str
    shard: TensorExamples
    attack: Attack | None
    variation: SiteVariation
    evasion_examples: TensorExamples | None = None
    """The data on which its poisoned updates must not raise the loss."""

    def __post_init__(self) -> None:
        self.schedule = self.scenario.get_schedule(self.name)
        self._last_received: tuple[int, Weights] | None = None

    def needs_honest_updates(self, round_number: int) -> bool:
        """Return whether its attack needs the honest updates of `round_number`."""
        return (
            self.attack is not None and self.attack.is_omniscient and round_number in self.schedule
        )

    def compute_update(
        self,
        round_number: int,
        received: Weights,
        trainer: Trainer,
        settings: TrainingSettings,
        others: Sequence[Weights] = (),
    ) -> ParticipantUpdate:
        """Return the update for `round_number`, trained from `received` by `trainer` with
        `settings`.

        `others` holds the round's honest updates, if available.
        """
        last_step = None
        if self.attack is not None:
            if self._last_received and self._last_received[0] < round_number:
                last_step = (received.vector - self._last_received[1].vector) / (
                    round_number - self._last_received[0]
                )
            self._last_received = round_number, received
        rows = self._select_rows(round_number)
        round_context = RoundContext(
            trainer=SiteTrainer(trainer, self.variation),
            settings=settings.apply_schedule(round_number, self.scenario.rounds),
            received=received,
            examples=self.shard.take(rows),
            rows=rows,
            seed=int(create_rng(self.scenario.seed, self.name, round_number).integers(2**31)),
            elapsed_rounds=round_number - self.schedule.start,
            last_step=last_step,
            others=list(others),
        )
        poisoned_weights, sample_count = None, len(round_context.examples)
        if self.attack and round_number in self.schedule:
            poisoned_weights = self.attack.compute_weights(round_context)
            sample_count = max(1, round(sample_count * self.scenario.get_count_factor(self.name)))
        if poisoned_weights and self.evasion_examples:
            poisoned_weights = evade_loss_test(
                poisoned_weights, round_context, self.evasion_examples
            )
        return ParticipantUpdate(
            poisoned_weights or round_context.honest_weights,
            sample_count,
            poisoned_weights is not None,
        )

    def _select_rows(self, round_number: int) -> slice | np.ndarray:
        """Return the round's window of the shard, which follows the previous round's cyclically."""
        size, window = len(self.shard), self.scenario.window
        if window is None or window >= size:
            return slice(None)
        return np.arange((round_number - 1) * window, round_number * window) % size
