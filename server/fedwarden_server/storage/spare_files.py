"""Keeps pruned update files, for uploads to overwrite.

Allocating the page cache and the blocks of a new file costs several times as much CPU as the write.
"""

import os
import shutil
import signal
import sys
from collections import deque
from collections.abc import Sequence
from itertools import count
from pathlib import Path


class SpareFilePool:
    """Files with obsolete content, in `directory`. One thread may add while another takes."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._paths, self._indices = directory, deque[Path](), count()

    def add_files(self, paths: Sequence[Path]) -> None:
        """Moves in files of `paths`, until the pool is as large as `paths`."""
        self._directory.mkdir(exist_ok=True)
        for path in paths[len(self._paths) :]:
            self._paths.append(path.move(self._directory / str(next(self._indices))))

    def take_file(self, target: Path) -> bool:
        """Moves a file that nothing else refers to, if there is one, to `target`."""
        while self._paths:  # only this method removes entries
            path = self._paths.pop()
            if _is_exclusive(path):
                path.replace(target)
                return True
            path.unlink(missing_ok=True)
        return False

    def delete_files(self) -> None:
        """Deletes the pool's directory. No other call may be in progress."""
        self._paths.clear()
        shutil.rmtree(self._directory, ignore_errors=True)


def _is_exclusive(path: Path) -> bool:
    """Returns whether `path` is certain to have no hard link and no reader, such as a backup."""
    if sys.platform != "linux":
        return False
    import fcntl  # Windows has no such module

    try:
        with path.open("r+b", buffering=0) as file:
            # A write lease is refused while the file is open or mapped elsewhere, and ends with
            # this descriptor. A conflict meanwhile sends a signal, and SIGURG is ignored.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            return os.fstat(file.fileno()).st_nlink == 1
    except OSError:
        return False
