"""Flower on its fastest path: `start_server` with FedAvg over TLS.

Flower pins its own releases of Fedwarden's dependencies, so another interpreter runs this file, and
it imports nothing from Fedwarden.
"""

import json
import logging
import multiprocessing
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flwr
import numpy as np
from flwr.client import start_client  # before the fork, so that the clients share the import

EVALUATION_BATCH_SIZE = 128


class LoggingFedAvg(flwr.server.strategy.FedAvg):  # type: ignore[misc]
    """FedAvg that prints an event at the start of each round."""

    def configure_fit(self, server_round: int, parameters: Any, client_manager: Any) -> Any:
        instructions = super().configure_fit(server_round, parameters, client_manager)
        print('{"event": "round.opened"}', flush=True)
        return instructions


class NoTrainingClient(flwr.client.NumPyClient):  # type: ignore[misc]
    """A client that adds a constant to its weights instead of training."""

    def fit(self, parameters: list[Any], config: Any) -> Any:
        for tensor in parameters:
            if tensor.dtype == np.float32:
                tensor += 1e-4
        return parameters, 100, {}


def create_evaluation(work_directory: Path) -> Callable[..., tuple[float, dict[str, float]]]:
    """Return an `evaluate_fn` for the architecture and validation data in `work_directory`."""
    import torch  # only a server that evaluates pays for it

    torch.set_num_threads(1)
    file, function, *arguments = json.loads((work_directory / "architecture.json").read_text())
    model = runpy.run_path(file)[function](*arguments).eval()
    inputs, labels = map(torch.from_numpy, np.load(work_directory / "validation.npz").values())

    def evaluate_model(
        server_round: int, parameters: list[Any], config: Any
    ) -> tuple[float, dict[str, float]]:
        tensors = map(torch.as_tensor, parameters)
        model.load_state_dict(dict(zip(model.state_dict(), tensors, strict=True)))
        with torch.inference_mode():
            batches = torch.split(inputs, EVALUATION_BATCH_SIZE)
            logits = torch.cat([model(batch) for batch in batches])
            loss = torch.nn.functional.cross_entropy(logits, labels)
            return float(loss), {"accuracy": float((logits.argmax(1) == labels).float().mean())}

    return evaluate_model


def serve(work_directory: Path, address: str, client_count: int) -> None:
    """Serve `client_count` clients at `address`, with the model and keys in `work_directory`.

    If that has validation data, each round's global model is evaluated on it.
    """
    has_validation = (work_directory / "validation.npz").exists()
    strategy = LoggingFedAvg(
        fraction_evaluate=0,
        evaluate_fn=create_evaluation(work_directory) if has_validation else None,
        min_fit_clients=client_count,
        min_available_clients=client_count,
        initial_parameters=flwr.common.ndarrays_to_parameters(
            list(np.load(work_directory / "model.npz").values())
        ),
    )
    authority, chain, key = (
        (work_directory / f"{name}.pem").read_bytes() for name in ("ca", "chain", "key")
    )
    print('{"event": "run.started"}', flush=True)
    flwr.server.start_server(
        server_address=address,
        config=flwr.server.ServerConfig(num_rounds=10_000),
        strategy=strategy,
        certificates=(authority, chain, key),
    )


def run_client(work_directory: Path, address: str) -> None:
    """Run one client against `address`, with the certificates in `work_directory`."""
    start_client(
        server_address=address,
        client=NoTrainingClient().to_client(),
        root_certificates=(work_directory / "ca.pem").read_bytes(),
    )


def main(role: str, work_directory: Path, address: str, client_count: int) -> None:
    """Run the server if `role` is "serve"; otherwise fork `client_count` clients."""
    logging.getLogger("flwr").setLevel(logging.ERROR)
    if role == "serve":
        serve(work_directory, address, client_count)
        return
    for _ in range(client_count):
        multiprocessing.get_context("fork").Process(
            target=run_client, args=(work_directory, address)
        ).start()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3], int(sys.argv[4]))
