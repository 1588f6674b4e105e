"""Client-side faults, and workloads that are known to break gRPC-based systems."""

import shutil
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from fedwarden_client import connect
from fedwarden_common.data.contract import DataContract
from fedwarden_common.models.catalogue import build_model
from support.fault_injection import start_coordinator
from support.harness import TIMEOUT_SECONDS, build_tiny_model, wait_until
from support.scripted_clients import run_in_background


@pytest.mark.parametrize("start_method", ["fork", "forkserver"])
def test_a_data_loader_can_start_workers_inside_the_round_loop(new_run, start_method):
    run = start_coordinator(new_run(run={"min_clients": 1}))
    script, log = Path(__file__).with_name("loading_client.py"), run.work_directory / "a.log"
    assert (
        run.spawn([sys.executable, script, run.enrol_client("a"), start_method], log).wait(
            TIMEOUT_SECONDS
        )
        == 0
    )
    run.finish()
    assert log.read_text() == "".join(f"trained round {number}\n" for number in (1, 2, 3))
    np.testing.assert_allclose(
        run.export_model()["bias"], build_tiny_model().bias.data + 24, rtol=1e-6
    )


def test_an_update_trained_during_an_outage_is_uploaded_after_both_sides_restart(new_run):
    run = start_coordinator(new_run(run={"rounds": 1, "min_clients": 1}))
    root, model = run.enrol_client("a"), build_tiny_model()
    with connect(root) as federation:
        round_ = next(federation.rounds(model))
        model.bias.data += 1
        run.process.kill()
        run.process.wait()
        submission = run_in_background(round_.submit, 10)
        wait_until(lambda: federation._transfers.load_pending_upload())
        shutil.copytree(root, run.work_directory / "after-the-kill")  # the state after a kill
    submission.exception(TIMEOUT_SECONDS)

    start_coordinator(run)
    restarted = build_tiny_model()
    with connect(run.work_directory / "after-the-kill") as federation:
        assert not list(federation.rounds(restarted))  # nothing is trained twice
    run.finish()
    torch.testing.assert_close(restarted.bias, model.bias)


def test_resnet_18_federates_although_it_is_ten_times_the_message_limit(new_run):
    model = build_model("resnet18", DataContract(classes=tuple("ab"), input_shape=(3, 32, 32)))
    run = start_coordinator(new_run(model=model, run={"rounds": 1, "min_clients": 1}))
    with connect(run.enrol_client("a")) as federation:
        for round_ in federation.rounds(model):
            model.train()(torch.rand(2, 3, 32, 32))
            uploaded = {name: values.clone() for name, values in model.state_dict().items()}
            assert round_.submit(samples=2).accepted
    run.finish()
    assert sum(values.nbytes for values in uploaded.values()) > 40 << 20
    torch.testing.assert_close(model.state_dict(), uploaded)
    assert run.export_model()["bn1.num_batches_tracked"] == np.int64(1)


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("busy_seconds", "idle_seconds"), [(2, 0), pytest.param(45, 360, marks=pytest.mark.soak)]
)
def test_a_busy_coordinator_and_long_training_lose_no_connection(
    new_run, busy_seconds, idle_seconds
):
    """The long case exceeds the ping timeout, gRPC's ping strike limit and the idle timeout."""
    run = start_coordinator(new_run(run={"rounds": 1, "min_clients": 1}))
    (client,), coordinator = run.connect_clients("a"), psutil.Process(run.process.pid)
    client.wait_for_assignment(1)
    coordinator.suspend()
    time.sleep(busy_seconds)
    coordinator.resume()
    time.sleep(idle_seconds)
    assert client.stream_errors.empty()
    client.submit_update(1)
    run.finish()
