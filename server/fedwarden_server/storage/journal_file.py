"""Copies and reads a journal file of any format, for backups. `Journal` would migrate it."""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fedwarden_server.storage.database import JournalError, format_placeholders
from fedwarden_server.storage.rows import ClientRow, EventRow, InvitationRow, Row

_REQUIRED_MODELS = """
    SELECT base, model FROM rounds WHERE vetted IS NULL OR number = 0
    UNION SELECT vetted, NULL FROM rounds
    WHERE number = (SELECT max(number) FROM rounds WHERE vetted IS NOT NULL)
"""
_RETAINED_UPDATES = """
    SELECT round, client, digest, vetted IS NULL FROM answers JOIN rounds ON number = round
    WHERE outcome = 'accepted' AND round > (
        SELECT coalesce(max(CAST(value AS INT)), 0) FROM notes WHERE key = 'pruned'
    )
"""


@dataclass(frozen=True)
class AccessState:
    """The part of a replaced journal that a restore preserves, and that linked runs share."""

    clients: list[ClientRow]
    invitations: list[InvitationRow]
    decisions: list[EventRow]
    last_event_id: int
    certificate_expiries: dict[str, float]


class UpdateReference(NamedTuple):
    """An update file that the journal refers to."""

    round: int
    client: str
    digest: str
    is_required: bool  # to resume the run, because its round is not verified yet


class FileReferences(NamedTuple):
    """The files that a journal refers to."""

    latest_round: int
    required_models: list[str]  # digests
    updates: list[UpdateReference]


@contextmanager
def copy_journal(source: Path, target: Path, lock_timeout: float) -> Iterator[None]:
    """Runs the block under the write lock of `source`, then copies that commit to `target`.

    Raises `JournalError` if SQLite fails, or gets no lock within `lock_timeout` seconds.
    """
    with _connect(source, lock_timeout) as reader:
        with _connect(source, lock_timeout) as lock_holder:
            lock_holder.execute("BEGIN IMMEDIATE")
            reader.execute("BEGIN")
            reader.execute("SELECT count(*) FROM sqlite_schema").fetchall()  # pins the snapshot
            yield
        with _connect(target) as copy:
            reader.backup(copy)


def read_file_references(path: Path) -> FileReferences:
    """Returns what the journal at `path` refers to. Raises `JournalError` if it is corrupted."""
    with _connect(path) as connection:
        if connection.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
            raise JournalError("it is corrupted")
        return FileReferences(
            connection.execute("SELECT max(number) FROM rounds").fetchone()[0],
            [digest for row in connection.execute(_REQUIRED_MODELS) for digest in row if digest],
            [UpdateReference._make(row) for row in connection.execute(_RETAINED_UPDATES)],
        )


def read_access_rows(path: Path, event_names: Sequence[str]) -> AccessState | None:
    """Reads the identities and the events in `event_names` from the journal at `path`.

    Leaves the file unchanged. Returns None if it is missing or corrupted.
    """
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as connection:
            connection.row_factory = sqlite3.Row
            connection.execute("BEGIN")  # the run may be served meanwhile
            expiries = connection.execute("SELECT value FROM notes WHERE key = 'certificates'")
            expiry_row = expiries.fetchone()

            def read_rows[R: Row](row_type: type[R], source: str, *values: str) -> list[R]:
                rows = map(dict, connection.execute(f"SELECT * FROM {source}", values))
                return [row_type.model_validate(_decode_json_columns(row)) for row in rows]

            events = f"events WHERE name IN {format_placeholders(event_names)} ORDER BY id"
            return AccessState(
                read_rows(ClientRow, "clients"),
                read_rows(InvitationRow, "invitations"),
                read_rows(EventRow, events, *event_names),
                connection.execute("SELECT coalesce(max(id), 0) FROM events").fetchone()[0],
                json.loads(expiry_row[0]) if expiry_row else {},
            )
    except sqlite3.Error, ValueError, TypeError:
        return None


@contextmanager
def _connect(path: Path, timeout: float = 5) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(path, timeout=timeout, isolation_level=None)) as connection:
            yield connection
    except sqlite3.Error as error:
        raise JournalError(str(error)) from error


def _decode_json_columns(row: dict[str, str]) -> dict[str, object]:
    return row | {key: json.loads(row[key]) for key in row.keys() & {"policy_memory", "fields"}}
