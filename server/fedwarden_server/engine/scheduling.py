"""Cohort selection and the rules for closing a round. Time and seeds are inputs.

A round needs a quorum of the trusted clients that it first selected. Given that, it closes at the
deadline, or earlier once every trusted client has responded or is *absent* (offline for long, or
silent since it missed a round). So a dead client costs at most one deadline. A client that stays
connected and keeps missing deadlines gets an exponential backoff. A newcomer is awaited in the same
way, but counts toward no quorum. Flagged and banned clients get a short grace period, and none
while they are absent. A round without a trusted client never closes.
"""

import hashlib
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from math import ceil

from fedwarden_common.standing import Standing
from fedwarden_server.settings.schema import RunSettings

MAX_BACKOFF_ROUNDS = 64


class WaitReason(StrEnum):
    """What prevents a round from opening or closing."""

    CLIENTS = "clients"
    QUORUM = "quorum"
    TRUST = "trust"  # no trusted client is available
    ANALYSIS = "analysis"
    GRACE = "grace"
    START = "start"
    PAUSED = "paused"


@dataclass(frozen=True)
class ParticipantState:
    """One client's state in the open round."""

    client: str
    standing: Standing
    has_responded: bool
    absent: bool = False
    drawn: bool = True  # False if it was added to a round that had lost its quorum
    newcomer: bool = False  # a suspect only because it joined late

    @property
    def is_awaited(self) -> bool:
        """Whether the round waits for this client until the deadline."""
        return self.standing is Standing.TRUSTED or self.newcomer


@dataclass(frozen=True)
class WaitState:
    """The scheduler waits for `clients` because of `reason`, at most `until` a monotonic time."""

    reason: WaitReason
    clients: tuple[str, ...] = ()
    until: float | None = None
    # Only with reason START: the clients that have yet to redeem a valid or an expired token, and
    # the number of further clients that would be needed even if all known ones connected.
    invited: tuple[str, ...] = ()
    expired: tuple[str, ...] = ()
    shortfall: int = 0


class StragglerBackoff:
    """Keeps a client that crashes and restarts in every round from costing each its deadline."""

    def __init__(self) -> None:
        self._timeouts: dict[str, tuple[int, int]] = {}  # consecutive count, last round

    def record_timeout(self, client: str, round_number: int) -> None:
        """Records that `client` missed the deadline of round `round_number`."""
        self._timeouts[client] = (self._timeouts.get(client, (0, 0))[0] + 1, round_number)

    def record_response(self, client: str) -> None:
        """Resets the backoff of `client`."""
        self._timeouts.pop(client, None)

    def should_wait(self, client: str, round_number: int) -> bool:
        """Returns whether to await `client`. Consecutive timeouts skip 0, 2, 8, 26... rounds."""
        count, last = self._timeouts.get(client, (1, 0))
        return round_number - last > min(3 ** (count - 1) - 1, MAX_BACKOFF_ROUNDS)


def derive_training_seed(run_seed: int, round_number: int, client: str) -> int:
    """Returns the seed of `client`, hashed so that it reveals neither `run_seed` nor cohorts."""
    digest = hashlib.blake2b(f"{run_seed}/{round_number}/{client}".encode(), digest_size=4).digest()
    return int.from_bytes(digest) >> 1


def is_below_quorum(previous_count: int, available_count: int, run: RunSettings) -> bool:
    """Returns whether `available_count` clients are below the quorum for `previous_count`.

    An outage that begins between rounds must stall the run just as one within a round does.
    Otherwise the clients on the coordinator's side of a partition would finish the run alone.
    """
    return available_count < _scale_count(_scale_count(previous_count, run.sample), run.quorum)


def select_cohort(
    available: Mapping[str, Standing], round_number: int, run: RunSettings
) -> list[str]:
    """Returns a seeded sample of the trusted `available` clients, plus all suspect and banned."""
    trusted = sorted(name for name, s in available.items() if s is Standing.TRUSTED)
    monitored = [name for name, s in available.items() if s in (Standing.SUSPECT, Standing.BANNED)]
    count = _scale_count(len(trusted), run.sample)
    return sorted(random.Random(f"{run.seed}/{round_number}").sample(trusted, count) + monitored)


def get_wait_state(
    participants: Sequence[ParticipantState],
    *,
    now: float,
    deadline: float,
    grace_deadline: float | None,
    is_previous_verified: bool,
    run: RunSettings,
) -> WaitState | None:
    """Returns why the round stays open, or None to close it. Times are monotonic seconds.

    The end of the grace period is None until that period has begun.
    """
    participants = [
        participant
        for participant in participants
        if participant.standing is not Standing.DISCONNECTED
    ]
    trusted = [
        participant for participant in participants if participant.standing is Standing.TRUSTED
    ]
    quorum = _scale_count(sum(participant.drawn for participant in trusted), run.quorum) or 1

    if not trusted:
        return WaitState(
            WaitReason.TRUST, tuple(participant.client for participant in participants)
        )
    if now < deadline and (
        awaited := _get_pending_names(
            [participant for participant in participants if participant.is_awaited]
        )
    ):
        return WaitState(WaitReason.CLIENTS, awaited, deadline)
    if sum(participant.has_responded for participant in trusted) < quorum:
        return WaitState(
            WaitReason.QUORUM,
            tuple(participant.client for participant in trusted if not participant.has_responded),
        )
    if not is_previous_verified:
        return WaitState(WaitReason.ANALYSIS)
    until = min(deadline, now + run.grace_seconds if grace_deadline is None else grace_deadline)
    if now < until and (awaited := _get_pending_names(participants)):
        return WaitState(WaitReason.GRACE, awaited, until)
    return None


def _get_pending_names(participants: Sequence[ParticipantState]) -> tuple[str, ...]:
    return tuple(
        participant.client
        for participant in participants
        if not participant.has_responded and not participant.absent
    )


def _scale_count(count: int, fraction: float) -> int:
    return min(count, max(1, ceil(round(count * fraction, 6))))  # 10 x 0.3 must not round up to 4
