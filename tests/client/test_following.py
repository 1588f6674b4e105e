"""Clients that stay for later runs, over real TLS."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from fedwarden_client import AuthenticationError, RunStateError, connect, follow_runs, following
from fedwarden_client.privacy_ledger import PrivacyLedger
from fedwarden_common.credentials import Credentials
from fedwarden_common.identity import Identity
from fedwarden_common.models.array_module import ArrayModule
from fedwarden_lab.ports import find_free_ports
from fedwarden_server import Run
from fedwarden_server.admin.actions import Action
from fedwarden_server.cli.backend import open_backend
from fedwarden_server.storage.directory import RunDirectory
from support.harness import FEDWARDEN_COMMAND, TIMEOUT_SECONDS, run_cli, wait_until
from support.scripted_clients import run_in_background

MODEL_SOURCE = """
from torch import nn
def build(): return nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 3))
"""
FLOWER_APP = """
from flwr.client import NumPyClient

class Client(NumPyClient):
    call_count = 0

    def fit(self, parameters, config):
        Client.call_count += 1
        return [parameters[0] + Client.call_count], 1, {}
"""


@pytest.fixture(autouse=True)
def short_poll_interval(monkeypatch):
    monkeypatch.setattr(following, "POLL_INTERVAL_SECONDS", 0.1)


def use_directory(run, root):
    run.directory, run.root = RunDirectory(root), root
    return run


def save_examples(path, count):
    labels = np.arange(count) % 3
    np.savez(path, x=np.eye(4, dtype="f4")[labels], y=labels)
    return path


def increment_arrays(federation):
    for round_ in federation.rounds(arrays := {}):
        for values in arrays.values():
            values += 0.01
        round_.submit(samples=1)


def test_three_runs_on_one_enrolment(new_run, tmp_path):
    (tmp_path / "model.py").write_text(MODEL_SOURCE)
    model, site, harness = f"{tmp_path}/model.py:build", tmp_path / "site", new_run()
    first, second, third = roots = [tmp_path / name for name in ("first", "second", "third")]
    data = {count: save_examples(tmp_path / f"{count}.npz", count) for count in (30, 45, 60, 64)}
    tables = {
        "run": {"rounds": 1},
        "defence": {"detector": "none"},
        "network": {"hosts": ["127.0.0.1"], "port": find_free_ports()},
    }
    Run.create(first, model, validation=data[30], settings=tables)
    use_directory(harness, first).serve()
    options = ["--data", data[64], "--model", model, "--dp-epsilon", 50, "--follow"]
    client = harness.spawn(
        [*FEDWARDEN_COMMAND, "train", "-d", site, "--join", harness.invite("a"), *options],
        tmp_path / "site.log",
    )
    follower = run_in_background(follow_runs, increment_arrays, harness.enrol_client("b"))
    harness.finish()

    options = ["--validation", data[45], "--rounds", 2, "--detector", "none"]
    result = run_cli("init", "-d", second, "--clients-from", first, "--model", "mlp", *options)
    assert "2 enrolled" in result.stdout
    tables = {"run": {"rounds": 3}, "defence": {"detector": "none", "rule": "median"}}
    Run.create(third, model, validation=data[60], settings=tables, clients_from=first)
    spends = [PrivacyLedger(site).get_spend().epsilon]
    for root in (second, third):
        use_directory(harness, root).serve().finish()
        spends.append(PrivacyLedger(site).get_spend().epsilon)
    assert 0 < spends[0] < spends[1] < spends[2]

    wait_until(lambda: (tmp_path / "site.log").read_text().count("run.awaited") == 3)
    for root, round_count, example_count in zip(roots, (1, 2, 3), (30, 45, 60), strict=True):
        manifest = use_directory(harness, root).directory.manifest
        assert manifest.validation_examples == example_count
        with harness.open_journal() as journal:
            for number in range(1, round_count + 1):
                accepted = journal.participations.get_accepted(number)
                assert [row.client for row in accepted] == ["a", "b"]
            assert journal.get_round(round_count).metrics["loss"] > 0
        saved = load_file(site / f"final-models/{manifest.run_id}.safetensors")
        np.testing.assert_equal(saved, harness.export_model())
    assert client.poll() is None and not follower.done()

    harness.apply_action("revoke", "a")
    harness.apply_action("revoke", "b")
    use_directory(harness, first).serve("--stay")
    assert client.wait(TIMEOUT_SECONDS) == 1
    assert isinstance(follower.exception(TIMEOUT_SECONDS), AuthenticationError)


def test_a_format_1_client_skips_an_unsuitable_run_and_keeps_local_tensors_apart(new_run, tmp_path):
    fixture = shutil.copytree(
        Path(__file__).parents[1] / "fixtures/format-1-mid-round", tmp_path / "fixture"
    )
    source, site, port = (
        RunDirectory(fixture / "coordinator"),
        fixture / "clients/a",
        find_free_ports(),
    )
    config = Credentials(site).coordinator_config
    text = source.settings_file.read_text()
    source.settings_file.write_text(text.replace(f"port = {config.port}", f"port = {port}"))
    config.model_copy(update={"port": port}).save(site)
    for name in ("b", "c", "d", "e", "mallory", "newcomer", "pending"):  # so that no run waits
        open_backend(source.root).apply_action(Action(verb="revoke", client=name))
    run_ids, final_values = [], []

    def train_run(federation):
        run_ids.append(federation.run_id)
        for round_ in federation.rounds(arrays := {"0": np.zeros(2), "1": np.zeros(2)}):
            arrays["1"] += 1
            round_.submit(samples=1)
        final_values.append(arrays["1"].tolist())

    follower = run_in_background(follow_runs, train_run, site)
    unsuitable = new_run(clients_from=source).serve()
    wait_until(lambda: run_ids)
    unsuitable.close()
    for _ in range(2):
        settings = {"rounds": 1, "min_clients": 1, "local_tensors": ["1"]}
        run = new_run(model=ArrayModule([np.zeros(2)] * 2), run=settings, clients_from=source)
        run.serve().finish()
    run.serve("--rounds", "2").finish()
    wait_until(lambda: len(final_values) == 3)
    assert final_values == [[1, 1], [1, 1], [2, 2]]
    assert len(set(run_ids)) == 3 and len(list((site / "local-tensors").iterdir())) == 2
    run.apply_action("revoke", "a")
    run.serve("--stay")
    assert isinstance(follower.exception(TIMEOUT_SECONDS), AuthenticationError)


def test_an_update_never_reaches_another_run_with_the_same_weights(new_run):
    first = new_run(run={"min_clients": 1}).serve()
    site = first.enrol_client("a")
    second = new_run(run={"min_clients": 1, "rounds": 1}, clients_from=first.directory)
    with connect(site) as federation:
        rounds = federation.rounds(arrays := {})
        round_ = next(rounds)
        arrays["bias"][:] = 7
        first.close()
        second.serve()
        with pytest.raises(RunStateError, match="now serves another run"):
            round_.submit(samples=1)
        rounds.close()
    with connect(site) as federation:
        for round_ in federation.rounds(arrays):
            arrays["bias"][:] = 2
            round_.submit(samples=1)
    second.finish()
    assert second.export_model()["bias"].tolist() == pytest.approx([2, 2, 2])


def test_a_flower_app_starts_afresh_in_each_run(new_run, flower_python, tmp_path):
    (tmp_path / "app.py").write_text(FLOWER_APP)
    options = {"model": ArrayModule([np.zeros(1)]), "run": {"rounds": 2, "min_clients": 1}}
    first = new_run(**options).serve()
    arguments = ["--flower-app", f"{tmp_path}/app.py:Client", "--flower-python", flower_python]
    first.spawn(
        [*FEDWARDEN_COMMAND, "train", "-d", first.enrol_client("a"), "--follow", *arguments],
        tmp_path / "site.log",
    )
    first.finish()
    second = new_run(**options, clients_from=first.directory).serve()
    second.finish()
    assert [run.export_model()["0"].tolist() for run in (first, second)] == [[3], [3]]


def test_a_waiting_client_renews_its_certificate_with_a_later_run(new_run, monkeypatch):
    first = new_run().serve()
    site = first.enrol_client("a")
    first.close()
    original = Credentials(site)
    monkeypatch.setattr(Identity, "renewal_due_at", property(lambda self: self.issued_at + 1))
    follower = run_in_background(follow_runs, lambda _: None, site)
    second = new_run(clients_from=first.directory).serve()
    wait_until(lambda: Credentials(site).pem != original.pem)
    assert Credentials(site).identity.key_id == original.identity.key_id
    second.apply_action("revoke", "a")
    assert isinstance(follower.exception(TIMEOUT_SECONDS), AuthenticationError)
