"""Redeems an invitation token. The private key is generated here and never leaves this machine."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes

from fedwarden_client.connection import WARNING_INTERVAL_SECONDS, generate_backoff_delays
from fedwarden_common.channel import RETRYABLE_STATUS_CODES, describe_rpc_error
from fedwarden_common.credentials import (
    IDENTITY_FILE,
    CoordinatorConfig,
    Credentials,
    prioritize_hosts,
)
from fedwarden_common.errors import (
    AuthenticationError,
    ConfigurationError,
    CoordinatorUnreachableError,
)
from fedwarden_common.failover import HostFailover
from fedwarden_common.files import write_private_file
from fedwarden_common.identity import PEM, generate_key, load_key, serialize_key
from fedwarden_common.log import log
from fedwarden_common.tokens import decode_token
from fedwarden_proto.v1.enrolment_pb2 import EnrolRequest
from fedwarden_proto.v1.enrolment_pb2_grpc import EnrolmentStub

_ATTEMPT_TIMEOUT_SECONDS = 10


class TokenRejectedError(AuthenticationError):
    """The coordinator responded, and rejected the token."""


def join(
    token: str,
    directory: str | os.PathLike[str],
    *,
    hosts: Sequence[str] = (),
    timeout: float = 30,
) -> str:
    """Generates a key, and stores it with its certificate. Repeating the call changes nothing.

    Args:
        token: The text that `fedwarden invite` printed.
        directory: Where to store the credentials. It is created if necessary.
        hosts: Names or addresses of the coordinator, to try before those in `token`.
        timeout: The number of seconds to retry a coordinator that does not respond.

    Returns:
        The client name that `token` was issued for.

    Raises:
        AuthenticationError: `token` is malformed, expired or already used.
        ConfigurationError: `directory` holds another identity, or a host is malformed.
        CoordinatorUnreachableError: `timeout` elapsed. The token remains valid.
    """
    invitation, directory = decode_token(token), Path(directory)
    config = CoordinatorConfig.from_token(invitation, hosts)
    if Credentials.exist_in(directory):
        existing = Credentials(directory)
        name, existing_config = existing.identity.name, existing.coordinator_config
        if (existing_config.authority, name) != (config.authority, invitation.name):
            raise ConfigurationError(
                f"{directory.resolve()} already holds the key of {name}, and this token is for "
                "another name or federation. Name another directory with -d, or move this one."
            )
        if existing_config.token_id == config.token_id:
            existing.prefer_hosts(hosts)
            return name
        config.hosts = prioritize_hosts(config.hosts, existing_config.hosts)

    # The key is stored first. If the reply is lost, only this key can redeem the token again.
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    pending_key_path = directory / "joining.pem"
    if not pending_key_path.exists():
        write_private_file(pending_key_path, serialize_key(generate_key()))
    key = load_key(pending_key_path.read_bytes())
    csr = x509.CertificateSigningRequestBuilder(x509.Name([])).sign(key, hashes.SHA256())
    request = EnrolRequest(secret=invitation.secret, certificate_request=csr.public_bytes(PEM))
    failover = HostFailover(config.hosts, config.port + 1, config.authority.encode())
    certificate = _request_certificate(failover, request, timeout)
    config.hosts = prioritize_hosts([failover.current_host], config.hosts)
    write_private_file(directory / IDENTITY_FILE, serialize_key(key) + certificate)
    config.save(directory)
    pending_key_path.unlink()
    return Credentials(directory).identity.name


def _request_certificate(failover: HostFailover, request: EnrolRequest, timeout: float) -> bytes:
    deadline, delays, next_warning_at = time.monotonic() + timeout, generate_backoff_delays(), 0.0
    advice = "`fedwarden doctor --join TOKEN` looks for the cause"
    while True:
        try:
            return failover.call_first_reachable(
                lambda channel: EnrolmentStub(channel).Enrol(request, _ATTEMPT_TIMEOUT_SECONDS).pem,
                failover_codes=RETRYABLE_STATUS_CODES,
            )
        except grpc.RpcError as error:
            raise TokenRejectedError(f"cannot join: {describe_rpc_error(error)}") from None
        except CoordinatorUnreachableError as error:
            if time.monotonic() > deadline:
                message = f"{error}. {advice}. Then use the same token again."
                raise CoordinatorUnreachableError(message) from None
            if time.monotonic() >= next_warning_at:
                log("warning", "link.waiting", f"{error}; retrying. If this persists, {advice}.")
                next_warning_at = time.monotonic() + WARNING_INTERVAL_SECONDS
        time.sleep(next(delays))
