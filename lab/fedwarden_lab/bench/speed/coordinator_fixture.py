"""A real `fedwarden serve` with enrolled clients, in a temporary directory."""

import subprocess
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch

from fedwarden_client import join
from fedwarden_common.data.contract import DataContract
from fedwarden_common.data.loading import describe, load, to_tensors
from fedwarden_common.models.catalogue import build_model, complete_contract
from fedwarden_lab.bench.speed.resource_usage import (
    build_module_command,
    run_process,
    wait_for_event,
)
from fedwarden_lab.ports import find_free_ports
from fedwarden_server.admin.create_run import create_run
from fedwarden_server.cli.backend import LocalBackend
from fedwarden_server.settings.schema import Settings
from fedwarden_server.storage.directory import RunDirectory

DATA = "mnist-sample"


class Workload(NamedTuple):
    """An initial model and its validation data, the same for every coordinator."""

    network: torch.nn.Module
    contract: DataContract
    examples: tuple[torch.Tensor, torch.Tensor] | None


def create_workload(model: str, *, validation: bool) -> Workload:
    """Return the seeded `model`, with the test images of DATA if `validation`."""
    contract = complete_contract(model, describe(DATA) if validation else DataContract())
    examples = to_tensors(load(DATA, contract, "test")) if validation else None
    torch.manual_seed(0)
    return Workload(build_model(model, contract), contract, examples)


@contextmanager
def create_work_directory() -> Iterator[Path]:
    """Yield a temporary directory."""
    with TemporaryDirectory(prefix="fedwarden-bench-") as name:
        yield Path(name)


def create_benchmark_run(
    work_directory: Path,
    model: str,
    workload: Workload,
    client_count: int,
    **tables: Mapping[str, Any],
) -> RunDirectory:
    """Create a run of `model` for `client_count` clients in `work_directory`; it never finishes.

    `workload` has its weights and validation data, and `tables` are tables of fedwarden.toml.
    """
    run = {"model": model, "rounds": 10_000, "min_clients": client_count, "seed": 0}
    values = {
        **tables,
        "run": run | dict(tables.get("run", {})),
        "network": {"hosts": ["127.0.0.1"], "port": find_free_ports()},
    }
    return create_run(work_directory / "run", Settings.model_validate(values), *workload)


@contextmanager
def serve_run(directory: RunDirectory) -> Iterator[tuple[subprocess.Popen[str], Path]]:
    """Serve `directory` and enrol its clients; yield the process and the clients' directory."""
    names = [f"c{index:04}" for index in range(directory.settings.run.min_clients)]
    tokens = LocalBackend(directory).create_invitations(names, "client", 3600)
    clients_directory = directory.root / "clients"
    serve = build_module_command(
        "fedwarden_common", "serve", "-d", directory.root, "-v", "--log", "json"
    )
    with run_process(serve) as coordinator, ThreadPoolExecutor(8) as pool:
        wait_for_event(coordinator, "run.started")
        joins = pool.map(join, tokens, [clients_directory / name for name in names])
        for _ in names:  # drain the log, or its pipe fills
            wait_for_event(coordinator, "client.enrolled")
        list(joins)
        yield coordinator, clients_directory
