"""The AADD paper's response: drop the next update, and disconnect at three flags in ten rounds."""

from fedwarden_common.standing import Standing
from fedwarden_server.detection.finding import DetectorState, Finding
from fedwarden_server.policies.base import Policy, PolicyDecision

MAX_FLAG_COUNT = 3
WINDOW_SIZE = 10


class BlacklistPolicy(Policy):
    """Disconnects a client at `MAX_FLAG_COUNT` flags in its last `WINDOW_SIZE` updates."""

    def decide_standing(
        self, round_number: int, standing: Standing, state: DetectorState, finding: Finding
    ) -> PolicyDecision:
        # The window counts the client's own updates, so that missing rounds expires no flag.
        recent = [*state.get("recent", []), finding.flagged][-WINDOW_SIZE:]
        if not finding.flagged:
            return PolicyDecision(
                Standing.TRUSTED, {"recent": recent}, "its latest update was clean"
            )
        reason = f"{finding.reason}; flag {sum(recent)} of {MAX_FLAG_COUNT} in {WINDOW_SIZE} rounds"
        if sum(recent) < MAX_FLAG_COUNT:
            return PolicyDecision(
                Standing.SUSPECT, {"recent": recent}, reason, recovery_condition="one clean update"
            )
        if rounds := self.settings.aadd.disconnect_rounds:
            until = round_number + rounds
            return PolicyDecision(
                Standing.DISCONNECTED,
                {},
                reason,
                until_round=until,
                recovery_condition=f"round {until}'s end",
            )
        return PolicyDecision(
            Standing.DISCONNECTED, {}, reason, recovery_condition="only an operator's `unban`"
        )
