"""Writes a consistent backup, whether or not `serve` is running.

A file exists before the journal names it, and is pruned only after a commit has released it. So
while the journal's write lock is held, every file that the last commit needs is present. The lock
is held just long enough to open those files and begin a read transaction. Copying comes after
that: an open file stays readable when it is pruned.

The journal is read as a file and not through `Journal`, so that a backup never migrates it.
"""

import hashlib
import time
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from io import FileIO
from pathlib import Path

from xxhash import xxh3_128

from fedwarden_common.errors import ConfigurationError, FedwardenError, StorageError
from fedwarden_common.files import fsync_path, replace_atomically
from fedwarden_server.backup.archive import INDEX_NAME, ArchiveIndex, add_member, open_archive
from fedwarden_server.identity.certificate_authority import CertificateAuthority
from fedwarden_server.storage.database import JournalError
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.journal_file import FileReferences, copy_journal, read_file_references

LOCK_TIMEOUT_SECONDS = 30
# Under state/: what `serve` recreates, temporary files, and the journal, which SQLite copies.
_EXCLUDED_PATTERNS = (
    "incoming/**",
    "journal.sqlite*",
    "serve.lock",
    "live.json",
    "compact.safetensors",
    "models/draft",
    "**/.*",
    "**/.*/**",
)


def create_backup(directory: RunDirectory, path: Path) -> tuple[ArchiveIndex, list[str]]:
    """Replaces `path` in one step with a backup of `directory` that only its owner can read.

    Returns the backup's index, and a warning for each file that it leaves out. Raises
    `FedwardenError`, with `path` unchanged, if the run could not resume from the result.
    """
    code_paths, warnings = _find_model_code(directory)
    CertificateAuthority.load(directory.authority_file)
    _check_destination(directory, path)
    with replace_atomically(path) as temporary_path, ExitStack() as stack:
        journal_copy, created_at = temporary_path.with_name("journal"), time.time()
        try:
            files = _take_snapshot(directory, code_paths, journal_copy, stack)
            references = read_file_references(journal_copy)
        except JournalError as error:
            raise StorageError(
                f"cannot copy {directory.journal_file}: {error}. No backup was written."
            ) from None
        expected_digests, required_paths = _list_expected_files(directory, references, files)
        warnings += _drop_corrupted_files(files, expected_digests, required_paths)
        files[directory.journal_file] = stack.enter_context(journal_copy.open("rb", buffering=0))
        index = ArchiveIndex(created_at=created_at, round=references.latest_round, digests={})
        temporary_path.touch(mode=0o600)
        with zipfile.ZipFile(temporary_path, "w") as archive:
            for source_path, file in files.items():
                name = source_path.relative_to(directory.root).as_posix()
                index.digests[name] = add_member(archive, name, file)
            archive.writestr(INDEX_NAME, index.model_dump_json())
    fsync_path(path.parent)
    return index, warnings


def _check_destination(directory: RunDirectory, path: Path) -> None:
    if path.resolve().is_relative_to(directory.state.resolve()):
        raise ConfigurationError(
            f"{path} is inside the state that it would copy. Name another path."
        )
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    with suppress(FedwardenError):
        if path.is_file():
            with open_archive(path):
                return
    raise ConfigurationError(f"{path} exists and is not a backup. Name another file, or delete it.")


def _find_model_code(directory: RunDirectory) -> tuple[list[Path], list[str]]:
    """Returns the user's code files and their sibling modules, and warnings for missing ones."""
    paths, warnings = set[Path](), []
    for spec in (*directory.settings.run.function_specs, *directory.settings.plugin_specs):
        relative_path = Path(spec.file)
        path = directory.root / relative_path
        if relative_path.is_absolute() or ".." in relative_path.parts or not path.is_file():
            warnings.append(
                f"the backup lacks {path}, which is not in the run directory. Keep a copy."
            )
        else:
            paths |= {path, *path.parent.glob("*.py")}
    return sorted(paths), warnings


def _take_snapshot(
    directory: RunDirectory, code_paths: list[Path], journal_copy: Path, stack: ExitStack
) -> dict[Path, FileIO]:
    """Copies the journal, and returns the files of that same commit, open until `stack` closes."""

    files: dict[Path, FileIO] = {}
    with copy_journal(directory.journal_file, journal_copy, LOCK_TIMEOUT_SECONDS):
        for path in (directory.settings_file, *code_paths, *_list_state_files(directory)):
            with suppress(FileNotFoundError):  # pruned just now, after an earlier commit
                files[path] = stack.enter_context(path.open("rb", buffering=0))
    return files


def _list_state_files(directory: RunDirectory) -> Iterator[Path]:
    for parent, _, names in directory.state.walk(follow_symlinks=True):
        for path in (parent / name for name in sorted(names)):
            if not any(map(path.relative_to(directory.state).full_match, _EXCLUDED_PATTERNS)):
                yield path


def _list_expected_files(
    directory: RunDirectory, references: FileReferences, files: dict[Path, FileIO]
) -> tuple[dict[Path, str], set[Path]]:
    """Returns the digest that each file should have, and the files that a resume needs."""
    manifest = directory.manifest
    digests = {path: path.stem for path in files if path.parent == directory.models}
    models = references.required_models
    required = {
        directory.get_model_path(digest): digest for digest in (*models, manifest.frozen) if digest
    }
    if manifest.validation:
        required[directory.validation_file] = manifest.validation
    for round_number, client, digest, is_unverified in references.updates:
        (required if is_unverified else digests)[
            directory.get_update_path(round_number, client)
        ] = digest
    return digests | required, set(required)


def _drop_corrupted_files(
    files: dict[Path, FileIO], expected_digests: dict[Path, str], required_paths: set[Path]
) -> list[str]:
    """Removes from `files` those that only older rounds use, and returns a warning for each."""
    warnings = []
    for path, expected_digest in expected_digests.items():
        if file := files.get(path):
            digest = hashlib.file_digest(file, xxh3_128).hexdigest()
            file.seek(0)
            if digest == expected_digest:
                continue
        if path in required_paths:
            raise StorageError(
                f"{path} is corrupted or missing, so no backup was written. Restore an earlier one "
                "with `fedwarden restore FILE`, or go back with `fedwarden rollback ROUND`."
            )
        files.pop(path, None)
        warnings.append(f"the backup lacks {path}, which is corrupted or missing.")
    return warnings
