"""Tracks when the issued certificates expire, so that the operator can be warned in time."""

import time

from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes

from fedwarden_server.identity.certificate_authority import CertificateAuthority
from fedwarden_server.runtime.state_executor import StateExecutor
from fedwarden_server.storage.tables.notes import Note


class CertificateIssuer:
    """Issues client certificates from `authority`, and records their expiry times in `note`."""

    def __init__(
        self,
        authority: CertificateAuthority,
        lifetime_seconds: float,
        executor: StateExecutor,
        note: Note[dict[str, float]],
    ) -> None:
        self._authority, self._executor, self._note = authority, executor, note
        self.lifetime_seconds = lifetime_seconds
        self.authority_expires_at = authority.certificate.not_valid_after_utc.timestamp()
        self.expiry_times = note.get()  # Unix time, by client name
        self._saved_expiry_times = dict(self.expiry_times)

    def issue_certificate(self, name: str, role: str, key: CertificatePublicKeyTypes) -> bytes:
        """Returns a PEM certificate that binds `name` and `role` to `key`."""
        self.expiry_times[name] = time.time() + self.lifetime_seconds
        return self._authority.issue_client_certificate(name, role, key, self.lifetime_seconds)

    async def save_expiry_times(self) -> None:
        """Writes `expiry_times` to the journal, if they changed since the last call."""
        if self.expiry_times != self._saved_expiry_times:
            self._saved_expiry_times = expiry_times = dict(self.expiry_times)
            await self._executor.write_row(lambda: self._note.set(expiry_times))
