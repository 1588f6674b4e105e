"""Runs a job over TLS with Fedwarden or with Flower, and returns each round's model and time."""

import json
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from tempfile import mkdtemp
from threading import Thread
from typing import Any

import psutil

from fedwarden_common.credentials import Credentials
from fedwarden_common.errors import FedwardenError
from fedwarden_lab.bench.converge.job import START_FILE, Job, Learner
from fedwarden_lab.bench.converge.relay import HOST, open_links
from fedwarden_lab.bench.speed.coordinator_fixture import serve_run
from fedwarden_lab.bench.speed.resource_usage import (
    build_module_command,
    read_events,
    run_process,
    wait_for_event,
)
from fedwarden_lab.bench.speed.rounds import TUNED_ALLOCATOR
from fedwarden_lab.ports import find_free_ports
from fedwarden_server.admin.actions import get_retained_round
from fedwarden_server.admin.create_run import create_run
from fedwarden_server.identity.certificate_authority import CertificateAuthority
from fedwarden_server.settings.schema import Settings
from fedwarden_server.storage.directory import RunDirectory

IDLE_SECONDS = 0.5
# Flower's own packages come first, and torch and the training code are those of this interpreter.
_FLOWER_BOOTSTRAP = (
    "import runpy, sys; sys.path += {path!r}; "
    "runpy.run_module('fedwarden_lab.bench.converge.flower_program', None, '__main__', True)"
)


@dataclass(frozen=True)
class RunTrace:
    """Each round's model, and the time from the start of round 1 until it was evaluated."""

    models: list[Path]
    seconds: list[float]


def _wait_until_idle(server: subprocess.Popen[str]) -> None:
    """Wait until `server` and its children have loaded, as they have long before a real run."""
    root, previous = psutil.Process(server.pid), -1.0
    while True:
        processes = [root, *root.children(recursive=True)]
        cpu_seconds = sum(sum(process.cpu_times()[:2]) for process in processes)
        is_running = any(process.status() == psutil.STATUS_RUNNING for process in processes)
        if cpu_seconds - previous < 0.05 * IDLE_SECONDS and not is_running:
            return
        previous = cpu_seconds
        time.sleep(IDLE_SECONDS)


@contextmanager
def _stop_on_failure(
    server: subprocess.Popen[str], clients: subprocess.Popen[str]
) -> Iterator[None]:
    """Kill `server` if `clients` fail, which it would wait for forever, and report their output."""
    errors = []

    def watch_clients() -> None:
        assert clients.stdout
        output = clients.stdout.read()
        if clients.wait() > 0:
            errors.append(output.strip()[-2000:])
            server.kill()

    Thread(target=watch_clients, daemon=True).start()
    try:
        yield
    except FedwardenError as error:
        if errors:
            raise FedwardenError(f"a client failed:\n{errors[0]}") from error
        raise


def _create_run(job: Job, round_count: int) -> RunDirectory:
    run = {"model": job.model, "rounds": round_count, "min_clients": len(job.seeds)}
    tables = {
        "run": run | {"seed": job.seed, "keep_models": max(50, round_count)},
        "training": job.training,
        "network": {"hosts": [HOST], "port": find_free_ports()},
    }
    return create_run(
        Path(mkdtemp(dir=job.directory)),
        Settings.model_validate(tables),
        Learner(job).model,
        job.contract,
        job.read_examples("validation"),
    )


def _prepare_client(directory: RunDirectory, client_directory: Path, port: int) -> None:
    config = Credentials(client_directory).coordinator_config
    config.model_copy(update={"port": port}).save(client_directory)
    if digest := directory.manifest.frozen:  # already at the site, as for Flower's clients
        (transfers := client_directory / "transfers").mkdir()
        shutil.copyfile(
            directory.get_model_path(digest), transfers / f"frozen-{digest}.safetensors"
        )


def run_fedwarden(job: Job, bits_per_second: float | None, round_count: int) -> RunTrace:
    """Run `round_count` rounds of `job` with default settings.

    On links of `bits_per_second`, the clients use the compact encoding.
    """
    directory, times = _create_run(job, round_count), {}
    with (
        serve_run(directory) as (coordinator, clients_directory),
        open_links(directory.settings.network.port, len(job.seeds), bits_per_second) as ports,
    ):
        for name, port in zip(job.seeds, ports, strict=True):
            _prepare_client(directory, clients_directory / name, port)
        command = build_module_command(
            "fedwarden_lab.bench.converge.fedwarden_clients",
            job.file_path,
            clients_directory,
            "compact" if bits_per_second else "exact",
        )
        # The training code gets the same allocator settings as under Flower.
        with (
            run_process(command, **TUNED_ALLOCATOR) as clients,
            _stop_on_failure(coordinator, clients),
        ):
            _wait_until_idle(coordinator)
            (clients_directory / START_FILE).touch()
            for event in read_events(coordinator):
                times[event["event"], event.get("round")] = datetime.fromisoformat(event["time"])
                if ("round.done", round_count) in times:
                    break
    numbers = range(1, round_count + 1)
    with closing(directory.open_journal()) as journal:
        digests = [get_retained_round(directory, journal, number)[1] for number in numbers]
    return RunTrace(
        list(map(directory.get_model_path, digests)),
        [(times["round.done", n] - times["round.opened", 1]).total_seconds() for n in numbers],
    )


@contextmanager
def _start_flower(
    python: Path, role: str, job: Job, **options: object
) -> Iterator[subprocess.Popen[str]]:
    bootstrap = _FLOWER_BOOTSTRAP.format(path=sys.path)
    command = [python, "-P", "-c", bootstrap, role, job.file_path, json.dumps(options)]
    with run_process(command, **TUNED_ALLOCATOR) as process:
        yield process


def run_flower(
    python: Path, job: Job, bits_per_second: float | None, round_count: int, eta: float | None
) -> RunTrace:
    """Run `round_count` rounds of `job` in Flower's `python`, on links of `bits_per_second`.

    The strategy is FedAdam with `eta`, or FedAvg if that is None.
    """
    directory, port = mkdtemp(dir=job.directory), find_free_ports()
    authority = CertificateAuthority.create()
    key, chain = authority.issue_server_certificate([], 86400)
    for name, pem in {"ca": authority.certificate_pem, "key": key, "chain": chain}.items():
        Path(directory, f"{name}.pem").write_bytes(pem)
    options = {"address": f"{HOST}:{port}", "round_count": round_count, "eta": eta}
    with (
        _start_flower(python, "serve", job, directory=directory, **options) as server,
        open_links(port, len(job.seeds), bits_per_second) as ports,
    ):
        addresses = {name: f"{HOST}:{p}" for name, p in zip(job.seeds, ports, strict=True)}
        with (
            _start_flower(python, "clients", job, directory=directory, addresses=addresses) as c,
            _stop_on_failure(server, c),
        ):
            wait_for_event(server, "run.started")
            _wait_until_idle(server)
            Path(directory, START_FILE).touch()
            result = wait_for_event(server, "run.finished")
    return RunTrace(list(map(Path, result["models"])), result["seconds"])


def simulate_fedadam(
    python: Path, job: Job, etas: Sequence[float], target: float
) -> dict[float, list[float]]:
    """Return FedAdam's test scores by round for each of `etas`, until one reaches `target`."""
    with _start_flower(python, "tune", job, etas=etas, target=target) as process:
        result: dict[str, Any] = wait_for_event(process, "run.finished")
    return dict(zip(etas, result["scores"], strict=True))
