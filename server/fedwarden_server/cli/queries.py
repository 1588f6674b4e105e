"""The read-only commands: `status`, `events` and `explain`."""

import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from fedwarden_common.cli import DirectoryOption, JsonOption, print_json
from fedwarden_common.log import (
    escape_control_characters,
    format_line,
    format_message,
    supports_color,
)
from fedwarden_server.cli import formatting
from fedwarden_server.cli.actions import ClientNameArgument
from fedwarden_server.cli.backend import open_backend
from fedwarden_server.queries.dispatch import DEFAULT_HISTORY_ROUND_COUNT, MAX_ROUND_NUMBER, Query
from fedwarden_server.queries.results import ClientHistory, RunStatus
from fedwarden_server.storage.rows import EventRow

POLL_INTERVAL_SECONDS = 1
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def status(
    watch: Annotated[
        bool, typer.Option("--watch", "-w", help="Refresh until the run is complete.")
    ] = False,
    show_all: Annotated[
        bool,
        typer.Option("--all", help=f"List every client, also past {formatting.MAX_CLIENT_ROWS}."),
    ] = False,
    root: DirectoryOption = Path(),
    as_json: JsonOption = False,
) -> None:
    """Show the round, any warnings and the clients, the most suspicious first.

    With --watch, --json prints one line for each change.
    """
    backend, previous_output = open_backend(root), None
    while True:
        result = backend.run_query(Query(topic="status"))
        run_status = RunStatus.model_validate(result)
        output = (
            result
            if as_json
            else list(formatting.format_status(run_status, root, show_all=show_all))
        )
        if output != previous_output:
            if as_json:
                print_json(result)
            else:
                if watch:
                    print(
                        _CLEAR_SCREEN if sys.stdout.isatty() else "\n" * bool(previous_output),
                        end="",
                    )
                _print_lines(output)
            sys.stdout.flush()
            previous_output = output
        if not watch or run_status.is_finished:
            return
        time.sleep(POLL_INTERVAL_SECONDS)


def events(
    client: Annotated[
        str | None,
        typer.Option(
            parser=escape_control_characters, metavar="NAME", help="Only about this client."
        ),
    ] = None,
    round_number: Annotated[
        int | None, typer.Option("--round", min=0, max=MAX_ROUND_NUMBER, help="Only in this round.")
    ] = None,
    last: Annotated[
        int | None,
        typer.Option("--last", "-n", min=1, max=MAX_ROUND_NUMBER, help="Only the newest."),
    ] = None,
    warnings: Annotated[bool, typer.Option("--warnings", help="Only warnings.")] = False,
    verbose: Annotated[
        bool,
        typer.Option("-v", "--verbose", help="Debug events too, as --client and --round show."),
    ] = False,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing new ones, until Ctrl-C.")
    ] = False,
    root: DirectoryOption = Path(),
    as_json: JsonOption = False,
) -> None:
    """List the journal's events, oldest first. With --follow, --json prints one a line."""
    backend, use_color = open_backend(root), supports_color(sys.stdout)
    is_detailed = verbose or client or round_number is not None
    query = Query(
        topic="events",
        client=client,
        round=round_number,
        last=last,
        level="warning" if warnings else "debug" if is_detailed else "info",
    )
    while True:
        results = backend.run_query(query)
        if as_json:
            for value in results if follow else [results]:
                print_json(value)
        else:
            _print_lines(
                _format_event(EventRow.model_validate(value), root, use_color) for value in results
            )
        if not follow:
            return
        sys.stdout.flush()
        after = results[-1]["id"] if results else query.after
        query = query.model_copy(update={"after": after, "last": None})
        time.sleep(POLL_INTERVAL_SECONDS)


def explain(
    name: ClientNameArgument,
    round_number: Annotated[
        int | None, typer.Option("--round", min=1, max=MAX_ROUND_NUMBER, help="End at this round.")
    ] = None,
    last: Annotated[
        int, typer.Option("--last", "-n", min=1, max=MAX_ROUND_NUMBER, help="How many rounds.")
    ] = DEFAULT_HISTORY_ROUND_COUNT,
    root: DirectoryOption = Path(),
    as_json: JsonOption = False,
) -> None:
    """Show why a client has its standing, what was retracted, and what would lift a ban."""
    result = open_backend(root).run_query(
        Query(topic="explain", client=name, round=round_number, last=last)
    )
    if as_json:
        print_json(result)
    else:
        _print_lines(formatting.format_client_history(ClientHistory.model_validate(result), root))


def _format_event(event: EventRow, root: Path, use_color: bool) -> str:
    message = format_message(event.message, event.fields, root)
    return format_line(event.time, event.level, event.name, message, color=use_color)


def _print_lines(lines: Iterable[str]) -> None:
    typer.echo("".join(f"{line}\n" for line in lines), nl=False, color=supports_color(sys.stdout))
