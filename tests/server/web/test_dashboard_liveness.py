"""The page and `status` while a real coordinator waits, stalls, freezes and exits."""

import os
import re
import signal
import time
from pathlib import Path

from fedwarden_server.cli.backend import open_backend
from fedwarden_server.cli.formatting import format_status
from fedwarden_server.queries.dispatch import Query
from fedwarden_server.queries.results import RunStatus
from fedwarden_server.queries.status import HEARTBEAT_TIMEOUT_SECONDS
from support.dashboard import (
    assert_no_page_errors,
    find_element,
    get_text,
    open_dashboard,
    read_tooltips,
    refresh_page,
    wait_for_text,
)
from support.harness import run_cli, wait_until


def get_status_text(run):
    status = RunStatus.model_validate(open_backend(run.root).run_query(Query(topic="status")))
    return "\n".join(format_status(status, Path(), show_all=False))


def test_invited_clients_are_awaited_but_not_trusted(browser, new_run, resize_viewport):
    run = new_run().serve()
    open_dashboard(browser, run)
    wait_for_text(browser, "#progress", "add 2 more with fedwarden invite NAME")
    names = [f"st-marys-university-hospital-{index}" for index in range(3)]
    open_backend(run.root).create_invitations(names, "client", 600)
    expected = f"round 1 needs 2; invited, and yet to join with their tokens: {', '.join(names)}"
    wait_for_text(browser, "#progress", expected)
    assert get_text(browser, "#progress").endswith(expected)
    assert run.read_log("round.waiting")[-1]["message"].endswith(expected)
    assert "0 trusted · 3 invited" in get_text(browser, "#tiles")
    assert get_text(browser, ".row .badge").split() == ["invited"] * 3
    assert f"{expected}\n" in get_status_text(run)
    assert "Clients  3 invited; 0 connected\n" in get_status_text(run)
    for width in (1440, 375):
        resize_viewport(width, 700)
        refresh_page(browser)
        assert_no_page_errors(browser)

    run.invite("late", seconds=0.001)
    wait_until(lambda: "`fedwarden invite NAME` replaces: late" in get_status_text(run))


def test_a_stalled_round_a_frozen_coordinator_and_the_end_of_the_run(browser, new_run):
    run = new_run(run={"rounds": 1, "min_clients": 3}).serve()
    a, b, stalled = run.connect_clients("a", "b", "stalled")
    stalled.wait_for_assignment(1)
    open_dashboard(browser, run)
    refresh_page(browser)
    assert list(read_tooltips(browser).values()) == [["update: no answer yet"]] * 3
    a.submit_update(1)
    b.submit_update(1)
    wait_for_text(browser, "#progress", "Round 1 is waiting for stalled,")
    refresh_page(browser)
    assert read_tooltips(browser) == {
        ("a", 1): ["update: received, awaiting analysis"],
        ("b", 1): ["update: received, awaiting analysis"],
        ("stalled", 1): ["update: no answer yet"],
    }

    stalled.close()
    wait_for_text(browser, "#tiles", "1 offline")
    assert get_text(browser, "[data-client]").split() == [
        "stalledtrustedoffline",
        "atrusted",
        "btrusted",
    ]
    assert "3 trusted; 2 connected; offline: stalled\n" in get_status_text(run)
    stalled = run.connect(stalled.root)
    wait_for_text(browser, "#tiles", "3 connected")

    run.process.send_signal(signal.SIGSTOP)
    wait_for_text(browser, "#state", "Not responding")
    assert "This is its state as of" in get_text(browser, "#alerts")
    os.utime(run.directory.live_file, (0, time.time() - HEARTBEAT_TIMEOUT_SECONDS))
    assert "1 of 1, not responding" in get_status_text(run)
    run.process.send_signal(signal.SIGCONT)
    wait_for_text(browser, "#state", "Running")
    wait_until(lambda: "1 of 1, running" in get_status_text(run))

    # A hidden tab does not poll, and must still end on the final state.
    browser.execute_script("Object.defineProperty(document, 'hidden', { value: true })")
    stalled.submit_update(1)
    run.clients = [a, b, stalled]
    run.finish()
    wait_for_text(browser, "#progress", "As of")
    refresh_page(browser)  # which fails, because the coordinator has exited
    assert (get_text(browser, "#state"), get_text(browser, "#alerts")) == ("Complete", "")
    assert "updates: 3 used" in get_text(browser, "#tiles")
    find_element(browser, "[data-client=stalled] button").click()
    wait_for_text(browser, "#standing h2", "stalledtrusted")

    run_cli("report", report_path := run.work_directory / "report.html", "-d", run.root)
    browser.get(report_path.as_uri())
    wait_for_text(browser, "#progress", "The run is complete")
    assert re.match(r"Report of \d+ \w+ 20\d\d, \d\d:\d\d", get_text(browser, "#progress"))
