"""Child processes that are killed when this process exits, for any reason."""

import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Self


class ProcessGroup:
    """A process group with a watchdog that reads a pipe from this process. The pipe closes on any
    exit, including SIGKILL, and the watchdog then kills the group."""

    def __init__(self) -> None:
        self._watchdog = subprocess.Popen(
            ["sh", "-c", "read line; kill -9 0"], stdin=subprocess.PIPE, process_group=0
        )
        self._children: dict[Path, BaseProcess] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._watchdog.communicate()
        for child in self._children.values():
            child.join()

    def fork(self, target: Callable[[], object], log_file: Path) -> None:
        """Run `target` in a forked child whose output goes to `log_file`.

        Forking avoids importing torch in each child. It is safe only while this process has no
        threads and no gRPC channel.
        """
        child = multiprocessing.get_context("fork").Process(
            target=self._run_child, args=(target, log_file)
        )
        child.start()
        self._children[log_file] = child

    def execute(self, arguments: Sequence[str], log_file: Path) -> None:
        """Run the command `arguments` in a child whose output goes to `log_file`."""
        self.fork(lambda: os.execv(arguments[0], list(arguments)), log_file)

    def _run_child(self, target: Callable[[], object], log_file: Path) -> None:
        # Join the group before closing the pipe, so that the watchdog cannot miss this child.
        os.setpgid(0, self._watchdog.pid)
        assert self._watchdog.stdin
        self._watchdog.stdin.close()
        sys.stdout = sys.stderr = log_file.open("w", buffering=1)
        for descriptor in (1, 2):
            os.dup2(sys.stderr.fileno(), descriptor)
        target()

    def wait_for_exit(self, timeout: float) -> None:
        """Wait up to `timeout` seconds in total for the children to exit."""
        deadline = time.monotonic() + timeout
        for child in self._children.values():
            child.join(max(0, deadline - time.monotonic()))

    @property
    def failed_logs(self) -> list[Path]:
        """The log files of the children with a non-zero exit code."""
        return [log_file for log_file, child in self._children.items() if child.exitcode]

    def is_running(self, log_file: Path) -> bool:
        """Return whether the child that writes `log_file` is alive."""
        return self._children[log_file].is_alive()
