"""Clients that use the public library and sleep instead of training, one process each."""

import multiprocessing
import sys
import time
from pathlib import Path

import torch

from fedwarden_client import connect
from fedwarden_client.trainer import build_run_model
from fedwarden_lab.bench.speed.resource_usage import WARM_UP_ROUNDS


def run_client(client_directory: Path, model_spec: str, seconds: float) -> None:
    """Run the client in `client_directory` with `model_spec`. A timed round takes `seconds`."""
    with connect(client_directory) as federation:
        model = build_run_model(federation, model_spec)
        for round_ in federation.rounds(model):
            time.sleep(seconds if round_.number > WARM_UP_ROUNDS else 0)
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter.add_(1e-4)
            round_.submit(samples=100)


def main(clients_directory: Path, model_spec: str, seconds: float) -> None:
    """Fork a client for each subdirectory of `clients_directory`."""
    # Fork before any gRPC channel exists, so that the clients share one import of torch.
    for client_directory in clients_directory.iterdir():
        multiprocessing.get_context("fork").Process(
            target=run_client, args=(client_directory, model_spec, seconds)
        ).start()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], float(sys.argv[3]))
