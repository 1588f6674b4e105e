"""The access decisions that the runs of one enrolment share, in `state/enrolment.json`.

Every run has a full copy, so any of them can be deleted. Two copies merge by taking the later of
each decision, which gives the same result in any order.
"""

import os
from pathlib import Path
from typing import Self

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from fedwarden_common.errors import StorageError
from fedwarden_common.files import write_private_file
from fedwarden_common.standing import Standing
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.rows import ClientRole, EventRow, InvitationRow

_LOCK_TIMEOUT_SECONDS = 30


class Decision(BaseModel):
    """The state of one identity after `event`."""

    event: EventRow
    role: ClientRole


class KeyDecision(Decision):
    """An enrolment or a revocation."""

    key_id: str | None
    revoked: bool


class TokenDecision(Decision):
    """An invitation, its redemption, or its deletion."""

    invitation: InvitationRow | None


class BanDecision(Decision):
    """A ban or its end. `expires_at` is the Unix time at which an operator's ban ends."""

    standing: Standing
    reason: str
    expires_at: float | None


class AccessRecord(BaseModel):
    """The latest decisions by client name, and the absolute paths of the runs that share them."""

    run_paths: list[Path] = []
    keys: dict[str, KeyDecision] = {}
    tokens: dict[str, TokenDecision] = {}
    bans: dict[str, BanDecision] = {}
    certificate_expiries: dict[str, float] = {}

    def merge(self, other: AccessRecord) -> AccessRecord:
        """Returns the later of each decision. At equal times, this record's is kept."""
        expiries = [*self.certificate_expiries.items(), *other.certificate_expiries.items()]
        return AccessRecord(
            run_paths=sorted({*self.run_paths, *other.run_paths}),
            keys=_merge_decisions(self.keys, other.keys),
            tokens=_merge_decisions(self.tokens, other.tokens),
            bans=_merge_decisions(self.bans, other.bans),
            certificate_expiries=dict(sorted(expiries)),
        )


class _RecordFile(BaseModel):
    root: Path  # of the run, when it was written
    record: AccessRecord

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(path.read_bytes())
        except ValidationError:
            raise StorageError(
                f"{path} is corrupted. Replace it with that of another run of the same clients."
            ) from None


def _merge_decisions[D: Decision](first: dict[str, D], second: dict[str, D]) -> dict[str, D]:
    return first | {
        name: decision
        for name, decision in second.items()
        if name not in first or decision.event.time > first[name].event.time
    }


def read_record(directory: RunDirectory, *, final_root: Path | None = None) -> AccessRecord:
    """Returns the record of `directory`, or an empty one. Raises `StorageError` if corrupted.

    `final_root` is the run's own path, if `directory` is a staged or replaced copy of it.
    """
    if not directory.enrolment_file.exists():
        return AccessRecord()
    file, root = _RecordFile.read(directory.enrolment_file), final_root or directory.root
    # The runs may have been moved together.
    moved = [(root / os.path.relpath(path, file.root)).resolve() for path in file.record.run_paths]
    return file.record.merge(AccessRecord(run_paths=[path for path in moved if path.is_dir()]))


def merge_into_file(
    directory: RunDirectory, record: AccessRecord, *, final_root: Path | None = None
) -> None:
    """Durably merges `record` into that of `directory`. Raises `StorageError` or `OSError`.

    `final_root` is as for `read_record`.
    """
    path, root = directory.enrolment_file, (final_root or directory.root).resolve()
    with FileLock(directory.state / ".enrolment.lock", timeout=_LOCK_TIMEOUT_SECONDS):
        merged = _RecordFile(
            root=root, record=read_record(directory, final_root=root).merge(record)
        )
        if not path.exists() or merged != _RecordFile.read(path):
            write_private_file(path, merged.model_dump_json().encode())
