import json
import os
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import Queue

import pytest

from fedwarden_server.web import webhook
from support.harness import create_run_directory, run_cli, wait_until

SECRET = "s3cr3t"


@pytest.fixture
def receiver():
    """Responds to each POST with the next status in `statuses`, and blocks until there is one.

    A 429 has `retry_after` as its Retry-After header.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.posts.put(body | {"path": self.path, "login": self.headers["Authorization"]})
            self.send_response_only(status := server.statuses.get())
            if status == 429:
                self.send_header("Retry-After", server.retry_after)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.statuses = Queue(), Queue()
        server.url = f"http://me:{SECRET}@127.0.0.1:{server.server_port}/hook/{SECRET}"
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


def test_a_hanging_then_failing_webhook_delays_no_round_and_loses_nothing(new_run, receiver, get):
    run = new_run(run={"rounds": 9, "grace_seconds": 100}, web={"webhook": receiver.url}).serve()
    a, b = run.connect_clients("a", "b")
    run.apply_action("ban", "b", reason="<!channel>")
    first = receiver.posts.get(timeout=60)
    assert first["text"] == "Fedwarden: b is now banned: &lt;!channel&gt;"
    assert (first["event"], first["client"], first["reason"]) == (
        "client.banned",
        "b",
        "<!channel>",
    )
    assert (first["path"], first["login"]) == (f"/hook/{SECRET}", "Basic bWU6czNjcjN0")
    for round_number in (1, 2):  # the POST is still pending
        a.submit_update(round_number)
        b.submit_update(round_number)
    a.wait_for_assignment(3)
    run.apply_action("unban", "b")
    for status in (302, 200, 200):
        receiver.statuses.put(status)
    retried, second = receiver.posts.get(timeout=60), receiver.posts.get(timeout=60)
    assert (retried, second["event"]) == (first, "client.unbanned")
    assert len(run.read_log("webhook.failed")) == 1

    outputs = [get(run, path).text for path in ("/", "/api/status", "/api/course", "/metrics")]
    run.process.terminate()
    run.process.wait()
    run.apply_action("ban", "a")
    receiver.statuses.put(200)
    run.serve()
    assert receiver.posts.get(timeout=60)["client"] == "a"
    run_cli("report", run.work_directory / "report.html", "-d", run.root)
    outputs += [run.log_file.read_text(), (run.work_directory / "report.html").read_text()]
    assert not any(SECRET in text for text in outputs)


def test_no_error_contains_the_url(new_run):
    run = new_run()
    run.invite("a")
    env = os.environ | {"FEDWARDEN_WEBHOOK": f"http://127.0.0.1:{SECRET}/"}
    result = run_cli("serve", "-d", run.root, env=env, check=False)
    assert "$FEDWARDEN_WEBHOOK: the webhook must be" in result.stderr
    # The enrolment port belongs to this run, and does not speak HTTP.
    run.serve(env={"FEDWARDEN_WEBHOOK": f"http://127.0.0.1:{run.port + 1}/{SECRET}"})
    run.apply_action("ban", "a")
    wait_until(lambda: run.read_log("webhook.failed"))
    assert SECRET not in result.stderr + run.log_file.read_text()


@contextmanager
def start_webhook(root, **web):
    """Yields a started `Webhook`, and a function that records an event and notifies it."""
    directory = create_run_directory(root, web=web)
    instance = webhook.create_webhook(directory)

    def record_event(name, message):
        with journal.transaction():
            journal.record_event("warning", name, message)
        instance.on_event(journal.events.get_by_name(name)[-1])

    with closing(directory.open_journal()) as journal:
        instance.start()
        yield instance, record_event
        instance.stop()


def test_discord_receives_bans_and_alarms_and_a_rejected_event_blocks_none(
    tmp_path, receiver, caplog
):
    names = ["client.banned", "round.missed", "defence.alarm", "model.declining"]
    for status in (200, 400, 200):
        receiver.statuses.put(status)
    with start_webhook(tmp_path, webhook=receiver.url, webhook_format="discord") as (_, record):
        for name in names:
            record(name, name)
        posts = [receiver.posts.get(timeout=60) for _ in range(3)]
    names.remove("round.missed")
    assert [post["content"] for post in posts] == [f"Fedwarden: {name}" for name in names]
    assert {(post["path"], post["login"]) for post in posts} == {
        (f"/hook/{SECRET}?wait=true", "Basic bWU6czNjcjN0")
    }
    assert "status 400, so it is not sent again. Check that web.webhook_format" in caplog.text


def test_retry_after_is_obeyed_despite_new_events_and_the_exit(tmp_path, receiver, monkeypatch):
    monkeypatch.setattr(webhook, "DRAIN_TIMEOUT_SECONDS", 0.3)
    receiver.retry_after = "0.01"
    with start_webhook(tmp_path, webhook=receiver.url) as (instance, record_event):
        record_event("client.banned", "first")
        receiver.statuses.put(429)
        assert receiver.posts.get(timeout=60) == receiver.posts.get(timeout=60)
        receiver.retry_after = "3600"
        receiver.statuses.put(429)
        record_event("client.banned", "second")
    instance._thread.join(60)
    assert receiver.posts.empty() and not instance._thread.is_alive()


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("30", 30),
        ("1.5", 1.5),
        ("Thu, 01 Jan 1970 00:02:00 GMT", 20),
        ("Thu, 01 Jan 1970 00:01:00 GMT", 0),
        ("inf", webhook.MAX_RETRY_AFTER_SECONDS),
        *((invalid, 0) for invalid in ("", "soon", "-5", "nan")),
    ],
)
def test_retry_after_is_seconds_or_a_date(header, expected):
    assert webhook.parse_retry_after(header, now=100) == expected
