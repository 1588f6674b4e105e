import json

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from torch import nn
from torch.nn import functional

from fedwarden_client import ConfigurationError, connect
from fedwarden_client.trainer import train_until_done
from fedwarden_common.data.contract import DataContract
from fedwarden_common.exports import read_metadata
from fedwarden_server.rpc.requirements import list_required_capabilities
from fedwarden_server.settings.schema import Settings
from support.harness import TIMEOUT_SECONDS, create_run_directory
from support.scripted_clients import run_in_background

MODEL_SOURCE = """
from torch import nn

def build():
    return nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3))
"""


def build_model():
    exec(MODEL_SOURCE, scope := {})
    torch.manual_seed(0)
    return scope["build"]()


def create_examples(count, seed):
    y = torch.arange(count) % 3
    noise = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return 20 + 5 * torch.eye(4)[y] + noise, y


@pytest.mark.parametrize("compact", [False, True])
def test_local_tensors_are_never_sent_or_overwritten_and_survive_a_restart(new_run, compact):
    run = new_run(run={"min_clients": 1, "rounds": 4, "local_tensors": ["bias"]}).serve()
    root, initial = run.enrol_client("a"), run.export_model(0)
    arrays = {"weight": np.zeros((3, 4), "f4"), "bias": np.full(3, 7, "f4")}
    with connect(root, compact=compact) as federation:
        round_ = next(rounds := federation.rounds(arrays))
        assert (arrays["bias"] == 7).all()
        arrays["bias"] += 1
        assert round_.submit(1).accepted
        rounds.close()
    model, seen = nn.Linear(4, 3).requires_grad_(False), []

    def evaluate(model):
        return 1, {"sum": model.bias.zero_().sum()}

    with connect(root, compact=compact) as federation:
        for round_ in federation.rounds(model, evaluate):
            seen.append(model.bias[0].item())
            model.bias += float("nan") if round_.number == 3 else 1
            assert round_.submit(1).accepted
        federation.save_final_model(root / "final.safetensors")
    run.finish()
    assert seen == [8, 9, 9] and model.bias.tolist() == [10] * 3
    assert load_file(root / "final.safetensors")["bias"].tolist() == [10] * 3
    np.testing.assert_equal(run.export_model()["bias"], initial["bias"])
    assert "initial values" in read_metadata(run.work_directory / "export.safetensors")["caution"]
    # An accepted update has exactly the tensors of the global model.
    assert [list(load_file(path)) for path in root.glob("transfers/final-*")] == [["weight"]]


def test_the_coordinator_scores_and_exports_calibrated_local_tensors(new_run, tmp_path):
    run = new_run(
        model=build_model(),
        contract=DataContract(classes=("a", "b", "c"), task="classification"),
        validation=create_examples(300, 0),
        run={"min_clients": 3, "local_tensors": ["BatchNorm*", "3"]},
        defence={"detector": "warden"},
    )
    (run.root / "model.py").write_text(MODEL_SOURCE)
    run.serve()

    def train_site(index, root):
        x, y = create_examples(120, index + 1)
        np.savez(data := str(root / "data.npz"), x=x + 3 * index, y=(y + index) % 3)
        with connect(root) as federation:
            train_until_done(federation, f"{run.root}/model.py:build", data, None, None, "cpu", 0)

    futures = [run_in_background(train_site, i, run.enrol_client(f"s{i}")) for i in range(3)]
    for future in futures:
        future.result(TIMEOUT_SECONDS)
    run.finish()
    with run.open_journal() as journal:
        assert all(row.fitted_weight is not None for row in journal.participations.get_by_round(1))
        assert {client.standing for client in journal.clients.get_all()} == {"trusted"}

    exported = {name: torch.from_numpy(values) for name, values in run.export_model().items()}
    metrics = json.loads(read_metadata(run.work_directory / "export.safetensors")["metrics"])
    validation, model = load_file(run.directory.validation_file), build_model().eval()
    x, y = (torch.from_numpy(validation[key][150:]) for key in "xy")
    model.load_state_dict({name: exported[name] for name in ("0.weight", "0.bias")}, strict=False)
    assert (model(x).argmax(1) == y).float().mean() < 0.5  # with the initial local tensors
    model.load_state_dict(exported)
    assert metrics["accuracy"] > 0.95
    assert functional.cross_entropy(model(x), y).item() == pytest.approx(metrics["loss"], abs=1e-5)


def test_invalid_patterns_are_refused(tmp_path):
    for pattern, message in (("head", "matches no tensor"), ("*", "nothing would be federated")):
        with pytest.raises(ConfigurationError, match=message):
            create_run_directory(tmp_path, run={"local_tensors": [pattern]})
    directory = create_run_directory(tmp_path, run={"local_tensors": ["bias"]})
    assert list_required_capabilities(directory.manifest, directory.settings) == ["local_tensors"]
    with pytest.raises(ConfigurationError, match="at `init`"):
        list_required_capabilities(directory.manifest, Settings(run={"model": "mlp"}))
