"""Memory, open files and disk usage stay constant over many rounds with client churn."""

import random
from statistics import median

import psutil
import pytest
from safetensors.numpy import save

from fedwarden_proto.v1 import federation_pb2 as pb
from support.fault_injection import start_coordinator
from support.harness import wait_until
from support.scripted_clients import apply_training_step, build_linear_model

NAMES = "abcdefgh"


def measure_resource_usage(run):
    coordinator = psutil.Process(run.process.pid)
    (worker,) = coordinator.children()
    while True:
        try:
            sizes = {p: p.stat().st_size for p in run.root.rglob("*") if p.is_file()}
        except FileNotFoundError:
            continue  # pruned during the scan
        with run.open_journal() as journal:
            (pages,) = journal.connection.execute("PRAGMA page_count").fetchone()
        return {
            "coordinator MiB": coordinator.memory_info().rss / 2**20,
            "worker MiB": worker.memory_info().rss / 2**20,
            "open files": coordinator.num_fds() + worker.num_fds(),
            "threads": coordinator.num_threads(),
            "files MiB": sum(size for p, size in sizes.items() if "journal" not in p.name) / 2**20,
            "journal MiB": pages * 4096 / 2**20,
            "log MiB": sum(size for p, size in sizes.items() if "-wal" in p.name) / 2**20,
        }


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("rounds", [60, pytest.param(1000, marks=pytest.mark.soak)])
def test_resource_usage_does_not_grow_with_rounds(new_run, rounds):
    options = {"rounds": rounds, "min_clients": len(NAMES), "grace_seconds": 600}
    retention = {"keep_updates": 3, "keep_models": 6, "keep_history": 10}
    run = new_run(
        model=build_linear_model(500), run=options | retention, defence={"detector": "warden"}
    )
    start_coordinator(run)
    connected, disconnected = run.connect_clients(*NAMES), []
    rng, samples = random.Random(5), []
    for round_number in range(1, rounds + 1):
        connected[0].wait_for_assignment(round_number)
        with run.open_journal() as journal:
            selected = {row.client for row in journal.participations.get_by_round(round_number)}
        if round_number % (rounds // 30) == 0:
            samples.append(measure_resource_usage(run))
        if disconnected and rng.random() < 0.6:
            connected.append(run.connect(disconnected.pop(0)))
        if len(disconnected) < 3 and len(selected) > 5:
            client = connected.pop(rng.randrange(1, len(connected)))
            if client.name in selected:  # leaves a partial upload
                client.upload(
                    round_number,
                    save(apply_training_step(client.download_weights(round_number), round_number)),
                    truncate_at=5000,
                )
            client.stub.Leave(pb.LeaveRequest())
            client.close()
            run.clients.remove(client)
            disconnected.append(client.root)
        for client in [client for client in reversed(connected) if client.name in selected]:
            assignment = client.wait_for_assignment(round_number)
            assert not client.upload(
                round_number,
                apply_training_step(client.download_weights(round_number), assignment.seed),
            ).refusal
    wait_until(lambda: run.read_log("run.finished"))
    run.finish()

    early, late = (
        {k: median(s[k] for s in part) for k in part[0]} for part in (samples[10:15], samples[-5:])
    )
    for name in early:
        print(f"{name}: {early[name]:.2f} early, {late[name]:.2f} late")
    assert late["open files"] <= early["open files"] + 4
    # A sample may come before or after a round's files are pruned, so the minimum counts.
    assert min(sample["files MiB"] for sample in samples[-10:]) < 1.2 * early["files MiB"]
    assert late["log MiB"] < 5
    assert (
        late["journal MiB"] < early["journal MiB"] + 0.03 + rounds * 300 / 2**20
    )  # one row per round
    if rounds >= 1000:  # too few rounds show only the allocator warming up
        assert late["coordinator MiB"] < early["coordinator MiB"] + 5
        assert late["worker MiB"] < early["worker MiB"] + 5
