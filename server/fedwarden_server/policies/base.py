"""The interface of a policy."""

from dataclasses import dataclass, field

from fedwarden_common.standing import Standing
from fedwarden_server.detection.finding import DetectorState, Finding
from fedwarden_server.settings.schema import Settings


@dataclass(frozen=True)
class PolicyDecision:
    """A client's new standing, and what to store and log with it."""

    standing: Standing
    state: DetectorState = field(default_factory=dict)  # passed to this client's next decision
    reason: str = ""  # logged if the standing changes
    retract_from: int | None = None  # on a ban: the first round whose update is retracted
    until_round: int | None = None  # the standing ends with this round's decisions
    recovery_condition: str = ""  # what would restore trust, for `explain`


class Policy:
    """A pure function of one client's state and its latest finding. This base class never acts."""

    newcomer_standing = Standing.TRUSTED  # the standing of a client that missed the first round

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def decide_standing(
        self, round_number: int, standing: Standing, state: DetectorState, finding: Finding
    ) -> PolicyDecision:
        """Returns the decision on a client with `standing` and `state`, given its new `finding`."""
        return PolicyDecision(Standing.TRUSTED, reason="no policy is in force")
