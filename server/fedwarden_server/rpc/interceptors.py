"""The checks that precede every handler: decoding, rate limits, authentication and role."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from functools import lru_cache, wraps
from typing import Any

from google.protobuf.message import DecodeError
from grpc import HandlerCallDetails, StatusCode, aio

from fedwarden_common.channel import RUN_CHANGED_DETAILS, RUN_ID_METADATA_KEY
from fedwarden_common.identity import Identity
from fedwarden_server.identity.certificate_authority import OWNER
from fedwarden_server.rpc.calls import CallContext, CallError, RateLimitError, translate_errors
from fedwarden_server.rpc.rate_limiting import create_buckets, log_rate_limited
from fedwarden_server.runtime.limits import CoordinatorLimits
from fedwarden_server.runtime.state_executor import StateExecutor, StateSnapshot

type RpcHandler[S, Request, Reply] = Callable[[S, Request, CallContext], Coroutine[Any, Any, Reply]]

_parse_identity = lru_cache(maxsize=1 << 14)(Identity.from_certificate)


class DecodeInterceptor(aio.ServerInterceptor):
    """Rejects a request that does not parse. gRPC would log a traceback and send its last line."""

    def __init__(self, rejection_delay_seconds: float) -> None:
        self._rejection_delay_seconds = rejection_delay_seconds
        self._handlers: dict[str, object] = {}

    async def intercept_service(self, continuation: Any, details: HandlerCallDetails) -> Any:
        """Returns the handler of `details.method`, or None if there is no such method."""
        if details.method not in self._handlers:
            if (handler := await continuation(details)) is None:
                return None
            self._handlers[details.method] = (
                handler if handler.request_streaming else self._wrap_handler(handler)
            )
        return self._handlers[details.method]

    def _wrap_handler(self, handler: Any) -> Any:
        call_type = "unary_stream" if handler.response_streaming else "unary_unary"

        async def decode_and_call(data: bytes, context: CallContext) -> object:
            try:
                request = handler.request_deserializer(data)
            except DecodeError:
                await asyncio.sleep(self._rejection_delay_seconds)
                await context.abort(StatusCode.INVALID_ARGUMENT, "the request does not parse")
            return await getattr(handler, call_type)(request, context)

        return handler._replace(request_deserializer=None, **{call_type: decode_and_call})


def authenticate_caller(snapshot: StateSnapshot, caller: Identity) -> None:
    """Raises `CallError` unless `caller` has its current key and an unexpired certificate.

    TLS checks no revocation here, and a connection can outlast its certificate, so both are
    checked on every call.
    """
    client = snapshot.clients.get(caller.name)
    if caller.role != OWNER and (client is None or client.key_id != caller.key_id):
        cause = "replaced by a newer invitation's" if client and client.key_id else "revoked"
        if client is None or not (client.key_id or client.revoked):
            cause = "enrolled after the backup that this run was restored from"
        raise CallError(
            StatusCode.UNAUTHENTICATED,
            f"the key of {caller.name} was {cause}. Ask the operator for a new token.",
        )
    if caller.expires_at < time.time():
        # Retryable, because the caller may already have a renewed certificate.
        raise CallError(StatusCode.UNAVAILABLE, "this connection's certificate has expired")


class _RateLimiter:
    """Limits calls per method and key. A retired key cannot spend the tokens of its successor."""

    def __init__(self, limits: CoordinatorLimits) -> None:
        self._max_concurrent_calls = limits.max_concurrent_calls
        self._buckets = create_buckets(limits.call_rate)
        self._open_counts = Counter[tuple[str, str]]()

    @contextmanager
    def count_open_call(self, method: str, caller: Identity) -> Iterator[None]:
        key = (method, caller.key_id)
        self._open_counts[key] += 1
        try:
            yield
        finally:
            self._open_counts[key] -= 1
            if not self._open_counts[key]:
                del self._open_counts[key]

    def check_call(self, method: str, caller: Identity, round_number: int) -> None:
        key = (method, caller.key_id)
        if self._open_counts[key] > self._max_concurrent_calls:
            violation = f"has more than {self._max_concurrent_calls} calls of {method} open"
        elif not self._buckets[key].try_acquire(round_number):
            violation = f"is calling {method} too often"
        else:
            return
        message = f"{caller.name} {violation}"
        log_rate_limited("warning", "client.throttled", message, client=caller.name)
        raise RateLimitError(f"{message}. Wait, and try again.")


class AuthenticatedService:
    """Base class of the services whose handlers use `require_role`."""

    def __init__(
        self, executor: StateExecutor, limits: CoordinatorLimits, run_id: str = ""
    ) -> None:
        self._executor, self._limits, self._run_id = executor, limits, run_id.encode()
        self._rate_limiter = _RateLimiter(limits)

    def _check_run_id(self, method: str, context: CallContext) -> None:
        """Refuses a client that has checked its model and data against another run."""
        for key, value in context.invocation_metadata() or ():
            is_other_run = key == RUN_ID_METADATA_KEY and value != self._run_id
            if is_other_run and method not in ("Describe", "Renew"):
                raise CallError(StatusCode.FAILED_PRECONDITION, RUN_CHANGED_DETAILS)

    def _authorize_call(self, method: str, caller: Identity, roles: tuple[str, ...]) -> None:
        snapshot = self._executor.snapshot
        if caller.role == "client":
            self._rate_limiter.check_call(method, caller, snapshot.round.number)
        authenticate_caller(snapshot, caller)
        if caller.role not in roles:
            message = f"this call is for the role {roles[0]}, and {caller.name} is a {caller.role}"
            raise CallError(StatusCode.PERMISSION_DENIED, message)


def require_role[S: AuthenticatedService, Request, Reply](
    *roles: str,
) -> Callable[
    [Callable[[S, Request, CallContext, Identity], Awaitable[Reply]]],
    RpcHandler[S, Request, Reply],
]:
    """Returns a decorator that admits callers with one of `roles`, and passes on their identity."""

    def decorate(handler: Callable[..., Awaitable[Reply]]) -> RpcHandler[S, Request, Reply]:
        method = handler.__name__

        @wraps(handler)
        async def handle_call(service: S, request: Request, context: CallContext) -> Reply:
            (certificate,) = context.auth_context()["x509_pem_cert"]
            caller = _parse_identity(certificate)

            async def authorize_and_call() -> Reply:
                service._authorize_call(method, caller, roles)
                service._check_run_id(method, context)
                return await handler(service, request, context, caller)

            # An aborted call stays open, and is counted, until its peer has read the status.
            with service._rate_limiter.count_open_call(method, caller):
                return await translate_errors(authorize_and_call(), context, service._limits)

        return handle_call

    return decorate
