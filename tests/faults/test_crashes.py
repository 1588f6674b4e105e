"""A run that is killed repeatedly has exactly the result of an uninterrupted one."""

import itertools
import random
import signal
import time
from collections import Counter
from contextlib import suppress

import pytest

from fedwarden_client import FedwardenError, join
from fedwarden_server.admin.actions import Action
from fedwarden_server.cli.grpc_backend import connect_as_owner
from support.fault_injection import (
    WriteFaultInjector,
    launch_coordinator,
    start_coordinator,
)
from support.harness import TIMEOUT_SECONDS, wait_until
from support.scripted_clients import (
    CLIENT_NAMES,
    assert_no_data_loss,
    build_linear_model,
    read_history,
    run_in_background,
)

# A restart after the clients have exited waits for this whole timeout.
DRAIN_SECONDS = 4
DEFENCES = {
    "warden": {"detector": "warden"},
    "lag 0": {"detector": "median", "lag": 0, "retract": True, "clip": True},
}
_baseline_histories = {}


@pytest.fixture
def check_recovery(new_run, start_clients):
    """A function that compares a run under `supervise` with an uninterrupted baseline run."""

    def run_scenario(supervise, defence, rounds):
        run = new_run(
            model=build_linear_model(),
            defence=DEFENCES[defence],
            median={"interval": 1},
            run={"rounds": rounds, "min_clients": len(CLIENT_NAMES), "sample": 0.8}
            | {"grace_seconds": 600, "reconnect_seconds": 600}
            | {"keep_updates": 3, "keep_models": 2},
        )
        start_coordinator(run)
        directories = [run.enrol_client(name) for name in CLIENT_NAMES]
        run.process.kill()
        run.process.wait()
        clients = start_clients(directories)
        supervise(run)
        assert run.process.wait(TIMEOUT_SECONDS) == 0, run.log_file.read_text()[-3000:]
        assert_no_data_loss(run, clients)
        return read_history(run)

    def check_recovery(supervise, defence="warden", rounds=10):
        if (defence, rounds) not in _baseline_histories:
            _baseline_histories[defence, rounds] = run_scenario(launch_coordinator, defence, rounds)
        expected = _baseline_histories[defence, rounds]
        assert "client.banned" in {name for _, name, _ in expected["decisions"]}
        assert any(row["retracted_in"] for row in expected["participations"]) or "0" in defence
        assert run_scenario(supervise, defence, rounds) == expected

    return check_recovery


def create_write_fault_supervisor(injector, exit_code):
    def supervise(run):
        while code := launch_coordinator(run, injector, drain_seconds=DRAIN_SECONDS).process.wait(
            TIMEOUT_SECONDS
        ):
            assert code == exit_code, run.log_file.read_text()[-3000:]
            assert len(injector.read_sites()) < 500

    return supervise


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("defence", ["warden", pytest.param("lag 0", marks=pytest.mark.soak)])
def test_a_kill_at_each_write_site_preserves_the_result(check_recovery, tmp_path, defence):
    injector = WriteFaultInjector(tmp_path / "steps")
    check_recovery(create_write_fault_supervisor(injector, -signal.SIGKILL), defence)
    sites = injector.read_sites()
    print(f"killed at {len(sites)} write sites")
    functions = (
        "move_update",
        "commit_close",
        "commit_verification",
        "save_model",
        "apply_early_decisions",
        "finish_job",
        "prune_models",
    )
    for function in functions:
        assert any(function in site for site in sites), function


def test_a_kill_at_each_write_of_an_enrolment_or_a_ban_loses_neither(new_run, tmp_path):
    injector, run = WriteFaultInjector(tmp_path / "steps"), new_run()

    def enrol_and_ban():
        join(run.invite("a"), tmp_path / "a", timeout=TIMEOUT_SECONDS)
        while True:
            with suppress(FedwardenError):
                return connect_as_owner(run.directory, "olga").apply_action(
                    Action(verb="ban", client="a")
                )
            time.sleep(0.05)

    future = run_in_background(enrol_and_ban)
    while not future.done():
        launch_coordinator(run, injector)
        wait_until(lambda: future.done() or run.process.poll())
    assert "a is banned" in future.result()
    run.process.kill()
    run.process.wait()
    assert start_coordinator(run).connect(tmp_path / "a").standing == "banned"
    assert sum("redeem" in site or "apply_action" in site for site in injector.read_sites()) == 4
    with run.open_journal() as journal:
        for name in ("client.enrolled", "client.banned"):
            assert len(journal.events.get_by_name(name)) == 1


def test_a_full_disk_at_each_write_site_preserves_the_result(check_recovery, tmp_path):
    injector, logs = WriteFaultInjector(tmp_path / "steps", kill=False), []

    def supervise(run):
        create_write_fault_supervisor(injector, 1)(run)
        logs.extend(run.log_file.read_text().splitlines())

    check_recovery(supervise)
    print(f"the disk was full at {len(injector.read_sites())} write sites")
    error_lines = [line for line in logs if line.startswith("error: ")]
    assert len(error_lines) >= 5
    assert all("space" in line and "Nothing committed is lost" in line for line in error_lines)


def create_random_kill_supervisor(rng, kill_counts, max_kills):
    def supervise(run):
        while kill_counts.total() < max_kills:
            size = run.log_file.stat().st_size
            process = launch_coordinator(run, drain_seconds=DRAIN_SECONDS).process
            # Most kills wait for some progress, so that they hit rounds on a machine of any speed.
            target_size = size + rng.choice([0, *[rng.randrange(2500)] * 7])
            while process.poll() is None and run.log_file.stat().st_size < target_size:
                time.sleep(0.002)
            time.sleep(rng.uniform(0, 0.1))
            process.kill()
            if process.wait() == 0:
                return
            assert process.poll() == -signal.SIGKILL, run.log_file.read_text()[-3000:]
            with run.open_journal() as journal:
                kill_counts[journal.get_latest_round().number] += 1
        launch_coordinator(run, drain_seconds=DRAIN_SECONDS)

    return supervise


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("count", "rounds"), [(6, 10), pytest.param(200, 20, marks=pytest.mark.soak)]
)
def test_kills_at_random_times_preserve_the_result(check_recovery, count, rounds):
    rng, kill_counts = random.Random(6), Counter()
    for defence in itertools.cycle(DEFENCES):
        check_recovery(create_random_kill_supervisor(rng, kill_counts, count), defence, rounds)
        print(f"{defence}: {kill_counts.total()} kills so far")
        if kill_counts.total() == count:
            break
    print(f"{kill_counts.total()} kills, by round: {sorted(kill_counts.items())}")


def test_sigterm_stops_cleanly_and_preserves_the_result(check_recovery):
    def supervise(run):
        for closed_count in (2, 5):
            start_coordinator(run)
            wait_until(lambda count=closed_count: len(run.read_log("round.closed")) >= count)
            run.process.terminate()
            assert run.process.wait(TIMEOUT_SECONDS) == 0
        assert run.read_log("run.stopped")
        launch_coordinator(run, drain_seconds=DRAIN_SECONDS)

    check_recovery(supervise)
