"""A TCP proxy on loopback that delays, throttles, resets or blackholes each connection."""

import json
import socket
import struct
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from math import inf


@dataclass
class LinkConditions:
    """The faults of one connection."""

    delay: float = 0  # seconds before each chunk is forwarded
    rate: float = inf  # bytes per second
    byte_limit: float = inf  # of both directions together, after which it is reset
    blackhole: bool = False  # at the limit, drop all further data instead of resetting


class TcpProxy:
    """Forwards to `port`, with `create_conditions()` for each new connection."""

    def __init__(self, port, create_conditions):
        self._target, self._create_conditions = ("127.0.0.1", port), create_conditions
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets, self.port = [self._listener], self._listener.getsockname()[1]
        self.reset_count = self.blackhole_count = 0
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def redirect_client(self, client_directory):
        """Points the client in `client_directory` at this proxy, and returns that directory."""
        file = client_directory / "coordinator.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"port": self.port}))
        return client_directory

    def close(self):
        _reset_sockets(*self._sockets)

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client_socket, _ = self._listener.accept()
                try:
                    server_socket = socket.create_connection(self._target)
                except OSError:
                    client_socket.close()
                    continue
                self._sockets += [client_socket, server_socket]
                conditions = self._create_conditions()
                for direction in (
                    (client_socket, server_socket, conditions),
                    (server_socket, client_socket, conditions),
                ):
                    direction[1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._forward_data, args=direction, daemon=True).start()

    def _forward_data(self, source, sink, conditions):
        with suppress(OSError):
            while data := source.recv(1 << 15):
                if conditions.byte_limit <= 0:
                    continue
                time.sleep(conditions.delay + len(data) / conditions.rate)
                data = data[: int(max(0, min(len(data), conditions.byte_limit)))]
                conditions.byte_limit -= len(data)
                sink.sendall(data)
                if data and conditions.byte_limit <= 0:
                    if conditions.blackhole:
                        self.blackhole_count += 1
                    else:
                        self.reset_count += 1
                        break
        if not (
            conditions.blackhole and conditions.byte_limit <= 0
        ):  # a blackhole drops the FIN too
            _reset_sockets(source, sink)


def _reset_sockets(*sockets):
    for connection in sockets:
        with suppress(OSError):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            connection.shutdown(socket.SHUT_RDWR)  # wakes the reader thread
        connection.close()
