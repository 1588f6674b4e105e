"""The errors of gRPC calls, and their translation into the status that a peer may see."""

import asyncio
import traceback
from collections.abc import Awaitable
from typing import Any

from grpc import StatusCode, aio

from fedwarden_common.errors import FedwardenError
from fedwarden_server.rpc.rate_limiting import log_rate_limited
from fedwarden_server.runtime.limits import CoordinatorLimits

CallContext = aio.ServicerContext[Any, Any]


class CallError(Exception):
    """Ends a call with the status `code` and a `message` that the caller may see."""

    def __init__(self, code: StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


class RateLimitError(CallError):
    """Ends a call with RESOURCE_EXHAUSTED, after the rejection delay."""

    def __init__(self, message: str) -> None:
        super().__init__(StatusCode.RESOURCE_EXHAUSTED, message)


async def send_message(context: CallContext, message: object, timeout: float) -> None:
    """Writes `message` to a stream. Raises `CallError` if that takes over `timeout` seconds."""
    try:
        async with asyncio.timeout(timeout):
            await context.write(message)
    except TimeoutError:
        detail = f"one message took more than {timeout} s to deliver"
        raise CallError(StatusCode.DEADLINE_EXCEEDED, detail) from None


async def translate_errors[Reply](
    call: Awaitable[Reply], context: CallContext, limits: CoordinatorLimits
) -> Reply:
    """Returns the result of `call`, or aborts `context` with a status that reveals no internals.

    gRPC itself would send the text of any exception to the peer.
    """
    try:
        return await call
    except CallError as error:
        code, message = error.code, str(error)
        if isinstance(error, RateLimitError):
            await asyncio.sleep(limits.rejection_delay_seconds)
    except (OSError, FedwardenError) as error:
        advice = "Check the disk and its free space; clients keep retrying."
        log_rate_limited("error", "store.failed", f"cannot serve a call: {error}. {advice}")
        code, message = StatusCode.UNAVAILABLE, "the coordinator cannot use its disk at the moment"
    except Exception:
        if not context.done():  # otherwise the exception only means that the peer disconnected
            log_rate_limited("error", "call.failed", traceback.format_exc())
        code, message = StatusCode.INTERNAL, "the coordinator failed; its log has the cause"
    return await context.abort(code, message)
