"""The journal's rows. Field names are column names, and so part of the stored format."""

from collections.abc import Mapping, Sequence
from enum import IntEnum, StrEnum
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict

from fedwarden_common.metrics import Metrics
from fedwarden_common.standing import ReasonCode, Standing
from fedwarden_server.aggregation.sample_counts import SampleCounts
from fedwarden_server.detection.finding import DetectorState, Finding

Level = Literal["debug", "info", "warning", "error"]
ClientRole = Literal["client", "operator"]

BAN_EVENTS = ("client.banned", "client.disconnected", "client.unbanned")


class Row(BaseModel):
    """An immutable table row."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    def replace(self, **changes: object) -> Self:
        """Returns a copy with the fields in `changes` set, without validating them."""
        return self.model_copy(update=changes)


class ClientRow(Row):
    """An identity. Its standing persists across connections, certificates and keys."""

    name: str
    role: ClientRole = "client"
    key_id: str | None = None  # None until it has joined, and once revoked
    revoked: bool = False
    first_round: int | None = None
    policy_standing: Standing = Standing.TRUSTED
    policy_ground: ReasonCode = ReasonCode.NONE
    policy_reason: str = ""
    policy_outlook: str = ""
    policy_until_round: int | None = None
    policy_memory: DetectorState = {}
    override: Standing | None = None  # an operator's decision, which overrides the policy's
    override_reason: str = ""
    override_until: float | None = None

    @property
    def standing(self) -> Standing:
        """The effective standing: revocation, else the operator's override, else the policy's."""
        if self.revoked:
            return Standing.DISCONNECTED
        return self.override or self.policy_standing

    @property
    def ground(self) -> ReasonCode:
        """The reason code of the effective standing."""
        return ReasonCode.OPERATOR if self.override or self.revoked else self.policy_ground

    @property
    def reason(self) -> str:
        """The explanation of the effective standing."""
        if self.revoked:
            return "its key was revoked"
        return self.override_reason if self.override else self.policy_reason

    @property
    def is_newcomer(self) -> bool:
        """Whether the client is a suspect only because it joined after round 1."""
        return self.standing is Standing.SUSPECT and self.ground is ReasonCode.NEWCOMER

    @property
    def has_joined(self) -> bool:
        """Whether the client has ever held a key or been available for a round."""
        return self.key_id is not None or self.first_round is not None

    def with_clean_record(self) -> Self:
        """Returns a copy with every policy field reset. An operator's override is kept."""
        return self.replace(
            **{
                name: field.get_default()
                for name, field in type(self).model_fields.items()
                if name.startswith("policy_")
            }
        )


class InvitationRow(Row):
    """A single-use enrolment token, of which only the secret's hash is stored."""

    secret_hash: str
    name: str
    role: ClientRole
    expires_at: float
    key_id: str | None = None  # the key that redeemed it


class RoundPhase(IntEnum):
    """A round's progress. `engine.phases` defines the transitions."""

    OPEN = 0  # accepting updates
    CLOSED = 1  # aggregated, unless lag is 0; waiting for analysis
    DECIDED = 2  # findings and standings are stored
    VERIFIED = 3  # the verified model is stored
    DONE = 4  # that model is evaluated


class RoundRow(Row):
    """One round. Models are referred to by digest. Round 0 has the initial model."""

    number: int
    phase: RoundPhase
    base: str  # what the clients trained from
    model: str | None = None  # M(t): what the next round trains from
    vetted: str | None = None  # V(t): made only of approved updates
    clip_bound: float | None = None  # the one that V(t) was made with
    rule: str | None = None  # with `tolerate`, the aggregation rule that V(t) was made with
    tolerate: float | None = None
    rule_options: dict[str, Any] | None = None  # of a plug-in rule
    server_optimizer: str | None = None
    server_optimizer_options: dict[str, Any] | None = None
    momentum: float | None = None  # fitted; None if the round's step was not fitted
    output_bias: dict[str, list[float]] | None = None  # fitted, by tensor; V(t) has it, M(t) not
    optimizer_state: str | None = None  # that goes with V(t), or until then with M(t)
    checkpoint: str | None = None  # V(t) without `output_bias` and later retractions' updates
    checkpoint_optimizer_state: str | None = None
    holds_retracted_updates: bool = False  # whether V(t) has one that a verified round retracted
    restored_from: int | None = None  # set if the round is a rollback
    opened_at: float
    closed_at: float | None = None
    analysis_seconds: float | None = None
    accuracy: float | None = None  # of V(t), on the validation data
    loss: float | None = None
    metrics: Metrics = {}  # all of them, including those two

    def with_metrics(self, metrics: Metrics) -> Self:
        """Returns a copy whose validation metrics are `metrics`."""
        accuracy, loss = metrics.get("accuracy"), metrics.get("loss")
        return self.replace(metrics=metrics, accuracy=accuracy, loss=loss)

    def get_digests(self) -> set[str | None]:
        """Returns the digests of all files in `models/` that this round refers to."""
        states = self.optimizer_state, self.checkpoint_optimizer_state
        return {self.base, self.model, self.vetted, self.checkpoint, *states}


class ParticipationStatus(StrEnum):
    """The result of a selected client's participation."""

    ASKED = "asked"
    ACCEPTED = "accepted"
    REFUSED = "refused"
    SKIPPED = "skipped"  # the client declined to send an update
    MISSED = "missed"
    DISCARDED = "discarded"  # accepted, but then rolled back or its sender disconnected


class ParticipationRow(Row):
    """One client's participation in one round."""

    round: int
    client: str
    outcome: ParticipationStatus = ParticipationStatus.ASKED
    drawn: bool = True  # False if added after the round opened
    trained_on: int | None = None  # an earlier round than `round` if the update came late
    digest: str | None = None
    sent_digest: str | None = None  # as declared; not `digest` if it came in the compact encoding
    samples: int = 0
    norm: float = 0
    refusal: str | None = None
    detail: str | None = None
    train_seconds: float | None = None
    transfer_seconds: float | None = None
    metrics: dict[str, float] | None = None  # of its training, as reported; for display only
    standing: Standing | None = None  # when the round closed
    included: bool = False  # in M(t)
    cleared: bool = False  # in V(t)
    retracted_in: int | None = None  # the round whose decisions retracted it
    weight: float | None = None  # in V(t), or until then in M(t)
    fitted_weight: float | None = None  # replaces `weight` for the parameters, if it was fitted
    clip_scale: float | None = None  # below 1 if norm clipping scaled down the update

    @property
    def is_late(self) -> bool:
        """Whether the update was trained on the base of an earlier round."""
        return self.trained_on not in (None, self.round)

    @property
    def was_trusted(self) -> bool:
        """Whether the client was trusted when the round closed."""
        return self.standing is Standing.TRUSTED


def get_sample_counts(
    updates: Sequence[ParticipationRow], confirmed: Mapping[str, int]
) -> SampleCounts:
    """Returns the claims of `updates`, at least one of a closed round, and the `confirmed`."""
    trusted = [update.client for update in updates if update.was_trusted]
    return SampleCounts.from_claims({u.client: u.samples for u in updates}, trusted, confirmed)


class SiteEvaluationRow(Row):
    """What a client reports about V(`round`) on its own held-out data. For display only."""

    round: int
    client: str
    samples: int
    metrics: dict[str, float]


class FindingRow(Row, Finding):
    """One detector's finding on one client's update."""

    round: int
    client: str
    detector: str


class EventRow(Row):
    """An entry of the event log. SQLite assigns `id`."""

    id: int | None = None
    time: float
    level: Level
    name: str
    round: int | None = None
    client: str | None = None
    message: str
    fields: dict[str, Any] = {}
