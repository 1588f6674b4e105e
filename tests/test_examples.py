"""Runs each example's script as a user would, and evaluates the model that it exports."""

import csv
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from sklearn.datasets import load_digits
from sklearn.metrics import average_precision_score, f1_score, recall_score, roc_auc_score
from torch.utils.data import ConcatDataset

from fedwarden_common.data.batches import unflatten_inputs
from fedwarden_common.data.contract import DataContract
from fedwarden_common.data.dataset import wrap_batch
from fedwarden_common.data.loading import load, to_tensors
from fedwarden_common.evaluation import evaluate
from fedwarden_common.exports import contract_of
from fedwarden_common.models.catalogue import build_model
from fedwarden_common.settings import TrainingSettings
from fedwarden_common.training import train
from fedwarden_lab.ports import find_free_ports
from fedwarden_server.storage.directory import RunDirectory
from support import fork_server

EXAMPLES = Path(__file__).parents[1] / "examples"
RUN_SEED = int(os.environ.get("EXAMPLES_SEED", "0"))  # `init` would draw one at random
TABLE_SITES = ["north", "south", "east", "west", "island"]


@contextmanager
def start_process_group(command, **options):
    process = subprocess.Popen(command, start_new_session=True, **options)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture(scope="module")
def bin_directory(tmp_path_factory):
    """A directory with a `fedwarden` command that does not import torch each time."""
    directory = tmp_path_factory.mktemp("bin")
    socket_path, script = str(directory / "socket"), fork_server.__file__
    request = shlex.join([sys.executable, "-IS", script, "request", socket_path])
    fix_seed = f'[ "$1" = init ] && set -- "$@" --set run.seed={RUN_SEED}'
    (directory / "fedwarden").write_text(f'#!/bin/sh\n{fix_seed}\nexec {request} "$@"\n')
    (directory / "fedwarden").chmod(0o755)
    with fork_server.create_socket() as listener:
        listener.bind(socket_path)
        listener.listen()
        command = [sys.executable, "-P", script, "serve", str(listener.fileno())]
        with start_process_group(command, pass_fds=[listener.fileno()]):
            listener.close()  # so that requests fail if the server exits
            yield directory


@pytest.fixture
def run_example(bin_directory, tmp_path, monkeypatch):
    """A function that runs an example in the working directory, and returns its final status."""
    monkeypatch.chdir(tmp_path)
    for directory in (Path(sys.executable).parent, bin_directory):
        monkeypatch.setenv("PATH", str(directory), prepend=os.pathsep)
    monkeypatch.setenv("PORT", str(find_free_ports()))

    def run_script(name, poisoner=None):
        with start_process_group([EXAMPLES / name / "run.sh", tmp_path]) as script:
            assert script.wait(280) == 0
        status = query_run("status")
        assert status["detector"] == "warden"
        for client in status["clients"]:
            rounds = query_run("explain", client["name"], "--last", "100")["rounds"]
            if client["name"] == poisoner:
                assert client["standing"] == "banned"
                continue
            assert client["standing"] == "trusted"
            # Warden needs three updates in a round to score one.
            assert len(status["clients"]) < 3 or any(row["score"] is not None for row in rounds)
            assert [row["reason"] for row in rounds if row["flagged"]] == []
        return status

    return run_script


def query_run(*arguments):
    command = ["fedwarden", *arguments, "-d", "coordinator", "--json"]
    return json.loads(subprocess.check_output(command))


def load_exported_model():
    spec = RunDirectory(Path("coordinator")).settings.run.model
    model = build_model(spec, contract_of("model.safetensors"))
    model.load_state_dict(load_file("model.safetensors"))
    return model.eval().requires_grad_(False)


def load_scored_examples():
    """Returns the inputs and targets on which the coordinator reports its metrics."""
    directory = RunDirectory(Path("coordinator"))
    start = directory.manifest.fit_examples
    tensors = {name: rows[start:] for name, rows in load_file(directory.validation_file).items()}
    return unflatten_inputs(tensors), tensors["y"]


def assert_reported_metrics(status, expected):
    reported = status["last_done"]["metrics"]
    assert {name: reported[name] for name in expected} == pytest.approx(expected, abs=1e-4)


def read_rows(path):
    with Path(path).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("example", "data", "min_accuracy"),
    [
        ("own_loop", "mnist-sample", 0.85),
        pytest.param("image_directories", "photos/validation", 0.9, marks=pytest.mark.soak),
    ],
)
def test_the_example_trains_a_good_model(example, data, min_accuracy, run_example):
    run_example(example)
    x, y = to_tensors(load(data, contract_of("model.safetensors"), "test"))
    assert (load_exported_model()(x).argmax(1) == y).float().mean() > min_accuracy


def test_an_imbalanced_table_matches_central_training(run_example):
    status = run_example("csv_table")
    contract, model = contract_of("model.safetensors"), load_exported_model()
    x, y = load_scored_examples()
    auroc = roc_auc_score(y, model(x).diff(dim=1))
    recall = recall_score(y, model(x).argmax(1))
    assert 0.05 < y.float().mean() < 0.07
    assert status["primary_metric"] == "auroc"
    assert_reported_metrics(status, {"auroc": auroc, "recall": recall})
    assert recall > 0.6
    assert recall_score(y, model(x).argmax(1), pos_label=0) > 0.6

    torch.manual_seed(0)
    central_model, central_aurocs = build_model("mlp", contract), []
    pooled = ConcatDataset(load(f"{site}.csv", contract) for site in TABLE_SITES)
    pooled = wrap_batch(to_tensors(pooled))
    for epoch in range(10):
        train(central_model, pooled, TrainingSettings(), seed=epoch, device=torch.device("cpu"))
        central_aurocs.append(roc_auc_score(y, central_model(x).detach().diff(dim=1)))
    print(f"AUROC {auroc:.4f}, central {max(central_aurocs):.4f}, recall {recall:.3f}")
    assert auroc > max(central_aurocs) - 0.02 > 0.75

    site_aurocs = {}
    for site in TABLE_SITES:
        site_x, site_y = to_tensors(load(f"{site}-test.csv", contract))
        site_aurocs[site] = roc_auc_score(site_y, model(site_x).diff(dim=1))
    summary = status["site_evaluation"]
    reported = {site["client"]: site["metrics"]["auroc"] for site in summary["sites"]}
    assert reported == pytest.approx(site_aurocs, abs=1e-4)
    assert summary["worst_site"] == min(site_aurocs, key=site_aurocs.get)

    new_rows, predictions = read_rows("new.csv"), read_rows("predictions.csv")
    assert [row["patient_id"] for row in predictions] == [row["patient_id"] for row in new_rows]
    header, *lines = Path("new.csv").read_text().splitlines()
    Path("labelled.csv").write_text(f"{header},readmitted\n" + ",no\n".join([*lines, ""]))
    indices = model(to_tensors(load("labelled.csv", contract))[0]).argmax(1).tolist()
    assert [row["prediction"] for row in predictions] == [("no", "yes")[i] for i in indices]


def test_lora_fine_tunes_a_pretrained_model_and_only_adapters_travel(
    run_example, monkeypatch, capfd
):
    monkeypatch.setenv(fork_server.PRELOAD_VARIABLE, "peft transformers.models.bert.modeling_bert")
    status = run_example("lora")
    assert status["last_done"]["metrics"]["accuracy"] > 0.9
    # From `init` and the three sites. The coordinator's log has none.
    assert capfd.readouterr().err.count("LOAD REPORT") == 4

    directory, export = RunDirectory(Path("coordinator")), load_file("model.safetensors")
    trained = {name for name in export if "lora_" in name or "modules_to_save" in name}
    assert sum(export[name].numel() for name in trained) == 38_019
    assert sum(tensor.numel() for tensor in export.values()) > 22_000_000
    assert all(export[name].any() for name in trained)  # LoRA's second matrices start at zero
    # Uploads are stored as they arrive, and a download is one of the stored models.
    frozen_path = directory.get_model_path(directory.manifest.frozen)
    uploads = list(directory.updates.glob("*/*.safetensors"))
    downloads = set(directory.models.iterdir()) - {frozen_path}
    assert len(uploads) == 3 * 3
    assert len(downloads) > 3
    for path in [*uploads, *downloads]:
        with safe_open(path, "pt") as file:
            assert set(file.keys()) == trained


def test_segmentation_metrics_match_the_export(run_example):
    status = run_example("segmentation")
    x, masks = load_scored_examples()
    predicted, masks = load_exported_model()(x).argmax(1).numpy(), masks.numpy()
    intersections = np.array([((predicted == c) & (masks == c)).sum() for c in (1, 2)])
    totals = np.array([(predicted == c).sum() + (masks == c).sum() for c in (1, 2)])
    expected = {
        "dice": np.mean(2 * intersections / totals),
        "iou": np.mean(intersections / (totals - intersections)),
        "pixel_accuracy": np.mean(predicted == masks),
    }
    assert status["primary_metric"] == "dice"
    assert_reported_metrics(status, expected)
    assert expected["dice"] > 0.8


@pytest.mark.soak
def test_multilabel_metrics_match_the_export(run_example):
    status = run_example("multilabel")
    x, y = load_scored_examples()
    logits = load_exported_model()(x)
    expected = {
        "average_precision": average_precision_score(y, logits),
        "auroc": roc_auc_score(y, logits),
        "f1": f1_score(y, logits > 0, average="macro"),
        "micro_f1": f1_score(y, logits > 0, average="micro"),
    }
    assert np.load("north.npz")["y"].dtype == np.int64
    assert status["primary_metric"] == "average_precision"
    assert_reported_metrics(status, expected)
    assert expected["auroc"] > 0.85


def test_a_custom_task_ranks_a_single_logit_model_by_its_own_metric(run_example):
    status = run_example("custom_task")
    x, y = load_scored_examples()
    logits = load_exported_model()(x).flatten()
    positive_logits = logits[y == 1].sort().values
    threshold = positive_logits[(len(positive_logits) - 1) // 10]
    expected = {
        "specificity": (logits[y == 0] < threshold).double().mean().item(),
        "auroc": roc_auc_score(y, logits),
        "recall": recall_score(y, logits > 0),
    }
    assert status["primary_metric"] == "specificity"
    assert_reported_metrics(status, expected)
    assert min(expected.values()) > 0.7


def test_the_custom_task_in_the_manual_learns_its_quantile():
    page, scope = (EXAMPLES.parent / "docs/tasks.md").read_text(), {}
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[-1], scope)
    task, device = scope["QuantileTask"](DataContract()), torch.device("cpu")
    torch.manual_seed(0)
    model, dataset = torch.nn.Linear(1, 1), wrap_batch((torch.randn(2000, 1), torch.randn(2000)))
    train(model, dataset, TrainingSettings(epochs=3), seed=0, device=device, task=task)
    assert evaluate(model, task, dataset, device)["coverage"] == pytest.approx(0.9, abs=0.04)


def test_a_flower_client_app_trains_and_its_poisoner_is_banned(
    run_example, flower_python, monkeypatch
):
    monkeypatch.setenv("FLOWER_PYTHON", flower_python)
    status = run_example("flower_pytorch", poisoner="4")
    assert status["standings"]["banned"] == 1
    x, y = load_scored_examples()
    assert (load_exported_model()(x).argmax(1) == y).float().mean() > 0.9
    assert status["site_evaluation"]["pooled"]["accuracy"] > 0.85
    assert 0 < status["site_training"]["pooled"]["train_loss"] < 1


def test_a_flower_numpy_client_trains_from_numpy_parameters(
    run_example, flower_python, monkeypatch
):
    monkeypatch.setenv("FLOWER_PYTHON", flower_python)
    status = run_example("flower_sklearn")
    (x, y), arrays = load_digits(return_X_y=True), load_file("model.safetensors")
    logits = x / 16 @ arrays["0"].numpy().T + arrays["1"].numpy()
    assert (logits.argmax(1) == y).mean() > 0.9
    assert status["site_evaluation"]["pooled"].keys() == {"loss", "accuracy"}
    assert status["site_training"]["pooled"]["accuracy"] > 0.9
