"""The run's own certificate authority."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedwarden_common.addresses import LOOPBACK_HOSTS, parse_ip_address
from fedwarden_common.errors import RESTORE_ADVICE, StorageError
from fedwarden_common.files import write_private_file
from fedwarden_common.identity import BACKDATING_SECONDS, PEM, generate_key, load_key, serialize_key

AUTHORITY_LIFETIME_SECONDS = 20 * 365 * 86400
# The role of whoever can read the authority's key, such as a command run beside the coordinator.
OWNER = "owner"
_AUTHORITY_KEY_USAGE = x509.KeyUsage(
    key_cert_sign=True,
    crl_sign=False,
    digital_signature=False,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    encipher_only=False,
    decipher_only=False,
)


@dataclass(frozen=True)
class CertificateAuthority:
    """The private key and self-signed certificate that every party of the run trusts."""

    key: ec.EllipticCurvePrivateKey
    certificate: x509.Certificate

    @classmethod
    def create(cls) -> Self:
        """Returns an authority with a new key."""
        key, name = generate_key(), _build_name("Fedwarden", "authority")
        builder = _create_builder(name, name, key.public_key(), AUTHORITY_LIFETIME_SECONDS)
        builder = builder.add_extension(x509.BasicConstraints(True, 0), critical=True)
        # Strict verifiers, such as Python's own, require a key usage and key identifiers.
        builder = builder.add_extension(_AUTHORITY_KEY_USAGE, critical=True)
        identifier = x509.SubjectKeyIdentifier.from_public_key(key.public_key())
        builder = builder.add_extension(identifier, critical=False)
        return cls(key, builder.sign(key, hashes.SHA256()))

    @classmethod
    def load(cls, path: Path) -> Self:
        """Reads the PEM file at `path`. Raises `StorageError` if it is corrupted."""
        pem = path.read_bytes()
        try:
            return cls(load_key(pem), x509.load_pem_x509_certificate(pem))
        except ValueError:
            raise StorageError(f"{path} is corrupted. {RESTORE_ADVICE}.") from None

    def save(self, path: Path) -> None:
        """Writes the key and the certificate to `path`, readable only by its owner."""
        write_private_file(path, serialize_key(self.key) + self.certificate_pem)

    @property
    def certificate_pem(self) -> bytes:
        """The certificate in PEM encoding."""
        return self.certificate.public_bytes(PEM)

    def issue_client_certificate(
        self, name: str, role: str, key: CertificatePublicKeyTypes, lifetime_seconds: float
    ) -> bytes:
        """Returns a PEM certificate for `key`, which cannot authenticate a server."""
        builder = _create_builder(
            _build_name(name, role), self.certificate.subject, key, lifetime_seconds
        )
        return self._sign_leaf(builder, ExtendedKeyUsageOID.CLIENT_AUTH)

    def issue_server_certificate(
        self, hosts: Iterable[str], lifetime_seconds: float
    ) -> tuple[bytes, bytes]:
        """Returns a new PEM key and certificate for `hosts` and loopback. Neither is stored."""
        key = generate_key()
        names: list[x509.GeneralName] = [
            x509.IPAddress(address) if (address := parse_ip_address(host)) else x509.DNSName(host)
            for host in dict.fromkeys([*hosts, *LOOPBACK_HOSTS])
        ]
        subject = _build_name("coordinator", "coordinator")
        builder = _create_builder(
            subject, self.certificate.subject, key.public_key(), lifetime_seconds
        )
        builder = builder.add_extension(x509.SubjectAlternativeName(names), critical=False)
        return serialize_key(key), self._sign_leaf(builder, ExtendedKeyUsageOID.SERVER_AUTH)

    def _sign_leaf(self, builder: x509.CertificateBuilder, usage: x509.ObjectIdentifier) -> bytes:
        builder = builder.add_extension(x509.BasicConstraints(False, None), critical=True)
        builder = builder.add_extension(x509.ExtendedKeyUsage([usage]), critical=False)
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key())
        builder = builder.add_extension(issuer, critical=False)
        return builder.sign(self.key, hashes.SHA256()).public_bytes(PEM)


def _build_name(name: str, role: str) -> x509.Name:
    return x509.Name(
        [
            x509.NameAttribute(NameOID.ORGANIZATIONAL_UNIT_NAME, role),
            x509.NameAttribute(NameOID.COMMON_NAME, name),
        ]
    )


def _create_builder(
    subject: x509.Name, issuer: x509.Name, key: CertificatePublicKeyTypes, lifetime_seconds: float
) -> x509.CertificateBuilder:
    now = datetime.fromtimestamp(time.time(), UTC)
    return (
        x509.CertificateBuilder(
            issuer_name=issuer,
            subject_name=subject,
            public_key=key,
            serial_number=x509.random_serial_number(),
        )
        .not_valid_before(now - timedelta(seconds=BACKDATING_SECONDS))
        .not_valid_after(now + timedelta(seconds=lifetime_seconds))
    )
