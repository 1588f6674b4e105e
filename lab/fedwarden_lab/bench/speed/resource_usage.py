"""Runs any coordinator as a subprocess, and measures its resource usage per round."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from fedwarden_common.errors import FedwardenError

WARM_UP_ROUNDS = 2
_BENCHMARK_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
}


@dataclass(frozen=True)
class ResourceUsage:
    """Resource usage per round after the warm-up, summed over the coordinator's processes."""

    cpu_seconds: float
    wall_seconds: float
    peak_mib: float


def build_module_command(name: str, *arguments: object) -> list[object]:
    """Return the command that runs the module `name` with `arguments`."""
    return [sys.executable, "-m", name, *arguments]


@contextmanager
def run_process(command: Sequence[object], **environment: str) -> Iterator[subprocess.Popen[str]]:
    """Start `command` with `environment` and yield its process; kill its process group on exit."""
    with subprocess.Popen(
        [str(argument) for argument in command],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | _BENCHMARK_ENVIRONMENT | environment,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def read_events(process: subprocess.Popen[str]) -> Iterator[dict[str, Any]]:
    """Yield the JSON events of `process`. Raises `FedwardenError` if it logs an error or exits."""
    assert process.stdout
    line = ""
    for line in process.stdout:
        if line.startswith("{"):
            event = json.loads(line)
            if event.get("level") == "error":
                raise FedwardenError(f"the coordinator failed: {event['message']}")
            yield event
    raise FedwardenError(f"a benchmark process ended early. Its last line: {line.strip()}")


def wait_for_event(process: subprocess.Popen[str], name: str) -> dict[str, Any]:
    """Return the next event of `process` that is called `name`."""
    return next(event for event in read_events(process) if event["event"] == name)


def measure_rounds(coordinator: subprocess.Popen[str], rounds: int) -> ResourceUsage:
    """Measure `rounds` rounds of `coordinator`, which must run more than that plus the warm-up."""
    root, samples = psutil.Process(coordinator.pid), []
    for _ in range(WARM_UP_ROUNDS + rounds + 1):
        wait_for_event(coordinator, "round.opened")
        now, processes = time.perf_counter(), [root, *root.children(recursive=True)]
        samples.append((now, sum(sum(process.cpu_times()[:2]) for process in processes)))
    samples = samples[WARM_UP_ROUNDS:]
    return ResourceUsage(
        cpu_seconds=(samples[-1][1] - samples[0][1]) / rounds,
        wall_seconds=median(after[0] - before[0] for before, after in pairwise(samples)),
        peak_mib=sum(read_peak_mib(process.pid) for process in processes),
    )


def read_peak_mib(pid: int) -> float:
    """Return the peak resident memory of process `pid`, in MiB."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) / 1024
