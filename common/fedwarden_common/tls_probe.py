"""Diagnoses why a coordinator is unreachable, which gRPC's errors do not report.

It connects as a gRPC channel does, with the same proxy and resolver, and inspects the certificate
that the port presents. It sends no data over that connection.
"""

import socket
import ssl
import time
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from typing import Self

import grpc
from cryptography import x509
from cryptography.exceptions import InvalidSignature

from fedwarden_common.addresses import format_endpoint, parse_ip_address
from fedwarden_common.channel import describe_rpc_error, open_channel
from fedwarden_common.errors import (
    AuthenticationError,
    ConfigurationError,
    CoordinatorUnreachableError,
    FedwardenError,
)
from fedwarden_common.formatting import format_duration
from fedwarden_common.identity import CLOCK_ADVICE, PEM, Identity
from fedwarden_common.proxy import HttpProxy, find_proxy, format_bypass_advice, format_proxy_advice

PROBE_TIMEOUT_SECONDS = 5
MAX_CLOCK_SKEW_SECONDS = 60
_HEALTH_METHOD = "/grpc.health.v1.Health/Check"
ADD_HOST_ADVICE = (
    "add it to network.hosts in fedwarden.toml and restart `serve`; nobody has to join again"
)


@dataclass(frozen=True)
class ClockSkew:
    """Bounds on how many seconds this machine's clock is ahead of the coordinator's."""

    min_seconds: float
    max_seconds: float

    @classmethod
    def from_remote_time(cls, earliest: float, latest: float) -> Self:
        """Returns the skew, given that the coordinator's time is in [`earliest`, `latest`]."""
        now = time.time()
        return cls(now - latest, now - earliest)

    def check(self) -> None:
        """Raises `ConfigurationError` if the skew certainly exceeds `MAX_CLOCK_SKEW_SECONDS`."""
        seconds, direction = max((self.min_seconds, "ahead of"), (-self.max_seconds, "behind"))
        if seconds > MAX_CLOCK_SKEW_SECONDS:
            bound = (
                "at least"
                if self.max_seconds - self.min_seconds > MAX_CLOCK_SKEW_SECONDS
                else "about"
            )
            raise ConfigurationError(
                f"this machine's clock is {bound} {format_duration(seconds // 1)} {direction} the "
                f"coordinator's. {CLOCK_ADVICE}, on whichever of the two is wrong."
            )


def probe_coordinator(host: str, port: int, ca_certificate: bytes) -> ClockSkew:
    """Returns the clock skew to the coordinator at `host` and `port`.

    Raises:
        CoordinatorUnreachableError: No TLS handshake completes.
        AuthenticationError: The certificate is not from `ca_certificate`, or does not name `host`.
    """
    address, certificate = format_endpoint(host, port), _fetch_certificate(host, port)
    try:
        certificate.verify_directly_issued_by(x509.load_pem_x509_certificate(ca_certificate))
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except ValueError, TypeError, InvalidSignature, x509.ExtensionNotFound:
        raise AuthenticationError(
            f"{address} is not this federation's coordinator. If the operator has run `init` "
            "again, join with a new token in a new directory. If not, check the address, and that "
            "no proxy intercepts the TLS connection."
        ) from None
    if (parse_ip_address(host) or host) not in [name.value for name in names]:
        raise AuthenticationError(
            f"the coordinator's certificate does not name {host}, only "
            f"{', '.join(str(name.value) for name in names)}. Select one of those with --host, or "
            f"have the operator {ADD_HOST_ADVICE}."
        )
    # The coordinator renews a due certificate before a handshake, which bounds its current time.
    identity = Identity.from_certificate(certificate.public_bytes(PEM))
    return ClockSkew.from_remote_time(identity.issued_at, identity.renewal_due_at + 1)


def probe_both_ports(host: str, port: int, ca_certificate: bytes) -> ClockSkew:
    """Probes `port` and the enrolment port like `probe_coordinator`, then makes a gRPC call.

    The call goes to the enrolment port, which needs no client certificate. Raises
    `CoordinatorUnreachableError` if it fails, unless the returned clock skew explains that.
    """
    probe_coordinator(host, port + 1, ca_certificate)
    skew = probe_coordinator(host, port, ca_certificate)
    try:
        with open_channel(host, port + 1, ca_certificate) as channel:
            check: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(_HEALTH_METHOD)
            check(b"", PROBE_TIMEOUT_SECONDS)
    except grpc.RpcError as error:
        if max(skew.min_seconds, -skew.max_seconds) <= MAX_CLOCK_SKEW_SECONDS:
            raise CoordinatorUnreachableError(
                f"{format_route(host, port + 1)} completes a TLS handshake, but a gRPC call fails: "
                f"{describe_rpc_error(error)}. Check gRPC's environment variables, and that no "
                "firewall blocks HTTP/2."
            ) from None
    return skew


def format_route(host: str, port: int) -> str:
    """Returns the endpoint of `host` and `port`, with the proxy for it if there is one."""
    proxy = find_proxy(host)
    return format_endpoint(host, port) + (f" through {proxy}" if proxy else "")


def diagnose_connection_error(
    host: str, port: int, ca_certificate: bytes, error: grpc.RpcError
) -> str:
    """Returns the cause of `error`. After a TLS or proxy failure, it probes `host` and `port`."""
    cause = describe_rpc_error(error)
    if find_proxy(host) or any(word in cause.lower() for word in ("ssl", "tls", "certificate")):
        try:
            probe_coordinator(host, port, ca_certificate).check()
        except FedwardenError as probe_error:
            return str(probe_error).removesuffix(".")
    return cause


def _fetch_certificate(host: str, port: int) -> x509.Certificate:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # the caller verifies it
    context.set_alpn_protocols(["h2"])
    proxy = find_proxy(host)
    connection = _open_tunnel(proxy, host, port) if proxy else _connect_directly(host, port)
    try:
        # A load balancer or a proxy may route by the server name, which gRPC also sends.
        with connection, context.wrap_socket(connection, server_hostname=host) as tls_socket:
            return x509.load_der_x509_certificate(tls_socket.getpeercert(binary_form=True) or b"")
    except OSError, ValueError:
        raise CoordinatorUnreachableError(
            f"{format_route(host, port)} accepts connections, but completes no TLS handshake. "
            "Check that no other program has that port, and that whatever forwards it passes "
            "plain TCP."
        ) from None


def _open_tunnel(proxy: HttpProxy, host: str, port: int) -> socket.socket:
    connection = HTTPConnection(proxy.host, proxy.port, PROBE_TIMEOUT_SECONDS)
    try:
        connection.set_tunnel(host, port, proxy.headers)
        connection.connect()
    except (OSError, HTTPException, UnicodeError) as error:
        connection.close()
        raise CoordinatorUnreachableError(
            f"{format_route(host, port)} is unreachable ({error}). Check that `serve` runs, and "
            f"that the proxy allows CONNECT to port {port}. {format_bypass_advice(host)}"
        ) from None
    tunnel: socket.socket = connection.sock
    return tunnel


def _connect_directly(host: str, port: int) -> socket.socket:
    address, proxy_advice = format_endpoint(host, port), format_proxy_advice(host)
    try:
        return socket.create_connection((host, port), PROBE_TIMEOUT_SECONDS)
    except socket.gaierror, UnicodeError:
        raise CoordinatorUnreachableError(
            f"the name {host} does not resolve here. Add it to DNS or the hosts file, or select "
            f"another of the coordinator's names with --host.{proxy_advice}"
        ) from None
    except ConnectionRefusedError:
        raise CoordinatorUnreachableError(
            f"nothing listens at {address}. On the coordinator, run `fedwarden serve -d RUN_DIR`. "
            f"If it is running, `fedwarden doctor -d RUN_DIR` says where it listens.{proxy_advice}"
        ) from None
    except OSError as error:
        raise CoordinatorUnreachableError(
            f"{address} is unreachable ({error.strerror or error}). Check the address, and let "
            f"TCP port {port} through each firewall on the way.{proxy_advice}"
        ) from None
