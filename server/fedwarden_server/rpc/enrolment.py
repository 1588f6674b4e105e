"""The enrolment service, which exchanges an invitation token for a certificate."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import unquote

from grpc import StatusCode

from fedwarden_common.errors import FedwardenError
from fedwarden_common.identity import compute_key_id
from fedwarden_proto.v1.enrolment_pb2 import Certificate, EnrolRequest
from fedwarden_server.identity.invitations import (
    get_valid_invitation,
    parse_requested_key,
    redeem_invitation,
)
from fedwarden_server.rpc.calls import CallContext, CallError, RateLimitError, translate_errors
from fedwarden_server.rpc.rate_limiting import TokenBucket, create_buckets, log_rate_limited
from fedwarden_server.runtime.certificates import CertificateIssuer
from fedwarden_server.runtime.limits import CoordinatorLimits
from fedwarden_server.runtime.state_executor import StateExecutor
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.journal import Journal


class EnrolmentService:
    """Serves `Enrol`. `journal` is the connection that belongs to `executor`."""

    def __init__(
        self,
        directory: RunDirectory,
        executor: StateExecutor,
        journal: Journal,
        issuer: CertificateIssuer,
        limits: CoordinatorLimits,
    ) -> None:
        self._executor, self._journal = executor, journal
        self._issuer, self._limits = issuer, limits
        # Callers are unauthenticated, so tokens are looked up on a separate thread and connection.
        # An invalid token then delays neither the event loop nor the state thread.
        self._lookup_journal = directory.open_journal()
        self._lookup_thread = ThreadPoolExecutor(1, "token-lookup")
        self._invalid_token_bucket = TokenBucket(limits.invalid_token_rate)
        self._redemption_buckets = create_buckets(limits.redemption_rate)

    async def close(self) -> None:
        """Stops the lookup thread, and closes its journal connection."""
        await asyncio.to_thread(self._lookup_thread.shutdown, cancel_futures=True)
        self._lookup_journal.close()

    async def Enrol(self, request: EnrolRequest, context: CallContext) -> Certificate:
        """Redeems the token in `request`, and returns a certificate for the requested key."""
        return await translate_errors(self._handle_request(request, context), context, self._limits)

    async def _handle_request(self, request: EnrolRequest, context: CallContext) -> Certificate:
        try:
            return await self._redeem_token(request)
        except FedwardenError as error:
            peer = unquote(context.peer()).partition(":")[2]  # gRPC returns a URI
            log_rate_limited("warning", "enrolment.refused", f"rejected {peer}: {error}")
            if not self._invalid_token_bucket.try_acquire():
                raise RateLimitError(f"too many attempts have failed, and {error}") from None
            raise CallError(StatusCode.PERMISSION_DENIED, str(error)) from None

    async def _redeem_token(self, request: EnrolRequest) -> Certificate:
        invitation = await asyncio.get_running_loop().run_in_executor(
            self._lookup_thread, get_valid_invitation, self._lookup_journal, request.secret
        )
        if not self._redemption_buckets[invitation.secret_hash].try_acquire():
            raise RateLimitError("this token is being tried too often. Wait, and try again.")
        key = parse_requested_key(request.certificate_request)
        if key is None:
            message = "the certificate request must be PKCS#10 in PEM, signed by a P-256 key"
            raise CallError(StatusCode.INVALID_ARGUMENT, message)
        client = await self._executor.write_row(
            lambda: redeem_invitation(self._journal, request.secret, compute_key_id(key))
        )
        return Certificate(pem=self._issuer.issue_certificate(client.name, client.role, key))
