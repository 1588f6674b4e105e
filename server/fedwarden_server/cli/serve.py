"""`fedwarden serve`."""

import asyncio
import os
from pathlib import Path
from typing import Annotated

import typer

from fedwarden_common.cli import DirectoryOption
from fedwarden_common.log import LogFormat, LogFormatOption, VerboseOption, configure_logging
from fedwarden_server import coordinator
from fedwarden_server.allocator import reuse_freed_memory
from fedwarden_server.cli.open_files import raise_open_file_limit
from fedwarden_server.settings.file import set_rounds
from fedwarden_server.storage.directory import RunDirectory


def serve(
    rounds: Annotated[
        int | None, typer.Option(min=1, help="Set the run's length, as to extend a finished one.")
    ] = None,
    stay: Annotated[
        bool, typer.Option("--stay", help="Keep listening after the last round, until stopped.")
    ] = False,
    root: DirectoryOption = Path(),
    log_format: LogFormatOption = LogFormat.TEXT,
    verbose: VerboseOption = False,
) -> None:
    """Run the federation until its last round is verified. An interrupted run is resumed."""
    configure_logging(log_format, verbose=verbose, directory=root.resolve())
    # The analysis worker shares this log. `from_pretrained` would fill it with a progress bar and
    # a report of newly initialized weights, which the run's weights replace.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    reuse_freed_memory()
    raise_open_file_limit()
    directory = RunDirectory(root.resolve())
    with directory.lock_run():
        if rounds:
            set_rounds(directory.settings_file, rounds)
        asyncio.run(coordinator.serve(directory, stay=stay))
