import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from selenium.webdriver import ActionChains

from fedwarden_common.channel import open_channel
from fedwarden_common.data.contract import DataContract
from fedwarden_common.identity import compute_key_id, generate_key, serialize_key
from fedwarden_common.metrics import MetricSpec
from fedwarden_proto.v1 import federation_pb2 as pb
from fedwarden_proto.v1.federation_pb2_grpc import FederationStub
from fedwarden_server.identity.certificate_authority import CertificateAuthority
from fedwarden_server.storage.rows import ClientRow, SiteEvaluationRow
from support.dashboard import (
    FLAGGED,
    LOW_SCORE,
    assert_no_page_errors,
    find_element,
    get_text,
    open_dashboard,
    wait_for_cell,
    wait_for_text,
)
from support.harness import RawClient, run_cli, shift_weights, wait_until

HOSTILE = '</script><img src=x onerror="window.hacked=1"><!-- $script ${x} \'\u202e'
ESCAPED = HOSTILE.replace("\u202e", "\\u202e")


def test_ten_clients_through_a_ban_and_an_unban(browser, poisoned_run):
    run = poisoned_run(honest=[f"c{n}" for n in range(9)], rounds=9).serve()
    open_dashboard(browser, run)
    wait_for_text(browser, "#matrix", "No client has been invited yet")
    run.connect_all()
    run.submit_updates(1, 8.125)
    wait_for_text(browser, "#events", "round 1 of 9")
    wait_for_text(browser, "#standing h2", "mallorybanned")
    wait_for_cell(browser, "mallory", 1, FLAGGED)
    wait_for_cell(browser, "c0", 1, LOW_SCORE)
    assert "2 more clean intervals" in get_text(browser, "#standing")
    assert get_text(browser, ".row button").split()[:2] == ["mallory", "c0"]

    run.submit_updates(2, 0.125)
    run.submit_updates(3, 0.125)
    wait_for_text(browser, "#events", "mallory is unbanned")
    wait_for_cell(browser, "mallory", 3, LOW_SCORE)
    run.apply_action("ban", "c4", reason=HOSTILE)
    wait_for_text(browser, "#standing", f"By an operator: {ESCAPED}")
    find_element(browser, "[data-client=c7] button").click()
    wait_for_text(browser, "#standing h2", "c7trusted")
    assert browser.execute_script("return [window.hacked, document.images.length]") == [None, 0]
    assert_no_page_errors(browser)
    loaded_urls = browser.execute_script(
        "return performance.getEntriesByType('resource').map(r => r.name)"
    )
    assert {url.partition("/api/")[0] for url in loaded_urls} == {
        f"http://127.0.0.1:{run.port + 2}"
    }

    run.process.kill()
    wait_for_text(browser, "#state", "No connection")
    assert "mallory" in get_text(browser, "#matrix")


@pytest.fixture
def exit_stack():
    with ExitStack() as stack:
        yield stack


def test_a_thousand_connected_clients(browser, new_run, exit_stack):
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 1 << 14), hard_limit))
    names = [f"edge-{n}" for n in range(1000)]
    run = new_run(
        run={"min_clients": 1000},
        defence={"detector": "median"},
        median={"interval": 1, "delta": 0.05},
    )
    # Enrolled here in one commit, which avoids a thousand handshakes.
    authority, keys = (
        CertificateAuthority.load(run.directory.authority_file),
        {n: generate_key() for n in names},
    )
    with run.open_journal() as journal, journal.transaction():
        journal.clients.put(
            *(ClientRow(name=n, key_id=compute_key_id(keys[n].public_key())) for n in names)
        )
    run.serve()

    def connect(name):
        key = keys[name]
        identity = serialize_key(key) + authority.issue_client_certificate(
            name, "client", key.public_key(), 3600
        )
        channel = open_channel("127.0.0.1", run.port, authority.certificate_pem, identity)
        stub = FederationStub(exit_stack.enter_context(channel))
        stream = stub.Watch(pb.Hello(instance=name), wait_for_ready=True)
        return SimpleNamespace(stub=stub, stream=stream, directive=next(stream))

    def upload_update(name, peer):
        RawClient.upload(
            peer, 1, shift_weights(initial_weights, 8 if name == "edge-777" else 0.125)
        )

    initial_weights = run.export_model()
    with ThreadPoolExecutor(4) as pool:
        peers = list(pool.map(connect, names))
        open_dashboard(browser, run)
        wait_for_text(browser, "#tiles", "1,000 connected")
        wait_for_text(browser, "#round-pager", "rounds 1")
        list(pool.map(upload_update, names, peers))
    wait_until(lambda: time.sleep(0.3) or run.read_log("round.done"))
    wait_for_text(browser, "#standing h2", "edge-777banned")
    wait_for_cell(browser, "edge-777", 1, FLAGGED)
    assert "1–16 of 1,000" in get_text(browser, "#client-pager")  # noqa: RUF001
    find_element(browser, "#client-pager button:last-child").click()
    wait_for_text(browser, "#matrix", "edge-30")
    find_element(browser, "#filter").send_keys("e-99")
    wait_until(lambda: len(get_text(browser, ".row button").split()) == 11)
    assert_no_page_errors(browser)

    debug_events = {entry["event"] for entry in run.read_log() if entry["level"] == "debug"}
    assert "client.connected" in debug_events
    assert (
        sum(entry["level"] != "debug" for entry in run.read_log()) < 20
    )  # few lines above debug level


@pytest.mark.parametrize("is_live", [True, False], ids=["dashboard", "report"])
def test_a_long_history_with_hostile_text_everywhere(browser, new_run, write_history, is_live):
    run = new_run(
        run={"rounds": 200, "model": HOSTILE},
        defence={"detector": "median"},
        contract=DataContract(classes=("cat", HOSTILE, "owl")),
    )
    # No invitation would accept this name, but the page must not rely on that.
    write_history(run, [HOSTILE, "__proto__", "b"], 100, reason=HOSTILE, signal=HOSTILE)
    with run.open_journal() as journal:
        journal.site_evaluations.put(
            SiteEvaluationRow(round=100, client="b", samples=30, metrics={HOSTILE: 0.9}),
            SiteEvaluationRow(
                round=100, client="__proto__", samples=10, metrics={HOSTILE: 0.5, "valueOf": 1}
            ),
        )
    if is_live:
        open_dashboard(browser, run.serve())
    else:
        run_cli("report", run.work_directory / "report.html", "-d", run.root)
        browser.get((run.work_directory / "report.html").as_uri())
    wait_for_text(browser, "#finding", "Round 100: flagged")
    for selector in ("#run", "#matrix", "#standing h2", "#standing p", "#events"):
        assert ESCAPED in get_text(browser, selector)
    # The name contains "error", so lower is better.
    assert get_text(browser, "#sites p") == f"Worst served: b, with the highest {ESCAPED}"
    assert get_text(browser, "#sites td").split("\n") == [
        *("Weighted mean of sites' values", "", "0.8", "1"),
        *("b", "30", "0.9", "\N{EN DASH}"),
        *("__proto__", "10", "0.5", "1"),
    ]
    assert f"cat90%{ESCAPED}10%" in get_text(browser, "#finding")
    assert get_text(browser, ".gauge.anomalous + span").split("\n") == [
        "12.5, ban at 8",
        "9",
        "10%",
    ]
    assert len(browser.find_elements("css selector", ".chart canvas")) == 4

    assert "Retracted: round 3" in get_text(browser, "#standing")
    assert ("Report of" in get_text(browser, "#progress")) is not is_live
    find_element(browser, "#round-pager button").click()
    wait_for_text(browser, "#round-pager", "rounds 1\N{EN DASH}60")
    ActionChains(browser).move_to_element(
        find_element(browser, ".row[data-client] canvas")
    ).perform()
    assert f"{ESCAPED}, round 3" in get_text(browser, "#tooltip")
    assert "flagged: score 9, threshold 4" in get_text(browser, "#tooltip")
    assert browser.execute_script("return [window.hacked, document.images.length]") == [None, 0]
    assert_no_page_errors(browser)


def test_another_page_cannot_read_the_data(browser, new_run, tmp_path):
    run = new_run().serve()
    run.invite("secret-name")
    port, site = run.port + 2, tmp_path / "site"
    site.mkdir()
    attempts = """
        const [base, done] = arguments;
        const read = (path, options) => fetch(base + path, options).then((r) => r.text(), () => "");
        const load = (tag, path) => new Promise((resolve) => {
            const node = Object.assign(document.createElement(tag), { src: base + path });
            node.onload = () => resolve(node.contentDocument?.body.textContent ?? tag + " loaded");
            node.onerror = () => resolve("");
            document.body.append(node);
        });
        Promise.all([
            read("/api/status"), read("/api/status", { mode: "no-cors" }), read("/metrics"),
            load("script", "/api/status"), load("iframe", "/api/status"),
        ]).then(done);
    """
    handler = partial(SimpleHTTPRequestHandler, directory=site)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as other_server:
        threading.Thread(target=other_server.serve_forever, args=[0.05], daemon=True).start()
        for host in ("other.test", "127.0.0.1"):  # another site, and another port of this machine
            browser.get(f"http://{host}:{other_server.server_port}/")
            results = browser.execute_async_script(attempts, f"http://127.0.0.1:{port}")
            assert results == ["", "", "", "", "iframe loaded"]
        other_server.shutdown()

    # After DNS rebinding, the other page's name leads to the coordinator.
    browser.get(f"http://other.test:{port}/api/status")
    assert "does not answer to that name" in browser.page_source
    open_dashboard(browser, run)  # whereas the dashboard's own page can
    fetch_script = "fetch('/api/status').then((r) => r.text()).then(arguments[0])"
    assert "secret-name" in browser.execute_async_script(fetch_script)


def test_the_primary_metric_leads_and_a_custom_name_stays_text(browser, new_run, write_history):
    run = new_run(run={"rounds": 9})
    write_history(run, ["a"], 3)
    specs = [MetricSpec(name=name, higher_is_better=False) for name in (HOSTILE, "loss")]
    manifest = run.directory.manifest.model_copy(update={"metrics": tuple(specs)})
    run.directory.manifest_file.write_text(manifest.model_dump_json())
    with run.open_journal() as journal:
        for number, value in enumerate([30, 20, 21], 1):
            journal.rounds.put(journal.get_round(number).with_metrics({HOSTILE: value, "loss": 3}))
    report_path = run.work_directory / "report.html"
    run_cli("report", report_path, "-d", run.root)
    browser.get(report_path.as_uri())
    wait_for_text(browser, "#tiles", f"{ESCAPED}21.0▲ 1.0loss 3.000 · best 20.0 in round 2")
    assert get_text(browser, "#metric-name option:checked") == ESCAPED
    find_element(browser, "#metric-name option:last-child").click()
    wait_until(lambda: browser.execute_script("return trendCharts.series.name") == "loss")
    assert_no_page_errors(browser)
