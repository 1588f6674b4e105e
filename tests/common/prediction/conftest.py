import csv
import logging

import pytest
import torch
from safetensors.torch import save_file

from fedwarden_common.models.catalogue import build_model
from fedwarden_common.prediction import command


@pytest.fixture(autouse=True)
def isolate_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(command, "configure_logging", lambda: None)
    monkeypatch.setattr(logging.getLogger("fedwarden_common"), "propagate", True)


@pytest.fixture
def export_path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def save_export(export_path):
    """A function that exports a new `spec` model under `contract`, and returns it in eval mode."""

    def save(contract, spec="mlp", **fields):
        contract = contract.model_copy(update=fields)
        torch.manual_seed(0)
        model = build_model(spec, contract).eval().requires_grad_(False)
        metadata = {"contract": contract.model_dump_json(), "builtin_model": spec}
        save_file(model.state_dict(), export_path, metadata)
        return model

    return save


@pytest.fixture
def run_predict(tmp_path, export_path):
    """A function that runs the command on `data`, and returns the output's columns by name."""

    def run(data, **options):
        output = options.setdefault("output", tmp_path / "out.csv")
        command.predict(export_path, str(data), device="cpu", **options)
        with output.open(newline="", encoding="utf-8") as file:
            return {name: cells for name, *cells in zip(*csv.reader(file), strict=True)}

    return run
