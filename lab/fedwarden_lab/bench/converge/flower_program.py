"""Flower's side: a `start_server` server, its clients, and the untimed tuning of FedAdam.

It runs in Flower's interpreter, as `ROLE JOB_FILE OPTIONS_JSON`, and prints JSON events.
"""

import json
import logging
import sys
import time
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
from flwr.client import NumPyClient, start_client
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import ServerConfig, start_server
from flwr.server.strategy import FedAdam, FedAvg

from fedwarden_common.tensors import Array, write_tensors
from fedwarden_lab.bench.converge.job import Job, Learner, fork_clients

FEDADAM_TAU = 1e-3  # as in Reddi et al. (2021)


def _print_event(name: str, **fields: object) -> None:
    print(json.dumps({"event": name, **fields}), flush=True)


class _TimedStrategy:
    """A mixin that notes when round 1 starts, and whose result is independent of arrival order."""

    started_at = 0.0

    def configure_fit(self, server_round: int, parameters: Any, client_manager: Any) -> Any:
        instructions = super().configure_fit(server_round, parameters, client_manager)  # type: ignore[misc]
        self.started_at = self.started_at or time.time()  # the call above waits for the clients
        return instructions

    def aggregate_fit(self, server_round: int, results: Any, failures: Any) -> Any:
        if failures:
            raise RuntimeError(f"a client failed in round {server_round}: {failures[0]!r}")
        results = sorted(results, key=lambda result: result[1].metrics["name"])
        return super().aggregate_fit(server_round, results, failures)  # type: ignore[misc]


class _FedAvg(_TimedStrategy, FedAvg):  # type: ignore[misc]
    pass


class _FedAdam(_TimedStrategy, FedAdam):  # type: ignore[misc]
    def aggregate_fit(self, server_round: int, results: Any, failures: Any) -> Any:
        _, metrics = super().aggregate_fit(server_round, results, failures)
        # FedAdam returns float64, which would double each download.
        return ndarrays_to_parameters([w.astype(np.float32) for w in self.current_weights]), metrics


def _create_strategy(learner: Learner, eta: float | None, **options: object) -> Any:
    options["initial_parameters"] = ndarrays_to_parameters(learner.copy_weights())
    return _FedAvg(**options) if eta is None else _FedAdam(eta=eta, tau=FEDADAM_TAU, **options)


def serve_rounds(
    job: Job, directory: str, address: str, round_count: int, eta: float | None
) -> None:
    """Run `round_count` rounds at `address`, of FedAdam with `eta`, or of FedAvg if that is None.

    `directory` holds the certificates, and receives each round's model after the last round.
    """
    learner, models, finish_times = Learner(job), [], []

    def evaluate_model(round_number: int, arrays: list[Array], _config: object) -> Any:
        learner.set_weights(arrays)
        metrics = learner.compute_metrics("validation")
        if round_number:
            finish_times.append(time.time())
            models.append(arrays)
        return metrics.get("loss", np.inf), metrics

    strategy = _create_strategy(
        learner,
        eta,
        fraction_evaluate=0,
        min_fit_clients=len(job.seeds),
        min_available_clients=len(job.seeds),
        on_fit_config_fn=lambda round_number: {"round": round_number},
        evaluate_fn=evaluate_model,
    )
    _print_event("run.started")
    start_server(
        server_address=address,
        config=ServerConfig(num_rounds=round_count),
        strategy=strategy,
        certificates=tuple(
            Path(directory, f"{name}.pem").read_bytes() for name in ("ca", "chain", "key")
        ),
    )
    paths = [Path(directory, f"{index}.safetensors") for index in range(len(models))]
    for path, arrays in zip(paths, models, strict=True):
        write_tensors(dict(zip(learner.weights, arrays, strict=True)), path)
    seconds = [finish_time - strategy.started_at for finish_time in finish_times]
    _print_event("run.finished", seconds=seconds, models=list(map(str, paths)))


class _Client(NumPyClient):  # type: ignore[misc]
    def __init__(self, learner: Learner, name: str) -> None:
        self._learner, self._name = learner, name

    def fit(self, parameters: list[Array], config: dict[str, int]) -> Any:
        self._learner.set_weights(parameters)
        example_count = self._learner.train_round(self._name, config["round"])
        return list(self._learner.weights.values()), example_count, {"name": self._name}


def run_clients(job: Job, directory: str, addresses: dict[str, str]) -> None:
    """Run each client of `job` against its entry in `addresses`. `directory` holds ca.pem."""

    def run_client(learner: Learner, name: str) -> None:
        start_client(
            server_address=addresses[name],
            client=_Client(learner, name).to_client(),
            root_certificates=Path(directory, "ca.pem").read_bytes(),
        )

    fork_clients(job, Path(directory), run_client)


@cache
def _get_learner() -> Learner:
    """Return the learner that the processes of `tune_fedadam` inherit."""
    return Learner(_read_job())


def _simulate_client(round_number: int, arrays: list[Array], name: str) -> tuple[None, Any]:
    weights, count, metrics = _Client(_get_learner(), name).fit(arrays, {"round": round_number})
    return None, FitRes(Status(Code.OK, ""), ndarrays_to_parameters(weights), count, metrics)


def _score_weights(arrays: list[Array]) -> float:
    return _get_learner().compute_test_score(arrays)


def tune_fedadam(job: Job, etas: list[float], target: float) -> None:
    """Simulate FedAdam with all `etas` side by side, until one has the test score `target`."""
    learner = _get_learner()
    strategies = [_create_strategy(learner, eta) for eta in etas]
    models, scores = [learner.copy_weights()] * len(etas), list[list[float]]()
    with get_context("fork").Pool() as pool:
        for number in range(1, job.round_count + 1):
            simulate_client = partial(_simulate_client, number)
            replies = [
                pool.starmap_async(simulate_client, [(arrays, name) for name in job.seeds], 1)
                for arrays in models
            ]
            models = [
                parameters_to_ndarrays(strategy.aggregate_fit(number, reply.get(), [])[0])
                for strategy, reply in zip(strategies, replies, strict=True)
            ]
            scores.append(pool.map(_score_weights, models, 1))
            if max(scores[-1]) >= target:
                break
    _print_event("run.finished", scores=list(zip(*scores, strict=True)))


def _read_job() -> Job:
    return Job.read_file(Path(sys.argv[2]))


if __name__ == "__main__":
    logging.getLogger("flwr").setLevel(logging.ERROR)
    roles: dict[str, Any] = {"serve": serve_rounds, "clients": run_clients, "tune": tune_fedadam}
    roles[sys.argv[1]](_read_job(), **json.loads(sys.argv[3]))
