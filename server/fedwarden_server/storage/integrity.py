"""Checks a stored file against the journal's digest before it is used.

A round uses each file several times, so a digest is reused while it is recent and the file's
metadata shows no write. Only corruption below the file system can then go unnoticed, and only
until the digest expires.
"""

import threading
import time
from collections import OrderedDict
from pathlib import Path
from typing import NamedTuple

from fedwarden_common.errors import RESTORE_ADVICE, StorageError
from fedwarden_common.files import compute_file_digest

DIGEST_TTL_SECONDS = 60


class _FileVersion(NamedTuple):
    device: int
    inode: int
    size: int
    modified_ns: int
    changed_ns: int
    digest: str | None


_expiry_times = OrderedDict[_FileVersion, float]()  # monotonic, in ascending order
_lock = threading.Lock()


def _read_version(path: Path, digest: str | None) -> _FileVersion:
    stat = path.stat()
    return _FileVersion(
        stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, digest
    )


def _cache_version(version: _FileVersion) -> None:
    with _lock:
        now = time.monotonic()
        while _expiry_times and next(iter(_expiry_times.values())) < now:
            _expiry_times.popitem(last=False)
        _expiry_times[version] = now + DIGEST_TTL_SECONDS
        _expiry_times.move_to_end(version)


def record_digest(path: Path, digest: str) -> None:
    """Records that this process has just written `path` with content that has `digest`."""
    _cache_version(_read_version(path, digest))


def is_intact(path: Path, digest: str | None) -> bool:
    """Returns whether `path` exists and has that `digest`."""
    if not path.is_file():
        return False
    version = _read_version(path, digest)  # first, so that a write during the read invalidates it
    if time.monotonic() < _expiry_times.get(version, 0):
        return True
    if is_match := compute_file_digest(path) == digest:
        _cache_version(version)
    return is_match


def verify_file(path: Path, digest: str | None) -> Path:
    """Returns `path`. Raises `StorageError` if it is missing or does not have that `digest`."""
    if not is_intact(path, digest):
        raise StorageError(
            f"{path} is corrupted or missing. {RESTORE_ADVICE}, or resume from an intact model "
            "with `fedwarden rollback ROUND`."
        )
    return path
