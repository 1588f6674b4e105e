"""Certificates that last seconds, and clocks that disagree."""

import ssl
import threading
import time

import pytest

from fedwarden_client import AuthenticationError, CoordinatorUnreachableError, connect, join
from fedwarden_common.credentials import Credentials
from fedwarden_server.cli.backend import open_backend
from fedwarden_server.queries.dispatch import Query
from fedwarden_server.storage.rows import ParticipationStatus
from support.clocks import build_clock_skew_command, expire_certificate
from support.harness import TIMEOUT_SECONDS, build_tiny_model, run_cli, wait_until

LIFETIME_SECONDS = 6
ROUND_COUNT = 12


def fetch_server_certificate(port):
    return ssl.get_server_certificate(("127.0.0.1", port))


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_run_outlives_several_certificates_and_loses_no_round(new_run, caplog):
    run = new_run(
        run={"rounds": ROUND_COUNT}, network={"certificate_seconds": LIFETIME_SECONDS}
    ).serve()
    operator_directory, started_at = run.enrol_client("olga", "operator"), time.monotonic()
    certificates = [fetch_server_certificate(run.port + 1)]

    def run_client(name, startup_delay, long_round):
        with connect(run.enrol_client(name)) as federation:
            time.sleep(startup_delay)
            for round_ in federation.rounds(build_tiny_model()):
                time.sleep(LIFETIME_SECONDS + 1 if round_.number == long_round else 0.5)
                assert round_.submit(samples=1).accepted

    def start_client(*arguments):
        thread = threading.Thread(target=run_client, args=arguments, daemon=True)
        thread.start()
        return thread

    def is_nearly_finished():
        time.sleep(0.5)
        certificates.append(fetch_server_certificate(run.port + 1))
        return (
            open_backend(operator_directory).run_query(Query(topic="status"))["round"]
            >= ROUND_COUNT - 4
        )

    # One is slow to load its data, and the other trains once for longer than a lifetime.
    clients = [start_client("a", LIFETIME_SECONDS + 1, 0), start_client("b", 0, 3)]
    wait_until(is_nearly_finished)
    for client in clients:
        client.join(TIMEOUT_SECONDS)
    run.finish()

    assert time.monotonic() - started_at > 3 * LIFETIME_SECONDS
    assert len(set(certificates)) > 3
    with run.open_journal() as journal:
        statuses = [row.outcome for row in journal.participations.select()]
    assert statuses == [ParticipationStatus.ACCEPTED] * 2 * ROUND_COUNT
    assert len(run.read_log("run.started")) == 1
    assert not run.read_log("client.cloned")
    assert not [record.message for record in caplog.records if record.levelname == "WARNING"]


def test_an_expired_certificate_reports_how_to_rejoin(new_run):
    run = new_run().serve()
    directory = run.enrol_client("a")
    run.apply_action("ban", "a")
    expire_certificate(run, directory)
    result = run_cli("train", "--data", "mnist-sample", "-d", directory, check=False)
    assert result.returncode == 1
    assert "the certificate expired at" in result.stderr
    assert "`fedwarden invite a -d RUN_DIR`, then run " in result.stderr
    assert f"`fedwarden join TOKEN -d {directory}`" in result.stderr
    join(run.invite("a"), directory)
    with connect(directory) as federation:
        assert federation.standing == "banned"


def test_a_clock_before_the_issue_date_is_reported(new_run, monkeypatch):
    credentials = Credentials(new_run().serve().enrol_client("a"))
    monkeypatch.setattr(time, "time", lambda: 86400.0)  # a device without a real-time clock
    with pytest.raises(AuthenticationError, match=r"clock says 1970.*timedatectl"):
        connect(credentials.directory)


@pytest.mark.parametrize(
    ("offset", "expected"), [(3 * 3600, "3 h behind"), (-30 * 86400, "25 days ahead of")]
)
def test_join_reports_clock_skew(new_run, tmp_path, offset, expected):
    run = new_run().serve(command=build_clock_skew_command(offset))
    with pytest.raises(
        CoordinatorUnreachableError, match=f"clock is at least {expected} the coordinator's. Set"
    ):
        join(run.invite("a"), tmp_path / "a", timeout=0)
