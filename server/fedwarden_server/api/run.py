"""`init`, `invite`, `serve`, `status` and `export` for a Python program."""

import asyncio
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Self

from fedwarden_common.files import replace_atomically
from fedwarden_server.settings.file import apply_overrides, parse_settings, set_rounds
from fedwarden_server.storage.directory import RunDirectory

# Imports inside methods keep torch and gRPC out of a process that only loads a plug-in.


class Run:
    """The existing run in `directory`. Every method raises `FedwardenError` on failure."""

    def __init__(self, directory: str | PathLike[str]) -> None:
        self.directory = Path(directory).resolve()
        RunDirectory(self.directory).require_run()

    @classmethod
    def create(
        cls,
        directory: str | PathLike[str],
        model: str,
        *,
        validation: str | PathLike[str] | None = None,
        task: str | None = None,
        weights: str | PathLike[str] | None = None,
        classes: list[str] | None = None,
        label: list[str] | None = None,
        input_shape: tuple[int, ...] | None = None,
        settings: Mapping[str, Mapping[str, Any]] | None = None,
        clients_from: str | PathLike[str] | None = None,
        lift_bans: bool = False,
    ) -> Self:
        """Creates a run in `directory`, and returns it.

        `settings` holds the tables of `fedwarden.toml`. The other parameters are the options of
        `fedwarden init` with the same names.
        """
        from fedwarden_common.addresses import reject_wildcard_hosts
        from fedwarden_server.admin.prepare_run import prepare_run
        from fedwarden_server.cli.init import get_code_settings, link_settings

        root = Path(directory)
        RunDirectory(root).require_no_run()
        overrides = {f"run.{key}": v for key, v in get_code_settings(root, model, task).items()}
        tables = apply_overrides(settings or {}, overrides)
        source_root = None if clients_from is None else Path(clients_from)
        source = link_settings(tables, source_root, lift_bans=lift_bans)
        parsed = parse_settings(tables, "settings")
        reject_wildcard_hosts(parsed.network.hosts, "network.hosts")
        data_spec = None if validation is None else str(validation)
        checkpoint = None if weights is None else Path(weights)
        prepare_run(
            root,
            parsed,
            model,
            data_spec,
            checkpoint,
            classes,
            label,
            input_shape,
            task_spec=task,
            clients_from=source,
            lift_bans=lift_bans,
        )
        return cls(root)

    def invite_clients(self, *names: str, expires_seconds: float = 86400) -> dict[str, str]:
        """Returns a one-time token for each of `names`, valid for `expires_seconds`."""
        from fedwarden_server.cli.backend import open_backend

        backend = open_backend(self.directory)
        tokens = backend.create_invitations(list(names), "client", expires_seconds)
        return dict(zip(names, tokens, strict=True))

    def serve(self, *, rounds: int | None = None, stay: bool = False) -> None:
        """Runs `serve_async` with these arguments on a new event loop, in any thread."""
        asyncio.run(self.serve_async(rounds=rounds, stay=stay))

    async def serve_async(self, *, rounds: int | None = None, stay: bool = False) -> None:
        """Runs or resumes the federation until its last round is verified.

        `rounds` sets the run's length. With `stay`, it keeps listening until it is cancelled.
        Cancellation loses nothing. No signal handler is installed, and logging is not configured.
        """
        from fedwarden_server.cli.open_files import raise_open_file_limit
        from fedwarden_server.coordinator import run_coordinator

        raise_open_file_limit()
        directory = RunDirectory(self.directory)
        with directory.lock_run():
            if rounds is not None:
                set_rounds(directory.settings_file, rounds)
            await run_coordinator(directory, stay=stay)

    def get_status(self) -> dict[str, Any]:
        """Returns what `fedwarden status --json` prints."""
        from fedwarden_server.cli.backend import open_backend
        from fedwarden_server.queries.dispatch import Query

        status: dict[str, Any] = open_backend(self.directory).run_query(Query(topic="status"))
        return status

    def export_model(
        self, path: str | PathLike[str], *, round_number: int | None = None, best: bool = False
    ) -> None:
        """Writes the model of `round_number`, the `best` one, or else the final one to `path`."""
        from fedwarden_server.cli.backend import open_backend

        with replace_atomically(Path(path)) as temporary_path:
            open_backend(self.directory).export_model(round_number, temporary_path, best=best)
