import asyncio
import json
import select
import socket
from contextlib import ExitStack, closing, suppress
from email.message import Message
from http.client import HTTPConnection

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from fedwarden_server.settings.web import WebSettings
from fedwarden_server.web.access import get_rejection_reason
from fedwarden_server.web.app import MAX_LONG_POLLS
from fedwarden_server.web.server import MAX_CONNECTIONS, serve_http
from support.harness import run_cli, wait_until


def is_rejected(headers=None, source="127.0.0.1", path="/api/status", **settings):
    message = Message()
    for name, value in ({"Host": "127.0.0.1:7402"} | (headers or {})).items():
        message[name] = value
    return bool(get_rejection_reason(WebSettings(**settings), source, path, message))


def test_only_loopback_may_read_even_when_every_address_is_bound():
    assert not is_rejected(source="::1")
    assert not is_rejected(source="::ffff:127.0.0.1")
    assert is_rejected(source="192.0.2.7", listen="0.0.0.0")
    assert not is_rejected(source="::ffff:192.0.2.7", allow=["192.0.2.0/24"])
    assert is_rejected(source="198.51.100.7", allow=["192.0.2.0/24", "2001:db8::/32"])


@pytest.mark.parametrize("host", ["localhost:9000", "[::1]:7402", "Watch:7402", "ops.test"])
def test_configured_host_names_are_accepted(host):
    assert not is_rejected({"Host": host}, listen="watch", hosts=["ops.test"])


@pytest.mark.parametrize(
    "headers",
    [
        *({"Host": host} for host in ("other.test:7402", "localhost.other.test", "", "[")),
        *({"Origin": origin} for origin in ("http://127.0.0.1:8000", "null")),
        *({"Sec-Fetch-Site": site} for site in ("cross-site", "same-site")),
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"},
    ],
)
def test_other_names_and_origins_are_rejected(headers):
    assert is_rejected(headers)


def test_a_link_may_open_the_page_but_a_frame_may_not():
    assert not is_rejected({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, path="/")
    assert is_rejected({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "iframe"}, path="/")


def test_the_port_is_read_only_healthy_and_access_controlled(new_run, get):
    run = new_run(run={"rounds": 1}).serve("--stay")
    a, b = run.connect_clients("a", "b")
    assert get(run, "/healthz", {"Host": "other.test"}).text == "ok\n"
    check = health_pb2_grpc.HealthStub(a.channel).Check(health_pb2.HealthCheckRequest(), timeout=60)
    assert check.status == check.SERVING

    policy = get(run, "/").headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy
    assert "frame-ancestors 'none'" in policy
    assert "unsafe" not in policy
    for path in ("/", "/metrics", "/api/status", "/api/course", "/api/grid", "/api/closeup"):
        assert get(run, path).status == 200
        assert get(run, path, {"Host": "other.test"}).status == 403
    assert get(run, "/", {"X-Forwarded-For": "192.0.2.7"}, "HEAD").status == 200
    for path in ("/api/status", "/api/status/", "/api/grid?round=x"):
        assert get(run, path).headers["Cache-Control"] == "no-store"
    assert get(run, "/api/status", method="POST").status == 501
    assert get(run, "/../fedwarden.toml").status == 404
    assert get(run, f"/api/grid?round={10**30}").status == 400

    with ExitStack() as idle_connections:  # idle connections use up the limit, and delay no round
        for _ in range(MAX_CONNECTIONS + 8):
            idle_connections.enter_context(socket.create_connection(("127.0.0.1", run.port + 2)))
        a.submit_update(1)
        b.submit_update(1)
        wait_until(lambda: run.read_log("run.finished"))
    a.close_when_finished()
    b.close_when_finished()

    def is_finished():
        with suppress(ConnectionError):
            return json.loads(get(run, "/api/status").text)["finished"]

    wait_until(lambda: run.read_log("run.staying") and is_finished())
    run.process.terminate()
    assert run.process.wait(60) == 0
    assert not run.read_log("web.failed")


def test_idle_connections_are_limited_and_time_out(new_run, capfd):
    run = new_run()
    address = ("127.0.0.1", run.port + 2)

    def open_connections(stack, count):
        return [stack.enter_context(socket.create_connection(address, 60)) for _ in range(count)]

    def check_connection_limit():
        with ExitStack() as stack:
            *accepted, excess = open_connections(stack, MAX_CONNECTIONS + 1)
            assert excess.recv(1) == b""
            accepted[-1].sendall(b"GET /healthz HTTP/1.0\r\n\r\n")
            assert accepted[-1].recv(12) == b"HTTP/1.1 200"

    def check_idle_timeout():
        with ExitStack() as stack:
            silent, partial = open_connections(stack, 2)
            partial.sendall(b"GET / HT")
            for connection in (silent, partial):
                with suppress(ConnectionResetError):
                    assert connection.recv(1) == b""

    async def run_check(check, idle_timeout):
        with serve_http(run.directory, idle_timeout):
            await asyncio.to_thread(check)

    asyncio.run(run_check(check_connection_limit, 600))
    asyncio.run(run_check(check_idle_timeout, 0.2))
    assert capfd.readouterr().err == ""


def test_long_polls_are_limited_and_answered_at_the_stop(new_run):
    run = new_run()
    address = ("127.0.0.1", run.port + 2)

    def start_long_poll(stack):
        connection = stack.enter_context(closing(HTTPConnection(*address, timeout=60)))
        connection.request("GET", "/api/final")
        return connection

    async def stop_with_long_polls(stack):
        with serve_http(run.directory):
            connections = [start_long_poll(stack) for _ in range(MAX_LONG_POLLS + 1)]
            await asyncio.to_thread(select.select, [c.sock for c in connections], [], [], 60)
        return sorted((c.getresponse() for c in connections), key=lambda response: response.status)

    with ExitStack() as stack:
        responses = asyncio.run(stop_with_long_polls(stack))
        assert [response.status for response in responses] == [200] * MAX_LONG_POLLS + [204]
        assert json.load(responses[0])["status"]["rounds"] == 3


def test_a_port_in_use_is_a_clear_error(new_run):
    run = new_run()
    with socket.create_server(("127.0.0.1", run.port + 2)):
        result = run_cli("serve", "-d", run.root, check=False)
    assert result.returncode == 1
    assert f"cannot listen on 127.0.0.1:{run.port + 2} for the dashboard" in result.stderr
