"""The target of an operator's command: the run directory itself, or a coordinator over gRPC."""

import getpass
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from fedwarden_server.admin.actions import Action, apply_action
from fedwarden_server.cli.admin_backend import AdminBackend
from fedwarden_server.queries.dispatch import Query, execute_query
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.journal import Journal
from fedwarden_server.storage.rows import ClientRole

# Imports inside functions keep gRPC, cryptography and numpy out of commands that do not use them.


class LocalBackend(AdminBackend):
    """Works on `directory`, but sends actions to `serve` while that process holds the lock."""

    def __init__(self, directory: RunDirectory) -> None:
        directory.require_run()
        self._directory = directory

    def run_query(self, query: Query) -> Any:
        with self._open_journal() as journal:
            return execute_query(self._directory, journal, query)

    def apply_action(self, action: Action) -> str:
        if self._directory.is_locked:
            from fedwarden_server.cli.grpc_backend import connect_as_owner

            return connect_as_owner(self._directory, _get_user_name()).apply_action(action)
        with self._directory.lock_run(), self._open_synchronized_journal() as journal:
            return apply_action(self._directory, journal, action, _get_user_name())

    def create_invitations(self, names: list[str], role: ClientRole, seconds: float) -> list[str]:
        from fedwarden_server.identity.invitations import create_invitations

        is_idle = not self._directory.is_locked  # or else `serve` synchronizes
        with self._open_synchronized_journal() if is_idle else self._open_journal() as journal:
            return create_invitations(
                self._directory, journal, names, role, seconds, _get_user_name()
            )

    def export_model(self, round_number: int | None, path: Path, *, best: bool = False) -> None:
        from fedwarden_server.admin.export_model import export_model

        with self._open_journal() as journal:
            export_model(self._directory, journal, round_number, path, best=best)

    @contextmanager
    def _open_synchronized_journal(self) -> Iterator[Journal]:
        """Imports the linked runs' decisions before the block, and publishes its own after it."""
        from fedwarden_server.admin.shared_access import synchronize_access

        with self._open_journal() as journal:
            synchronize_access(self._directory, journal)
            yield journal
            synchronize_access(self._directory, journal)

    def _open_journal(self) -> closing[Journal]:
        return closing(self._directory.open_journal())


def open_backend(root: Path) -> AdminBackend:
    """Returns the backend for `root`, which holds a run or a remote operator's credentials.

    Raises `FedwardenError` if it holds neither.
    """
    directory = RunDirectory(root)
    if not directory.exists:
        from fedwarden_common.credentials import Credentials
        from fedwarden_server.cli.grpc_backend import connect_as_operator

        if Credentials.exist_in(root):
            return connect_as_operator(Credentials(root))
    return LocalBackend(directory)


def _get_user_name() -> str:
    try:
        return getpass.getuser()
    except OSError:  # a container's user often has no name
        return "owner"
