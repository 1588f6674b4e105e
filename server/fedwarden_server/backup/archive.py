"""The backup file: an uncompressed ZIP archive, with an index of every other member's digest."""

import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO

from pydantic import BaseModel, ValidationError
from xxhash import xxh3_128

from fedwarden_common.errors import StorageError
from fedwarden_common.files import CHUNK_BYTES, fsync_path

ARCHIVE_FORMAT = 1
INDEX_NAME = "fedwarden-backup.json"
MAX_INDEX_BYTES = 64 << 20  # about 500,000 files
# What zipfile raises for a corrupted header, such as one that claims encryption or compression.
_ZIP_ERRORS = (zipfile.BadZipFile, EOFError, KeyError, RuntimeError, ValueError)


class ArchiveVersion(BaseModel):
    """The part of the index that every format shares."""

    format: int = ARCHIVE_FORMAT


class ArchiveIndex(ArchiveVersion):
    """What a backup holds. `digests` is keyed by path, relative to the run directory."""

    created_at: float
    round: int
    digests: dict[str, str]


def add_member(archive: zipfile.ZipFile, name: str, source: IO[bytes]) -> str:
    """Streams `source` into `archive` as `name`, and returns the digest of what was written."""
    member = zipfile.ZipInfo(name, time.localtime()[:6])
    with archive.open(member, "w", force_zip64=True) as target:
        return _copy_stream(source, target)


@contextmanager
def open_archive(path: Path) -> Iterator[tuple[zipfile.ZipFile, ArchiveIndex]]:
    """Yields the backup at `path` and its index.

    Raises `FedwardenError` if the file is truncated, is no backup, or has a newer format.
    """
    invalid_error = StorageError(
        f"{path} is not a Fedwarden backup, or is truncated or corrupted. Copy it again, or use "
        "another backup."
    )
    with path.open("rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            with archive.open(INDEX_NAME) as member:
                content = member.read(MAX_INDEX_BYTES)
            if (version := ArchiveVersion.model_validate_json(content).format) > ARCHIVE_FORMAT:
                raise StorageError(f"{path} has backup format {version}. Upgrade Fedwarden.")
            index = ArchiveIndex.model_validate_json(content)
        except (*_ZIP_ERRORS, ValidationError, OSError):
            raise invalid_error from None
        if not all(map(_is_valid_name, index.digests)):
            raise invalid_error
        yield archive, index


def extract_members(archive: zipfile.ZipFile, index: ArchiveIndex, root: Path) -> None:
    """Writes the files of `index` under `root`, durably and for their owner only.

    Raises `FedwardenError` if a member is missing or does not match its digest.
    """
    for name, expected_digest in index.digests.items():
        path = root / name
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)
        try:
            is_stored = archive.getinfo(name).compress_type == zipfile.ZIP_STORED
            with archive.open(name) as source, path.open("wb") as target:
                is_intact = is_stored and _copy_stream(source, target) == expected_digest
        except _ZIP_ERRORS:
            is_intact = False
        if not is_intact:
            raise StorageError(
                f"{archive.filename} is corrupted: {name} does not match its digest. Nothing was "
                "restored. Copy it again, or use another backup."
            )
    for path in root.rglob("*"):
        fsync_path(path)


def _is_valid_name(name: str) -> bool:
    """Rejects paths outside the run, and a write-ahead log, which SQLite would apply."""
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.parts:
        return False
    return not name.startswith("state/journal.sqlite-")


def _copy_stream(source: IO[bytes], target: IO[bytes]) -> str:
    digest = xxh3_128()
    while chunk := source.read(CHUNK_BYTES):
        digest.update(chunk)
        target.write(chunk)
    return digest.hexdigest()
