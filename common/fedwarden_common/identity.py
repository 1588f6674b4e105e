"""Private keys, and the identity that a certificate asserts."""

import hashlib
from dataclasses import dataclass
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.x509.oid import NameOID

PEM = serialization.Encoding.PEM
DER = serialization.Encoding.DER
# Certificates start this long before they are issued, so that a slightly slow clock accepts them.
BACKDATING_SECONDS = 3600
CLOCK_ADVICE = "Set the clock, for example with `timedatectl set-ntp true`"


def generate_key() -> ec.EllipticCurvePrivateKey:
    """Returns a new P-256 private key."""
    return ec.generate_private_key(ec.SECP256R1())


def serialize_key(key: ec.EllipticCurvePrivateKey) -> bytes:
    """Returns `key` as unencrypted PKCS#8 PEM."""
    return key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def load_key(pem: bytes) -> ec.EllipticCurvePrivateKey:
    """Returns the private key in `pem`. Raises `ValueError` unless it is an elliptic-curve key."""
    key = serialization.load_pem_private_key(pem, password=None)
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ValueError("not an elliptic-curve key")
    return key


def compute_key_id(key: CertificatePublicKeyTypes) -> str:
    """Returns the SHA-256 of the public `key` in hex. It is stable across renewals."""
    encoded = key.public_bytes(DER, serialization.PublicFormat.SubjectPublicKeyInfo)
    return hashlib.sha256(encoded).hexdigest()


@dataclass(frozen=True)
class Identity:
    """The subject and validity period of a certificate. Times are Unix timestamps."""

    name: str
    role: str
    key_id: str
    issued_at: float
    expires_at: float

    @classmethod
    def from_certificate(cls, certificate_pem: bytes) -> Self:
        """Parses `certificate_pem`. Raises `ValueError` or `KeyError` if it is malformed."""
        certificate = x509.load_pem_x509_certificate(certificate_pem)
        subject = {attribute.oid: str(attribute.value) for attribute in certificate.subject}
        return cls(
            name=subject[NameOID.COMMON_NAME],
            role=subject[NameOID.ORGANIZATIONAL_UNIT_NAME],
            key_id=compute_key_id(certificate.public_key()),
            issued_at=certificate.not_valid_before_utc.timestamp() + BACKDATING_SECONDS,
            expires_at=certificate.not_valid_after_utc.timestamp(),
        )

    @property
    def renewal_due_at(self) -> float:
        """The time at which a third of the validity period has elapsed."""
        return self.issued_at + (self.expires_at - self.issued_at) / 3
