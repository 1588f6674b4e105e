"""Runs uvicorn with a limit on connections and on idle time.

Uvicorn's own limits apply only once a request has arrived, so connections that send nothing could
otherwise use up the file descriptors that clients need.
"""

import asyncio
import socket
import threading
from typing import override

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol


def run_asgi_server(
    app: ASGIApp,
    listener: socket.socket,
    stop_event: threading.Event,
    max_connections: int,
    idle_timeout: float,
    shutdown_timeout: int,
) -> None:
    """Serves `app` on `listener`, on a new event loop in this thread, until `stop_event` is set.

    A connection is closed at once if `max_connections` are open, and otherwise after
    `idle_timeout` seconds without a request in progress. At the stop, the responses in progress
    have `shutdown_timeout` seconds to complete.
    """

    class LimitedProtocol(H11Protocol):
        @override
        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._idle_timer = self.loop.call_later(idle_timeout, self._abort_if_idle)
            if len(self.connections) > max_connections:
                transport.abort()

        @override
        def on_response_complete(self) -> None:
            self._idle_timer.cancel()
            self._idle_timer = self.loop.call_later(idle_timeout, self._abort_if_idle)
            super().on_response_complete()

        @override
        def connection_lost(self, exc: Exception | None) -> None:
            self._idle_timer.cancel()
            super().connection_lost(exc)

        def _abort_if_idle(self) -> None:
            if not self.cycle or self.cycle.response_complete:
                self.transport.abort()

    class StoppableServer(uvicorn.Server):
        @override
        async def on_tick(self, counter: int) -> bool:
            return await super().on_tick(counter) or stop_event.is_set()

    config = uvicorn.Config(
        app,
        http=LimitedProtocol,
        loop="asyncio",
        ws="none",
        lifespan="off",
        backlog=max_connections,
        timeout_graceful_shutdown=shutdown_timeout,
        proxy_headers=False,  # access control needs the real source address
        server_header=False,
        headers=[("Connection", "close")],  # an idle keep-alive would count toward the limit
        log_config=None,
        log_level="critical",  # the app logs its own failures, in the coordinator's log format
        access_log=False,
    )
    StoppableServer(config).run([listener])
