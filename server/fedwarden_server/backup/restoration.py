"""Replaces a run directory's state with a backup's, and deletes nothing.

The backup is extracted, verified and reconciled in a staging directory. Then `state/` is moved
aside as a whole, with its write-ahead log, the other files follow, and the new `state/` is moved in
last. A kill leaves the old run, the new one, or no `state/` at all. In that last case every command
asks for the restore to be repeated, and the repeat finds the old state where it was moved to.
"""

import itertools
import shutil
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

from fedwarden_common.errors import FedwardenError, RunStateError, StorageError
from fedwarden_common.files import fsync_path
from fedwarden_common.locks import hold_lock
from fedwarden_server.backup.archive import ArchiveIndex, extract_members, open_archive
from fedwarden_server.backup.reconciliation import read_access_state, reconcile_journal
from fedwarden_server.identity.certificate_authority import CertificateAuthority
from fedwarden_server.storage.access_record import merge_into_file, read_record
from fedwarden_server.storage.directory import RunDirectory


@dataclass(frozen=True)
class RestoreResult:
    """The outcome of a restore. `replaced_directory` holds the previous files, if any."""

    index: ArchiveIndex
    replaced_directory: Path | None
    carried_decision_count: int
    warnings: list[str]


def restore_backup(path: Path, directory: RunDirectory) -> RestoreResult:
    """Restores the backup at `path` into `directory`, which need not exist.

    Raises `FedwardenError`, with the run unchanged, if the backup is not intact, belongs to another
    run than the one in `directory`, or `serve` is running.
    """
    root = directory.root
    staged = RunDirectory(root / ".fedwarden-restore")
    with open_archive(path) as (archive, index), ExitStack() as stack:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        stack.enter_context(hold_lock(root / ".restore.lock", f"another restore is using {root}"))
        if directory.state.exists():
            stack.enter_context(directory.lock_state())
        shutil.rmtree(staged.root, ignore_errors=True)
        stack.callback(shutil.rmtree, staged.root, ignore_errors=True)
        staged.root.mkdir(mode=0o700)
        staged.state.mkdir(mode=0o700)
        for subdirectory in (staged.models, staged.updates, staged.incoming):
            subdirectory.mkdir()
        extract_members(archive, index, staged.root)

        replaced = (
            directory if directory.state.exists() else RunDirectory(directory.restore_in_progress)
        )
        _check_same_run(path, staged, replaced)
        with closing(staged.open_journal()) as journal:
            journal.check_integrity()
            access_state = read_access_state(replaced.journal_file)
            decision_count, warnings = reconcile_journal(journal, access_state)
        if replaced.enrolment_file.exists():  # it may name runs that were linked since the backup
            _keep_access_record(replaced, staged, root)
        fsync_path(staged.state)
        replaced_directory = _swap_files(directory, staged)
    if replaced_directory:
        warnings += [
            f"{name} is back as it was in the backup. The later version is in {replaced_directory}."
            for name in index.digests
            if not name.startswith("state/")
            and _has_changed(replaced_directory / name, root / name)
        ]
    return RestoreResult(index, replaced_directory, decision_count, warnings)


def _keep_access_record(replaced: RunDirectory, staged: RunDirectory, root: Path) -> None:
    with suppress(StorageError):  # that may be the reason for the restore
        merge_into_file(staged, read_record(replaced, final_root=root), final_root=root)


def _check_same_run(path: Path, staged: RunDirectory, replaced: RunDirectory) -> None:
    expected_certificate = CertificateAuthority.load(staged.authority_file).certificate
    certificate = expected_certificate
    with suppress(FedwardenError, FileNotFoundError):  # that may be the reason for the restore
        certificate = CertificateAuthority.load(replaced.authority_file).certificate
    run_id = staged.manifest.run_id
    with suppress(FedwardenError, FileNotFoundError):
        run_id = replaced.manifest.run_id
    if (certificate, run_id) != (expected_certificate, staged.manifest.run_id):
        raise RunStateError(
            f"{path} is a backup of another run than the one in {replaced.root.resolve()}. Name "
            "an empty directory with -d."
        )


def _swap_files(directory: RunDirectory, staged: RunDirectory) -> Path | None:
    """Returns the directory that holds the replaced files."""
    replaced = RunDirectory(directory.restore_in_progress)
    if directory.state.exists():
        _publish_replaced_files(directory)  # of a restore that was killed in its last step
        _move_path(directory.state, replaced.state)
    for source in sorted(staged.root.rglob("*")):
        if source.is_file() and not source.is_relative_to(staged.state):
            name = source.relative_to(staged.root)
            if (directory.root / name).exists() and not (replaced.root / name).exists():
                _move_path(directory.root / name, replaced.root / name)
            _move_path(source, directory.root / name)
    _move_path(staged.state, directory.state)
    return _publish_replaced_files(directory)


def _publish_replaced_files(directory: RunDirectory) -> Path | None:
    with suppress(OSError):
        directory.restore_in_progress.rmdir()  # succeeds only if nothing was moved into it
    if not directory.restore_in_progress.exists():
        return None
    prefix = time.strftime("replaced-%Y%m%d-%H%M%S")
    candidates = (directory.root / f"{prefix}-{count}" for count in itertools.count(1))
    target = next(candidate for candidate in candidates if not candidate.exists())
    _move_path(directory.restore_in_progress, target)
    return target


def _move_path(source: Path, target: Path) -> None:
    target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    source.replace(target)
    for parent in {source.parent, target.parent}:
        fsync_path(parent)


def _has_changed(previous: Path, current: Path) -> bool:
    return previous.is_file() and previous.read_bytes() != current.read_bytes()
