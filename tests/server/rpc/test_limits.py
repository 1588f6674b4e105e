"""A call that exceeds a limit is rejected with a clear error, and other clients continue."""

import re
import resource
import socket
import threading
import time
from contextlib import ExitStack
from functools import partial

import grpc
import psutil
import pytest
from grpc import StatusCode
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub
from hypothesis import given
from hypothesis import strategies as st

from fedwarden_client import FedwardenError, join
from fedwarden_common.tokens import decode_token
from fedwarden_proto.v1 import federation_pb2 as pb
from fedwarden_proto.v1.enrolment_pb2 import EnrolRequest
from fedwarden_proto.v1.enrolment_pb2_grpc import EnrolmentStub
from fedwarden_server.admin import create_run
from fedwarden_server.rpc.rate_limiting import LOG_RATE, TokenBucket
from fedwarden_server.runtime.limits import DEFAULT_LIMITS
from support.fault_injection import (
    TokenLookupBreakpoint,
    open_enrolment_channel,
    start_coordinator,
)
from support.harness import TIMEOUT_SECONDS, wait_until
from support.scripted_clients import build_linear_model


def make_calls(call, request, count):
    """Returns the futures of `count` calls, of which four run concurrently."""
    futures = []
    while len(futures) < count:
        futures += [call.future(request, timeout=TIMEOUT_SECONDS) for _ in range(4)]
        for future in futures[-4:]:
            future.exception()
    return futures


def call_until_rejected(call, request):
    for _ in range(200):
        for future in make_calls(call, request, 4):
            if future.code() is StatusCode.RESOURCE_EXHAUSTED:
                return future.details()
    raise AssertionError("800 calls, and none was rejected")


@given(st.lists(st.tuples(st.floats(0, 3), st.integers(0, 1), st.integers(0, 90)), max_size=20))
def test_a_token_bucket_grants_exactly_its_refill(steps):
    rate, now, round_number = DEFAULT_LIMITS.call_rate, 1e6, 0
    bucket, token_count = TokenBucket(rate, clock=lambda: now), rate.burst
    for seconds, rounds, calls in steps:
        now, round_number = now + round(seconds), round_number + rounds
        refill = round(seconds) * rate.per_second + rounds * rate.per_round
        token_count = min(rate.burst, token_count + refill)
        granted_count = sum(bucket.try_acquire(round_number) for _ in range(calls))
        assert granted_count == min(calls, token_count)
        token_count -= granted_count


def test_a_client_that_floods_is_rejected_and_fills_no_log(new_run):
    run = start_coordinator(new_run(run={"rounds": 1}))
    a, flooder = run.connect_clients("a", "flooder")
    skip = pb.SkipRequest(round=99)
    assert "flooder is calling Skip too often" in call_until_rejected(flooder.stub.Skip, skip)
    make_calls(flooder.stub.Skip, skip, 40)
    for _ in range(40):
        assert flooder.upload(99, b"x").refusal == pb.REFUSAL_NOT_ASKED
    for event in ("client.throttled", "upload.refused"):
        assert 0 < len(run.read_log(event)) <= LOG_RATE.burst + 2
    assert {future.code() for future in make_calls(a.stub.Skip, skip, 8)} == {StatusCode.OK}
    a.submit_update(1)
    flooder.submit_update(1)
    run.finish()


def test_a_client_that_does_not_read_holds_few_downloads_and_not_for_long(new_run):
    # Far more than gRPC buffers for a stream, or a download could finish unread.
    run = new_run(model=build_linear_model(10_000_000), run={"rounds": 1})
    start_coordinator(run, transfer_timeout_seconds=3)
    a, non_reader = run.connect_clients("a", "non-reader")
    request = pb.DownloadRequest(digest=non_reader.wait_for_assignment(1).model.digest)
    stalled = [
        non_reader.stub.Download(request) for _ in range(DEFAULT_LIMITS.max_concurrent_calls)
    ]
    for stream in stalled:
        next(stream)
    with pytest.raises(grpc.RpcError, match="more than 8 calls of Download open"):
        next(run.connect(non_reader.root, watch=False).stub.Download(request))
    a.submit_update(1)
    coordinator = psutil.Process(run.process.pid)
    wait_until(lambda: not any(request.digest in f.path for f in coordinator.open_files()))
    with pytest.raises(grpc.RpcError, match="took more than 3 s"):
        list(stalled[0])


def test_an_upload_that_stalls_or_is_too_slow_times_out(new_run):
    run = start_coordinator(
        new_run(), upload_header_timeout_seconds=0.5, transfer_timeout_seconds=0.5
    )
    a, slow = run.connect_clients("a", "slow")
    slow.wait_for_assignment(1)
    file = pb.ModelFile(digest="0" * 32, size=5000)
    header = pb.UploadPart(header=pb.UploadHeader(round=1, file=file, samples=1))

    def generate_parts(first_parts, delay):
        yield from first_parts
        for _ in range(file.size):
            time.sleep(delay)
            yield pb.UploadPart(data=b"x")

    for first_parts, delay in (([], 30), ([header], 30), ([header], 0.05)):
        with pytest.raises(grpc.RpcError, match="fell below 4096 bytes/s"):
            slow.stub.Upload(generate_parts(first_parts, delay), timeout=TIMEOUT_SECONDS)
    receipt = slow.stub.Upload(generate_parts([header], 0), timeout=TIMEOUT_SECONDS)
    assert receipt.detail == "the upload ended at 65 of 5000 bytes"
    a.submit_update(1)
    slow.submit_update(1)
    a.wait_for_assignment(2)


def test_a_message_that_is_too_large_or_compressed_is_rejected(new_run):
    run = start_coordinator(new_run())
    (client,) = run.connect_clients("a")
    with pytest.raises(grpc.RpcError, match="larger than max"):
        client.stub.Uploaded(pb.ModelFile(digest="0" * (5 << 20)))
    with pytest.raises(grpc.RpcError, match=r"gzip.* disabled"):
        client.stub.Uploaded(pb.ModelFile(digest="0" * 10**6), compression=grpc.Compression.Gzip)
    with (
        open_enrolment_channel(run) as channel,
        pytest.raises(grpc.RpcError, match="larger than max"),
    ):
        EnrolmentStub(channel).Enrol(EnrolRequest(secret=b"0" * 20_000))


def test_invalid_tokens_are_throttled_and_valid_ones_from_the_same_address_are_not(
    new_run, tmp_path
):
    run = start_coordinator(new_run())
    with open_enrolment_channel(run) as channel:
        enrol = EnrolmentStub(channel).Enrol
        assert "too many attempts" in call_until_rejected(enrol, EnrolRequest(secret=b"a guess"))
        assert join(run.invite("a"), tmp_path / "a", timeout=0) == "a"
        valid_request = EnrolRequest(secret=decode_token(run.invite("b")).secret)
        assert "tried too often" in call_until_rejected(enrol, valid_request)
    rejections = run.read_log("enrolment.refused")
    assert len(rejections) <= LOG_RATE.burst + 2
    assert re.match(r"rejected (127.0.0.1|\[::1\]):\d+: ", rejections[0]["message"])


def test_a_token_lookup_blocks_neither_the_event_loop_nor_the_state_thread(new_run):
    lookup = TokenLookupBreakpoint(b"a guess")
    run = start_coordinator(new_run(), lookup)
    a, _ = run.connect_clients("a", "b")
    with open_enrolment_channel(run) as channel:
        call = EnrolmentStub(channel).Enrol.future(EnrolRequest(secret=b"a guess"))
        wait_until(lookup.is_reached)
        a.submit_update(1)
        assert not call.done()
        lookup.resume()
        assert call.code() is StatusCode.PERMISSION_DENIED


def is_closed(connection):
    try:
        return not connection.recv(1, socket.MSG_DONTWAIT)
    except BlockingIOError:
        return False
    except ConnectionError:
        return True


def test_idle_sockets_cannot_exhaust_the_file_descriptors(new_run):
    limit_open_files = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (160, 160))
    run = start_coordinator(new_run(), limit_open_files, handshake_timeout_seconds=4)
    a, b = run.connect_clients("a", "b")
    with ExitStack() as stack:
        idle = [
            stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            for port in (run.port, run.port + 1)
            for _ in range(200)
        ]
        wait_until(lambda: sum(map(is_closed, idle)) >= 290)
        for round_number in (1, 2):
            a.submit_update(round_number)
            b.submit_update(round_number)
        wait_until(lambda: all(map(is_closed, idle)))
    assert run.connect_clients("c")[0].directive
    assert not run.read_log("store.failed")


def test_a_connection_without_a_call_is_closed_and_one_with_a_stream_is_not(new_run):
    run = start_coordinator(new_run(), idle_connection_timeout_seconds=0.5)
    (watching,) = run.connect_clients("a")
    idle, states = run.connect(watching.root, watch=False), []
    idle.stub.Describe(pb.DescribeRequest())
    idle.channel.subscribe(states.append)
    wait_until(lambda: grpc.ChannelConnectivity.IDLE in states)
    idle.channel.unsubscribe(states.append)
    assert watching.stream_errors.empty()


def test_uploads_on_dead_connections_do_not_delay_the_next(new_run):
    run = start_coordinator(new_run())
    a, _ = run.connect_clients("a", "b")
    a.wait_for_assignment(1)
    file, finished = pb.ModelFile(digest="0" * 32, size=5000), threading.Event()

    def generate_stalled_upload():
        yield pb.UploadPart(header=pb.UploadHeader(round=1, file=file, samples=1))
        finished.wait()

    stalled = [a.stub.Upload.future(generate_stalled_upload()) for _ in range(5)]
    wait_until(lambda: sum(call.done() for call in stalled) == 4)
    a.submit_update(1)
    assert all("was replaced" in call.details() for call in stalled)
    finished.set()


def test_a_model_above_the_size_limit_is_rejected_at_init(new_run, monkeypatch):
    monkeypatch.setattr(create_run, "MAX_MODEL_BYTES", 59)
    with pytest.raises(FedwardenError, match="Freeze some layers"):
        new_run()


@pytest.mark.soak
def test_thousands_of_simultaneous_calls_are_all_served(new_run):
    run = start_coordinator(new_run())
    root, coordinator = run.enrol_client("a"), psutil.Process(run.process.pid)
    checks = [HealthStub(run.connect(root, watch=False).channel).Check for _ in range(400)]
    for check in checks:
        check(HealthCheckRequest())
    coordinator.suspend()
    calls = [check.future(HealthCheckRequest()) for check in checks for _ in range(12)]
    coordinator.resume()
    assert {call.code() for call in calls} == {StatusCode.OK}
