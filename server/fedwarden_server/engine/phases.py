"""The state machine of a round. No other module changes a round's phase.

    OPEN --close--> CLOSED --decide--> DECIDED --verify--> VERIFIED --evaluate--> DONE

A rollback takes a round from any earlier phase directly to DONE, which is final. A rollback may
commit while a job or a model build is in progress, so whoever commits such a result first checks
`can_transition`, and drops the result if the round has moved on.
"""

from enum import StrEnum

from fedwarden_server.storage.rows import RoundPhase, RoundRow


class RoundTrigger(StrEnum):
    """The events that change a round's phase."""

    CLOSE = "close"  # the cohort's updates are final, and M(t) is built unless `lag` is 0
    DECIDE = "decide"  # the findings and the new standings are stored
    VERIFY = "verify"  # V(t) is built
    EVALUATE = "evaluate"  # the validation metrics of V(t) are stored
    ROLL_BACK = "roll back"


TRANSITIONS = {
    (RoundPhase.OPEN, RoundTrigger.CLOSE): RoundPhase.CLOSED,
    (RoundPhase.CLOSED, RoundTrigger.DECIDE): RoundPhase.DECIDED,
    (RoundPhase.DECIDED, RoundTrigger.VERIFY): RoundPhase.VERIFIED,
    (RoundPhase.VERIFIED, RoundTrigger.EVALUATE): RoundPhase.DONE,
    (RoundPhase.OPEN, RoundTrigger.ROLL_BACK): RoundPhase.DONE,
    (RoundPhase.CLOSED, RoundTrigger.ROLL_BACK): RoundPhase.DONE,
    (RoundPhase.DECIDED, RoundTrigger.ROLL_BACK): RoundPhase.DONE,
    (RoundPhase.VERIFIED, RoundTrigger.ROLL_BACK): RoundPhase.DONE,
}


class IllegalTransitionError(RuntimeError):
    """A trigger was applied in a phase that does not allow it. This is a bug in the caller."""


def create_round(round_number: int, base: str, opened_at: float) -> RoundRow:
    """Returns a new open round whose clients train from the model with digest `base`."""
    return RoundRow(number=round_number, phase=RoundPhase.OPEN, base=base, opened_at=opened_at)


def can_transition(round_: RoundRow, trigger: RoundTrigger) -> bool:
    """Returns whether the phase of `round_` allows `trigger`."""
    return (round_.phase, trigger) in TRANSITIONS


def apply_transition(round_: RoundRow, trigger: RoundTrigger, **changes: object) -> RoundRow:
    """Returns `round_` in the phase that `trigger` leads to, with the fields in `changes` set.

    Raises `IllegalTransitionError` if its current phase does not allow `trigger`.
    """
    if not can_transition(round_, trigger):
        raise IllegalTransitionError(
            f"cannot {trigger} round {round_.number} in phase {round_.phase.name}"
        )
    return round_.replace(phase=TRANSITIONS[round_.phase, trigger], **changes)
