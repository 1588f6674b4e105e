"""Spools a resumable upload to disk, validates it, and commits it to its round."""

import asyncio
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from google.protobuf.message import DecodeError
from grpc import StatusCode
from xxhash import xxh3_128

from fedwarden_common.channel import MIN_BYTES_PER_SECOND
from fedwarden_common.files import compute_file_digest, fsync_path
from fedwarden_common.framing import decode_frame
from fedwarden_common.standing import Standing
from fedwarden_proto.v1 import federation_pb2 as pb
from fedwarden_server.engine.admission import (
    Admission,
    ReceivedUpload,
    Upload,
    UploadAdmission,
    ValidatedUpdate,
)
from fedwarden_server.engine.update_validation import (
    MAX_EXTRA_HEADER_BYTES,
    RejectionCode,
    UpdateRejectedError,
)
from fedwarden_server.rpc.calls import CallContext, CallError
from fedwarden_server.rpc.shield import run_shielded
from fedwarden_server.rpc.site_reports import filter_metrics
from fedwarden_server.rpc.upload_commits import UploadCommitter
from fedwarden_server.runtime.limits import CoordinatorLimits
from fedwarden_server.runtime.state_executor import StateExecutor
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.rows import ParticipationRow, ParticipationStatus
from fedwarden_server.storage.tables.rounds import RoundTable
from fedwarden_server.storage.upload_spool import UploadSpool

# These bound the number of parts, because tiny parts could monopolize the event loop.
MIN_MEAN_PART_BYTES, MAX_EXTRA_PARTS = 4096, 64
MAX_TRAIN_SECONDS = 1e7  # a larger reported training time is not recorded


class UploadHandler:
    """Receives the clients' responses. `admission` and `rounds` are used only on `executor`."""

    def __init__(
        self,
        directory: RunDirectory,
        executor: StateExecutor,
        admission: UploadAdmission,
        rounds: RoundTable,
        spool: UploadSpool,
        limits: CoordinatorLimits,
    ) -> None:
        self._directory, self._executor, self._limits = directory, executor, limits
        self._admission, self._rounds, self._spool = admission, rounds, spool
        self._committer = UploadCommitter(executor, admission)
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._latest_call_ids: dict[str, int] = {}  # only a client's latest call may keep reading
        self._read_timeouts: dict[str, asyncio.Timeout] = {}

    def count_received_bytes(self, client: str, file: pb.ModelFile) -> int:
        """Returns how many bytes of `file` are spooled for `client`."""
        return self._spool.count_bytes(self._get_spool_path(client, file))

    async def skip_round(self, client: str, round_number: int) -> ParticipationRow | None:
        """Commits that `client` skips a round. Returns None if that round did not select it."""
        return await self._executor.write_row(
            lambda: self._admission.skip_round(round_number, client)
        )

    async def receive_upload(self, client: str, context: CallContext) -> ParticipationRow:
        """Reads an upload of `client` from `context`, and returns its committed participation.

        Raises `UpdateRejectedError` if the upload does not count as the client's response, and
        `CallError` if the stream is malformed or too slow.
        """
        self._latest_call_ids[client] = id(context)
        if (timeout := self._read_timeouts.get(client)) and not timeout.expired():
            timeout.reschedule(0)  # the connection of the previous upload is probably dead
        # A cancellation by the peer must not interrupt a commit.
        return await run_shielded(self._process_upload(client, context))

    def _get_spool_path(self, client: str, file: pb.ModelFile) -> Path:
        if not re.fullmatch("[0-9a-f]{32}", file.digest):
            raise CallError(StatusCode.INVALID_ARGUMENT, "a digest is 32 lower-case hex digits")
        return self._directory.incoming / client / file.digest

    async def _process_upload(self, client: str, context: CallContext) -> ParticipationRow:
        async with self._locks[client]:
            started_at = time.monotonic()
            deadline = started_at + self._limits.upload_header_timeout_seconds
            first_part = await self._read_part(client, context, deadline)
            with _translate_decode_error():
                header = pb.UploadPart.FromString(first_part).header
            path = self._get_spool_path(client, header.file)
            upload = Upload(
                client,
                header.round,
                header.file.digest,
                header.samples,
                header.train_seconds if 0 <= header.train_seconds < MAX_TRAIN_SECONDS else None,
                compact=header.compact,
                metrics=filter_metrics(header.metrics) or None,
            )
            admission = self._admit_from_snapshot(header, client) or await self._executor.read(
                lambda: self._admit_upload(upload, header)
            )
            if admission.participation.outcome is not ParticipationStatus.ASKED:
                return admission.participation

            result: ValidatedUpdate | UpdateRejectedError
            max_size = 2 * admission.base.stat().st_size + MAX_EXTRA_HEADER_BYTES
            if header.file.size > max_size:
                result = UpdateRejectedError(
                    RejectionCode.TOO_LARGE,
                    f"the update has {header.file.size} bytes, and the limit is {max_size}: "
                    "check its shapes and types",
                )
            else:
                digest = await self._spool_parts(client, header, path, context)
                upload = replace(upload, transfer_seconds=time.monotonic() - started_at)
                result = await asyncio.to_thread(
                    self._validate_file, admission, upload, path, digest
                )
            return await self._committer.commit_upload(ReceivedUpload(upload, path, result))

    def _admit_from_snapshot(self, header: pb.UploadHeader, client: str) -> Admission | None:
        """Admits an awaited response to the open round without the journal. The commit rechecks."""
        snapshot = self._executor.snapshot
        participation, round_ = snapshot.participations.get(client), snapshot.round
        if (
            participation
            and participation.outcome is ParticipationStatus.ASKED
            and header.round == round_.number
            and header.base_digest in ("", round_.base)
            and snapshot.clients[client].standing is not Standing.DISCONNECTED
        ):
            return Admission(participation, self._directory.get_model_path(round_.base))
        return None

    def _admit_upload(self, upload: Upload, header: pb.UploadHeader) -> Admission:
        """Also rejects an update that was trained in a round that a restore has undone."""
        round_ = self._rounds.find(upload.round)
        if round_ is None and not header.base_digest:
            raise UpdateRejectedError(
                RejectionCode.NOT_ASKED,
                f"round {upload.round} has not opened. If the run was restored from a backup, "
                "restart this client: its version of Fedwarden never repeats a round number",
            )
        if round_ and header.base_digest not in ("", round_.base):
            raise UpdateRejectedError(
                RejectionCode.NOT_ASKED,
                f"round {upload.round} starts from another model since the run was restored",
            )
        return self._admission.admit_upload(upload)

    async def _read_part(self, client: str, context: CallContext, deadline: float) -> bytes:
        """Returns the next serialized part, or no bytes at the end of the stream."""
        try:
            if self._latest_call_ids[client] != id(context):
                raise TimeoutError
            async with asyncio.timeout(deadline - time.monotonic()) as self._read_timeouts[client]:
                part = await context.read()
        except TimeoutError:
            message = f"the upload was replaced, or fell below {MIN_BYTES_PER_SECOND} bytes/s"
            raise CallError(StatusCode.DEADLINE_EXCEEDED, message) from None
        finally:
            self._read_timeouts.pop(client, None)
        return part if isinstance(part, bytes) else b""

    async def _spool_parts(
        self, client: str, header: pb.UploadHeader, path: Path, context: CallContext
    ) -> str | None:
        """Returns the digest of the file, or None if the upload resumed after its first byte."""
        size, offset = header.file.size, header.offset
        hasher = xxh3_128()
        if offset and offset > (spooled_bytes := self.count_received_bytes(client, header.file)):
            message = f"offset {offset} exceeds the {spooled_bytes} bytes received so far"
            raise UpdateRejectedError(RejectionCode.INCOMPLETE, message)
        with self._spool.open_file(path, offset) as file:
            deadline = time.monotonic() + self._limits.transfer_timeout_seconds
            for _ in range(MAX_EXTRA_PARTS + size // MIN_MEAN_PART_BYTES):
                if offset == size or not (part := await self._read_part(client, context, deadline)):
                    break
                with _translate_decode_error():
                    data = decode_frame(pb.UploadPart, part)
                if not data or offset + len(data) > size:
                    file.seek(0)
                    file.truncate()
                    message = f"a part is empty, or exceeds the declared size of {size} bytes"
                    raise UpdateRejectedError(RejectionCode.CORRUPTED, message)
                hasher.update(data)
                offset += file.write(data)
                deadline += len(data) / MIN_BYTES_PER_SECOND
        # gRPC reports a lost connection as the end of the stream.
        if offset < size:
            message = f"the upload ended at {offset} of {size} bytes"
            raise UpdateRejectedError(RejectionCode.INCOMPLETE, message)
        return None if header.offset else hasher.hexdigest()

    def _validate_file(
        self, admission: Admission, upload: Upload, path: Path, digest: str | None
    ) -> ValidatedUpdate | UpdateRejectedError:
        if (digest or compute_file_digest(path)) != upload.digest:
            path.unlink()
            message = "the bytes do not match the declared digest"
            raise UpdateRejectedError(RejectionCode.CORRUPTED, message)
        result = admission.validate_update(upload, path, self._directory.manifest.layout)
        if isinstance(result, ValidatedUpdate):
            fsync_path(result.path)  # on this thread it delays no other client
        return result


@contextmanager
def _translate_decode_error() -> Iterator[None]:
    try:
        yield
    except DecodeError:
        raise CallError(StatusCode.INVALID_ARGUMENT, "a message is not an UploadPart") from None
