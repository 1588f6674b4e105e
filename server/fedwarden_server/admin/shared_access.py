"""Applies to a run's journal the access decisions of the other runs of its enrolment."""

import time
from collections.abc import Mapping
from contextlib import closing

from fedwarden_common.errors import ConfigurationError
from fedwarden_common.standing import EXCLUDED_STANDINGS
from fedwarden_server.admin.actions import Action, apply_action
from fedwarden_server.engine.events import save_client_change
from fedwarden_server.identity.linked_runs import (
    INHERITED_AUTHOR,
    KEY_EVENTS,
    STANDING_EVENTS,
    TOKEN_EVENTS,
    describe_standing,
    exchange_records,
    get_latest_events,
)
from fedwarden_server.storage.access_record import AccessRecord, BanDecision, Decision
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.journal import Journal
from fedwarden_server.storage.journal_file import read_access_rows
from fedwarden_server.storage.rows import ClientRow, EventRow

_INHERITED_BAN_PREFIX = "carried over from another run: "


def synchronize_access(directory: RunDirectory, journal: Journal) -> None:
    """Exchanges decisions with the runs linked to `directory`, which is not being served.

    Bans are imported only before round 1. Raises `StorageError` if a file of its own is corrupted.
    """
    if directory.enrolment_file.exists():
        record = exchange_records(directory)
        import_identities(journal, record)
        if not journal.get_latest_round().number:
            _import_bans(journal, record.bans)


def read_inheritance(source: RunDirectory) -> AccessRecord:
    """Returns what a new run takes from `source`. Raises `FedwardenError` if that is unusable."""
    record = exchange_records(source)
    if state := read_access_rows(source.journal_file, ()):
        # A ban in `source` holds even if yet another run has lifted it since.
        for client in state.clients:
            if decision := record.bans.get(client.name):
                own_decision = describe_standing(client, decision.event)
                if _is_active_ban(own_decision):
                    record.bans[client.name] = own_decision
    return record


def inherit_access(directory: RunDirectory, record: AccessRecord, *, lift_bans: bool) -> None:
    """Enters the identities and bans of `record` in the new run `directory`."""
    with closing(Journal(directory.journal_file)) as journal:
        import_identities(journal, record)
        if not lift_bans:
            _import_bans(journal, record.bans)
            return
        for name, decision in record.bans.items():
            if _is_active_ban(decision) and not journal.get_client(name).revoked:
                action = Action(verb="unban", client=name, reason="--lift-bans")
                apply_action(directory, journal, action, "init")


def inherit_network(
    source: RunDirectory, network: Mapping[str, object] | None
) -> dict[str, object]:
    """Returns the `[network]` table of `source`, with the values and further hosts in `network`.

    Raises `ConfigurationError` if `network` names another port, which no client would try.
    """
    inherited = source.settings.network
    merged = inherited.model_dump(exclude_none=True) | dict(network or {})
    if merged["port"] != inherited.port:
        raise ConfigurationError(
            f"the clients of {source.root} connect to port {inherited.port}, not to "
            f"{merged['port']}. Leave the port out, and serve one run at a time."
        )
    if isinstance(hosts := merged["hosts"], list | tuple):
        merged["hosts"] = [*inherited.hosts, *(h for h in hosts if h not in inherited.hosts)]
    return merged


def import_identities(journal: Journal, record: AccessRecord) -> None:
    """Commits the keys and tokens in `record`, unless `journal` has a later decision on them."""
    with journal.transaction():
        round_number = journal.get_latest_round().number
        events = journal.events.get_by_name(*TOKEN_EVENTS)
        key_events = get_latest_events(events, KEY_EVENTS)
        token_events = get_latest_events(events, TOKEN_EVENTS)
        for name, token in record.tokens.items():
            before = journal.clients.find_ignoring_case(name)
            if before is None:
                journal.clients.put(before := ClientRow(name=name, role=token.role))
            elif (before.name, before.role) != (name, token.role):
                continue  # two runs that could not reach each other gave away the same name
            new_events: dict[float, EventRow] = {}
            key = record.keys.get(name)
            if key and _is_later(key, key_events.get(name)):
                new_events[key.event.time] = key.event
                after = before.replace(key_id=key.key_id, revoked=key.revoked)
                reason = f"in another run, {key.event.message}"
                save_client_change(journal, before, after, round_number, reason, INHERITED_AUTHOR)
            if _is_later(token, token_events.get(name)):
                new_events[token.event.time] = token.event
                journal.invitations.delete_by_name(name)
                journal.invitations.put(*filter(None, [token.invitation]))
            # With their original times, which later exchanges and restores compare.
            journal.events.put(
                *(e.replace(id=None, round=None, level="debug") for e in new_events.values())
            )
        note = journal.notes.certificate_expiries
        note.set(record.merge(AccessRecord(certificate_expiries=note.get())).certificate_expiries)


def _is_later(decision: Decision, known_event: EventRow | None) -> bool:
    return known_event is None or decision.event.time > known_event.time


def _is_active_ban(decision: BanDecision) -> bool:
    has_expired = decision.expires_at is not None and decision.expires_at <= time.time()
    return decision.standing in EXCLUDED_STANDINGS and not has_expired


def _import_bans(journal: Journal, bans: Mapping[str, BanDecision]) -> None:
    """Imports each ban as an override, because this run's policy has no evidence to weigh."""
    with journal.transaction():
        names = (*STANDING_EVENTS, "operator.release")
        own_events = get_latest_events(journal.events.get_by_name(*names), names)
        for name, ban in bans.items():
            before = journal.clients.find(name)
            if (
                before
                and before.override not in EXCLUDED_STANDINGS
                and _is_active_ban(ban)
                and _is_later(ban, own_events.get(name))
            ):
                reason = _INHERITED_BAN_PREFIX + ban.reason.removeprefix(_INHERITED_BAN_PREFIX)
                after = before.replace(
                    override=ban.standing, override_reason=reason, override_until=ban.expires_at
                )
                save_client_change(journal, before, after, 0, reason, INHERITED_AUTHOR)
