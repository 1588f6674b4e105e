"""A full disk or a corrupted file gives a clear error, and never a wrong model."""

import os
import resource
import shutil
import sys

import grpc
import numpy as np
import pytest

from fedwarden_server.admin import create_run
from support.fault_injection import launch_coordinator, start_coordinator
from support.harness import TIMEOUT_SECONDS, create_run_directory, run_cli, shift_weights
from support.scripted_clients import build_linear_model


def limit_file_size(run, size):
    resource.prlimit(run.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def wait_for_error(run):
    assert run.process.wait(TIMEOUT_SECONDS) == 1
    log = run.log_file.read_text()
    assert "Traceback" not in log
    return log[log.rindex("\nerror: ") :]


def corrupt_file(path, offset=-1, length=1):
    with path.open("r+b") as file:
        file.seek(offset, os.SEEK_END if offset < 0 else os.SEEK_SET)
        file.write(b"\x7f" * length)


def test_an_upload_that_does_not_fit_waits_for_space(new_run):
    run = start_coordinator(
        new_run(model=build_linear_model(50_000), run={"rounds": 1, "min_clients": 1})
    )
    (client,) = run.connect_clients("a")
    weights = shift_weights(client.download_weights(1), 1)
    limit_file_size(run, 1 << 20)
    with pytest.raises(grpc.RpcError) as failure:
        client.upload(1, weights)
    assert failure.value.code() == grpc.StatusCode.UNAVAILABLE
    assert failure.value.details() == "the coordinator cannot use its disk at the moment"
    assert "free space" in run.read_log("store.failed")[0]["message"]
    limit_file_size(run, resource.RLIM_INFINITY)
    client.submit_update(1, 1)
    run.finish()
    np.testing.assert_array_equal(run.export_model()["weight"], weights["weight"])


def test_a_journal_that_cannot_grow_stops_the_run_and_loses_nothing(new_run):
    run = start_coordinator(new_run(run={"rounds": 1, "reconnect_seconds": 0.1}))
    a, b = run.connect_clients("a", "b")
    sent = a.submit_update(1)
    limit_file_size(run, (run.directory.state / "journal.sqlite-wal").stat().st_size)
    b.close()
    assert "Nothing committed is lost" in wait_for_error(run)
    assert launch_coordinator(run).process.wait(TIMEOUT_SECONDS) == 0
    np.testing.assert_allclose(run.export_model()["bias"], sent["bias"], rtol=1e-6)


def test_a_corrupted_update_is_never_used_and_a_rollback_recovers(new_run):
    run = start_coordinator(new_run(run={"rounds": 3}, defence={"detector": "warden"}))
    a, b = run.connect_clients("a", "b")
    first = a.submit_update(1), b.submit_update(1)
    a.submit_update(2)
    corrupt_file(run.directory.get_update_path(2, "a"))
    b.submit_update(2)
    assert "2/a.safetensors is corrupted" in wait_for_error(run)
    run.apply_action("rollback", round=1)
    start_coordinator(run)
    for client in [run.connect(a.root), run.connect(b.root)]:
        client.submit_update(3, 0.5)
    run.finish()
    np.testing.assert_allclose(run.export_model()["bias"], first[0]["bias"] + 0.5, rtol=1e-6)
    with run.open_journal() as journal:
        assert not journal.findings.select("flagged")


def test_a_model_that_is_corrupted_while_served_is_reported(new_run):
    run = start_coordinator(new_run(run={"min_clients": 1}), model_check_delay_seconds=1)
    path = run.directory.get_model_path(
        run.connect_clients("a")[0].wait_for_assignment(1).model.digest
    )
    corrupt_file(path)
    assert f"{path} is corrupted" in wait_for_error(run)
    assert f"{path} is corrupted" in wait_for_error(launch_coordinator(run))
    result = run_cli(
        "export", run.work_directory / "model.safetensors", "-d", run.root, check=False
    )
    assert "is corrupted" in result.stderr
    assert not (run.work_directory / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("name", "offset"),
    [("journal.sqlite", 0), ("journal.sqlite", -4096), ("manifest.json", 0), ("authority.pem", 40)],
)
def test_a_corrupted_file_is_named_at_the_start(new_run, name, offset):
    run = new_run()
    run.log_file.write_text("\n")
    corrupt_file(run.directory.state / name, offset, 100)
    assert f"{name} is corrupted. Restore it from a backup" in wait_for_error(
        launch_coordinator(run)
    )


def test_a_killed_init_does_not_block_the_next(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:  # as after a kill, no cleanup runs
        patch.setattr(create_run, "_create_journal", lambda *_: sys.exit())
        patch.setattr(shutil, "rmtree", lambda *_, **__: None)
        with pytest.raises(SystemExit):
            create_run_directory(tmp_path)
    assert any(path.is_file() for path in tmp_path.rglob("*"))
    create_run_directory(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["fedwarden.toml", "state"]


def test_a_second_coordinator_is_rejected_and_a_finished_run_can_be_extended(new_run):
    run = start_coordinator(new_run(run={"rounds": 1, "min_clients": 1}))
    second = run_cli("serve", "-d", run.root, "--rounds", 9, check=False)
    assert second.returncode == 1
    assert "another Fedwarden process is using" in second.stderr
    client, *departed_clients = run.connect_clients("a", "b", "c")
    for participant in (client, *departed_clients):
        sent = participant.submit_update(1)
    run.finish()
    start_coordinator(run, first_round_delay_seconds=0, arguments=["--rounds", "2"])
    run.connect(client.root).submit_update(2)
    run.finish()
    np.testing.assert_allclose(run.export_model()["bias"], sent["bias"] + 1, rtol=1e-6)


def test_a_wider_window_reads_no_pruned_update(new_run):
    run = start_coordinator(new_run(run={"rounds": 2, "min_clients": 1}))
    (client,) = run.connect_clients("a")
    client.submit_update(1)
    client.submit_update(2)
    run.finish()
    file = run.directory.settings_file
    file.write_text(file.read_text().replace('detector = "none"', 'detector = "warden"'))
    start_coordinator(run, arguments=["--rounds", "3"])
    run.connect(client.root).submit_update(3)
    run.finish()
    with run.open_journal() as journal:
        assert journal.get_round(3).analysis_seconds
