"""Creates the gRPC servers of the two TLS ports, whose certificate is renewed automatically."""

import resource
import time

import grpc

from fedwarden_common.addresses import format_endpoint, is_loopback
from fedwarden_common.channel import ChannelOptions
from fedwarden_common.errors import ConfigurationError
from fedwarden_common.identity import Identity
from fedwarden_server.identity.certificate_authority import CertificateAuthority
from fedwarden_server.rpc.interceptors import DecodeInterceptor
from fedwarden_server.runtime.limits import CoordinatorLimits
from fedwarden_server.settings.schema import NetworkSettings


def get_bind_address(network: NetworkSettings) -> str:
    """Returns `network.listen`, or else the narrowest address that covers `network.hosts`."""
    if network.listen:
        return network.listen
    if not all(map(is_loopback, network.hosts)):
        return "::"  # gRPC then accepts IPv4 too
    return network.hosts[0] if len(network.hosts) == 1 else "localhost"


def create_grpc_server(
    network: NetworkSettings,
    authority: CertificateAuthority,
    limits: CoordinatorLimits,
    port: int,
    *,
    mutual_tls: bool,
) -> grpc.aio.Server:
    """Returns an unstarted server on `port`. Raises `ConfigurationError` if it cannot bind."""
    server = grpc.aio.server(
        interceptors=[DecodeInterceptor(limits.rejection_delay_seconds)],
        options=_build_options(limits, mutual_tls=mutual_tls),
    )
    certificate = _ServerCertificate(network, authority)
    credentials = grpc.dynamic_ssl_server_credentials(
        certificate.renew(),
        certificate.renew_if_due,  # type: ignore[arg-type]
        require_client_authentication=mutual_tls,
    )
    address = format_endpoint(get_bind_address(network), port)
    try:
        server.add_secure_port(address, credentials)
    except RuntimeError:
        raise ConfigurationError(
            f"cannot listen on {address}. Stop the process that uses that port, or change "
            "network.port or network.listen in fedwarden.toml."
        ) from None
    return server


def _build_options(limits: CoordinatorLimits, *, mutual_tls: bool) -> ChannelOptions:
    # A fraction of the open-file limit, so that sockets leave file descriptors for the storage.
    max_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    max_connections = min(max_files, 1 << 20) * (10 if mutual_tls else 1) // 16
    timeouts = {
        "grpc.http2.min_ping_interval_without_data_ms": limits.min_ping_interval_seconds,
        "grpc.server_handshake_timeout_ms": limits.handshake_timeout_seconds,
        "grpc.max_connection_idle_ms": limits.idle_connection_timeout_seconds,
    }
    options: ChannelOptions = [
        *limits.keepalive_options,
        *((name, round(1000 * seconds)) for name, seconds in timeouts.items()),
        ("grpc.so_reuseport", 0),  # otherwise two coordinators could bind the same port
        ("grpc.max_concurrent_streams", limits.max_streams_per_connection),
        # No compression: a message could expand to a thousand times its size.
        ("grpc.compression_enabled_algorithms_bitset", 1),
        ("grpc.max_allowed_incoming_connections", max_connections),
        # All clients call when a round opens, and by default gRPC sheds calls beyond 1,000.
        ("grpc.server.max_pending_requests", 2 * max_connections),
        ("grpc.server.max_pending_requests_hard_limit", 3 * max_connections),
    ]
    if not mutual_tls:
        options += [
            ("grpc.max_receive_message_length", limits.max_enrolment_message_bytes),
            ("grpc.max_connection_age_ms", 60_000),
            ("grpc.max_connection_age_grace_ms", 10_000),
        ]
    return options


class _ServerCertificate:
    def __init__(self, network: NetworkSettings, authority: CertificateAuthority) -> None:
        self._network, self._authority = network, authority
        self._renewal_due_at = 0.0

    def renew(self) -> grpc.ServerCertificateConfiguration:
        key, chain = self._authority.issue_server_certificate(
            self._network.hosts, self._network.certificate_seconds
        )
        self._renewal_due_at = Identity.from_certificate(chain).renewal_due_at
        return grpc.ssl_server_certificate_configuration(
            [(key, chain)], self._authority.certificate_pem
        )

    def renew_if_due(self) -> grpc.ServerCertificateConfiguration | None:
        """Called by gRPC before each handshake. None keeps the current certificate."""
        return self.renew() if time.time() >= self._renewal_due_at else None
