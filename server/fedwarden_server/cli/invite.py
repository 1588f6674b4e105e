"""`fedwarden invite`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from fedwarden_common.cli import DirectoryOption, JsonOption, print_json
from fedwarden_server.cli.backend import open_backend
from fedwarden_server.cli.durations import parse_duration


def invite(
    names: Annotated[list[str], typer.Argument(metavar="NAME...")],
    operator: Annotated[
        bool, typer.Option("--operator", help="For an operator on another machine, not a client.")
    ] = False,
    expires: Annotated[
        float, typer.Option(parser=parse_duration, metavar="DURATION", help="As in 30m, 12h or 7d.")
    ] = 86400,
    root: DirectoryOption = Path(),
    as_json: JsonOption = False,
) -> None:
    """Print a one-time token for each name, one a line. Send each over a private channel.

    A known name keeps its standing. Its old key is retired when the new token is redeemed.
    """
    tokens = open_backend(root).create_invitations(
        names, "operator" if operator else "client", expires
    )
    if as_json:
        print_json(dict(zip(names, tokens, strict=True)))
        return
    for name, token in zip(names, tokens, strict=True):
        if sys.stdout.isatty():  # tokens look alike and wrap over several lines
            print(f"\n{name}:", file=sys.stderr)
        print(token)
