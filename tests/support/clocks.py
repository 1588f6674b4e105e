"""Clock skew and expired certificates."""

import sys

from cryptography import x509

from fedwarden_common.credentials import Credentials
from fedwarden_server.identity.certificate_authority import CertificateAuthority

_CLOCK_SKEW_SCRIPT = """
import time
real_time = time.time
time.time = lambda: real_time() + {}
from fedwarden_common.cli import main
main()
"""


def build_clock_skew_command(offset_seconds):
    """Returns a `fedwarden` command whose clock is `offset_seconds` ahead."""
    return [sys.executable, "-c", _CLOCK_SKEW_SCRIPT.format(offset_seconds)]


def expire_certificate(run, client_directory):
    """Replaces the certificate in `client_directory` with one that expired 10 minutes ago."""
    credentials = Credentials(client_directory)
    key, identity = (
        x509.load_pem_x509_certificate(credentials.pem).public_key(),
        credentials.identity,
    )
    authority = CertificateAuthority.load(run.directory.authority_file)
    credentials.replace_certificate(
        authority.issue_client_certificate(identity.name, identity.role, key, -600)
    )
