"""gRPC channel options, timeouts and errors, shared by both sides."""

import grpc

from fedwarden_common.addresses import format_endpoint
from fedwarden_common.errors import (
    AuthenticationError,
    ConfigurationError,
    CoordinatorUnreachableError,
    FedwardenError,
    RunStateError,
)
from fedwarden_common.proxy import find_proxy

type ChannelOptions = list[tuple[str, int | str]]

# Pings keep an idle connection open through NAT, and detect a dead one. The timeout is long because
# a ping queues behind the data buffered on a slow link. A client may detect a dead connection one
# interval after the coordinator, so that plus a reconnect must fit in run.reconnect_seconds.
PING_INTERVAL_SECONDS, PING_TIMEOUT_SECONDS = 20, 60
DEAD_CONNECTION_SECONDS = PING_INTERVAL_SECONDS + PING_TIMEOUT_SECONDS
KEEPALIVE_OPTIONS: ChannelOptions = [
    ("grpc.keepalive_time_ms", 1000 * PING_INTERVAL_SECONDS),
    ("grpc.keepalive_timeout_ms", 1000 * PING_TIMEOUT_SECONDS),
    ("grpc.http2.ping_timeout_ms", 1000 * PING_TIMEOUT_SECONDS),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
]
_CLIENT_OPTIONS: ChannelOptions = [
    *KEEPALIVE_OPTIONS,
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 3_000),
    ("grpc.dns_min_time_between_resolutions_ms", 3_000),  # a restarted container's address changes
    ("grpc.enable_retries", 0),  # retries would buffer a copy of each upload
    ("grpc.use_local_subchannel_pool", 1),
]
RETRYABLE_STATUS_CODES = frozenset(
    {
        grpc.StatusCode.UNAVAILABLE,
        grpc.StatusCode.DEADLINE_EXCEEDED,
        grpc.StatusCode.RESOURCE_EXHAUSTED,
        grpc.StatusCode.ABORTED,
        grpc.StatusCode.CANCELLED,
        grpc.StatusCode.INTERNAL,
        grpc.StatusCode.UNKNOWN,
    }
)
_ERROR_TYPES: dict[grpc.StatusCode, type[FedwardenError]] = {
    grpc.StatusCode.UNAUTHENTICATED: AuthenticationError,
    grpc.StatusCode.PERMISSION_DENIED: AuthenticationError,
    grpc.StatusCode.INVALID_ARGUMENT: ConfigurationError,
    grpc.StatusCode.FAILED_PRECONDITION: RunStateError,
    grpc.StatusCode.UNAVAILABLE: CoordinatorUnreachableError,
    grpc.StatusCode.DEADLINE_EXCEEDED: CoordinatorUnreachableError,
}
RUN_ID_METADATA_KEY = "fedwarden-run-bin"
RUN_CHANGED_DETAILS = "another run is served"  # starts the details of the refusal of a run id
RPC_TIMEOUT_SECONDS = 60  # for calls that carry no model
# A transfer's timeout is this base, plus its size divided by the minimum throughput.
TRANSFER_BASE_TIMEOUT_SECONDS = 300
MIN_BYTES_PER_SECOND = 4096


def open_channel(
    host: str, port: int, ca_certificate: bytes, identity_pem: bytes | None = None
) -> grpc.Channel:
    """Returns a TLS channel to `host` and `port` that trusts only the PEM `ca_certificate`.

    `identity_pem` holds the caller's key and certificate. Only enrolment omits it.
    """
    credentials = grpc.ssl_channel_credentials(ca_certificate, identity_pem, identity_pem)
    options = [*_CLIENT_OPTIONS, *_build_proxy_options(host)]
    return grpc.secure_channel(f"dns:///{format_endpoint(host, port)}", credentials, options)


def _build_proxy_options(host: str) -> ChannelOptions:
    if (proxy := find_proxy(host)) is None:
        return [("grpc.enable_http_proxy", 0)]
    # The credentials go into a header, because gRPC ignores a URL whose password contains "@".
    return [
        ("grpc.http_proxy", f"http://{format_endpoint(proxy.host, proxy.port)}"),
        *(("grpc.http_connect_headers", ":".join(header)) for header in proxy.headers.items()),
    ]


def describe_rpc_error(error: grpc.RpcError) -> str:
    """Returns the cause in the message of `error`, without gRPC's preamble."""
    return (error.details() or error.code().name).rpartition("last error: ")[2]


def convert_rpc_error(error: grpc.RpcError, prefix: str = "") -> FedwardenError:
    """Returns the error for the status code of `error`, with `prefix` before its message."""
    return _ERROR_TYPES.get(error.code(), FedwardenError)(prefix + describe_rpc_error(error))


def compute_transfer_timeout(size: int) -> float:
    """Returns the seconds allowed for `size` bytes. After that, either side aborts and resumes."""
    return TRANSFER_BASE_TIMEOUT_SECONDS + size / MIN_BYTES_PER_SECOND
