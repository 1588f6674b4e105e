"""`fedwarden backup` and `fedwarden restore`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from fedwarden_common.cli import DirectoryOption, JsonOption, print_json
from fedwarden_common.credentials import format_timestamp
from fedwarden_common.formatting import add_directory_option
from fedwarden_common.log import escape_control_characters
from fedwarden_server.backup.restoration import restore_backup
from fedwarden_server.backup.snapshot import create_backup
from fedwarden_server.cli.open_files import raise_open_file_limit
from fedwarden_server.storage.directory import RunDirectory


def backup(
    file: Annotated[Path, typer.Argument(metavar="FILE", dir_okay=False)],
    root: DirectoryOption = Path(),
    as_json: JsonOption = False,
) -> None:
    """Save the run as one file, also while `serve` runs. It holds the CA key: keep it secret."""
    raise_open_file_limit()
    index, warnings = create_backup(RunDirectory(root), file)
    _print_warnings(warnings, root)
    size = file.stat().st_size
    if as_json:
        print_json({"file": str(file), "round": index.round, "bytes": size, "warnings": warnings})
    else:
        print(f"saved the run at round {index.round} as {file} ({size / 1e6:,.1f} MB)")


def restore(
    file: Annotated[Path, typer.Argument(metavar="FILE", exists=True, dir_okay=False)],
    root: DirectoryOption = Path(),
    as_json: JsonOption = False,
) -> None:
    """Verify a backup and restore it. Stop `serve` first. The replaced files are kept."""
    result = restore_backup(file, RunDirectory(root))
    _print_warnings(result.warnings, root)
    index, replaced_directory = result.index, result.replaced_directory
    if as_json:
        print_json(
            {
                "round": index.round,
                "created_at": index.created_at,
                "replaced_directory": replaced_directory and str(replaced_directory),
                "carried_decisions": result.carried_decision_count,
                "warnings": result.warnings,
            }
        )
        return
    print(f"restored round {index.round}, from the backup of {format_timestamp(index.created_at)}")
    if count := result.carried_decision_count:
        print(f"later enrolments and operators' decisions that stay in force: {count}")
    if replaced_directory:
        print(f"the replaced files are in {replaced_directory}; delete it when the run is healthy")
    advice = "Next: `fedwarden serve`. Restart any client that does not resume: older ones wait."
    print(add_directory_option(advice, root))


def _print_warnings(warnings: list[str], root: Path) -> None:
    for warning in warnings:
        print(
            f"warning: {escape_control_characters(add_directory_option(warning, root))}",
            file=sys.stderr,
        )
