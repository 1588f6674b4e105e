"""Upgrades a journal's format. `migrations/N.sql` converts format N - 1 to format N."""

import sqlite3
from contextlib import closing
from importlib.resources import files
from pathlib import Path

FORMAT_VERSION = 2


def get_format(connection: sqlite3.Connection) -> int:
    """Returns the journal's format number, or 0 for an empty database."""
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def migrate_journal(path: Path) -> None:
    """Creates or upgrades the database at `path` to `FORMAT_VERSION`, in one transaction."""
    with closing(sqlite3.connect(path, timeout=30, autocommit=True)) as connection:
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("BEGIN IMMEDIATE")
        # Read under the write lock, because another process may have migrated first.
        for version in range(get_format(connection) + 1, FORMAT_VERSION + 1):
            script = files(__package__).joinpath("migrations", f"{version}.sql").read_text()
            connection.executescript(f"{script} PRAGMA user_version = {version};")
        connection.execute("COMMIT")
