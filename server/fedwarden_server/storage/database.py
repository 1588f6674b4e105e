"""The SQLite connection and the generic table that the typed tables build on."""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from types import TracebackType
from typing import Any

from pydantic import ValidationError

from fedwarden_common.errors import RESTORE_ADVICE
from fedwarden_server.storage.rows import Row

sqlite3.register_converter("JSON", json.loads)
_encode_json = json.JSONEncoder(allow_nan=False).encode


class JournalError(OSError):
    """The journal file cannot be read or written. The request itself is valid."""


class _ErrorTranslator:
    """Context manager that converts SQLite and decoding errors to `JournalError`."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        if type(error) in (sqlite3.DatabaseError, ValidationError, json.JSONDecodeError):
            raise JournalError(f"{self._path} is corrupted. {RESTORE_ADVICE}") from error
        if isinstance(error, sqlite3.OperationalError):
            raise JournalError(f"{self._path}: {error}") from error


class Database:
    """A connection to the journal file at `path`. Every method may raise `JournalError`."""

    def __init__(self, path: Path) -> None:
        self.error_translator = _ErrorTranslator(path)
        with self.error_translator:
            self.connection = sqlite3.connect(
                path,
                timeout=30,
                isolation_level=None,
                check_same_thread=False,
                detect_types=sqlite3.PARSE_DECLTYPES,
            )

    def execute(self, statement: str, *values: object) -> list[Any]:
        """Runs `statement` with `values` bound, and returns all result rows as tuples."""
        with self.error_translator:
            return self.connection.execute(statement, values).fetchall()

    def fetch_scalar(self, query: str, *values: object) -> Any:
        """Returns the first column of the first row of `query`, with `values` bound."""
        return self.execute(query, *values)[0][0]

    @contextmanager
    def transaction(self, *, write: bool) -> Iterator[None]:
        """Commits if the block succeeds, else rolls back. `write` takes the write lock at once."""
        self.execute("BEGIN IMMEDIATE" if write else "BEGIN")
        try:
            yield
            with self.error_translator:
                self.connection.commit()
        finally:
            self.connection.rollback()  # no effect after a commit


class SqlTable[R: Row]:
    """Maps the SQL table `name` to `row_type`, sorted by the columns in `order`.

    `where`, `first` and `newest` take an SQL condition and its bound values. They are for this
    package and for tests; all other code calls the named queries of the subclasses.
    """

    def __init__(self, database: Database, name: str, row_type: type[R], order: str) -> None:
        self._database, self._name, self._row_type, self._order = database, name, row_type, order
        self._columns = columns = list(row_type.model_fields)
        self._get_values = attrgetter(*columns)
        self._select_prefix = f"SELECT {', '.join(columns)} FROM {name} WHERE "
        self._put_statement = (
            f"REPLACE INTO {name} ({', '.join(columns)}) VALUES {format_placeholders(columns)}"
        )

    def put(self, *rows: R) -> None:
        """Inserts `rows`, replacing those with the same primary key."""
        with self._database.error_translator:
            self._database.connection.executemany(
                self._put_statement, (_encode_values(self._get_values(row)) for row in rows)
            )

    def get_all(self) -> list[R]:
        """Returns every row."""
        return self.select()

    def select(self, condition: str = "1", *values: object) -> list[R]:
        """Returns the rows that match `condition`."""
        return self._select_rows(f"{condition} ORDER BY {self._order}", values)

    def select_first(self, condition: str, *values: object) -> R | None:
        """Returns the first row that matches `condition`, or None."""
        rows = self._select_rows(f"{condition} ORDER BY {self._order} LIMIT 1", values)
        return rows[0] if rows else None

    def select_newest(self, count: int, condition: str = "1", *values: object) -> list[R]:
        """Returns the last `count` rows that match `condition`, oldest first."""
        order = ", ".join(f"{column} DESC" for column in self._order.split(", "))
        return self._select_rows(f"{condition} ORDER BY {order} LIMIT ?", (*values, count))[::-1]

    def _find_last_row(self, condition: str, *values: object) -> R | None:
        return next(iter(self.select_newest(1, condition, *values)), None)

    def _delete_rows(self, condition: str, *values: object) -> None:
        self._database.execute(f"DELETE FROM {self._name} WHERE {condition}", *values)

    def _select_rows(self, clauses: str, values: Sequence[object]) -> list[R]:
        query = self._select_prefix + clauses
        with self._database.error_translator:
            return [
                self._row_type.model_validate(dict(zip(self._columns, row, strict=True)))
                for row in self._database.connection.execute(query, values)
            ]


def format_placeholders(values: Sequence[object]) -> str:
    """Returns the SQL list `(?, ?, ...)` with one placeholder for each of `values`."""
    return f"({', '.join('?' * len(values))})"


def _encode_values(values: Sequence[object]) -> list[object]:
    return [_encode_json(value) if isinstance(value, dict) else value for value in values]
