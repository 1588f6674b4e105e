"""Reads from the journal everything that building a round's models depends on.

With step(model, S) for the server's step on the updates S, each round has two models:

    provisional M(t) = step(C(t-1), round t's updates from clients that were trusted at its close)
    verified    V(t) = step(C(t-1), round t's updates that were approved after analysis)

M(t) is served at once. It starts from C(t-1), not M(t-1), so a flagged update is in no later model.
The checkpoint C(r) is V(r) until a ban retracts an update of round r or earlier. Then the affected
rounds are replayed from the last unaffected checkpoint, with their stored settings and weights.
A fitted step also gives V(t) an output bias, which neither M(t) nor C(t) has.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fedwarden_common.standing import Standing
from fedwarden_server.aggregation.clipping import compute_clip_bound
from fedwarden_server.defence import Defence
from fedwarden_server.storage.journal import Journal
from fedwarden_server.storage.rows import (
    ClientRow,
    ParticipationRow,
    ParticipationStatus,
    RoundPhase,
    RoundRow,
    get_sample_counts,
)


class Checkpoint(NamedTuple):
    """The digests of a step's input or output."""

    model: str
    optimizer_state: str | None


class AggregationStep(NamedTuple):
    """One server step: the base, rule and clip bound of `round`, and the weighted `updates`."""

    round: RoundRow
    updates: list[ParticipationRow]
    needs_fit: bool = False  # otherwise the rows hold all coefficients
    vouched_clients: frozenset[str] = frozenset()  # the fit may not lower their weights


@dataclass(frozen=True)
class ModelPlan:
    """The steps that build M(t) or V(t), and the rows to commit with the result."""

    round: RoundRow
    participations: list[ParticipationRow]
    start: Checkpoint | None  # None if the plan yields no model: a close with `lag` 0
    steps: list[AggregationStep]  # the replayed rounds, then `round`; empty if M(t) is reused

    @property
    def is_verification(self) -> bool:
        """Whether the plan builds V(t)."""
        return self.round.phase is RoundPhase.DECIDED


class ModelPlanner:
    """Creates the plans for `defence` from `journal`, which it only reads."""

    def __init__(self, journal: Journal, defence: Defence) -> None:
        self._journal, self._defence = journal, defence

    def plan_close(
        self, round_: RoundRow, clients: Mapping[str, ClientRow], eligible: Collection[str]
    ) -> ModelPlan:
        """Plans M(t) of the open `round_`, from the trusted `clients` among those `eligible`."""
        rows = [
            self._close_participation(row, clients[row.client].standing, row.client in eligible)
            for row in self._journal.participations.get_by_round(round_.number)
        ]
        if not self._defence.lag:
            return ModelPlan(round_, rows, None, [])
        previous = self._journal.get_round(round_.number - 1)
        step = self._plan_step(round_, previous, [row for row in rows if row.included])
        weighted = {row.client: row for row in step.updates}
        rows = [weighted.get(row.client, row) for row in rows]
        return ModelPlan(step.round, rows, _get_checkpoint(previous), [step])

    def plan_verification(self, round_: RoundRow) -> ModelPlan:
        """Plans V(t) of `round_`, whose decisions are stored, and the replay that they require."""
        rows = self._journal.participations.get_by_round(round_.number)
        previous = self._journal.get_round(round_.number - 1)
        start, replay_steps = self._plan_replay(previous)
        if round_.model and not replay_steps and all(row.cleared == row.included for row in rows):
            return ModelPlan(round_, [], Checkpoint(round_.model, round_.optimizer_state), [])
        step = self._plan_step(round_, previous, [row for row in rows if row.cleared])
        unused = [
            row.replace(weight=None, fitted_weight=None, clip_scale=None)
            for row in rows
            if not row.cleared
        ]
        return ModelPlan(
            step.round, [*step.updates, *unused], _get_checkpoint(start), [*replay_steps, step]
        )

    def _close_participation(
        self, row: ParticipationRow, standing: Standing, is_eligible: bool
    ) -> ParticipationRow:
        status = row.outcome
        if status is ParticipationStatus.ASKED:
            status = ParticipationStatus.MISSED
        elif status is ParticipationStatus.ACCEPTED and standing is Standing.DISCONNECTED:
            # The same effect as if the upload had come after the disconnection.
            status = ParticipationStatus.DISCARDED
        is_usable = (
            is_eligible
            and status is ParticipationStatus.ACCEPTED
            and standing is Standing.TRUSTED
            and not row.is_late
        )
        return row.replace(
            outcome=status, standing=standing, included=is_usable and self._defence.lag > 0
        )

    def _plan_step(
        self, round_: RoundRow, previous: RoundRow, updates: Sequence[ParticipationRow]
    ) -> AggregationStep:
        """Copies every setting that the step depends on into the rows, for later replays."""
        bound = None
        if self._defence.clips:
            # A suspect's update never sets the bound while a trusted one can.
            reference = [update for update in updates if update.was_trusted] or updates
            bound = compute_clip_bound([update.norm for update in reference], previous.clip_bound)
        round_ = self._defence.record_step_settings(round_).replace(
            clip_bound=bound, momentum=None, output_bias=None
        )
        clients = self._journal.get_clients_by_name().values() if self._defence.fits else ()
        vouched = frozenset(row.name for row in clients if row.override is Standing.TRUSTED)
        weighted = self._assign_weights(updates, bound)
        return AggregationStep(round_, weighted, self._defence.fits, vouched)

    def _assign_weights(
        self, updates: Sequence[ParticipationRow], clip_bound: float | None
    ) -> list[ParticipationRow]:
        if not updates:
            return []
        counts = get_sample_counts(updates, self._defence.settings.sample_counts)
        weights, weighted = counts.get_weights(), []
        for update in updates:
            max_norm = clip_bound and clip_bound * counts.get_norm_factor(update.client)
            scale = max_norm / max(max_norm, update.norm) if max_norm else 1.0
            weighted.append(
                update.replace(weight=weights[update.client], fitted_weight=None, clip_scale=scale)
            )
        return weighted

    def _plan_replay(self, previous: RoundRow) -> tuple[RoundRow, list[AggregationStep]]:
        """Returns the round to start from, and the steps that lead from it to C(`previous`)."""
        first = self._journal.participations.find_first_retracted(previous.number + 1)
        if first is None:
            return previous, []
        starts = self._journal.get_replay_starts()
        start = next((r for r in reversed(starts) if r.number < first.round), starts[0])
        steps = []
        for round_ in self._journal.rounds.get_range(start.number + 1, previous.number):
            updates = self._journal.participations.get_effective(round_.number)
            if round_.rule is None:  # format 1 stored the clip bound, but no rule and no weights
                updates = self._assign_weights(updates, round_.clip_bound)
            steps.append(AggregationStep(round_, updates))
        return start if steps else previous, steps


def _get_checkpoint(round_: RoundRow) -> Checkpoint:
    assert round_.checkpoint, "a round is aggregated only after the previous one is verified"
    return Checkpoint(round_.checkpoint, round_.checkpoint_optimizer_state)
