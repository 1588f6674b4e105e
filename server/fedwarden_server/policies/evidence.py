"""Warden's policy: an exponentially decaying sum of the evidence against each client."""

from fedwarden_common.standing import EXCLUDED_STANDINGS, Standing
from fedwarden_server.detection.finding import DetectorState, Finding
from fedwarden_server.policies.base import Policy, PolicyDecision

# One update adds at most 1, so no single round bans. Two saturated scores do, or three high
# ones. A client that stays under 1.27 times the threshold never reaches the sum.
BAN_THRESHOLD = 1.7
SATURATION_RATIO = 1.8  # score / threshold at which an update adds 1
EVIDENCE_DECAY = 0.8  # factor from one update to the next
ONSET_RATIO = 0.6  # score / threshold from which a ban retracts the updates before a flag
CLEAN_UPDATES_TO_TRUST = 3
CLEAN_UPDATES_TO_UNBAN = 4  # doubled by each further ban
BANNED_CLEAN_RATIO = 0.8  # score / threshold above which a banned client's update is not clean


class EvidencePolicy(Policy):
    """Suspects a client at its first flag, and bans it when the sum reaches `BAN_THRESHOLD`."""

    newcomer_standing = Standing.SUSPECT

    def decide_standing(
        self, round_number: int, standing: Standing, state: DetectorState, finding: Finding
    ) -> PolicyDecision:
        ban_ratio = (finding.score if finding.proof is None else finding.proof) / finding.threshold
        gain = min(max(ban_ratio - 1, 0) / (SATURATION_RATIO - 1), 1) if finding.flagged else 0
        evidence = EVIDENCE_DECAY * state.get("evidence", 0) + gain
        is_banned, ban_count = standing in EXCLUDED_STANDINGS, state.get("bans", 0)
        # A flag that could not have banned a client does not keep it banned either.
        is_suspicious = ban_ratio > BANNED_CLEAN_RATIO if is_banned else finding.flagged
        clean_count = 0 if is_suspicious else state.get("clean", 0) + 1
        onset = state.get("onset") or round_number
        if standing is Standing.TRUSTED and finding.score < ONSET_RATIO * finding.threshold:
            onset = None

        reason, retract_from = finding.reason, None
        required_count = (
            CLEAN_UPDATES_TO_UNBAN * 2 ** max(0, ban_count - 1)
            if is_banned
            else CLEAN_UPDATES_TO_TRUST
        )
        if not is_banned and evidence >= BAN_THRESHOLD:
            standing, ban_count, required_count = (
                Standing.BANNED,
                ban_count + 1,
                CLEAN_UPDATES_TO_UNBAN * 2**ban_count,
            )
            reason = f"{reason}, since round {onset}"
            retract_from = None if finding.skips_retraction else onset
        elif not is_banned and finding.flagged:
            standing = Standing.SUSPECT
        elif standing is not Standing.TRUSTED and clean_count >= required_count:
            standing, reason, onset = (
                Standing.TRUSTED,
                f"{clean_count} clean updates in a row",
                None,
            )

        record = {
            "evidence": round(evidence, 3),
            "ban_at": BAN_THRESHOLD,
            "clean": clean_count,
            "bans": ban_count,
        }
        remaining_count = required_count - clean_count
        recovery_condition = f"{remaining_count} more clean update{'s' * (remaining_count > 1)}"
        return PolicyDecision(
            standing,
            record | {"onset": onset},
            reason,
            retract_from=retract_from,
            recovery_condition="" if standing is Standing.TRUSTED else recovery_condition,
        )
