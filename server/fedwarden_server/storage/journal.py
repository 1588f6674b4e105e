"""The SQLite journal, in which all of a run's state is committed."""

import sqlite3
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from fedwarden_common.errors import RESTORE_ADVICE, ConfigurationError, StorageError, suggest_choice
from fedwarden_common.standing import Standing
from fedwarden_server.storage.database import Database
from fedwarden_server.storage.migrate import FORMAT_VERSION, get_format, migrate_journal
from fedwarden_server.storage.rows import (
    ClientRow,
    EventRow,
    FindingRow,
    InvitationRow,
    Level,
    ParticipationRow,
    RoundRow,
    SiteEvaluationRow,
)
from fedwarden_server.storage.tables.clients import ClientTable, InvitationTable
from fedwarden_server.storage.tables.events import EventTable
from fedwarden_server.storage.tables.findings import FindingTable
from fedwarden_server.storage.tables.notes import NoteTable
from fedwarden_server.storage.tables.participations import ParticipationTable
from fedwarden_server.storage.tables.reports import ReportQueries
from fedwarden_server.storage.tables.rounds import RoundTable
from fedwarden_server.storage.tables.site_evaluations import SiteEvaluationTable

# A slow reader lets the write-ahead log grow. SQLite then truncates it to this size.
_WAL_SIZE_LIMIT_BYTES = 1 << 22


class Journal:
    """The tables of one journal file, and the most common lookups in them.

    Any number of processes may read the file. One thread at a time may use an instance. Every
    query raises `JournalError` if the file cannot be read or written.
    """

    def __init__(
        self,
        path: Path,
        *,
        durable: bool = True,
        before_migration: Callable[[], None] = lambda: None,
    ) -> None:
        """Opens the journal at `path`. An older format is migrated, after `before_migration`.

        Commits skip fsync unless `durable`. Raises `StorageError` for an unsupported format.
        """
        self._database = database = Database(path)
        self.connection = database.connection  # for this package and for tests
        with database.error_translator:
            if 0 < get_format(self.connection) < FORMAT_VERSION:
                before_migration()
                migrate_journal(path)
            version = get_format(self.connection)
        database.execute(f"PRAGMA synchronous = {'FULL' if durable else 'OFF'}")
        database.execute(f"PRAGMA journal_size_limit = {_WAL_SIZE_LIMIT_BYTES}")
        if version != FORMAT_VERSION:
            advice = "Upgrade Fedwarden" if version else RESTORE_ADVICE
            raise StorageError(
                f"{path} has format {version}, and this version of Fedwarden reads format "
                f"{FORMAT_VERSION}. {advice}."
            )
        self.clients = ClientTable(database, "clients", ClientRow, "name")
        self.invitations = InvitationTable(database, "invitations", InvitationRow, "name")
        self.rounds = RoundTable(database, "rounds", RoundRow, "number")
        self.participations = ParticipationTable(
            database, "answers", ParticipationRow, "round, client"
        )
        self.findings = FindingTable(database, "findings", FindingRow, "round, client, detector")
        self.site_evaluations = SiteEvaluationTable(
            database, "site_evaluations", SiteEvaluationRow, "round, client"
        )
        self.events = EventTable(database, "events", EventRow, "id")
        self.notes = NoteTable(database)
        self.reports = ReportQueries(database, self.rounds)

    @classmethod
    def create(cls, path: Path) -> Journal:
        """Creates an empty journal at `path`, and returns it open."""
        migrate_journal(path)
        return cls(path)

    def close(self) -> None:
        """Closes the connection."""
        self.connection.close()

    def transaction(self) -> AbstractContextManager[None]:
        """Returns a context that holds the write lock, and commits unless its block raises."""
        return self._database.transaction(write=True)

    def read_transaction(self) -> AbstractContextManager[None]:
        """Returns a context in which all queries see the same commit. It blocks no writer."""
        return self._database.transaction(write=False)

    def check_integrity(self) -> None:
        """Reads the whole file, and raises `JournalError` if its structure is corrupted."""
        with self._database.error_translator:
            if (result := self._database.fetch_scalar("PRAGMA quick_check(1)")) != "ok":
                raise sqlite3.DatabaseError(result)

    def record_event(
        self,
        level: Level,
        name: str,
        message: str,
        *,
        round: int | None = None,
        client: str | None = None,
        **fields: object,
    ) -> None:
        """Appends the event `name` with the current time. `fields` must be JSON values."""
        self.events.put(
            EventRow(
                time=time.time(),
                level=level,
                name=name,
                round=round,
                client=client,
                message=message,
                fields=fields,
            )
        )

    def prune_history(self, round_number: int) -> None:
        """Deletes routine records through `round_number`. Decisions and round rows are kept."""
        self.participations.delete_through(round_number)
        self.findings.delete_through(round_number)
        self.site_evaluations.delete_through(round_number)
        self.events.delete_routine_through(round_number)

    def get_client(self, name: str) -> ClientRow:
        """Returns the client or operator `name`. Raises `ConfigurationError` if unknown."""
        if client := self.clients.find(name):
            return client
        hint = suggest_choice(name, (client.name for client in self.clients.get_all()))
        raise ConfigurationError(f"there is no client {name!r}. {hint}")

    def count_clients(self) -> int:
        """Returns the number of identities, including operators."""
        return int(self._database.fetch_scalar("SELECT count(*) FROM clients"))

    def get_clients_by_name(self) -> dict[str, ClientRow]:
        """Returns all training clients, without the operators."""
        return {client.name: client for client in self.clients.select("role = 'client'")}

    def get_round(self, round_number: int) -> RoundRow:
        """Returns round `round_number`, which must exist."""
        return self.rounds.select("number = ?", round_number)[0]

    def get_latest_round(self) -> RoundRow:
        """Returns the round with the highest number."""
        return self.rounds.select_newest(1)[0]

    def get_latest_verified_round(self) -> RoundRow:
        """Returns the last round that has a verified model."""
        return self.rounds.select_newest(1, "vetted IS NOT NULL")[0]

    def get_oldest_usable_round(self, round_number: int = 0, window: int = 0) -> int:
        """Returns the number of the oldest round that analysis and retraction may start from.

        Only later rounds' updates are usable: they are not pruned, not undone by a rollback, and
        within `window` rounds of `round_number`, if these are given.
        """
        rollback = self.rounds.find_latest_rollback()
        pruned_round = self.notes.pruned_round.get()
        return max(round_number - window, pruned_round, rollback.number if rollback else 0)

    def get_replay_starts(self) -> list[RoundRow]:
        """Returns the rounds from whose checkpoint all later rounds can be replayed."""
        return self.rounds.get_checkpointed(self.get_oldest_usable_round())

    def get_origin(self) -> str:
        """Returns the digest of the model from which detectors measure the run's trajectory."""
        return str(self.notes.origin_digest.get() or self.get_round(0).vetted)

    def get_early_decisions(self, round_number: int) -> dict[str, Standing] | None:
        """Returns the previous standings of a round's flagged clients, or None until decided."""
        decisions = self.notes.early_decisions.get()
        if decisions is None or decisions["round"] != round_number:
            return None
        return {name: Standing(standing) for name, standing in decisions["standings"].items()}
