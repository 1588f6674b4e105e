"""Models and updates on disk. A file is complete and synced before the journal refers to it."""

import shutil
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from fedwarden_common.files import compute_file_digest, fsync_path
from fedwarden_common.tensors import Array, TensorFile, write_tensors
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.integrity import record_digest, verify_file
from fedwarden_server.storage.rows import ParticipationRow
from fedwarden_server.storage.spare_files import SpareFilePool

_TEMPORARY_NAME = "draft"  # in `models/`; backups exclude this name


class TensorStore:
    """The tensor files of `directory`. Writes skip fsync unless `durable`.

    One thread may save models while another prunes them, because pruning skips pinned models.
    """

    def __init__(self, directory: RunDirectory, *, durable: bool = True) -> None:
        self._directory = directory
        self.sync_path: Callable[[Path], None] = fsync_path if durable else lambda _: None
        self.spare_files: SpareFilePool | None = None  # receives the pruned updates, if set
        self._pin_counts = Counter[str]()
        self._pin_lock = threading.Lock()

    def open_model(self, digest: str) -> TensorFile:
        """Returns the model `digest`. Raises `StorageError` if it is corrupted or missing."""
        return TensorFile(verify_file(self._directory.get_model_path(digest), digest))

    def open_update(self, row: ParticipationRow) -> TensorFile:
        """Returns the update of `row`. Raises `StorageError` if it is corrupted or missing."""
        path = self._directory.get_update_path(row.round, row.client)
        return TensorFile(verify_file(path, row.digest))

    def save_model(self, tensors: dict[str, Array]) -> str:
        """Stores `tensors` as a pinned model, and returns its digest. Not reentrant."""
        temporary_path = self._directory.models / _TEMPORARY_NAME
        self.pin_models([_TEMPORARY_NAME])
        try:
            write_tensors(tensors, temporary_path)
            digest = compute_file_digest(temporary_path)
            self.pin_models([digest])
            self._store_model(temporary_path, digest)
            return digest
        finally:
            self.unpin_models([_TEMPORARY_NAME])

    def move_model(self, source: Path) -> str:
        """Moves the file `source` into the store as a model, and returns its digest."""
        digest = compute_file_digest(source)
        self._store_model(source, digest)
        return digest

    def move_updates(self, sources: Iterable[tuple[Path, ParticipationRow]]) -> None:
        """Moves each synced file in `sources` into the store, as the update of its row."""
        round_directories = set[Path]()
        for source, row in sources:
            target = self._directory.get_update_path(row.round, row.client)
            if (parent := target.parent) not in round_directories and not parent.exists():
                parent.mkdir()
                self.sync_path(self._directory.updates)
            round_directories.add(parent)
            self._move_file(source, target, str(row.digest))
        for parent in round_directories:
            self.sync_path(parent)

    def pin_models(self, digests: Iterable[str]) -> None:
        """Protects `digests` from pruning. Pins are counted, and last as long as this instance."""
        with self._pin_lock:
            self._pin_counts.update(digests)

    def unpin_models(self, digests: Iterable[str]) -> None:
        """Removes one pin from each of `digests`."""
        with self._pin_lock:
            self._pin_counts -= Counter(digests)

    def prune_updates(self, last_round: int) -> None:
        """Deletes the updates of `last_round`, and any older ones that a crash left behind."""
        for round_directory in self._directory.updates.iterdir():
            if round_directory.name.isdigit() and int(round_directory.name) <= last_round:
                if self.spare_files:
                    self.spare_files.add_files(list(round_directory.iterdir()))
                shutil.rmtree(round_directory)

    def prune_models(self, retained_digests: Collection[str | None]) -> None:
        """Deletes every model that is neither in `retained_digests` nor pinned."""
        for path in self._directory.models.iterdir():
            with self._pin_lock:
                is_needed = path.stem in retained_digests or path.stem in self._pin_counts
                if not is_needed and path.is_file():
                    path.unlink()

    def prune_incoming(self, before: float) -> None:
        """Deletes partial uploads older than Unix time `before`. No upload may be in progress."""
        for path in self._directory.incoming.rglob("*"):
            if path.is_file() and path.stat().st_mtime < before:
                path.unlink()

    def _store_model(self, source: Path, digest: str) -> None:
        self.sync_path(source)
        self._move_file(source, self._directory.get_model_path(digest), digest)
        self.sync_path(self._directory.models)

    def _move_file(self, source: Path, target: Path, digest: str) -> None:
        shutil.move(source, target)
        record_digest(target, digest)
