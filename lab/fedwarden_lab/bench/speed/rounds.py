"""The coordinator's resource usage per round, compared with Flower and a minimal gRPC server."""

import inspect
import json
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedwarden_common.identity import generate_key, serialize_key
from fedwarden_common.models.catalogue import BUILTIN_MODELS
from fedwarden_lab.bench.speed.coordinator_fixture import (
    create_benchmark_run,
    create_work_directory,
    create_workload,
    serve_run,
)
from fedwarden_lab.bench.speed.resource_usage import (
    ResourceUsage,
    build_module_command,
    measure_rounds,
    run_process,
    wait_for_event,
)
from fedwarden_lab.bench.speed.results import SpeedTable, format_median, format_ratios
from fedwarden_lab.ports import find_free_ports
from fedwarden_server.identity.certificate_authority import CertificateAuthority

type MeasureRounds = Callable[[int, str, int], ResourceUsage]  # client count, model, round count

CASES = {
    "10x4.8": (10, "median-cnn"),
    "10x45": (10, "resnet18"),
    "50x4.8": (50, "median-cnn"),
    "100x4.8": (100, "median-cnn"),
}
NO_DETECTOR = {"detector": "none", "clip": True}
# Without these, most of Flower's CPU time is glibc mapping and unmapping its buffers.
TUNED_ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "8000000000",
    "MALLOC_ARENA_MAX": "1",
}


@dataclass(frozen=True)
class Comparison:
    """Coordinators that do the same job. Each is compared with the first."""

    title: str
    coordinators: Sequence[str]
    round_counts: Mapping[str, int]  # the default cases, and their timed rounds


COMPARISONS = {
    "transport": Comparison(
        "Transport and aggregation", ["floor", "flower", "fedwarden"], {"10x4.8": 20, "10x45": 4}
    ),
    "defence": Comparison(
        "Default settings, with validation data",
        ["flower-eval", "warden"],
        {"10x4.8": 4, "100x4.8": 3},
    ),
}


def measure_fedwarden(
    client_count: int,
    model: str,
    round_count: int,
    defence: Mapping[str, Any],
    *,
    validation: bool = False,
    sleep: float = 0,
    **tables: Mapping[str, Any],
) -> ResourceUsage:
    """Measure `round_count` rounds of `model` with clients that take `sleep` seconds.

    `defence` and `tables` are tables of fedwarden.toml, and `validation` adds validation data.
    """
    workload = create_workload(model, validation=validation)
    with create_work_directory() as work_directory:
        directory = create_benchmark_run(
            work_directory, model, workload, client_count, defence=defence, **tables
        )
        with (
            serve_run(directory) as (coordinator, clients_directory),
            run_process(
                build_module_command(
                    "fedwarden_lab.bench.speed.sleeping_clients", clients_directory, model, sleep
                )
            ),
        ):
            return measure_rounds(coordinator, round_count)


def _write_workload(work_directory: Path, model: str, validation: bool) -> None:
    network, contract, examples = create_workload(model, validation=validation)
    np.savez(work_directory / "model.npz", *(t.numpy() for t in network.state_dict().values()))
    if examples:
        np.savez(work_directory / "validation.npz", *(tensor.numpy() for tensor in examples))
        build = BUILTIN_MODELS[model].build  # its file imports only torch
        arguments = contract.input_shape, len(contract.classes or ())
        architecture = [inspect.getfile(build), build.__name__, *arguments]
        (work_directory / "architecture.json").write_text(json.dumps(architecture))


def _write_certificates(work_directory: Path) -> None:
    authority, client_key = CertificateAuthority.create(), generate_key()
    key, chain = authority.issue_server_certificate([], 3600)
    client = serialize_key(client_key) + authority.issue_client_certificate(
        "c", "client", client_key.public_key(), 3600
    )
    pems = {"ca": authority.certificate_pem, "key": key, "chain": chain, "client": client}
    for name, pem in pems.items():
        (work_directory / f"{name}.pem").write_bytes(pem)


def _measure_baseline(
    program: Sequence[object],
    client_count: int,
    model: str,
    round_count: int,
    *,
    validation: bool = False,
    environment: Mapping[str, str],
) -> ResourceUsage:
    with create_work_directory() as work_directory:
        _write_workload(work_directory, model, validation)
        _write_certificates(work_directory)
        port = find_free_ports()
        arguments = (work_directory, f"127.0.0.1:{port}", client_count)
        with run_process([*program, "serve", *arguments], **environment) as server:
            wait_for_event(server, "run.started")
            while server.poll() is None and not _is_listening(port):
                time.sleep(0.1)
            with run_process([*program, "idle", *arguments]):
                return measure_rounds(server, round_count)


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def get_coordinators(flower_python: Path) -> dict[str, MeasureRounds]:
    """Return the measurement function of each coordinator; `flower_python` runs Flower."""
    flower = [flower_python, "-P", Path(__file__).with_name("flower_baseline.py")]
    floor = build_module_command("fedwarden_lab.bench.speed.grpc_baseline")
    measure_flower = partial(_measure_baseline, flower, environment=TUNED_ALLOCATOR)
    return {
        "floor": partial(_measure_baseline, floor, environment={}),
        "flower": measure_flower,
        "fedwarden": partial(measure_fedwarden, defence=NO_DETECTOR),
        "flower-eval": partial(measure_flower, validation=True),
        "warden": partial(measure_fedwarden, defence={}, validation=True),
    }


def compare_coordinators(
    title: str,
    round_counts: Mapping[str, int],
    selected: Mapping[str, MeasureRounds],
    repeats: int,
    advance: Callable[[], object],
) -> SpeedTable:
    """Measure each of `selected` on the cases in `round_counts`, `repeats` times.

    `advance` is called after each measurement.
    """
    reference = next(iter(selected))
    table = SpeedTable(
        title=f"{title}: a round with clients that do not train",
        header=["Clients x MB", "Coordinator", "CPU s", "Wall s", "Peak MiB", f"CPU / {reference}"],
    )
    for case, round_count in round_counts.items():
        usages: dict[str, list[ResourceUsage]] = {name: [] for name in selected}
        for _ in range(repeats):  # interleaved, so that load changes affect all coordinators
            for name, measure in selected.items():
                usages[name].append(measure(*CASES[case], round_count))
                advance()
        table.measurements[case] = usages
        cpu_seconds = {name: [run.cpu_seconds for run in runs] for name, runs in usages.items()}
        for name, runs in usages.items():
            table.add_row(
                case.replace("x", " x "),
                name,
                format_median(cpu_seconds[name]),
                format_median([run.wall_seconds for run in runs]),
                format_median([run.peak_mib for run in runs], ",.0f"),
                format_ratios(cpu_seconds[name], cpu_seconds[reference])
                if name != reference
                else "",
            )
    return table
