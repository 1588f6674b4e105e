"""Measures the client's overhead beyond training: peak memory and idle CPU. Linux only.

Memory is the peak resident set size of `fedwarden train`, minus that of a standalone process that
trains the same model on the same data.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil

from fedwarden_lab.ports import find_free_ports

ROUND_COUNT = 3
MODEL_SOURCE = """
from torch import nn

def build():
    hidden = [layer for _ in range({layer_count}) for layer in (nn.Linear(1024, 1024), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(1024, 2))
"""
BASELINE_SOURCE = f"""
import numpy as np, torch
from fedwarden_common.settings import TrainingSettings
from fedwarden_common.training import train
from model import build

model, arrays = build(), np.load("data.npz")
data = torch.utils.data.TensorDataset(*(torch.from_numpy(arrays[name]) for name in "xy"))
for seed in range({ROUND_COUNT}):
    train(model, data, TrainingSettings(), seed=seed, device=torch.device("cpu"))
"""
LAYER_BYTES = 4 * 1024 * 1025
FEDWARDEN_COMMAND = [sys.executable, "-m", "fedwarden_common"]


def run_cli(*arguments: str) -> str:
    """Runs `fedwarden` with `arguments` and returns its stdout."""
    return subprocess.check_output([*FEDWARDEN_COMMAND, *arguments], text=True)


def measure_peak_rss(process: subprocess.Popen[bytes]) -> int:
    """Waits for `process` and returns its peak resident set size in bytes. Exits if it failed."""
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{process.args!r} failed")
    return usage.ru_maxrss * 1024


def measure_idle_cpu(process: psutil.Process, seconds: float) -> float:
    """Returns the fraction of a core that the connected, idle `process` uses over `seconds`."""
    while not json.loads(run_cli("status", "--json", "-d", "run"))["clients"][0]["connected"]:
        time.sleep(2)
    start_cpu_seconds = sum(process.cpu_times()[:2])
    time.sleep(seconds)
    return float(sum(process.cpu_times()[:2]) - start_cpu_seconds) / seconds


def measure_client(layer_count: int, idle_seconds: float) -> dict[str, float]:
    """Returns the measurements for a model of `layer_count` layers. Uses the working directory."""
    Path("model.py").write_text(MODEL_SOURCE.format(layer_count=layer_count))
    np.savez("data.npz", x=np.random.default_rng(0).random((64, 1024), "f"), y=np.arange(64) % 2)
    baseline_bytes = measure_peak_rss(subprocess.Popen([sys.executable, "-c", BASELINE_SOURCE]))

    run_options = [
        f"--rounds={ROUND_COUNT}",
        "--min-clients=1",
        "--detector=none",
        f"--port={find_free_ports()}",
    ]
    run_cli("init", "-d", "run", "--model=model.py:build", "--classes=0,1", *run_options)
    run_cli("pause", "-d", "run")
    token = run_cli("invite", "-d", "run", "edge")
    train_arguments = [
        "train",
        "-d",
        "edge",
        "--join",
        token,
        "--model=model.py:build",
        "--data=data.npz",
    ]
    coordinator = subprocess.Popen([*FEDWARDEN_COMMAND, "serve", "-d", "run"])
    client = subprocess.Popen([*FEDWARDEN_COMMAND, *train_arguments, "--device=cpu"])
    try:
        idle_fraction = measure_idle_cpu(psutil.Process(client.pid), idle_seconds)
        run_cli("resume", "-d", "run")
        client_bytes = measure_peak_rss(client)
    finally:
        for process in (client, coordinator):
            process.terminate()
            process.wait()
    return {
        "model_mb": round(layer_count * LAYER_BYTES / 1e6),
        "training_alone_mb": round(baseline_bytes / 1e6),
        "client_mb": round(client_bytes / 1e6),
        "overhead_in_model_sizes": round(
            (client_bytes - baseline_bytes) / (layer_count * LAYER_BYTES), 2
        ),
        "idle_percent_of_a_core": round(100 * idle_fraction, 3),
    }


def main() -> None:
    """Parses the command line and prints the measurements as JSON."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-mb", type=int, default=200)
    parser.add_argument("--idle-seconds", type=float, default=120)
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    with TemporaryDirectory(prefix="fedwarden-") as directory:
        os.chdir(directory)
        layer_count = max(1, round(options.model_mb * 1e6 / LAYER_BYTES))
        print(json.dumps(measure_client(layer_count, options.idle_seconds)))


if __name__ == "__main__":
    main()
