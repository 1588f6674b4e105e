"""Installs the client-only package from the last commit, and trains with it outside the clone."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from fedwarden_common.models.array_module import ArrayModule
from support.harness import TIMEOUT_SECONDS

pytestmark = pytest.mark.install

ROOT = Path(__file__).parents[2]
GIT_URL = f"git+{ROOT.as_uri()}#subdirectory=client"
NUMPY_LOOP = """
from fedwarden_client import connect

with connect("edge") as federation:
    for round_ in federation.rounds(arrays := {}):
        arrays["0"] += 1
        round_.submit(samples=1)
    federation.save_final_model("edge/final-model.safetensors")
"""
FLOWER_APP = """
from flwr.client import NumPyClient

class Client(NumPyClient):
    def fit(self, parameters, config):
        return [parameters[0] + 1], 1, {}
"""


def run_command(*command, **options):
    return subprocess.check_output(command, text=True, timeout=2 * TIMEOUT_SECONDS, **options)


@pytest.mark.parametrize("source", ["wheel", "git", "git beside flwr"])
def test_the_client_only_install_trains(source, new_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    requirements, has_flower = [GIT_URL], source.endswith("flwr")
    if source == "wheel":
        run_command(sys.executable, "-m", "build", "--wheel", "-o", "dist", ROOT / "client")
        requirements = [*Path("dist").glob("*.whl")]
    run_command(sys.executable, "-m", "venv", "venv")
    run_command("venv/bin/pip", "install", *requirements, *(["flwr>=1.42"] if has_flower else []))
    if not has_flower:
        size_bytes = int(run_command("du", "-sB1", "venv").split()[0])
        print(f"{source}: the environment takes {size_bytes / 1e6:.0f} MB")
        assert size_bytes < 200e6

    command = "venv/bin/fedwarden"
    assert run_command(command, "--version") == run_command(
        sys.executable, "-m", "fedwarden_common", "--version"
    )
    for arguments in (["train", "--data", "x"], ["serve"]):
        result = subprocess.run([command, *arguments], capture_output=True, text=True)
        assert "full installation" in result.stderr

    run = new_run(model=ArrayModule([np.zeros(3)]), run={"rounds": 2, "min_clients": 1}).serve()
    run_command(command, "join", "-d", "edge", run.invite("edge"))
    run_command(command, "doctor", "-d", "edge")
    if has_flower:
        Path("app.py").write_text(FLOWER_APP)
        run_command(command, "train", "-d", "edge", "--flower-app", "app:Client")
    else:
        run_command("venv/bin/python", "-c", NUMPY_LOOP)
    run.finish()
    assert load_file("edge/final-model.safetensors")["0"].tolist() == [2, 2, 2]
