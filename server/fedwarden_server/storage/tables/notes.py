"""Typed access to the control state, which the table `notes` stores as JSON values by key."""

import json
from copy import deepcopy
from typing import TypedDict

from fedwarden_server.detection.finding import DetectorState
from fedwarden_server.storage.database import Database


class Note[T]:
    """The JSON value stored under `key`, which is `default` until it is first set."""

    def __init__(self, database: Database, key: str, default: T) -> None:
        self._database, self._key, self._default = database, key, default

    def get(self) -> T:
        """Returns the stored value, or a copy of the default."""
        rows = self._database.execute("SELECT value FROM notes WHERE key = ?", self._key)
        with self._database.error_translator:
            value: T = json.loads(rows[0][0]) if rows else deepcopy(self._default)
        return value

    def set(self, value: T) -> None:
        """Stores `value`."""
        self._database.execute("REPLACE INTO notes VALUES (?, ?)", self._key, json.dumps(value))


class EarlyDecisions(TypedDict):
    """A round whose flagged clients are decided, and the standing that each had before."""

    round: int
    standings: dict[str, str]


class Plateau(TypedDict):
    """The count of rounds without an improvement, and the settings under which it holds."""

    start: int  # the round after which the count starts
    reference: int  # the round whose primary metric an improvement must exceed
    rounds: int
    metric: str


class NoteTable:
    """The run's control state. The keys are part of the stored format."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.paused = Note(database, "paused", False)
        # The last round whose update files are deleted.
        self.pruned_round = Note(database, "pruned", 0)
        # The round after which the clients were told that the run is finished.
        self.shutdown_round = Note(database, "farewell", 0)
        # Who was available when the last round opened, selected or not.
        self.available_clients = Note[list[str]](database, "available", [])
        # The model that replaces a corrupted initial model as the trajectory's origin.
        self.origin_digest = Note[str | None](database, "origin", None)
        self.early_decisions = Note[EarlyDecisions | None](database, "ruled", None)
        self.plateau = Note[Plateau | None](database, "plateau", None)
        # Event names of the training alerts that have been logged and still apply.
        self.active_alerts = Note[list[str]](database, "alerts", [])
        # Unix time by client name.
        self.certificate_expiries = Note[dict[str, float]](database, "certificates", {})

    def get_note[T](self, key: str, default: T) -> Note[T]:
        """Returns the note `key`, for state of another package, whose name should prefix it."""
        return Note(self._database, key, default)

    def get_detector_state_note(self, detector: str) -> Note[DetectorState]:
        """Returns the note with the state that `detector` carries between rounds."""
        return Note(self._database, f"memory/{detector}", {})

    def get_detector_alarms_note(self, detector: str) -> Note[list[str]]:
        """Returns the note with the alarms that `detector` raised in the last analysed round."""
        return Note(self._database, f"alarms/{detector}", [])

    def get_privacy_note(self, client: str) -> Note[dict[str, float] | None]:
        """Returns the note with the `PrivacySpend` that `client` last reported."""
        return Note(self._database, f"privacy/{client}", None)
