"""Failover among the host names and addresses of one coordinator."""

import threading
from collections.abc import Callable, Container, Iterable

import grpc

from fedwarden_common.addresses import format_endpoint
from fedwarden_common.channel import open_channel
from fedwarden_common.errors import CoordinatorUnreachableError


class HostFailover:
    """Orders the `hosts` at which one coordinator serves `port`. Thread-safe.

    `ca_certificate` is the PEM certificate of the federation's certificate authority.
    """

    def __init__(self, hosts: Iterable[str], port: int, ca_certificate: bytes) -> None:
        self._hosts, self._port, self._ca_certificate = list(hosts), port, ca_certificate
        self._lock = threading.Lock()

    @property
    def current_host(self) -> str:
        """The host to try next."""
        with self._lock:
            return self._hosts[0]

    def open_channel(self, host: str, identity_pem: bytes | None) -> grpc.Channel:
        """Returns a new channel to `host` that authenticates with `identity_pem`, if given."""
        return open_channel(host, self._port, self._ca_certificate, identity_pem)

    def record_failure(self, host: str, error: grpc.RpcError) -> str:
        """Moves `host` to the end of the order. Returns its endpoint and the cause of `error`."""
        # Imported here because the import is slow and only a failed call needs it.
        from fedwarden_common.tls_probe import diagnose_connection_error

        with self._lock:
            self._hosts.sort(key=lambda other: other == host)
        cause = diagnose_connection_error(host, self._port, self._ca_certificate, error)
        return f"{format_endpoint(host, self._port)} ({cause})"

    def call_first_reachable[T](
        self,
        request: Callable[[grpc.Channel], T],
        identity_pem: bytes | None = None,
        failover_codes: Container[grpc.StatusCode] = (grpc.StatusCode.UNAVAILABLE,),
    ) -> T:
        """Calls `request` on a channel to each host in turn, and returns the first result.

        Raises:
            CoordinatorUnreachableError: Every host failed with a status in `failover_codes`.
            grpc.RpcError: A host responded with any other status.
        """
        failures = []
        for host in tuple(self._hosts):
            with self.open_channel(host, identity_pem) as channel:
                try:
                    return request(channel)
                except grpc.RpcError as error:
                    if error.code() not in failover_codes:
                        raise
                    failures.append(self.record_failure(host, error))
        raise CoordinatorUnreachableError(format_unreachable_message(*failures))


def format_unreachable_message(*failures: str) -> str:
    """Returns the message for `failures`, which are results of `HostFailover.record_failure`."""
    return f"cannot reach the coordinator at {' or '.join(failures)}"
