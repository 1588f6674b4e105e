"""File digests, chunked reads and atomic writes."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from xxhash import xxh3_128

CHUNK_BYTES = 1 << 20
# An interrupted transfer resumes after its last complete chunk, so a retry uses small chunks.
RETRY_CHUNK_BYTES = 1 << 15


def compute_file_digest(path: Path) -> str:
    """Returns the XXH3-128 digest of `path` in hex. It detects corruption; TLS stops forgery."""
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, xxh3_128).hexdigest()


def read_chunks(path: Path, offset: int = 0, *, is_retry: bool = False) -> Iterator[bytes]:
    """Yields the content of `path` from byte `offset`, in smaller chunks if `is_retry`."""
    with path.open("rb", buffering=0) as file:
        file.seek(offset)
        while chunk := file.read(RETRY_CHUNK_BYTES if is_retry else CHUNK_BYTES):
            yield chunk


def fsync_path(path: Path) -> None:
    """Flushes the content of the file, or the entries of the directory, at `path` to disk."""
    if os.name == "nt" and path.is_dir():
        return  # Windows cannot open a directory
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replace_atomically(path: Path, *, fsync: bool = True) -> Iterator[Path]:
    """Yields a temporary path to write, then renames it to `path`. An error leaves `path` intact.

    Pass `fsync=False` for a file that need not survive a power failure.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent, prefix=".tmp-") as directory:
        yield (temporary_path := Path(directory, "content"))
        if fsync:
            fsync_path(temporary_path)
        temporary_path.replace(path)


def write_private_file(path: Path, content: bytes) -> None:
    """Atomically and durably replaces `path` with `content`, readable only by the owner."""
    with replace_atomically(path) as temporary_path:
        temporary_path.touch(mode=0o600)
        temporary_path.write_bytes(content)
    fsync_path(path.parent)
