"""Binds the HTTP port, and starts the HTTP server's thread at the first connection.

Until then the port costs neither the import of Starlette and uvicorn nor a thread.
"""

import asyncio
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from fedwarden_common.addresses import format_endpoint
from fedwarden_common.errors import ConfigurationError
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.web.scrapes import ScrapeTracker

MAX_CONNECTIONS = 32
IDLE_TIMEOUT_SECONDS = 10
SHUTDOWN_TIMEOUT_SECONDS = 5  # for the open pages to receive the final state


@contextmanager
def serve_http(
    directory: RunDirectory,
    idle_timeout: float = IDLE_TIMEOUT_SECONDS,
    scrapes: ScrapeTracker | None = None,
) -> Iterator[str]:
    """Serves the dashboard and the metrics of `directory`, and yields the dashboard's URL.

    Must be entered on a running event loop, which handles no request. A connection is closed if it
    sends no complete request, or does not read the response, within `idle_timeout` seconds.
    Requests from Prometheus are recorded in `scrapes`.
    Raises `ConfigurationError` if the port cannot be bound.
    """
    host, port = directory.settings.web.listen, directory.settings.network.port + 2
    loop, stop_event = asyncio.get_running_loop(), threading.Event()

    def run_server() -> None:
        from fedwarden_server.web.app import create_app
        from fedwarden_server.web.asgi_server import run_asgi_server

        app = create_app(directory, stop_event, scrapes or ScrapeTracker())
        run_asgi_server(
            app, listener, stop_event, MAX_CONNECTIONS, idle_timeout, SHUTDOWN_TIMEOUT_SECONDS
        )

    def start_thread() -> None:
        loop.remove_reader(descriptor)
        thread.start()

    thread = threading.Thread(target=run_server, name="http", daemon=True)
    with _bind_socket(host, port) as listener:
        descriptor = listener.fileno()
        loop.add_reader(descriptor, start_thread)
        try:
            url_host = "localhost" if host in ("0.0.0.0", "::") else host
            yield f"http://{format_endpoint(url_host, port)}/"
        finally:
            stop_event.set()
            if thread.ident is None:
                loop.remove_reader(descriptor)
            else:
                thread.join(SHUTDOWN_TIMEOUT_SECONDS + 1)


def _bind_socket(host: str, port: int) -> socket.socket:
    is_ipv6 = ":" in host
    try:
        return socket.create_server(
            (host, port),
            family=socket.AF_INET6 if is_ipv6 else socket.AF_INET,
            backlog=MAX_CONNECTIONS,
            dualstack_ipv6=is_ipv6 and socket.has_dualstack_ipv6(),
        )
    except OSError as error:
        raise ConfigurationError(
            f"cannot listen on {format_endpoint(host, port)} for the dashboard: {error.strerror}. "
            "Stop the process that uses that port, or change network.port or web.listen in "
            "fedwarden.toml."
        ) from None
