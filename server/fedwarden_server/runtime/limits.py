"""The coordinator's timeouts and limits that are not settings. See docs/resilience.md."""

from dataclasses import dataclass

from fedwarden_common.channel import (
    KEEPALIVE_OPTIONS,
    RPC_TIMEOUT_SECONDS,
    TRANSFER_BASE_TIMEOUT_SECONDS,
)


@dataclass(frozen=True)
class RateLimit:
    """The capacity and the refill rates of a token bucket."""

    burst: float
    per_second: float
    per_round: float = 0  # so that a run with short rounds does not exceed its own limits


@dataclass(frozen=True)
class CoordinatorLimits:
    """Timeouts and limits of one coordinator. `fedwarden serve` uses the defaults.

    Rate limits apply per key, never per address, because many clients may share an address.
    """

    # Delay of round 1 after the last new client, while enrolled clients are missing. Machines that
    # start together do not connect together, and a late joiner starts as a suspect.
    first_round_delay_seconds: float = 5
    drain_seconds: float = 10  # for offline clients to reconnect and learn that the run is complete
    model_check_delay_seconds: float = 5  # a long round may be caused by a corrupted model file
    wait_log_delay_seconds: float = 10

    call_rate: RateLimit = RateLimit(64, 1, per_round=4)  # per method and client
    # Per method and client. A call on a dead connection counts until a ping times out.
    max_concurrent_calls: int = 8
    redemption_rate: RateLimit = RateLimit(16, 1)  # per valid token
    invalid_token_rate: RateLimit = RateLimit(64, 4)  # for all peers together
    rejection_delay_seconds: float = 0.2  # slows down a peer that retries immediately

    upload_header_timeout_seconds: float = RPC_TIMEOUT_SECONDS
    # For each message sent, and for an upload in addition to the time that its bytes earn.
    transfer_timeout_seconds: float = TRANSFER_BASE_TIMEOUT_SECONDS
    handshake_timeout_seconds: float = 30
    idle_connection_timeout_seconds: float = 60
    min_ping_interval_seconds: float = 5  # gRPC closes a connection that pings more often
    keepalive_options: tuple[tuple[str, int | str], ...] = tuple(KEEPALIVE_OPTIONS)
    max_streams_per_connection: int = 16
    max_enrolment_message_bytes: int = 1 << 14


DEFAULT_LIMITS = CoordinatorLimits()
