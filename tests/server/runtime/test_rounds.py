"""Rounds of a real coordinator process, from upload to export."""

import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from fedwarden_proto.v1 import federation_pb2 as pb
from support.harness import run_cli, shift_weights, wait_until


def assert_close(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-5, atol=1e-6)


def test_the_aggregate_is_the_weighted_mean(new_run):
    run = new_run(run={"rounds": 1, "min_clients": 3}).serve()
    clients, rng = run.connect_clients("a", "b", "c"), np.random.default_rng(0)
    sample_counts, updates = [100, 150, 220], []
    for client, sample_count in zip(clients, sample_counts, strict=True):
        updates.append(
            {k: rng.random(v.shape, np.float32) for k, v in client.download_weights(1).items()}
        )
        client.upload(1, updates[-1], sample_count)
    run.finish()
    mean = {
        k: np.average([s[k] for s in updates], axis=0, weights=sample_counts) for k in updates[0]
    }
    assert_close(run.export_model(), mean)


def test_the_next_round_opens_before_the_analysis_and_omits_the_flagged_client(new_run):
    run = new_run(
        run={"rounds": 3, "min_clients": 4}, defence={"detector": "median"}, median={"interval": 1}
    ).serve()
    *honest, mallory = run.connect_clients("a", "b", "c", "mallory")
    (worker,) = wait_until(psutil.Process(run.process.pid).children)
    worker.suspend()
    try:
        for round_number in (1, 2):
            start = honest[0].download_weights(round_number)
            for client, delta in zip([*honest, mallory], (0.1, 0.2, 0.3, 50), strict=True):
                client.submit_update(round_number, delta)
        with run.open_journal() as journal:  # round 2 has all updates, but cannot close
            assert journal.get_latest_round().number == 2
            assert not journal.findings.select()
        assert mallory.standing == "trusted"
    finally:
        worker.resume()
    wait_until(lambda: mallory.standing == "banned")
    assert mallory.directive.ground == pb.GROUND_GEOMETRY
    assert_close(honest[0].download_weights(3), shift_weights(start, 0.2))
    (ban,) = run.read_log("client.banned")
    assert (ban["client"], ban["round"]) == ("mallory", 1)
    assert "49.8" in ban["message"]


def test_a_huge_reported_sample_count_does_not_dominate(new_run):
    run = new_run(run={"rounds": 1, "min_clients": 3}).serve()
    a, b, exaggerator = run.connect_clients("a", "b", "exaggerator")
    start = a.submit_update(1, 0, sample_count=100)
    b.submit_update(1, 0, sample_count=100)
    exaggerator.submit_update(1, 3, sample_count=10**9)
    run.finish()
    assert_close(run.export_model(), shift_weights(start, 1))


def test_a_hung_client_costs_one_deadline_and_is_named(new_run):
    run = new_run(run={"rounds": 4, "min_clients": 3, "deadline_seconds": 3}).serve()
    a, b, _ = run.connect_clients("a", "b", "hung")
    for round_number in range(1, 5):
        a.submit_update(round_number)
        b.submit_update(round_number)
    run.finish()
    waits = [e for e in run.read_log("round.waiting") if e["round"] and "hung" in e["clients"]]
    assert {entry["round"] for entry in waits} == {1}
    assert run.read_log("round.missed")[0]["clients"] == ["hung"]


def test_a_killed_client_is_not_waited_for_or_selected_again(new_run):
    run = new_run(run={"min_clients": 3, "deadline_seconds": 3600, "reconnect_seconds": 0.2})
    run.serve()
    root = run.enrol_client("killed")
    a, b = run.connect_clients("a", "b")
    process = run.spawn(
        [sys.executable, Path(__file__).with_name("idle_client.py"), root],
        run.work_directory / "killed.log",
    )
    a.wait_for_assignment(1)
    os.kill(process.pid, signal.SIGKILL)
    for round_number in (1, 2, 3):
        a.submit_update(round_number)
        b.submit_update(round_number)
    run.finish()
    assert [entry["asked"] for entry in run.read_log("round.done")] == [3, 2, 2]


def test_a_stalling_banned_client_costs_no_deadline(new_run):
    run = new_run(run={"min_clients": 3, "deadline_seconds": 3600, "grace_seconds": 0.2}).serve()
    a, b, stalled = run.connect_clients("a", "b", "stalled")
    run.apply_action("ban", "stalled")
    for round_number in (1, 2, 3):
        a.submit_update(round_number)
        b.submit_update(round_number)
    run.finish()
    assert stalled.standing == "banned"
    assert not run.read_log("round.missed")


def test_a_round_without_a_quorum_waits_and_selects_new_clients(new_run):
    run = new_run(run={"rounds": 1, "min_clients": 3, "deadline_seconds": 0.5}).serve()
    a, _, _ = run.connect_clients("a", "b", "c")
    a.submit_update(1)
    warning = wait_until(lambda: run.read_log("round.no_quorum"))
    assert not run.read_log("round.closed")
    assert {"b", "c"} <= set(warning[0]["clients"])
    run.connect_clients("d")[0].submit_update(1)
    run.finish()
    assert run.read_log("round.done")[0]["used"] == 2


def test_only_a_sample_is_selected(new_run):
    run = new_run(run={"rounds": 1, "min_clients": 5, "sample": 0.4}).serve()
    clients = run.connect_clients(*"abcde")
    wait_until(lambda: sum(client.directive.HasField("assignment") for client in clients) == 2)
    for client in [client for client in clients if client.directive.HasField("assignment")]:
        client.submit_update(1)
    run.finish()
    assert run.read_log("round.done")[0]["asked"] == 2


@pytest.mark.parametrize("verb", ["ban", "revoke"])
def test_status_works_with_and_without_the_coordinator(new_run, verb):
    run = new_run().serve()
    run.connect_clients("a", "b")[0].wait_for_assignment(1)
    run_cli(verb, "a", "-d", run.root, "--reason", "a test")
    running = json.loads(run_cli("status", "--json", "-d", run.root).stdout)
    run.process.terminate()
    assert run.process.wait() == 0
    stopped = json.loads(run_cli("status", "--json", env={"FEDWARDEN_DIR": run.root}).stdout)
    for state in (running, stopped):
        assert state["round"] == 1
        standings = {client["name"]: client["standing"] for client in state["clients"]}
        assert standings == {"a": "banned" if verb == "ban" else "disconnected", "b": "trusted"}
    assert (running["running"], stopped["running"]) == (True, False)
