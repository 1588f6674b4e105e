"""Carries access decisions from the journal that a restore replaces into the restored one.

A restore undoes rounds. It must not also revive a revoked key or a spent token, lift an operator's
ban, or lock out a client that joined since. The replaced journal is not always the newer one, so
each decision is taken from the journal that recorded it last. Its events are copied with their
original times, which keeps that comparison right in the next restore.
"""

import time
from pathlib import Path

from fedwarden_common.formatting import format_list
from fedwarden_common.standing import EXCLUDED_STANDINGS
from fedwarden_server.engine.events import save_client_change
from fedwarden_server.storage.journal import Journal
from fedwarden_server.storage.journal_file import AccessState, read_access_rows
from fedwarden_server.storage.rows import ClientRow, EventRow

_KEY_EVENTS = ("client.invited", "client.enrolled", "operator.revoke")
_OVERRIDE_EVENTS = ("operator.ban", "operator.unban", "operator.vouch", "operator.release")
_PAUSE_EVENTS = ("operator.pause", "operator.resume")
_ROLLBACK_EVENTS = ("operator.rollback",)
_DECISION_EVENTS = (*_KEY_EVENTS, *_OVERRIDE_EVENTS, *_PAUSE_EVENTS, *_ROLLBACK_EVENTS)


def read_access_state(path: Path) -> AccessState | None:
    """Reads the journal at `path` without changing it. Returns None if it is unreadable."""
    return read_access_rows(path, _DECISION_EVENTS)


def reconcile_journal(journal: Journal, replaced: AccessState | None) -> tuple[int, list[str]]:
    """Records the restore in `journal`, and applies the later decisions of `replaced` to it.

    Returns how many decisions were carried over, and a warning for each kind that was not.
    """
    with journal.transaction():
        round_number = journal.get_latest_round().number
        last_event_id = journal.events.get_last_id()
        journal.events.put(
            EventRow(
                # A webhook's receiver drops an id that it has seen, so none may be used again.
                id=max(last_event_id, replaced.last_event_id if replaced else 0) + 1,
                time=time.time(),
                level="warning",
                name="run.restored",
                round=round_number,
                message=f"the run was restored from a backup of round {round_number}",
            )
        )
        if replaced is None:
            return 0, [
                "there was no readable journal to compare with, so every revocation, ban and "
                "enrolment since the backup is undone. Repeat them before you start `serve`."
            ]
        decisions = _find_later_decisions(journal, replaced)
        warnings = []
        if decisions.pop((None, _ROLLBACK_EVENTS), None):
            warnings.append(
                "a rollback came after the backup, and is undone. If the backup holds the rounds "
                "that it aborted, repeat it with `fedwarden rollback ROUND`."
            )
        events = sorted((e for group in decisions.values() for e in group), key=lambda e: e.time)
        journal.events.put(*(event.replace(id=None, round=round_number) for event in events))
        if pauses := decisions.get((None, _PAUSE_EVENTS)):
            journal.notes.paused.set(pauses[-1].name == "operator.pause")
        unbanned_names = []
        for client in replaced.clients:
            restored = _reconcile_client(journal, client, replaced, decisions, round_number)
            if (
                client.standing in EXCLUDED_STANDINGS
                and restored.standing not in EXCLUDED_STANDINGS
            ):
                unbanned_names.append(client.name)
        if unbanned_names:
            warnings.append(
                f"the replaced journal banned {format_list(unbanned_names)}, and the restored "
                "one does not. Detection starts again from the backup's evidence. To exclude one "
                "now, run `fedwarden ban NAME`."
            )
        return len(events), warnings


type DecisionScope = tuple[str | None, tuple[str, ...]]
"""A client's name, or None for the run, with a group of events that override each other."""


def _get_scope(event: EventRow) -> DecisionScope:
    for group in (_KEY_EVENTS, _OVERRIDE_EVENTS):
        if event.name in group:
            return event.client, group
    return None, _PAUSE_EVENTS if event.name in _PAUSE_EVENTS else _ROLLBACK_EVENTS


def _find_later_decisions(
    journal: Journal, replaced: AccessState
) -> dict[DecisionScope, list[EventRow]]:
    known_events = journal.events.get_by_name(*_DECISION_EVENTS)
    last_times = {_get_scope(event): event.time for event in known_events}
    decisions: dict[DecisionScope, list[EventRow]] = {}
    for event in replaced.decisions:
        if event.time > last_times.get(scope := _get_scope(event), 0):
            decisions.setdefault(scope, []).append(event)
    return decisions


def _reconcile_client(
    journal: Journal,
    source: ClientRow,
    replaced: AccessState,
    decisions: dict[DecisionScope, list[EventRow]],
    round_number: int,
) -> ClientRow:
    name = source.name
    before = after = journal.clients.find(name) or ClientRow(name=name, role=source.role)
    if (name, _KEY_EVENTS) in decisions:
        after = after.replace(key_id=source.key_id, revoked=source.revoked)
        journal.invitations.delete_by_name(name)
        journal.invitations.put(*(row for row in replaced.invitations if row.name == name))
    if overrides := decisions.get((name, _OVERRIDE_EVENTS)):
        if any(event.name == "operator.unban" for event in overrides):
            after = after.with_clean_record()
        after = after.replace(
            override=source.override,
            override_reason=source.override_reason,
            override_until=source.override_until,
        )
    reason = after.reason or "an operator decided so after the backup"
    save_client_change(journal, before, after, round_number, reason, "restore")
    return after
