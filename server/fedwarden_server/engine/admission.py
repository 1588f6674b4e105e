"""Decides which uploads a round accepts. Late, early and duplicate ones have a defined result."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fedwarden_common.files import compute_file_digest
from fedwarden_common.layout import Layout
from fedwarden_common.quantization import dequantize_weights, get_quantized_specs
from fedwarden_common.standing import Standing
from fedwarden_common.tensors import TensorFile
from fedwarden_server.engine.update_validation import (
    RejectionCode,
    UpdateRejectedError,
    open_update,
    validate_update,
)
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.journal import Journal
from fedwarden_server.storage.rows import ParticipationRow, ParticipationStatus, RoundPhase
from fedwarden_server.storage.tensor_store import TensorStore


@dataclass(frozen=True)
class Upload:
    """What a client declares about an update."""

    client: str
    round: int
    digest: str
    sample_count: int
    train_seconds: float | None = None
    transfer_seconds: float | None = None
    compact: bool = False
    metrics: dict[str, float] | None = None


@dataclass(frozen=True)
class ValidatedUpdate:
    """A valid update, as full-precision weights in the file at `path`."""

    path: Path
    digest: str
    norm: float


class ReceivedUpload(NamedTuple):
    """An `upload` whose bytes are at `path`. The file of a valid `result` must be synced."""

    upload: Upload
    path: Path
    result: ValidatedUpdate | UpdateRejectedError


@dataclass(frozen=True)
class Admission:
    """Permission to upload one update."""

    participation: ParticipationRow  # the row that the upload fills; final for a duplicate
    base: Path  # the model that the update was trained from

    def validate_update(
        self, upload: Upload, path: Path, layout: Layout
    ) -> ValidatedUpdate | UpdateRejectedError:
        """Checks the file at `path` against `layout`, without journal access, on any thread.

        Returns the rejection if the content is invalid, because that counts as the client's
        response. Raises `UpdateRejectedError` if the base model has been pruned.
        """
        try:
            base, digest = TensorFile(self.base), upload.digest
        except FileNotFoundError:  # the base model was pruned during the transfer
            raise UpdateRejectedError(
                RejectionCode.LATE, f"round {upload.round} has closed"
            ) from None
        try:
            if upload.compact:
                quantized = open_update(path, get_quantized_specs(layout))
                path = path.with_suffix(".whole")
                dequantize_weights(layout, quantized, path, base)
                digest = compute_file_digest(path)
            return ValidatedUpdate(
                path, digest, validate_update(path, upload.sample_count, layout, base)
            )
        except UpdateRejectedError as error:
            return error


class UploadAdmission:
    """Admits uploads to the rounds in `journal`, and stores them in `tensor_store`."""

    def __init__(
        self, directory: RunDirectory, journal: Journal, tensor_store: TensorStore
    ) -> None:
        self._directory, self._journal, self._tensor_store = directory, journal, tensor_store

    def admit_upload(self, upload: Upload) -> Admission:
        """Returns the admission, or raises `UpdateRejectedError` if no round can take `upload`."""
        latest = self._journal.get_latest_round()
        if not 1 <= upload.round <= latest.number:
            raise UpdateRejectedError(
                RejectionCode.NOT_ASKED, f"round {upload.round} has not opened"
            )
        round_ = latest if upload.round == latest.number else self._journal.get_round(upload.round)
        base = self._directory.get_model_path(round_.base)

        previous = self._journal.participations.find_by_training_round(upload.round, upload.client)
        if previous and (previous.sent_digest, previous.samples) == (
            upload.digest,
            upload.sample_count,
        ):
            return Admission(previous, base)
        selection = self._journal.participations.find(upload.round, upload.client)
        standing = self._journal.get_client(upload.client).standing
        if not selection or standing is Standing.DISCONNECTED:
            raise UpdateRejectedError(
                RejectionCode.NOT_ASKED, f"round {upload.round} did not ask this client"
            )
        if previous or selection.outcome not in (
            ParticipationStatus.ASKED,
            ParticipationStatus.MISSED,
        ):
            raise UpdateRejectedError(
                RejectionCode.CONFLICT, f"this client has already answered round {upload.round}"
            )
        if selection.outcome is ParticipationStatus.ASKED:
            return Admission(selection, base)

        # A slow suspect or banned client must be able to regain trust. Its late update counts as
        # its response in the open round, where it is analysed but never aggregated.
        substitute = self._journal.participations.find(latest.number, upload.client)
        is_base_retained = latest.number - upload.round < self._directory.settings.run.model_window
        if (
            standing is not Standing.TRUSTED
            and is_base_retained
            and latest.phase is RoundPhase.OPEN
        ):
            if substitute is None:
                substitute = ParticipationRow(
                    round=latest.number, client=upload.client, drawn=False
                )
            if substitute.outcome is ParticipationStatus.ASKED:
                return Admission(substitute, base)
        raise UpdateRejectedError(RejectionCode.LATE, f"round {upload.round} has closed")

    def commit_uploads(
        self, uploads: Sequence[ReceivedUpload]
    ) -> list[ParticipationRow | UpdateRejectedError]:
        """Stores `uploads`, of different clients, in one transaction, and removes their files.

        Returns the row of each, or the error if it is no longer admissible.
        """
        results: list[ParticipationRow | UpdateRejectedError] = []
        rows, sources = [], []
        for upload, _, validated in uploads:
            try:  # admitted again, because the round may have closed during the transfer
                row = self.admit_upload(upload).participation
            except UpdateRejectedError as error:
                results.append(error)
                continue
            if row.outcome is ParticipationStatus.ASKED:
                rows.append(row := _fill_participation(row, upload, validated))
                if isinstance(validated, ValidatedUpdate):
                    sources.append((validated.path, row))
            results.append(row)
        self._tensor_store.move_updates(sources)
        with self._journal.transaction():
            self._journal.participations.put(*rows)
            for row in filter(lambda row: row.refusal, rows):
                self._journal.record_event(
                    "warning",
                    "update.refused",
                    f"refused the update of {row.client}: {row.detail}",
                    round=row.round,
                    client=row.client,
                    refusal=row.refusal,
                )
        for received in uploads:
            received.path.unlink(missing_ok=True)
        return results

    def skip_round(self, round_number: int, client: str) -> ParticipationRow | None:
        """Records that `client` sends no update. Returns its row, or None if it is not selected."""
        row = self._journal.participations.find(round_number, client)
        if row and row.outcome is ParticipationStatus.ASKED:
            row = row.replace(outcome=ParticipationStatus.SKIPPED)
            self._journal.participations.put(row)
        return row


def _fill_participation(
    row: ParticipationRow, upload: Upload, validated: ValidatedUpdate | UpdateRejectedError
) -> ParticipationRow:
    result: dict[str, object]
    if isinstance(validated, UpdateRejectedError):
        outcome = ParticipationStatus.REFUSED
        result = {"refusal": validated.refusal, "detail": str(validated)}
    else:
        outcome = ParticipationStatus.ACCEPTED
        result = {"digest": validated.digest, "norm": validated.norm}
    return row.replace(
        outcome=outcome,
        trained_on=upload.round,
        sent_digest=upload.digest,
        samples=upload.sample_count,
        train_seconds=upload.train_seconds,
        transfer_seconds=upload.transfer_seconds,
        metrics=upload.metrics,
        **result,
    )
