"""The output of a detector."""

from typing import Any

from pydantic import BaseModel, ConfigDict

from fedwarden_common.standing import ReasonCode

DetectorState = dict[str, Any]  # JSON, persisted in the journal between rounds


class Finding(BaseModel):
    """A detector's assessment of one update. A flag does not carry over to later updates."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    flagged: bool
    score: float  # higher is more suspicious
    threshold: float  # an update is flagged if its score exceeds this
    proof: float | None = None  # the score that counts toward a ban; None means `score`
    ground: ReasonCode = ReasonCode.NONE  # the only field that is sent to the client
    reason: str = ""  # explanation for the operator
    conclusive: bool = True  # False for an intermediate value, which policies ignore
    details: dict[str, Any] = {}

    @property
    def skips_retraction(self) -> bool:
        """Whether honest training reverses the damage, so that a ban needs no retraction."""
        return bool(self.details.get("heals"))


class DetectionResult(BaseModel):
    """A detector's findings for one round, and its state for the next."""

    model_config = ConfigDict(extra="forbid")  # a misspelled `state` must not be dropped silently

    findings: dict[str, Finding]  # by client
    state: DetectorState = {}
    alarms: list[str] = []  # cohort-level warnings, logged when they first appear
