"""The files that a client or a remote operator stores in its directory after joining."""

import hashlib
import shlex
import time
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Literal, Self

from cryptography import x509
from pydantic import BaseModel, Field

from fedwarden_common.addresses import normalize_host
from fedwarden_common.errors import (
    AuthenticationError,
    ConfigurationError,
    StorageError,
)
from fedwarden_common.files import write_private_file
from fedwarden_common.formatting import COORDINATOR_CONFIG_FILE
from fedwarden_common.identity import (
    BACKDATING_SECONDS,
    CLOCK_ADVICE,
    PEM,
    Identity,
    load_key,
    serialize_key,
)
from fedwarden_proto.v1.enrolment_pb2 import Token

IDENTITY_FILE = "identity.pem"  # the key and its certificate, so that they are replaced atomically


class CoordinatorConfig(BaseModel):
    """The content of `coordinator.json`: how to reach and authenticate the coordinator."""

    format: Literal[1] = 1
    hosts: list[str] = Field(min_length=1)
    port: int
    authority: str  # PEM
    token_id: str  # identifies the token that was redeemed in this directory

    @classmethod
    def from_token(cls, token: Token, hosts: Sequence[str] = ()) -> Self:
        """Returns the configuration in `token`, with `hosts` before the token's own."""
        return cls(
            hosts=prioritize_hosts(hosts, token.hosts),
            port=token.port,
            authority=x509.load_der_x509_certificate(token.authority).public_bytes(PEM).decode(),
            token_id=hashlib.sha256(b"redeemed" + token.secret).hexdigest(),
        )

    def save(self, directory: Path) -> None:
        """Writes `coordinator.json` in `directory`."""
        write_private_file(
            directory / COORDINATOR_CONFIG_FILE, self.model_dump_json(indent=2).encode()
        )


class Credentials:
    """The key, certificate and coordinator configuration in `directory`.

    Raises `ConfigurationError` if it has not joined, and `StorageError` if a file is corrupted.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        if not self.exist_in(directory):
            raise ConfigurationError(
                f"{directory.resolve()} has not joined a federation. Run `fedwarden join TOKEN` "
                "with a token from the operator, or name the right directory with -d."
            )
        try:
            self.coordinator_config = CoordinatorConfig.model_validate_json(
                (directory / COORDINATOR_CONFIG_FILE).read_bytes()
            )
            self.pem = (directory / IDENTITY_FILE).read_bytes()
            self.identity = Identity.from_certificate(self.pem)
            load_key(self.pem)
        except ValueError, KeyError, FileNotFoundError:
            raise StorageError(
                f"{COORDINATOR_CONFIG_FILE} or {IDENTITY_FILE} in {directory.resolve()} is "
                "corrupted, or is from a newer Fedwarden. Upgrade, or delete both and join with a "
                "new token."
            ) from None

    @staticmethod
    def exist_in(directory: Path) -> bool:
        """Returns whether `directory` has joined a federation."""
        return (directory / COORDINATOR_CONFIG_FILE).exists()

    def replace_certificate(self, certificate: bytes) -> None:
        """Stores the renewed PEM `certificate` with the existing key."""
        pem = serialize_key(load_key(self.pem)) + certificate
        identity = Identity.from_certificate(pem)
        write_private_file(self.directory / IDENTITY_FILE, pem)
        self.pem, self.identity = pem, identity

    def prefer_hosts(self, hosts: Sequence[str]) -> None:
        """Stores `hosts` as the first to try. The coordinator's certificate must name them."""
        preferred = prioritize_hosts(hosts, self.coordinator_config.hosts)
        if preferred != self.coordinator_config.hosts:
            self.coordinator_config = self.coordinator_config.model_copy(
                update={"hosts": preferred}
            )
            self.coordinator_config.save(self.directory)

    def check_validity_period(self) -> None:
        """Raises `AuthenticationError` if the certificate is expired or not yet valid.

        The TLS handshake would fail too, but would not report the cause.
        """
        now, identity = time.time(), self.identity
        clock = f"this machine's clock says {format_timestamp(now)}"
        if now > identity.expires_at:
            raise AuthenticationError(
                f"the certificate expired at {format_timestamp(identity.expires_at)}, and {clock}. "
                f"If the clock is wrong, set it. If not, {self.rejoin_instructions}"
            )
        if now < identity.issued_at - BACKDATING_SECONDS:
            raise AuthenticationError(
                f"{clock}, before the certificate was issued "
                f"({format_timestamp(identity.issued_at)}). {CLOCK_ADVICE}."
            )

    @property
    def rejoin_instructions(self) -> str:
        """The steps that replace an expired certificate, for an error message."""
        directory = shlex.quote(str(self.directory.resolve()))
        flag = "--operator " if self.identity.role == "operator" else ""
        return (
            f"ask the operator to run `fedwarden invite {flag}{self.identity.name} -d RUN_DIR`, "
            f"then run `fedwarden join TOKEN -d {directory}` here. Standing is kept."
        )


def prioritize_hosts(preferred_hosts: Sequence[str], known_hosts: Sequence[str]) -> list[str]:
    """Returns `preferred_hosts`, normalized, then `known_hosts`, without duplicates.

    Raises `ConfigurationError` if a preferred host is malformed.
    """
    try:
        return [*dict.fromkeys([*map(normalize_host, preferred_hosts), *known_hosts])]
    except ValueError as error:
        raise ConfigurationError(f"--host: {error}") from None


def format_timestamp(timestamp: float) -> str:
    """Formats the Unix `timestamp` in the local time zone."""
    return datetime.fromtimestamp(timestamp).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")
