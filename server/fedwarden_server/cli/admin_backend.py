"""The interface through which an operator's commands reach a run."""

from pathlib import Path
from typing import Any, Protocol

from fedwarden_server.admin.actions import Action
from fedwarden_server.queries.dispatch import Query
from fedwarden_server.storage.rows import ClientRole


class AdminBackend(Protocol):
    """The operations behind an operator's commands. Each raises `FedwardenError` on failure."""

    def run_query(self, query: Query) -> Any:
        """Returns the result of `query` as a JSON value, which `queries.results` can parse."""

    def apply_action(self, action: Action) -> str:
        """Applies and records `action`, and returns a message that describes its effect."""

    def create_invitations(self, names: list[str], role: ClientRole, seconds: float) -> list[str]:
        """Returns a one-time token for each of `names`, which expires after `seconds`."""

    def export_model(self, round_number: int | None, path: Path, *, best: bool = False) -> None:
        """Writes the model of `round_number`, the `best` one, or else the final one to `path`."""
