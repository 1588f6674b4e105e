"""A lower bound: a minimal mutual-TLS `grpc.aio` server that streams the same bytes and sums
them."""

import asyncio
import multiprocessing
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import grpc
import numpy as np

from fedwarden_common.files import CHUNK_BYTES


class SumService:
    """Streams a vector of `size` floats to `client_count` clients, and sums their uploads."""

    def __init__(self, size: int, client_count: int) -> None:
        self._total = np.zeros(size, np.float32)
        self._barrier = asyncio.Barrier(client_count)
        self._chunks = self._split_into_chunks()

    def _split_into_chunks(self) -> list[bytes]:
        step = CHUNK_BYTES // 4
        return [self._total[i : i + step].tobytes() for i in range(0, len(self._total), step)]

    async def download(self, request: bytes, context: Any) -> AsyncIterator[bytes]:
        """Wait for every client, then stream the current sum."""
        if await self._barrier.wait() == 0:
            self._chunks = self._split_into_chunks()
            print('{"event": "round.opened"}', flush=True)
        for chunk in self._chunks:
            yield chunk

    async def upload(self, chunks: AsyncIterator[bytes], context: Any) -> bytes:
        """Add `chunks` to the sum."""
        start = 0
        async for chunk in chunks:
            values = np.frombuffer(chunk, np.float32)
            self._total[start : start + len(values)] += values
            start += len(values)
        return b""


async def serve(work_directory: Path, address: str, client_count: int) -> None:
    """Serve `client_count` clients at `address`, with the model and keys in `work_directory`."""
    service = SumService(
        sum(t.size for t in np.load(work_directory / "model.npz").values()), client_count
    )
    handlers: dict[str, Any] = {
        "Download": grpc.unary_stream_rpc_method_handler(service.download),
        "Upload": grpc.stream_unary_rpc_method_handler(service.upload),
    }
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Sum", handlers)])
    authority, chain, key = (
        (work_directory / f"{name}.pem").read_bytes() for name in ("ca", "chain", "key")
    )
    server.add_secure_port(address, grpc.ssl_server_credentials([(key, chain)], authority, True))
    await server.start()
    print('{"event": "run.started"}', flush=True)
    await server.wait_for_termination()


def run_client(work_directory: Path, address: str) -> None:
    """Run one client against `address`, with the certificates in `work_directory`."""
    identity = (work_directory / "client.pem").read_bytes()
    credentials = grpc.ssl_channel_credentials(
        (work_directory / "ca.pem").read_bytes(), identity, identity
    )
    channel: Any = grpc.secure_channel(address, credentials, [("grpc.enable_http_proxy", 0)])
    while True:
        chunks: list[bytes] = list(channel.unary_stream("/Sum/Download")(b""))
        parts = ((np.frombuffer(chunk, np.float32) * 0 + 1e-4).tobytes() for chunk in chunks)
        channel.stream_unary("/Sum/Upload")(parts)


def main(role: str, work_directory: Path, address: str, client_count: int) -> None:
    """Run the server if `role` is "serve"; otherwise fork `client_count` clients."""
    if role == "serve":
        asyncio.run(serve(work_directory, address, client_count))
        return
    for _ in range(client_count):
        multiprocessing.get_context("fork").Process(
            target=run_client, args=(work_directory, address)
        ).start()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3], int(sys.argv[4]))
