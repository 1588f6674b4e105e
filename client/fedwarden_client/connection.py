"""The connection to the coordinator: retries, host failover and certificate renewal."""

import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import grpc

from fedwarden_common.capabilities import CAPABILITIES
from fedwarden_common.channel import (
    RETRYABLE_STATUS_CODES,
    RPC_TIMEOUT_SECONDS,
    RUN_CHANGED_DETAILS,
    RUN_ID_METADATA_KEY,
    convert_rpc_error,
    describe_rpc_error,
)
from fedwarden_common.credentials import Credentials
from fedwarden_common.errors import CoordinatorUnreachableError, FedwardenError, RunStateError
from fedwarden_common.failover import HostFailover, format_unreachable_message
from fedwarden_common.formatting import add_directory_option
from fedwarden_common.log import log
from fedwarden_proto.v1.federation_pb2 import (
    DESCRIPTOR,
    DescribeRequest,
    DownloadRequest,
    LeaveRequest,
    Receipt,
    RenewRequest,
    RunDescription,
)
from fedwarden_proto.v1.federation_pb2_grpc import FederationStub

MAX_RETRY_DELAY_SECONDS = 3
WARNING_INTERVAL_SECONDS = 300
RENEWAL_CHECK_SECONDS = 60  # a single long timer would not advance during system suspend


class RetryableError(Exception):
    """An attempt failed, and a retry may succeed."""


class ConnectionClosedError(Exception):
    """The run has finished or the connection was closed, so no retry can succeed."""


class RunChangedError(RunStateError):
    """The coordinator now serves another run than the one that it described."""


def generate_backoff_delays() -> Iterator[float]:
    """Yields exponential delays in seconds, with jitter so that clients do not retry together."""
    generator, delay = random.Random(), 0.1  # a private generator preserves the user's random state
    while True:
        yield delay * generator.uniform(0.5, 1)
        delay = min(2 * delay, MAX_RETRY_DELAY_SECONDS)


def _create_stub(channel: grpc.Channel) -> FederationStub:
    """Returns a stub whose Download and Upload stream serialized messages: see `framing`."""
    stub, service = FederationStub(channel), DESCRIPTOR.services_by_name["Federation"].full_name
    stub.Download = channel.unary_stream(f"/{service}/Download", DownloadRequest.SerializeToString)
    stub.Upload = channel.stream_unary(f"/{service}/Upload", None, Receipt.FromString)
    return stub


class Connection:
    """Calls the coordinator with `credentials`, and renews them on a background thread.

    It is thread-safe: the training, control-stream and renewal threads share it. With
    `expects_outage`, it does not warn that the coordinator is unreachable.

    Attributes:
        run_id: Once set, calls fail if the coordinator serves another run.
        is_run_finished: Once set, another run closes the connection instead.
    """

    def __init__(self, credentials: Credentials, *, expects_outage: bool = False) -> None:
        self.credentials, self._expects_outage = credentials, expects_outage
        self.run_id: str | None = None
        self.is_run_finished = False
        self.stopped = threading.Event()
        config, directory = credentials.coordinator_config, credentials.directory.resolve()
        self._doctor_command = add_directory_option("`fedwarden doctor`", directory)
        self._failover = HostFailover(config.hosts, config.port, config.authority.encode())
        self._lock = threading.Lock()
        self._stubs: dict[str, FederationStub] = {}
        self._channels: list[grpc.Channel] = []
        self._previous_channels: list[grpc.Channel] = []
        self._warned_at: float | None = None
        self._renewal_thread = threading.Thread(
            target=self._run_renewal_loop, name="fedwarden-renewal", daemon=True
        )
        self._renewal_thread.start()

    def call_with_retry[T](
        self, request: Callable[[FederationStub], T], timeout: float | None = None
    ) -> T:
        """Returns the result of `request`, retrying for `timeout` seconds or without limit.

        Raises:
            CoordinatorUnreachableError: `timeout` elapsed.
            FedwardenError: The failure is not retryable, as for a revoked key.
            ConnectionClosedError: The connection was closed, or the run has finished.
        """
        started_at, delays = time.monotonic(), generate_backoff_delays()
        while not self.stopped.is_set():
            self.credentials.check_validity_period()
            host, stub = self._get_stub()
            attempted_at = time.monotonic()
            try:
                result = request(stub)
            except grpc.RpcError as error:
                if self.stopped.is_set():
                    break
                if (error.details() or "").startswith(RUN_CHANGED_DETAILS):
                    if self.is_run_finished:
                        break
                    raise RunChangedError(
                        "the coordinator now serves another run. Start this client again to join "
                        "it, or use `fedwarden train --follow`."
                    ) from None
                if error.code() not in RETRYABLE_STATUS_CODES:
                    raise convert_rpc_error(error, "the coordinator says: ") from None
                if stub not in self._stubs.values():
                    continue  # a renewal replaced its channel
                problem = self._record_failure(host, error)
            except RetryableError as error:
                problem = str(error)
            except ValueError:  # gRPC raises it for a channel that another thread has closed
                if stub in self._stubs.values():
                    raise
                continue
            else:
                self.record_success()
                return result
            if timeout is not None and time.monotonic() > started_at + timeout:
                message = f"{problem}. {self._doctor_command} looks for the cause."
                raise CoordinatorUnreachableError(message)
            self._log_retry_warning(problem)
            if time.monotonic() > attempted_at + MAX_RETRY_DELAY_SECONDS:
                delays = generate_backoff_delays()  # a long-lived stream resets the backoff
            self.stopped.wait(next(delays))
        raise ConnectionClosedError

    def describe_run(self, timeout: float | None = None) -> RunDescription:
        """Returns the run that is served now. `timeout` and errors are as in `call_with_retry`."""
        request = DescribeRequest(capabilities=CAPABILITIES)
        return self.call_with_retry(
            lambda stub: stub.Describe(request, timeout=RPC_TIMEOUT_SECONDS), timeout
        )

    def send_leave(self) -> None:
        """Tells the coordinator not to wait for a reconnect. Best effort: failures are ignored."""
        with suppress(ConnectionClosedError, FedwardenError):
            self.call_with_retry(lambda stub: stub.Leave(LeaveRequest(), timeout=2), timeout=0)

    def record_success(self) -> None:
        """Logs that the connection is restored, if its loss was logged."""
        if self._warned_at is not None:
            self._warned_at = None
            log("info", "link.restored", "reconnected to the coordinator")

    def close(self) -> None:
        """Cancels the calls in progress and stops the renewal thread."""
        self.stopped.set()
        with self._lock:
            channels, self._stubs = [*self._channels, *self._previous_channels], {}
        for channel in channels:
            channel.close()
        self._renewal_thread.join()

    def _run_renewal_loop(self) -> None:
        due_at = self.credentials.identity.renewal_due_at
        while not self.stopped.wait(max(0, min(due_at - time.time(), RENEWAL_CHECK_SECONDS))):
            if time.time() < due_at:
                continue
            try:
                self.call_with_retry(self._renew_certificate)
            except ConnectionClosedError, FedwardenError:
                return  # the other threads get the same error, and report it
            except OSError as error:
                log("error", "certificate.unsaved", f"cannot save a renewed certificate: {error}")
                due_at = time.time() + WARNING_INTERVAL_SECONDS
            else:  # relative to now, so that a fast clock does not cause a renewal loop
                identity = self.credentials.identity
                due_at = time.time() + identity.renewal_due_at - identity.issued_at

    def _renew_certificate(self, stub: FederationStub) -> None:
        certificate = stub.Renew(RenewRequest(), timeout=RPC_TIMEOUT_SECONDS)
        self.credentials.replace_certificate(certificate.pem)
        # A transfer may still use the old certificate, so its channel closes at the next renewal.
        with self._lock:
            stale_channels, self._previous_channels = self._previous_channels, self._channels
            self._channels, self._stubs = [], {}
        for channel in stale_channels:
            channel.close()
        log("debug", "certificate.renewed", "renewed the certificate")

    def _get_stub(self) -> tuple[str, FederationStub]:
        with self._lock:
            if self.stopped.is_set():
                raise ConnectionClosedError
            host = self._failover.current_host
            if host not in self._stubs:
                self._channels.append(self._failover.open_channel(host, self.credentials.pem))
                self._stubs[host] = stub = _create_stub(self._channels[-1])
                for name, method in list(vars(stub).items()):
                    setattr(stub, name, partial(self._call_with_run_id, method))
            return host, self._stubs[host]

    def _call_with_run_id(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        metadata = [] if self.run_id is None else [(RUN_ID_METADATA_KEY, self.run_id.encode())]
        return method(*arguments, metadata=metadata, **options)

    def _record_failure(self, host: str, error: grpc.RpcError) -> str:
        """Fails over if `host` is unavailable, and returns a description of `error`."""
        if error.code() is not grpc.StatusCode.UNAVAILABLE:
            return describe_rpc_error(error)
        return format_unreachable_message(self._failover.record_failure(host, error))

    def _log_retry_warning(self, problem: str) -> None:
        if self._expects_outage:
            return
        now = time.monotonic()
        if self._warned_at is None or now > self._warned_at + WARNING_INTERVAL_SECONDS:
            self._warned_at = now
            message = f"{problem}; retrying. If this persists, run {self._doctor_command}."
            log("warning", "link.lost", message)
