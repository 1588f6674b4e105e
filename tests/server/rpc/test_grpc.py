"""The behaviour of gRPC that the design depends on, which an upgrade could change."""

import asyncio
import socket
import threading
import time
from functools import partial
from queue import Queue

import grpc
import pytest

from fedwarden_common import channel
from fedwarden_proto.v1 import federation_pb2 as pb
from fedwarden_server.runtime.limits import DEFAULT_LIMITS
from support.fault_injection import break_authentication, override_options, start_coordinator
from support.harness import TIMEOUT_SECONDS
from support.tcp_proxy import LinkConditions, TcpProxy


def run_with_server(handler, run_client):
    """Serves one bare `grpc.aio` method, and calls `run_client(port)` on a thread."""

    async def serve_client():
        server = grpc.aio.server()
        method = grpc.stream_unary_rpc_method_handler(handler)
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("t", {"m": method})])
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        try:
            await asyncio.to_thread(run_client, port)
        finally:
            await server.stop(0)

    asyncio.run(serve_client())


def start_call(port, parts):
    insecure_channel = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])
    return insecure_channel.stream_unary("/t/m").future(parts)


def test_a_reset_connection_cancels_the_handler_and_gives_another_reader_eof():
    observations, finished = Queue(), threading.Event()

    async def read_all(context):
        while (part := await context.read()) is not grpc.aio.EOF:
            observations.put(part)
        observations.put("eof")

    async def handle_call(_, context):
        reader = asyncio.create_task(read_all(context))
        try:
            await asyncio.Future()
        except asyncio.CancelledError:
            observations.put("cancelled")
            await reader

    def generate_parts():
        yield b"half"
        finished.wait()

    def run_client(port):
        proxy = TcpProxy(port, LinkConditions)
        call = start_call(proxy.port, generate_parts())
        assert observations.get(timeout=TIMEOUT_SECONDS) == b"half"
        proxy.close()
        assert {
            observations.get(timeout=TIMEOUT_SECONDS),
            observations.get(timeout=TIMEOUT_SECONDS),
        } == {
            "eof",
            "cancelled",
        }
        assert call.code() is grpc.StatusCode.UNAVAILABLE
        finished.set()

    run_with_server(handle_call, run_client)


def test_an_unhandled_exception_leaks_its_text_to_the_peer():
    async def handle_call(*_):
        raise KeyError("a secret")

    def run_client(port):
        assert "a secret" in start_call(port, iter([b""])).details()

    run_with_server(handle_call, run_client)


def test_the_coordinator_does_not_leak_an_unhandled_exception(new_run):
    run = start_coordinator(new_run(), partial(break_authentication, "a_secret"))
    with pytest.raises(grpc.RpcError) as failure:
        run.connect(run.enrol_client("a"), watch=False).stub.Describe(pb.DescribeRequest())
    assert failure.value.details() == "the coordinator failed; its log has the cause"
    assert "a_secret" in run.read_log("call.failed")[0]["message"]
    run.log_file.unlink()  # the fixture fails a test whose log has that event


def test_two_coordinators_cannot_share_a_port(new_run):
    first = start_coordinator(new_run())
    second = new_run(network={"port": first.port}, web={"listen": "127.0.0.2"})
    assert start_coordinator(second).process.wait(TIMEOUT_SECONDS) == 1
    assert "cannot listen on" in second.log_file.read_text()
    with pytest.raises(OSError, match="in use"):
        socket.create_server(("127.0.0.1", first.port), reuse_port=True)


def test_both_sides_agree_on_how_often_to_ping():
    ping_interval_seconds = dict(channel._CLIENT_OPTIONS)["grpc.keepalive_time_ms"] / 1000
    assert ping_interval_seconds > 2 * DEFAULT_LIMITS.min_ping_interval_seconds


@pytest.mark.parametrize(("min_interval", "survives"), [(0.05, True), (300, False)])
def test_pings_on_an_idle_stream_must_respect_the_minimum_interval(
    new_run, monkeypatch, min_interval, survives
):
    options = override_options(channel._CLIENT_OPTIONS, {"grpc.keepalive_time_ms": 200})
    monkeypatch.setattr(channel, "_CLIENT_OPTIONS", options)
    run = start_coordinator(new_run(), min_ping_interval_seconds=min_interval)
    (client,) = run.connect_clients("a")
    if survives:
        time.sleep(5)
        assert client.stream_errors.empty()
    else:
        assert "pings" in client.stream_errors.get(timeout=TIMEOUT_SECONDS).details().lower()
