"""Checks the connection to the coordinator: host, port, certificates and clock."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import grpc

from fedwarden_common.capabilities import CAPABILITIES
from fedwarden_common.channel import describe_rpc_error, open_channel
from fedwarden_common.credentials import (
    IDENTITY_FILE,
    CoordinatorConfig,
    Credentials,
    format_timestamp,
    prioritize_hosts,
)
from fedwarden_common.diagnostics import DiagnosticReport
from fedwarden_common.errors import AuthenticationError, FedwardenError
from fedwarden_common.formatting import format_duration
from fedwarden_common.identity import Identity
from fedwarden_common.tls_probe import (
    PROBE_TIMEOUT_SECONDS,
    ClockSkew,
    format_route,
    probe_both_ports,
    probe_coordinator,
)
from fedwarden_common.tokens import decode_token
from fedwarden_proto.v1 import federation_pb2 as pb
from fedwarden_proto.v1.federation_pb2_grpc import FederationStub


@dataclass(frozen=True)
class ConnectionCheck:
    """The result of reaching the coordinator at one host."""

    skew: ClockSkew
    rejection: str | None = None
    description: pb.RunDescription | None = None


def check_token(report: DiagnosticReport, token_text: str, hosts: Sequence[str]) -> None:
    """Adds checks of `token_text`, of `hosts` and of the token's own hosts to `report`."""
    token = decode_token(token_text)
    config = CoordinatorConfig.from_token(token, hosts)
    report.add("token", f"well-formed, for {token.name}. Only joining shows if it is valid.")

    def probe_ports(host: str) -> ConnectionCheck:
        return ConnectionCheck(probe_both_ports(host, config.port, config.authority.encode()))

    if result := _check_hosts(report, config.hosts, hosts, config.port, probe_ports):
        _check_clock(report, result.skew)


def check_credentials(
    report: DiagnosticReport, credentials: Credentials, hosts: Sequence[str]
) -> pb.RunDescription | None:
    """Adds checks of `credentials`, of `hosts` and of the stored hosts to `report`.

    Returns the run's description if this is a client and the coordinator admits it.
    """
    config, identity = credentials.coordinator_config, credentials.identity
    report.check_key_is_private(credentials.directory / IDENTITY_FILE)
    result = _check_hosts(
        report, config.hosts, hosts, config.port, lambda host: _check_host(credentials, host)
    )
    if result:
        _check_clock(report, result.skew)
    with report.catch_errors("certificate"):
        _check_expiry(credentials, result.skew if result else None)
        report.add(
            "certificate",
            f"valid until {format_timestamp(identity.expires_at)}, and renews with use",
        )
    if result and result.rejection is None:
        report.add("access", f"admitted as the {identity.role} {identity.name}")
    elif result and report.is_healthy:  # otherwise the rejection only repeats a finding
        report.add("access", f"the coordinator rejects it: {result.rejection}", "failed")
    return result.description if result else None


def _check_hosts(
    report: DiagnosticReport,
    known_hosts: Sequence[str],
    requested_hosts: Sequence[str],
    port: int,
    check_host: Callable[[str], ConnectionCheck],
) -> ConnectionCheck | None:
    """Checks every host. If one works, the failure of one that was not requested is a warning."""
    results: dict[str, ConnectionCheck | FedwardenError] = {}
    for host in prioritize_hosts(requested_hosts, known_hosts):
        try:
            results[host] = check_host(host)
        except FedwardenError as error:
            results[host] = error
    successes = [result for result in results.values() if isinstance(result, ConnectionCheck)]
    for host, result in results.items():
        if isinstance(result, ConnectionCheck):
            report.add("address", f"the coordinator answers at {format_route(host, port)}")
        else:
            is_optional = successes and host not in prioritize_hosts(requested_hosts, ())
            report.add("address", str(result), "warning" if is_optional else "failed")
    return min(successes, key=lambda check: check.rejection is not None, default=None)


def _check_host(credentials: Credentials, host: str) -> ConnectionCheck:
    config = credentials.coordinator_config
    port, ca_certificate = config.port, config.authority.encode()
    with open_channel(host, port, ca_certificate, credentials.pem) as channel:
        stub = FederationStub(channel)
        try:
            # A new certificate has the coordinator's time, rounded down. It is discarded.
            started_at = time.monotonic()
            certificate = stub.Renew(pb.RenewRequest(), PROBE_TIMEOUT_SECONDS)
            issued_at = Identity.from_certificate(certificate.pem).issued_at
            skew = ClockSkew.from_remote_time(
                issued_at, issued_at + 1 + time.monotonic() - started_at
            )
            if credentials.identity.role != "client":
                return ConnectionCheck(skew)
            return ConnectionCheck(
                skew,
                description=stub.Describe(
                    pb.DescribeRequest(capabilities=CAPABILITIES), PROBE_TIMEOUT_SECONDS
                ),
            )
        except grpc.RpcError as error:
            return ConnectionCheck(
                probe_coordinator(host, port, ca_certificate), describe_rpc_error(error)
            )


def _check_clock(report: DiagnosticReport, skew: ClockSkew) -> None:
    with report.catch_errors("clock"):
        skew.check()
        max_skew = format_duration(round(max(1, abs(skew.min_seconds), abs(skew.max_seconds))))
        report.add("clock", f"within {max_skew} of the coordinator's")


def _check_expiry(credentials: Credentials, skew: ClockSkew | None) -> None:
    """Raises `AuthenticationError` if the certificate has expired by the coordinator's clock."""
    expires_at = credentials.identity.expires_at
    if skew and time.time() - skew.max_seconds > expires_at:
        raise AuthenticationError(
            f"it expired at {format_timestamp(expires_at)}. "
            f"To get a new one, {credentials.rejoin_instructions}"
        )
    if not skew or time.time() - skew.min_seconds > expires_at:
        credentials.check_validity_period()
