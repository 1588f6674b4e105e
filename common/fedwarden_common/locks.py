"""Exclusive file locks. The operating system releases a lock when its process exits."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fedwarden_common.errors import StorageError


@contextmanager
def hold_lock(path: Path, error_message: str) -> Iterator[None]:
    """Holds the lock at `path`. Raises `StorageError` with `error_message` if it is taken."""
    lock = FileLock(path, thread_local=False)
    try:
        lock.acquire(timeout=1)  # outlasts a concurrent call of `is_locked`
    except Timeout:
        raise StorageError(f"{error_message}. Stop that process first.") from None
    try:
        yield
    finally:
        lock.release()


def is_locked(path: Path) -> bool:
    """Returns whether the lock at `path` is held."""
    try:
        with FileLock(path, blocking=False):
            return False
    except Timeout:
        return True
