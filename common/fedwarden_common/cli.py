"""The `fedwarden` command. A subcommand's module is imported only when it runs."""

import gc
import json
import os
import sys
from contextvars import ContextVar
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from fedwarden_common.errors import ConfigurationError, FedwardenError
from fedwarden_common.formatting import add_directory_option

_directory_option = ContextVar("directory", default=Path())


def _record_directory(directory: Path) -> Path:
    """Records the value of -d, which the commands suggested in an error message repeat."""
    _directory_option.set(directory)
    return directory


DirectoryOption = Annotated[
    Path,
    typer.Option(
        "-d",
        "--dir",
        envvar="FEDWARDEN_DIR",
        callback=_record_directory,
        help="The directory that holds the state.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON value on stdout.")]

# Group -> command -> (module, summary). The module holds a function or a Typer of that name.
COMMANDS = {
    "Coordinator": {
        "init": ("fedwarden_server.cli.init", "Set up a run and its certificate authority."),
        "serve": ("fedwarden_server.cli.serve", "Run the federation, or resume it."),
        "invite": ("fedwarden_server.cli.invite", "Print a one-time token for each name."),
        "backup": ("fedwarden_server.cli.backup", "Save the whole run as one file."),
        "restore": ("fedwarden_server.cli.backup", "Replace the run with a backup."),
    },
    "Client": {
        "join": ("fedwarden_client.cli", "Redeem a token on this machine."),
        "train": ("fedwarden_client.cli", "Train on local data until the run ends."),
        "predict": ("fedwarden_common.prediction.command", "Apply a trained model to new data."),
        "doctor": (
            "fedwarden_client.diagnostics.command",
            "Diagnose configuration and network faults.",
        ),
    },
    "Monitoring": {
        "status": ("fedwarden_server.cli.queries", "Show the round and every client."),
        "events": ("fedwarden_server.cli.queries", "List the run's events."),
        "explain": ("fedwarden_server.cli.queries", "Show the evidence on one client."),
        "report": ("fedwarden_server.cli.report", "Write the dashboard as one HTML file."),
        "export": ("fedwarden_server.cli.export", "Save the latest verified model."),
    },
    "Administration": {
        "ban": ("fedwarden_server.cli.actions", "Exclude a client's updates from aggregation."),
        "unban": ("fedwarden_server.cli.actions", "Lift a ban and clear the evidence."),
        "vouch": ("fedwarden_server.cli.actions", "Trust a client regardless of findings."),
        "release": ("fedwarden_server.cli.actions", "Return a client to automatic policy."),
        "revoke": ("fedwarden_server.cli.actions", "Revoke a key and close its connection."),
        "pause": ("fedwarden_server.cli.actions", "Stop opening new rounds."),
        "resume": ("fedwarden_server.cli.actions", "Resume a paused run."),
        "rollback": ("fedwarden_server.cli.actions", "Continue from a retained round's model."),
    },
    "Lab": {
        "demo": ("fedwarden_lab.cli.demo", "Watch a local federation catch two poisoners."),
        "simulate": ("fedwarden_lab.cli.simulate", "Simulate an attack in one process."),
        "paper": ("fedwarden_lab.cli.paper", "Reproduce one of the two papers."),
        "bench": ("fedwarden_lab.cli.bench", "Benchmark Fedwarden against baselines."),
    },
}


def print_json(value: object) -> None:
    """Prints `value` as one line of JSON. Raises `ValueError` for a non-finite number."""
    print(json.dumps(value, allow_nan=False))


def _show_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import distributions

        installed = [*distributions(name="fedwarden"), *distributions(name="fedwarden-client")]
        print(installed[0].version)
        raise typer.Exit


def _handle_global_options(
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Federated learning that finds poisoned clients, bans them and undoes their damage."""


def require_torch(feature: str) -> None:
    """Raises `ConfigurationError` about `feature` in a client-only installation."""
    # torch alone is not enough: a Flower app's environment has it, but not the data readers.
    if not all(map(find_spec, ("torch", "sklearn", "tifffile"))):
        raise ConfigurationError(
            f"{feature} needs the full installation, and this one is client-only. Run "
            "`pip install .` in a clone, in a new environment. This installation trains with "
            "--flower-app, or from your own loop with `fedwarden_client.connect`."
        )


def _import_command(module: str, name: str) -> Any:
    if find_spec(module.partition(".")[0]) is None:  # the client's image has no server and no lab
        raise ConfigurationError(f"this installation omits `{name}`. Use a full installation.")
    return getattr(import_module(module), name)


def _build_app(command_name: str | None) -> typer.Typer:
    app = typer.Typer(
        callback=_handle_global_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for group, commands in COMMANDS.items():
        for name, (module, summary) in commands.items():
            if name != command_name:
                app.command(name, help=summary, rich_help_panel=group)(lambda: None)
            elif isinstance(command := _import_command(module, name), typer.Typer):
                app.add_typer(command, name=name)
            else:
                app.command(name)(command)
    return app


def main() -> None:
    """Runs the command in `sys.argv`. A `FedwardenError` or `OSError` exits with status 1."""
    # Our matrices are narrow: BLAS threads would only spin, and make sums machine-dependent.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    command_name = next(
        (argument for argument in sys.argv[1:] if not argument.startswith("-")), None
    )
    # Pydantic would search every installed package for plug-ins.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    try:
        gc.disable()  # imports make many objects and no garbage
        app = _build_app(command_name)
        gc.freeze()
        gc.enable()
        app(prog_name="fedwarden")
    except (FedwardenError, OSError) as error:
        sys.exit(f"error: {add_directory_option(str(error), _directory_option.get())}")
