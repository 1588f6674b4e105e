"""Transfers models through files, which bounds memory use and makes a transfer resumable."""

import itertools
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import grpc
from pydantic import BaseModel, ValidationError

from fedwarden_client.connection import Connection, RetryableError
from fedwarden_common.channel import RPC_TIMEOUT_SECONDS, compute_transfer_timeout
from fedwarden_common.files import compute_file_digest, read_chunks
from fedwarden_common.framing import decode_frame, encode_frame
from fedwarden_proto.v1 import federation_pb2 as pb
from fedwarden_proto.v1.federation_pb2_grpc import FederationStub

_MODEL_UNAVAILABLE_CODES = (grpc.StatusCode.NOT_FOUND, grpc.StatusCode.PERMISSION_DENIED)


@dataclass(frozen=True)
class Receipt:
    """The coordinator's response to an update. `detail` explains a rejection."""

    round: int  # the round that it counts for
    refusal: str | None = None  # such as "late" or "not_finite"
    detail: str = ""

    @property
    def accepted(self) -> bool:
        """Whether the update passed validation and was stored."""
        return self.refusal is None


class PendingUpload(BaseModel):
    """The content of `update.json`: an update with no receipt yet. It survives a restart."""

    round: int
    base: str
    digest: str
    samples: int
    train_seconds: float
    compact: bool
    metrics: dict[str, float] = {}
    run_id: str = ""  # two runs may start from the same weights
    is_private: bool = False  # trained within the privacy budget

    def matches(self, assignment: pb.Assignment) -> bool:
        """Returns whether this update is for the round and base model of `assignment`."""
        return (self.round, self.base) == (assignment.round, assignment.model.digest)


class TransferManager:
    """Downloads and uploads model files over `connection`, and stores them in `directory`."""

    def __init__(self, connection: Connection, directory: Path) -> None:
        self._connection, self.directory = connection, directory
        self.update_file = directory / "update.safetensors"
        self._pending_upload_file = directory / "update.json"

    def download(self, model: pb.ModelFile, prefix: str) -> Path | None:
        """Returns the path of the verified `model`, or None if it is no longer available.

        It deletes the earlier download whose file name has the same `prefix`.
        """
        path = self.directory / f"{prefix}-{int(model.digest, 16):032x}.safetensors"
        if not path.exists():  # the final model may be one that this client has trained from
            with suppress(FileNotFoundError):
                shutil.copyfile(path.with_name(path.name.replace(prefix, "model", 1)), path)
        for previous_path in self.directory.glob(f"{prefix}-*"):
            if previous_path != path:
                previous_path.unlink()

        def download_file(stub: FederationStub) -> Path | None:
            with path.open("ab") as file:
                if file.tell() < model.size:
                    request = pb.DownloadRequest(digest=model.digest, offset=file.tell())
                    try:
                        for chunk in stub.Download(
                            request, timeout=compute_transfer_timeout(model.size)
                        ):
                            file.write(decode_frame(pb.Chunk, cast(bytes, chunk)))
                    except grpc.RpcError as error:
                        if error.code() in _MODEL_UNAVAILABLE_CODES:
                            return None
                        raise
            if compute_file_digest(path) != model.digest:
                path.unlink()
                raise RetryableError("the model does not match its digest, and may be corrupted")
            return path

        return self._connection.call_with_retry(download_file)

    def download_compact(self, model: pb.ModelFile) -> Path | None:
        """Like `download`, for the quantized encoding of `model`."""

        def request_file(stub: FederationStub) -> pb.ModelFile | None:
            try:
                return stub.Compact(model, timeout=compute_transfer_timeout(0))
            except grpc.RpcError as error:
                if error.code() in _MODEL_UNAVAILABLE_CODES:
                    return None
                raise

        quantized = self._connection.call_with_retry(request_file)
        return self.download(quantized, "model") if quantized else None

    def load_pending_upload(self) -> PendingUpload | None:
        """Returns this run's stored upload that has no receipt, if its file is intact."""
        try:
            upload = PendingUpload.model_validate_json(self._pending_upload_file.read_bytes())
            is_intact = compute_file_digest(self.update_file) == upload.digest
            return upload if is_intact and upload.run_id == self._connection.run_id else None
        except FileNotFoundError, ValidationError:
            return None

    def upload(self, upload: PendingUpload, on_response: Callable[[str, int], None]) -> Receipt:
        """Sends `update_file` with the metadata in `upload`, and returns the receipt.

        `on_response` gets the coordinator instance and the round that needs no further response.
        """
        is_resuming = self._pending_upload_file.exists()
        self._pending_upload_file.write_text(upload.model_dump_json())
        file = pb.ModelFile(digest=upload.digest, size=self.update_file.stat().st_size)
        attempts = itertools.count(int(is_resuming))

        def upload_file(stub: FederationStub) -> pb.Receipt:
            is_retry = next(attempts) > 0
            offset = stub.Uploaded(file, timeout=RPC_TIMEOUT_SECONDS).count if is_retry else 0
            reply = stub.Upload(
                self._iter_upload_parts(upload, file, offset, is_retry),
                compute_transfer_timeout(file.size),
            )
            needs_resend = reply.refusal in (pb.REFUSAL_INCOMPLETE, pb.REFUSAL_CORRUPTED)
            if needs_resend and compute_file_digest(self.update_file) == upload.digest:
                raise RetryableError(reply.detail)
            return reply

        reply = self._connection.call_with_retry(upload_file)
        self._pending_upload_file.unlink()
        self.update_file.unlink()
        refusal_names = {number: name for name, number in pb.Refusal.items()}
        refusal = refusal_names.get(reply.refusal, "unknown").removeprefix("REFUSAL_").lower()
        round_number = max(upload.round, reply.answered_round)
        if reply.refusal != pb.REFUSAL_NOT_ASKED:
            on_response(reply.coordinator_instance, round_number)
        return Receipt(round_number, refusal if reply.refusal else None, reply.detail)

    def _iter_upload_parts(
        self, upload: PendingUpload, file: pb.ModelFile, offset: int, is_retry: bool
    ) -> Iterator[Any]:
        header_fields = upload.model_dump(exclude={"base", "digest", "is_private", "run_id"})
        yield pb.UploadPart(
            header=pb.UploadHeader(
                file=file, offset=offset, base_digest=upload.base, **header_fields
            )
        ).SerializeToString()
        for chunk in read_chunks(self.update_file, offset, is_retry=is_retry):
            yield encode_frame(pb.UploadPart, chunk)
