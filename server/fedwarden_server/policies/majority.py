"""The median paper's vote: ignore a client while most of its intervals so far were flagged."""

from fedwarden_common.standing import Standing
from fedwarden_server.detection.finding import DetectorState, Finding
from fedwarden_server.policies.base import Policy, PolicyDecision


class MajorityPolicy(Policy):
    """Bans a client while more than half of its findings are flagged."""

    def decide_standing(
        self, round_number: int, standing: Standing, state: DetectorState, finding: Finding
    ) -> PolicyDecision:
        flagged_count = state.get("flagged", 0) + finding.flagged
        vote_count = state.get("votes", 0) + 1
        if 2 * flagged_count != vote_count:  # at exactly half, nothing changes
            standing = Standing.BANNED if 2 * flagged_count > vote_count else Standing.TRUSTED
        return PolicyDecision(
            standing,
            {"flagged": flagged_count, "votes": vote_count},
            f"{finding.reason}; {flagged_count} of {vote_count} intervals flagged",
            recovery_condition=f"{2 * flagged_count - vote_count + 1} more clean intervals"
            if standing is Standing.BANNED
            else "",
        )
