"""Port allocation for a temporary coordinator on loopback."""

import secrets
import socket


def find_free_ports() -> int:
    """Return the first of three consecutive free ports below the ephemeral range."""
    while True:
        port = 10_000 + 3 * secrets.randbelow(7000)
        try:
            for offset in range(3):
                socket.create_server(("127.0.0.1", port + offset)).close()
        except OSError:
            continue
        return port
