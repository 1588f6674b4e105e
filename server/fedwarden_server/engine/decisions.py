"""Applies a round's findings in the caller's transaction: standings, approvals and retractions."""

from collections.abc import Callable
from functools import cache, partial

from fedwarden_common.standing import EXCLUDED_STANDINGS, ReasonCode, Standing
from fedwarden_server.defence import Defence
from fedwarden_server.detection.finding import DetectionResult, Finding
from fedwarden_server.engine.events import save_client_change
from fedwarden_server.storage.journal import Journal
from fedwarden_server.storage.rows import ClientRow, FindingRow, ParticipationRow
from fedwarden_server.storage.tables.notes import EarlyDecisions

_NO_DETECTOR_CONDITION = "clean updates, once a detector acts again"


def decide_flagged_clients(
    journal: Journal, defence: Defence, round_number: int, detections: dict[str, DetectionResult]
) -> list[ClientRow]:
    """Applies the policy to the clients flagged in `detections`, and returns their new rows.

    This part is separate so that a ban need not wait for the rest. It acts once for each round.
    """
    if journal.get_early_decisions(round_number) is not None:
        return []
    journal.record_event(
        "debug", "round.judged", f"round {round_number} is analysed", round=round_number
    )
    findings, previous_standings, updated = (
        defence.get_active_findings(detections),
        dict[str, str](),
        [],
    )
    apply_policy = _bind_policy(journal, defence, round_number)
    for name in sorted(name for name, finding in findings.items() if finding.flagged):
        client = journal.get_client(name)
        if _needs_decision(client, findings[name]):
            previous_standings[name] = client.standing
            updated.append(apply_policy(client, findings[name]))
    journal.clients.put(*updated)
    journal.notes.early_decisions.set(
        EarlyDecisions(round=round_number, standings=previous_standings)
    )
    return updated


def apply_detection_results(
    journal: Journal, defence: Defence, round_number: int, detections: dict[str, DetectionResult]
) -> None:
    """Stores `detections`, applies the policy, and approves or retracts each accepted update."""
    decide_flagged_clients(journal, defence, round_number, detections)
    for detector, detection in detections.items():
        _save_detection(journal, round_number, detector, detection)
    findings = defence.get_active_findings(detections)
    early_decisions = journal.get_early_decisions(round_number) or {}

    clients, unchanged_clients, rows = journal.get_clients_by_name(), [], []
    apply_policy = _bind_policy(journal, defence, round_number)
    for row in journal.participations.get_accepted(round_number):
        client, finding = clients[row.client], findings.get(row.client)
        if finding and client.name not in early_decisions and _needs_decision(client, finding):
            client = apply_policy(client, finding)
            if client.standing is clients[row.client].standing:
                unchanged_clients.append(client)
        is_approved = _is_approved(defence, row, client, finding)
        is_retracted = row.included and not is_approved
        rows.append(
            row.replace(cleared=is_approved, retracted_in=round_number if is_retracted else None)
        )
    # Batched, because a ban would otherwise wait for one statement per client.
    journal.clients.put(*unchanged_clients)
    journal.participations.put(*rows)

    for client in journal.clients.get_expired_standings(round_number):
        save_client_change(
            journal, client, client.with_clean_record(), round_number, "its term has expired"
        )


def release_suspects(journal: Journal) -> None:
    """Trusts every suspect, whom only a detector could clear. Bans are left to the operator."""
    round_number = journal.get_latest_round().number
    for client in journal.get_clients_by_name().values():
        if client.policy_standing is Standing.SUSPECT:
            save_client_change(
                journal, client, client.with_clean_record(), round_number, "no detector acts"
            )
        elif (
            client.policy_standing is Standing.BANNED
            and client.policy_outlook != _NO_DETECTOR_CONDITION
        ):
            journal.clients.put(client.replace(policy_outlook=_NO_DETECTOR_CONDITION))
            message = (
                f"{client.name} stays banned, because no detector acts. "
                f"`fedwarden unban {client.name}` lifts the ban."
            )
            journal.record_event("warning", "client.still_banned", message, client=client.name)


def _needs_decision(client: ClientRow, finding: Finding) -> bool:
    return finding.conclusive and client.policy_standing is not Standing.DISCONNECTED


def _save_detection(
    journal: Journal, round_number: int, detector: str, detection: DetectionResult
) -> None:
    journal.findings.put(
        *(
            FindingRow(round=round_number, client=client, detector=detector, **dict(finding))
            for client, finding in detection.findings.items()
        )
    )
    journal.notes.get_detector_state_note(detector).set(detection.state)
    for alarm in detection.alarms:
        if alarm not in journal.notes.get_detector_alarms_note(detector).get():
            journal.record_event(
                "warning", "defence.alarm", alarm, round=round_number, detector=detector
            )
    journal.notes.get_detector_alarms_note(detector).set(detection.alarms)


def _bind_policy(
    journal: Journal, defence: Defence, round_number: int
) -> Callable[[ClientRow, Finding], ClientRow]:
    """Returns `_apply_policy` for one round, so that many bans share the queries for its limit."""

    @cache
    def get_retraction_limit() -> int:
        # A retraction is a replay, so it reaches back only as far as a replay can start.
        oldest = journal.get_oldest_usable_round(round_number, defence.retraction_window)
        return max(oldest, journal.get_replay_starts()[0].number)

    return partial(_apply_policy, journal, defence, round_number, get_retraction_limit)


def _apply_policy(
    journal: Journal,
    defence: Defence,
    round_number: int,
    get_retraction_limit: Callable[[], int],
    client: ClientRow,
    finding: Finding,
) -> ClientRow:
    decision = defence.policy.decide_standing(
        round_number, client.policy_standing, client.policy_memory, finding
    )
    updated = client.replace(
        policy_standing=decision.standing,
        policy_memory=decision.state,
        policy_outlook=decision.recovery_condition,
        policy_until_round=decision.until_round,
    )
    if decision.standing is Standing.TRUSTED:
        updated = updated.replace(policy_ground=ReasonCode.NONE, policy_reason="")
    elif decision.standing is not client.policy_standing or (
        finding.flagged and client.is_newcomer
    ):
        updated = updated.replace(policy_ground=finding.ground, policy_reason=decision.reason)
    if updated.standing is not client.standing:
        save_client_change(journal, client, updated, round_number, decision.reason)
    if (
        decision.retract_from is not None
        and defence.retracts
        and updated.standing in EXCLUDED_STANDINGS
    ):
        oldest = max(decision.retract_from - 1, get_retraction_limit())
        _retract_updates(journal, round_number, client.name, oldest)
    return updated


def _retract_updates(journal: Journal, round_number: int, client: str, oldest: int) -> None:
    updates = journal.participations.get_retractable(client, oldest)
    if updates:
        rounds = [row.round for row in updates]
        journal.participations.put(*(row.replace(retracted_in=round_number) for row in updates))
        journal.record_event(
            "info",
            "update.retracted",
            f"retracted the updates of {client} from rounds {', '.join(map(str, rounds))}",
            round=round_number,
            client=client,
            rounds=rounds,
        )


def _is_approved(
    defence: Defence, row: ParticipationRow, client: ClientRow, finding: Finding | None
) -> bool:
    if defence.lag and not defence.retracts:
        return row.included
    if row.is_late or row.standing in EXCLUDED_STANDINGS or client.standing in EXCLUDED_STANDINGS:
        return False
    if client.override is Standing.TRUSTED:
        return True
    if finding and finding.conclusive:
        return not finding.flagged and (row.was_trusted or defence.retracts)
    return row.was_trusted
