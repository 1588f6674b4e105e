"""Exchanges access decisions among the runs that `init --clients-from` has linked.

Another run's journal is only read, so that run may be served meanwhile, or have an older format.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from fedwarden_common.errors import StorageError
from fedwarden_common.log import log
from fedwarden_common.standing import EXCLUDED_STANDINGS
from fedwarden_server.storage.access_record import (
    AccessRecord,
    BanDecision,
    KeyDecision,
    TokenDecision,
    merge_into_file,
    read_record,
)
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.journal_file import read_access_rows
from fedwarden_server.storage.rows import ClientRow, EventRow

KEY_EVENTS = ("client.enrolled", "operator.revoke")
TOKEN_EVENTS = ("client.invited", *KEY_EVENTS)
_UNBAN_EVENTS = ("client.unbanned", "operator.unban", "operator.vouch")
STANDING_EVENTS = ("client.banned", "client.disconnected", "operator.ban", *_UNBAN_EVENTS)
ACCESS_EVENTS = (*TOKEN_EVENTS, *STANDING_EVENTS)
# The author of a standing that a run inherits. That is no new decision, so it overrides none.
INHERITED_AUTHOR = "another run"


def get_latest_events(events: Iterable[EventRow], names: Collection[str]) -> dict[str, EventRow]:
    """Returns the latest decision among `events` that has one of `names`, by client name."""
    return {
        event.client: event
        for event in sorted(events, key=lambda event: event.time)
        if event.client and event.name in names and event.fields.get("by") != INHERITED_AUTHOR
    }


def describe_standing(client: ClientRow, event: EventRow) -> BanDecision:
    """Returns the standing that `client` has apart from any revocation, dated by `event`."""
    client = client.replace(revoked=False)
    return BanDecision(
        event=event,
        role=client.role,
        standing=client.standing,
        reason=client.reason,
        expires_at=client.override_until,
    )


def read_journal_decisions(directory: RunDirectory) -> AccessRecord:
    """Returns the decisions in the journal of `directory`. Raises `StorageError` if unreadable."""
    if (state := read_access_rows(directory.journal_file, ACCESS_EVENTS)) is None:
        raise StorageError(f"cannot read {directory.journal_file}. Check its owner, or restore it.")
    record = AccessRecord(
        run_paths=[directory.root.resolve()], certificate_expiries=state.certificate_expiries
    )
    clients = {client.name: client for client in state.clients}
    invitations = {invitation.name: invitation for invitation in state.invitations}
    for name, event in get_latest_events(state.decisions, KEY_EVENTS).items():
        client = clients[name]
        record.keys[name] = KeyDecision(
            event=event, role=client.role, key_id=client.key_id, revoked=client.revoked
        )
    for name, event in get_latest_events(state.decisions, TOKEN_EVENTS).items():
        record.tokens[name] = TokenDecision(
            event=event, role=clients[name].role, invitation=invitations.get(name)
        )
    for name, event in get_latest_events(state.decisions, STANDING_EVENTS).items():
        decision = describe_standing(clients[name], event)
        # A revocation in a run that never had the ban does not lift it.
        if decision.standing in EXCLUDED_STANDINGS or event.name in _UNBAN_EVENTS:
            record.bans[name] = decision
    return record


def exchange_records(directory: RunDirectory) -> AccessRecord:
    """Merges the decisions of `directory` and its linked runs, and stores the result in each.

    Returns the result. A linked run that cannot be used is skipped with a warning, and a deleted
    one silently. Raises `StorageError` or `OSError` if `directory` itself cannot be used.
    """
    record = read_record(directory).merge(read_journal_decisions(directory))
    authority = directory.authority_file.read_bytes()
    visited, linked_runs = {directory.root.resolve()}, []
    while paths := sorted(set(record.run_paths) - visited):
        visited.update(paths)
        for run in map(RunDirectory, paths):
            with _warn_on_failure(run.root):
                # An unrelated run may have been created at the path of a deleted one.
                if run.state.exists() and run.authority_file.read_bytes() == authority:
                    record = record.merge(read_record(run))
                    linked_runs.append(run)
                    record = record.merge(read_journal_decisions(run))
    merge_into_file(directory, record)
    for run in linked_runs:
        with _warn_on_failure(run.root):
            merge_into_file(run, record)
    return record


@contextmanager
def _warn_on_failure(root: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, StorageError) as error:
        message = f"revocations and bans are not exchanged with the run in {root}: {error}"
        log("warning", "enrolment.unshared", message)
