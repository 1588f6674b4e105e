import json
import logging
import math
import threading
from collections import Counter

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from fedwarden_client import ConfigurationError, connect, connection
from fedwarden_client.diagnostics.workload import check_workload
from fedwarden_client.metric_conversion import MetricConverter
from fedwarden_client.trainer import train_until_done
from fedwarden_common.data.contract import DataContract
from fedwarden_common.diagnostics import DiagnosticReport
from support.harness import TIMEOUT_SECONDS, build_tiny_model, run_cli, wait_until
from support.scripted_clients import build_linear_model, run_in_background, train_model


def get_checksum(model):
    return model.weight.double().sum()


def train_and_evaluate(root, evaluate, **options):
    model = build_linear_model(256)
    with connect(root, **options) as federation:
        for round_ in federation.rounds(model, evaluate=evaluate):
            assert model.training and torch.is_grad_enabled()
            train_model(model, root.name, round_)
            assert round_.submit(10, metrics={"loss": torch.tensor(0.5), "nan": math.nan}).accepted
    return model


def test_sites_score_only_verified_models_and_download_none_twice(new_run, monkeypatch):
    run = new_run(
        model=build_linear_model(256),
        run={"rounds": 5, "min_clients": 5, "grace_seconds": 60},
        defence={"detector": "median", "retract": True},
        median={"interval": 1},
    ).serve()
    downloads, create_stub = Counter(), connection._create_stub

    def create_counting_stub(channel):
        stub = create_stub(channel)
        download = stub.Download

        def count_download(request, **options):
            downloads[channel, request.digest] += 1
            return download(request, **options)

        stub.Download = count_download
        return stub

    def evaluate(model):
        assert not model.training and not torch.is_grad_enabled()
        checksum = get_checksum(model)
        model.weight.zero_()  # must reach neither an update nor the final model
        return 7, {"checksum": checksum}

    monkeypatch.setattr(connection, "_create_stub", create_counting_stub)
    roots = [run.enrol_client(name) for name in ("a", "b", "c", "compact", "mallory")]
    futures = [
        run_in_background(lambda r: train_and_evaluate(r, evaluate, compact=r.name == "compact"), r)
        for r in roots
    ]
    models = [future.result(TIMEOUT_SECONDS) for future in futures]
    run.finish()

    with run.open_journal() as journal:
        rounds, rows = journal.rounds.get_all(), journal.site_evaluations.get_all()
        assert {str(row.metrics) for row in journal.participations.get_all()} == {"{'loss': 0.5}"}
    checksums = [
        load_file(run.directory.get_model_path(round_.vetted))["weight"].sum(dtype="f8")
        for round_ in rounds
    ]
    assert rounds[3].model != rounds[3].vetted, "mallory's update is only in the provisional model"
    for row in rows:
        is_quantized = row.client == "compact" and row.round < 5
        assert row.round == 5 or rounds[row.round].model == rounds[row.round].vetted
        tolerance = 0.1 if is_quantized else 1e-9
        assert row.metrics["checksum"] == pytest.approx(checksums[row.round], abs=tolerance)
    assert {row.client for row in rows if row.round == 5} == {root.name for root in roots}
    assert {1, 2} <= {row.round for row in rows}
    assert [get_checksum(model).item() for model in models] == pytest.approx([checksums[5]] * 5)
    assert set(downloads.values()) == {1}
    # Five base models and the final one, and no model that would disclose mallory's update.
    assert set(Counter(channel for channel, _ in downloads).values()) == {6}


def test_serve_waits_for_the_final_evaluation_and_an_error_in_it_is_raised(new_run):
    run = new_run(run={"rounds": 2, "min_clients": 3}, evaluation={"site_interval": 0}).serve()
    may_return, calls = threading.Event(), []

    def evaluate_slowly(model):
        calls.append(model)
        assert may_return.wait(TIMEOUT_SECONDS)
        return 3, {"accuracy": np.float32(0.25)}

    def run_client(root, evaluate):
        with connect(root) as federation:
            assert federation.standing == "trusted"
            for round_ in federation.rounds(build_tiny_model(), evaluate=evaluate):
                round_.submit(samples=1)

    functions = {"slow": evaluate_slowly, "failing": lambda _: 1 / 0, "unpaired": lambda _: {}}
    roots = [run.enrol_client(name) for name in functions]
    slow, failing, unpaired = (run_in_background(run_client, r, functions[r.name]) for r in roots)
    assert isinstance(failing.exception(TIMEOUT_SECONDS), ZeroDivisionError)
    with pytest.raises(ConfigurationError, match="Return the number of examples"):
        unpaired.result(TIMEOUT_SECONDS)
    wait_until(lambda: calls)
    assert json.loads(run_cli("status", "-d", run.root, "--json").stdout)["running"]
    may_return.set()
    slow.result(TIMEOUT_SECONDS)
    run.finish()
    (entry,) = run.read_log("sites.evaluated")
    assert (entry["round"], entry["worst_site"], entry["pooled"]) == (2, "slow", {"accuracy": 0.25})
    assert len(calls) == 1


def test_invalid_metrics_are_dropped_with_one_warning_each(caplog):
    valid = {"tensor": torch.ones(1, requires_grad=True), "numpy": np.int8(1), "flag": True}
    invalid = {"nan": math.nan, "inf": torch.tensor(math.inf), "vector": torch.ones(2)}
    invalid |= {"none": None, "text": "high", "huge": 10**400, "x" * 65: 1, "a\nb": 1, "\ud800": 1}
    converter = MetricConverter()
    with caplog.at_level(logging.WARNING, "fedwarden"):
        for _ in range(2):
            assert converter.convert_metrics(valid | invalid) == dict.fromkeys(valid, 1.0)
            assert len(converter.convert_metrics({f"m{n}": n for n in range(99)})) == 32
            assert converter.convert_metrics(0.5) == converter.convert_metrics(None) == {}
    assert len(caplog.messages) == len(invalid) + 2


def test_the_built_in_trainer_scores_the_test_split_and_reports_its_loss(new_run, tmp_path):
    contract = DataContract(classes=("0", "1", "2"), input_shape=(4,), images=False)
    run = new_run(contract=contract, run={"rounds": 2, "min_clients": 1}).serve()
    x, y = np.tile(np.eye(3, 4, dtype="f4"), (10, 1)), np.tile(np.arange(3), 10)
    np.savez(tmp_path / "both.npz", x_train=x, y_train=y, x_test=x[:9], y_test=y[:9])
    np.savez(tmp_path / "single.npz", x=x, y=y)
    (tmp_path / "model.py").write_text("import torch\nbuild = lambda: torch.nn.Linear(4, 3)")
    model, both, single = (str(tmp_path / n) for n in ("model.py:build", "both.npz", "single.npz"))

    with connect(run.enrol_client("a")) as federation:
        report = DiagnosticReport()
        for spec in (both, single):
            check_workload(report, tmp_path, federation._description, model, spec, spec, None)
        passed, failed = (check.detail for check in report.checks if check.subject == "eval data")
        assert "read 9 of 9" in passed and "has no test split" in failed
        train_until_done(federation, model, both, both, None, "cpu", 0)
    run.finish()

    weights = run.export_model()
    logits = torch.from_numpy(x[:9] @ weights["weight"].T + weights["bias"])
    expected_loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(y[:9])).item()
    status = json.loads(run_cli("status", "-d", run.root, "--json").stdout)
    (site,) = status["site_evaluation"]["sites"]
    assert (site["round"], site["samples"]) == (2, 9)
    assert site["metrics"]["loss"] == pytest.approx(expected_loss)
    assert status["site_training"]["pooled"]["loss"] > expected_loss
