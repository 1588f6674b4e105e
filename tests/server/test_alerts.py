import logging
import time

import pytest

from fedwarden_server.alerts import check_certificate_expiry, check_disk_space
from fedwarden_server.cli.backend import open_backend
from fedwarden_server.engine.scheduling import WaitReason, WaitState
from fedwarden_server.queries.dispatch import Query
from fedwarden_server.runtime.wait_logger import WaitLogger
from fedwarden_server.settings.schema import RunSettings
from fedwarden_server.storage.rows import RoundPhase, RoundRow
from support.harness import FEDWARDEN_COMMAND, wait_until

DAY = 86400


def get_alerts(run):
    state = open_backend(run.root).run_query(Query(topic="status"))
    return {alert["event"]: alert["message"] for alert in state["concerns"]}


@pytest.mark.parametrize(
    ("accuracy", "expected_rounds"),
    [
        ([0.5, 0.7, 0.8, 0.79, 0.81], []),
        ([0.8, 0.72, 0.8, 0.73, 0.82], []),  # a sample of clients makes it fluctuate
        ([0.8, 0.9, 0.84, 0.83, 0.7], [4]),
        ([0.8, 0.9, 0.3, 0.3, 0.9, 0.4], [3, 6]),
    ],
)
def test_falling_accuracy_is_reported_once_per_drop(
    new_run, write_history, accuracy, expected_rounds
):
    run = new_run()
    write_history(run, ["a"], len(accuracy), accuracy=accuracy)
    with run.open_journal() as journal:
        assert [
            e.round for e in journal.events.select("name = 'model.declining'")
        ] == expected_rounds
    if expected_rounds:
        _, best = max((value, number) for number, value in enumerate(accuracy, 1))
        assert f"`fedwarden rollback {best}`" in get_alerts(run)["model.declining"]
        run.apply_action("rollback", round=best)
    assert "model.declining" not in get_alerts(run)


def test_the_disk_alert_depends_on_the_bytes_per_round():
    assert check_disk_space(free_bytes=2 * 10**9, model_bytes=10**6, client_count=100) is None
    assert "2,000 MB free" in check_disk_space(2 * 10**9, 10**6, 1000).message


def test_serve_warns_of_a_filling_disk(new_run):
    full_disk_script = (
        "import shutil; real = shutil.disk_usage;"
        "shutil.disk_usage = lambda path: real(path)._replace(free=10**7);"
        "from fedwarden_common.cli import main; main()"
    )
    run = new_run().serve(command=[FEDWARDEN_COMMAND[0], "-c", full_disk_script])
    assert "10 MB free" in wait_until(lambda: get_alerts(run).get("disk.filling"))
    assert [entry["level"] for entry in run.read_log("disk.filling")] == ["warning"]


def test_only_a_certificate_that_is_overdue_is_named():
    expiries = {"renewing": 9.4 * DAY, "away": 3 * DAY}
    message = check_certificate_expiry(expiries, 14 * DAY, 999 * DAY, now=0).message
    assert "for away," in message
    assert "authority" in check_certificate_expiry({}, 14 * DAY, 30 * DAY, now=0).message


def test_a_certificate_near_expiry_is_reported_across_a_restart(new_run):
    run = new_run(network={"certificate_seconds": 4}).serve()
    run.enrol_client("away")
    run.process.terminate()
    run.process.wait()
    run.serve()
    assert "for away," in wait_until(lambda: get_alerts(run).get("certificate.expiring"))
    assert run.read_log("certificate.expiring")
    run.apply_action("revoke", "away")
    wait_until(lambda: "certificate.expiring" not in get_alerts(run))


def test_a_lost_quorum_is_an_alert_until_it_is_back(new_run):
    run = new_run(run={"deadline_seconds": 0.5, "quorum": 1}).serve()
    a, b = run.connect_clients("a", "b")
    a.submit_update(1)
    assert "waiting for b" in wait_until(lambda: get_alerts(run).get("round.no_quorum"))
    assert run.read_log("round.no_quorum")[0]["level"] == "warning"
    run.apply_action("pause")
    b.submit_update(1)
    wait_until(lambda: "round.no_quorum" not in get_alerts(run))


@pytest.mark.parametrize(
    ("training_seconds", "analysis_seconds", "phase", "warnings"),
    [
        (1, 4, RoundPhase.OPEN, 1),  # no one wait is long, but they add up
        (60, 4, RoundPhase.OPEN, 0),
        (0.01, 0.05, RoundPhase.OPEN, 0),
        (1, 30, RoundPhase.CLOSED, 0),  # lag 0 waits by design
    ],
)
def test_analysis_that_delays_rounds(
    caplog, monkeypatch, training_seconds, analysis_seconds, phase, warnings
):
    monkeypatch.setattr(logging.getLogger("fedwarden"), "propagate", True)
    wait_logger, now = WaitLogger(RunSettings(model="m")), time.monotonic()
    for number in range(1, 30):
        round_ = RoundRow(number=number, phase=RoundPhase.OPEN, base="", opened_at=0)
        wait_logger.record_wait(round_, WaitState(WaitReason.CLIENTS, ("a",)), now)
        for step in (training_seconds, analysis_seconds):
            wait_logger.record_wait(
                round_.replace(phase=phase), WaitState(WaitReason.ANALYSIS), now := now + step
            )
    logged_events = [record.event for record in caplog.records if record.levelno >= logging.WARNING]
    assert logged_events == ["analysis.behind"] * warnings
    assert len(wait_logger.alerts) == warnings
