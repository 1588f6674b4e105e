"""How the coordinator scales: with the number of clients, and with the size of the model."""

import json
import resource
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
from torch import nn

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
)
from fedwarden_lab.bench.speed.results import SpeedTable, format_median, format_ratios
from fedwarden_lab.bench.speed.rounds import measure_fedwarden


def _measure_clients(clients: int, rounds: int) -> tuple[ResourceUsage, list[float]]:
    """Return the usage per round, and the milliseconds from each detection to its ban's arrival."""
    with create_work_directory() as work_directory:
        ban_log = work_directory / "bans.jsonl"
        workload = create_workload("small-cnn", validation=True)
        directory = create_benchmark_run(work_directory, "small-cnn", workload, clients)
        with (
            serve_run(directory) as (coordinator, clients_directory),
            run_process(
                build_module_command(
                    "fedwarden_lab.bench.speed.load_generator", clients_directory, ban_log
                )
            ),
        ):
            usage = measure_rounds(coordinator, rounds)
        with closing(directory.open_journal()) as journal:
            # Timestamped when the coordinator starts to apply the worker's result.
            detection_times = {e.round: e.time for e in journal.events.get_by_name("round.judged")}
            bans = journal.events.get_by_name("client.banned")[::-1]
        ban_times = {ban.client: detection_times[ban.round] for ban in bans}
        arrivals = map(json.loads, ban_log.read_text().splitlines())
        return usage, [1000 * (arrival_time - ban_times[name]) for name, arrival_time in arrivals]


def measure_client_scaling(
    counts: Sequence[int], rounds: int, repeats: int, advance: Callable[[], object]
) -> SpeedTable:
    """Measure `rounds` rounds at each client count in `counts`, `repeats` times.

    `advance` is called after each measurement.
    """
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    runs: dict[int, list[tuple[ResourceUsage, list[float]]]] = {count: [] for count in counts}
    for _ in range(repeats):
        for count in counts:
            runs[count].append(_measure_clients(count, rounds))
            advance()
    table = SpeedTable(
        title="Many clients: small-cnn, warden on, one in ten attacking",
        header=["Clients", "CPU ms a client", "Against the first", "Wall s", "Peak MiB", "Bans"],
    )
    table.header.append("Ban delay ms, median / 99th")
    cpu_per_client = {n: [1000 * usage.cpu_seconds / n for usage, _ in runs[n]] for n in counts}
    for count, results in runs.items():
        table.measurements[str(count)] = [{"usage": u, "ban_delays_ms": d} for u, d in results]
        delays = [delay for _, run_delays in results for delay in run_delays]
        table.add_row(
            count,
            format_median(cpu_per_client[count]),
            format_ratios(cpu_per_client[count], cpu_per_client[counts[0]]),
            format_median([usage.wall_seconds for usage, _ in results]),
            format_median([usage.peak_mib for usage, _ in results], ".0f"),
            len(delays),
            " / ".join(f"{d:.0f}" for d in np.percentile(delays, [50, 99])) if delays else "-",
        )
    return table


def build_gigabyte_model() -> nn.Module:
    """Return a model of about 1 GB."""
    return nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(15)))


def measure_large_model() -> SpeedTable:
    """Measure one round of a 1 GB model with three clients."""
    usage = measure_fedwarden(
        3, f"{Path(__file__)}:build_gigabyte_model", 1, {}, run={"keep_updates": 2}
    )
    table = SpeedTable(
        title="A 1 GB model, 3 clients, warden on",
        header=["CPU s", "Wall s", "Peak MiB"],
        measurements={"usage": usage},
    )
    table.add_row(f"{usage.cpu_seconds:.1f}", f"{usage.wall_seconds:.1f}", f"{usage.peak_mib:.0f}")
    return table
