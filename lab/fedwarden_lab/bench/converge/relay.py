"""A TCP relay on loopback that emulates slow links."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from threading import Thread

HOST = "127.0.0.1"
_CHUNK_BYTES = 1 << 15
_BURST_SECONDS = 0.002  # the credit of an idle link, which makes up for a late timer


class _RateLimiter:
    """One direction of a link."""

    def __init__(self, bits_per_second: float) -> None:
        self._bytes_per_second, self._busy_until = bits_per_second / 8, 0.0

    async def forward(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        get_time = asyncio.get_running_loop().time
        try:
            with suppress(ConnectionError):
                while chunk := await reader.read(_CHUNK_BYTES):
                    start = max(self._busy_until, get_time() - _BURST_SECONDS)
                    self._busy_until = start + len(chunk) / self._bytes_per_second
                    await asyncio.sleep(self._busy_until - get_time())
                    writer.write(chunk)
                    await writer.drain()
        finally:
            writer.close()


async def _relay_connection(
    port: int,
    upload: _RateLimiter,
    download: _RateLimiter,
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
) -> None:
    try:
        with suppress(ConnectionError):
            server_reader, server_writer = await asyncio.open_connection(HOST, port)
            await asyncio.gather(
                upload.forward(reader, server_writer), download.forward(server_reader, writer)
            )
    finally:
        writer.close()


@contextmanager
def open_links(port: int, link_count: int, bits_per_second: float | None) -> Iterator[list[int]]:
    """Yield `link_count` ports that lead to `port`, each at `bits_per_second` in each direction.

    The connections to one port share its rate. With None, every one is `port` itself.
    """
    if bits_per_second is None:
        yield [port] * link_count
        return
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        servers = []
        for _ in range(link_count):
            limiters = _RateLimiter(bits_per_second), _RateLimiter(bits_per_second)
            relay = partial(_relay_connection, port, *limiters)
            servers.append(runner.run(asyncio.start_server(relay, HOST, 0)))
        loop = runner.get_loop()
        (thread := Thread(target=loop.run_forever)).start()
        try:
            yield [server.sockets[0].getsockname()[1] for server in servers]
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            for server in servers:
                server.close()
