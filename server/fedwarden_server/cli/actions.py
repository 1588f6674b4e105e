"""The commands that change a run. They work whether or not the coordinator is running."""

from pathlib import Path
from typing import Annotated

import typer

from fedwarden_common.cli import DirectoryOption, JsonOption, print_json
from fedwarden_common.log import escape_control_characters
from fedwarden_server.admin.actions import Action
from fedwarden_server.cli.backend import open_backend
from fedwarden_server.cli.durations import parse_duration
from fedwarden_server.queries.dispatch import MAX_ROUND_NUMBER

ReasonOption = Annotated[
    str,
    typer.Option(
        parser=escape_control_characters,
        metavar="TEXT",
        help="For the journal. The client does not see it.",
    ),
]
ClientNameArgument = Annotated[
    str, typer.Argument(parser=escape_control_characters, metavar="NAME")
]
DurationOption = Annotated[
    float | None,
    typer.Option(
        "--for",
        parser=parse_duration,
        metavar="DURATION",
        help="As in 30m or 7d. Then the policy applies.",
    ),
]
CURRENT_DIRECTORY = Path()


def _apply_and_print(action: Action, root: Path, as_json: bool) -> None:
    message = open_backend(root).apply_action(action)
    if as_json:
        print_json({**action.model_dump(), "message": message})
    else:
        print(message)


def ban(
    name: ClientNameArgument,
    reason: ReasonOption = "",
    duration: DurationOption = None,
    root: DirectoryOption = CURRENT_DIRECTORY,
    as_json: JsonOption = False,
) -> None:
    """Exclude a client's updates, whatever the policy decides. It still trains and is analysed."""
    _apply_and_print(
        Action(verb="ban", client=name, reason=reason, seconds=duration), root, as_json
    )


def unban(
    name: ClientNameArgument,
    reason: ReasonOption = "",
    duration: DurationOption = None,
    root: DirectoryOption = CURRENT_DIRECTORY,
    as_json: JsonOption = False,
) -> None:
    """Lift any ban and clear the evidence. With --for, no finding can ban it for that long."""
    _apply_and_print(
        Action(verb="unban", client=name, reason=reason, seconds=duration), root, as_json
    )


def vouch(
    name: ClientNameArgument,
    reason: ReasonOption = "",
    duration: DurationOption = None,
    root: DirectoryOption = CURRENT_DIRECTORY,
    as_json: JsonOption = False,
) -> None:
    """Trust an unusual client regardless of findings, until `release`. They are still recorded."""
    _apply_and_print(
        Action(verb="vouch", client=name, reason=reason, seconds=duration), root, as_json
    )


def release(
    name: ClientNameArgument,
    reason: ReasonOption = "",
    root: DirectoryOption = CURRENT_DIRECTORY,
    as_json: JsonOption = False,
) -> None:
    """End an operator's ban or vouch. The standing that the policy has reached applies again."""
    _apply_and_print(Action(verb="release", client=name, reason=reason), root, as_json)


def revoke(
    name: ClientNameArgument,
    reason: ReasonOption = "",
    root: DirectoryOption = CURRENT_DIRECTORY,
    as_json: JsonOption = False,
) -> None:
    """Revoke the key and any token of a client or an operator, and close its connection."""
    _apply_and_print(Action(verb="revoke", client=name, reason=reason), root, as_json)


def pause(
    reason: ReasonOption = "",
    root: DirectoryOption = CURRENT_DIRECTORY,
    as_json: JsonOption = False,
) -> None:
    """Let the open round finish, and open no other until `resume`."""
    _apply_and_print(Action(verb="pause", reason=reason), root, as_json)


def resume(
    reason: ReasonOption = "",
    root: DirectoryOption = CURRENT_DIRECTORY,
    as_json: JsonOption = False,
) -> None:
    """Open rounds again after `pause`."""
    _apply_and_print(Action(verb="resume", reason=reason), root, as_json)


def rollback(
    round_number: Annotated[int, typer.Argument(metavar="ROUND", min=0, max=MAX_ROUND_NUMBER)],
    reason: ReasonOption = "",
    root: DirectoryOption = CURRENT_DIRECTORY,
    as_json: JsonOption = False,
) -> None:
    """Continue from a retained round's verified model. Open rounds are aborted; standings stay."""
    _apply_and_print(Action(verb="rollback", round=round_number, reason=reason), root, as_json)
