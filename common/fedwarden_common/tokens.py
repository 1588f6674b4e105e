"""Encodes and decodes invitation tokens."""

from base64 import urlsafe_b64decode, urlsafe_b64encode

from cryptography import x509
from google.protobuf.message import DecodeError

from fedwarden_common.addresses import normalize_host
from fedwarden_common.errors import AuthenticationError
from fedwarden_proto.v1.enrolment_pb2 import Token

TOKEN_PREFIX = "fw1_"
SECRET_BYTES = 32


def encode_token(token: Token) -> str:
    """Returns `token` as the text that `fedwarden invite` prints."""
    return TOKEN_PREFIX + urlsafe_b64encode(token.SerializeToString()).decode().rstrip("=")


def decode_token(text: str) -> Token:
    """Returns the token in `text`. Raises `AuthenticationError` if it is malformed."""
    text = "".join(text.split()).strip("\"'`<>")  # mail and terminals wrap and quote long lines
    try:
        token = Token.FromString(urlsafe_b64decode(text.removeprefix(TOKEN_PREFIX) + "=="))
        x509.load_der_x509_certificate(token.authority)
        hosts = [normalize_host(host) for host in token.hosts]
        if hosts and token.name and 0 < token.port < 65535 and len(token.secret) == SECRET_BYTES:
            return token
    except ValueError, DecodeError, x509.InvalidVersion:
        pass
    raise AuthenticationError(
        f"that is not a complete token. Copy the entire line, starting with {TOKEN_PREFIX}, that "
        "`invite` printed."
    )
