"""Uploads in progress. A client has at most one file, whose size is the offset to resume at."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from fedwarden_server.storage.spare_files import SpareFilePool


class UploadSpool:
    """Opens the files that uploads are written to, and overwrites `spare_files` where it can."""

    def __init__(self, spare_files: SpareFilePool) -> None:
        self._spare_files = spare_files
        self._overwritten_files: dict[Path, BinaryIO] = {}

    def count_bytes(self, path: Path) -> int:
        """Returns how many bytes of the upload `path` have been received."""
        if file := self._overwritten_files.get(path):
            return file.tell()
        return path.stat().st_size if path.exists() else 0

    @contextmanager
    def open_file(self, path: Path, offset: int) -> Iterator[BinaryIO]:
        """Yields the upload `path`, to be written from `offset`. Deletes its siblings."""
        path.parent.mkdir(exist_ok=True)
        for old_path in path.parent.iterdir():
            if old_path != path or not offset:
                old_path.unlink()  # one partial file per client bounds the disk usage
        # Under another name, so that after a crash its old content cannot pass for received bytes.
        spare_path = path.with_suffix(".spare")
        if offset or not self._spare_files.take_file(spare_path):
            with path.open("ab") as file:
                if offset:
                    file.truncate(offset)
                yield file
            return
        with spare_path.open("r+b") as self._overwritten_files[path]:
            try:
                yield self._overwritten_files[path]
            finally:
                self._overwritten_files.pop(path).truncate()
                spare_path.replace(path)
