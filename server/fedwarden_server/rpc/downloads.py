"""Serves the models that clients may download, in full precision or quantized."""

import asyncio
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from grpc import StatusCode

from fedwarden_common.files import CHUNK_BYTES, compute_file_digest, read_chunks
from fedwarden_common.framing import encode_frame
from fedwarden_common.quantization import quantize_weights
from fedwarden_proto.v1 import federation_pb2 as pb
from fedwarden_server.rpc.calls import CallError
from fedwarden_server.rpc.shield import run_shielded
from fedwarden_server.runtime.state_executor import StateExecutor
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.tensor_store import TensorStore

MAX_CACHED_CHUNKS = 64  # all clients request the same bytes at about the same time
_NOT_SERVED_MESSAGE = "no model with that digest is available for download"
_encode_chunk = partial(encode_frame, pb.Chunk)


class DownloadHandler:
    """Reads the model files that the snapshot of `executor` lists as downloadable."""

    def __init__(
        self, directory: RunDirectory, executor: StateExecutor, tensor_store: TensorStore
    ) -> None:
        self._directory, self._executor, self._tensor_store = directory, executor, tensor_store
        self._cached_digest, self._cache = "", dict[int, bytes]()
        self._quantized_path = directory.state / "compact.safetensors"
        self._source_digest, self._quantized_file = "", pb.ModelFile()
        self._quantization_lock = asyncio.Lock()

    def find_model_file(self, digest: str | None) -> pb.ModelFile | None:
        """Returns the description of the model `digest`, or None if it is not downloadable."""
        size = self._executor.snapshot.model_sizes.get(digest or "")
        return pb.ModelFile(digest=digest, size=size) if digest and size else None

    async def get_quantized_file(self, digest: str) -> pb.ModelFile:
        """Returns the description of the quantized copy of `digest`, created on first request.

        Raises `CallError` unless `digest` is the base model of the open round.
        """
        if digest != self._executor.snapshot.round.base or not self.find_model_file(digest):
            raise CallError(StatusCode.NOT_FOUND, _NOT_SERVED_MESSAGE)
        return await run_shielded(self._quantize_once(digest))

    def iter_chunks(self, digest: str, offset: int, *, is_retry: bool) -> Iterator[bytes]:
        """Yields serialized `Chunk`s of `digest` from `offset`, or raises `CallError`.

        With `is_retry` the chunks are small, and bypass the cache, which may be corrupted.
        """
        path, size = self._get_path_and_size(digest)
        if digest != self._cached_digest or is_retry:
            self._cached_digest, self._cache = digest, {}
        if is_retry or offset:
            yield from map(_encode_chunk, read_chunks(path, min(offset, size), is_retry=is_retry))
            return
        cache = self._cache
        with path.open("rb", buffering=0) as file:
            for start in range(0, size, CHUNK_BYTES):
                if (chunk := cache.get(start)) is None:
                    file.seek(start)
                    chunk = _encode_chunk(file.read(CHUNK_BYTES))
                    if len(cache) < MAX_CACHED_CHUNKS and cache is self._cache:
                        cache[start] = chunk
                yield chunk

    def _get_path_and_size(self, digest: str) -> tuple[Path, int]:
        if model := self.find_model_file(digest):
            return self._directory.get_model_path(digest), model.size
        if digest == self._quantized_file.digest and self.find_model_file(self._source_digest):
            return self._quantized_path, self._quantized_file.size
        raise CallError(StatusCode.NOT_FOUND, _NOT_SERVED_MESSAGE)

    async def _quantize_once(self, digest: str) -> pb.ModelFile:
        async with self._quantization_lock:
            if digest != self._source_digest:
                self._source_digest = ""
                self._quantized_file = await asyncio.to_thread(self._write_quantized_file, digest)
                self._source_digest = digest
            return self._quantized_file

    def _write_quantized_file(self, digest: str) -> pb.ModelFile:
        path = self._quantized_path
        path.unlink(missing_ok=True)  # a download in progress keeps reading the unlinked file
        model = self._tensor_store.open_model(digest)
        quantize_weights(self._directory.manifest.layout, model, path)
        return pb.ModelFile(digest=compute_file_digest(path), size=path.stat().st_size)
