"""Single-use enrolment tokens, and the identities that they create."""

import hashlib
import re
import secrets
import time
from collections.abc import Sequence

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec

from fedwarden_common.addresses import reject_wildcard_hosts
from fedwarden_common.errors import AuthenticationError, ConfigurationError
from fedwarden_common.identity import DER
from fedwarden_common.tokens import SECRET_BYTES, encode_token
from fedwarden_proto.v1.enrolment_pb2 import Token
from fedwarden_server.identity.certificate_authority import CertificateAuthority
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.journal import Journal
from fedwarden_server.storage.rows import ClientRole, ClientRow, InvitationRow, Level

_NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")


def create_invitations(
    directory: RunDirectory,
    journal: Journal,
    names: Sequence[str],
    role: ClientRole,
    seconds: float,
    by: str,
) -> list[str]:
    """Returns a token for each of `names`, valid for `seconds`. Only its hash is stored.

    `by` is the operator. Raises `ConfigurationError` for an invalid or conflicting name or host.
    """
    network = directory.settings.network
    # Not checked when the settings are read, so that a stored run with such a host still opens.
    reject_wildcard_hosts(network.hosts, f"network.hosts in {directory.settings_file.name}")
    authority = CertificateAuthority.load(directory.authority_file).certificate.public_bytes(DER)
    if len(set(names)) < len(names):
        raise ConfigurationError("a name is given twice. Give each machine a name of its own.")
    tokens = []
    with journal.transaction():
        for name in names:
            _register_identity(journal, name, role)
            secret = secrets.token_bytes(SECRET_BYTES)
            journal.invitations.delete_by_name(name)
            journal.invitations.put(
                InvitationRow(
                    secret_hash=_hash_secret(secret),
                    name=name,
                    role=role,
                    expires_at=time.time() + seconds,
                )
            )
            level: Level = "info" if role == "operator" else "debug"
            journal.record_event(
                level, "client.invited", f"{by} invited {role} {name}", client=name, by=by
            )
            token = Token(
                hosts=network.hosts,
                port=network.port,
                authority=authority,
                secret=secret,
                name=name,
            )
            tokens.append(encode_token(token))
    return tokens


def _register_identity(journal: Journal, name: str, role: ClientRole) -> None:
    if not _NAME_PATTERN.fullmatch(name):
        raise ConfigurationError(
            f"{name[:80]!r} cannot be a name. Use up to 63 letters, digits, dots, dashes and "
            "underscores, starting with a letter or a digit."
        )
    existing = journal.clients.find_ignoring_case(name)
    if existing is None:
        journal.clients.put(ClientRow(name=name, role=role))
    elif (existing.name, existing.role) != (name, role):
        raise ConfigurationError(
            f"there is already the {existing.role} {existing.name!r}. Choose another name, or "
            "invite that one again with the same spelling and role."
        )


def parse_requested_key(request_pem: bytes) -> ec.EllipticCurvePublicKey | None:
    """Returns the P-256 key in `request_pem`, or None unless the request's signature is valid."""
    try:
        request = x509.load_pem_x509_csr(request_pem)
        key = request.public_key()
        if isinstance(key, ec.EllipticCurvePublicKey) and key.curve.name == "secp256r1":
            return key if request.is_signature_valid else None
    except ValueError, UnsupportedAlgorithm, x509.InvalidVersion:
        pass
    return None


def get_valid_invitation(journal: Journal, secret: bytes) -> InvitationRow:
    """Returns the invitation for `secret`. Raises `AuthenticationError` if unknown or expired."""
    invitation = journal.invitations.find_by_secret_hash(_hash_secret(secret))
    if invitation is None:
        raise _create_token_error("is unknown, or was replaced or revoked")
    if invitation.expires_at < time.time():
        raise _create_token_error("has already been used" if invitation.key_id else "has expired")
    return invitation


def _create_token_error(problem: str) -> AuthenticationError:
    return AuthenticationError(f"this token {problem}. Ask the operator for a new one.")


def redeem_invitation(journal: Journal, secret: bytes, key_id: str) -> ClientRow:
    """Binds the name invited with `secret` to `key_id`, replacing its old key. Returns its row.

    Raises `AuthenticationError` if the token is invalid, or was redeemed with another key.
    """
    with journal.transaction():
        invitation = get_valid_invitation(journal, secret)
        if invitation.key_id not in (None, key_id):
            raise _create_token_error("has already been used")
        client = journal.get_client(invitation.name)
        if invitation.key_id is None:
            description = (
                "has a new key, and its old one is retired" if client.key_id else "has joined"
            )
            level: Level = "info" if client.key_id or client.role == "operator" else "debug"
            journal.record_event(
                level, "client.enrolled", f"{client.name} {description}", client=client.name
            )
            client = client.replace(key_id=key_id, revoked=False)
            journal.clients.put(client)
            journal.invitations.put(invitation.replace(key_id=key_id))
    return client


def _hash_secret(secret: bytes) -> str:
    return hashlib.sha256(secret).hexdigest()
