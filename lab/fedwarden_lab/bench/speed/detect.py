"""The cost of detection: the latency that it adds to a round, and the median statistic."""

import time
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
from safetensors.numpy import save_file

from fedwarden_common.layout import Layout, TensorRole, TensorSpec
from fedwarden_common.tensors import TensorFile
from fedwarden_lab.bench.speed.coordinator_fixture import create_work_directory
from fedwarden_lab.bench.speed.results import SpeedTable, format_median, format_ratios
from fedwarden_lab.bench.speed.rounds import measure_fedwarden
from fedwarden_server.analysis.deviation import measure_deviations

CLIENTS = 10
PARAMETERS = 1_200_000


def _time_functions(
    functions: dict[str, Callable[[], object]], repeats: int
) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(repeats):
        for name, function in functions.items():
            start_time = time.perf_counter()
            function()
            seconds[name].append(time.perf_counter() - start_time)
    return seconds


def measure_added_latency(round_count: int, repeats: int, sleep: float) -> SpeedTable:
    """Time `round_count` rounds per defence, `repeats` times, with clients that sleep `sleep` s."""
    defences: dict[str, Mapping[str, object]] = {"none": {"detector": "none"}, "default": {}}
    wall_times: dict[str, list[float]] = {name: [] for name in defences}
    for _ in range(repeats):
        for name, defence in defences.items():
            usage = measure_fedwarden(
                CLIENTS,
                "resnet18",
                round_count,
                defence,
                validation=True,
                sleep=sleep,
                analysis={"device": "cpu"},
            )
            wall_times[name].append(usage.wall_seconds)
    table = SpeedTable(
        title=f"A round of ResNet-18 with {CLIENTS} clients that take {sleep:g} s, on a CPU",
        header=["Defence", "Wall s", "Added"],
        measurements=wall_times,
    )
    added = [a / b - 1 for a, b in zip(wall_times["default"], wall_times["none"], strict=True)]
    table.add_row("none", format_median(wall_times["none"], ".1f"), "")
    table.add_row(
        "default", format_median(wall_times["default"], ".1f"), format_median(added, ".1%")
    )
    return table


def measure_median_statistic(repeats: int, parameters: int = PARAMETERS) -> SpeedTable:
    """Time the leave-one-out medians of `parameters` values against baselines, `repeats` times."""
    torch.set_num_threads(1)
    table = SpeedTable(
        title=f"Every leave-one-out median at {parameters:,} parameters",
        header=["Clients", "Baseline", "Its seconds", "Ours, from disk", "Faster"],
    )
    spec = TensorSpec(name="w", dtype="F32", shape=(parameters,), role=TensorRole.PARAMETER)
    for count, (name, baseline) in {
        10: ("naive", _compute_naive_deviations),
        100: ("one torch.median", _compute_torch_median),
    }.items():
        updates = np.random.default_rng(count).standard_normal((count, parameters), np.float32)
        with create_work_directory() as work_directory:
            for index, row in enumerate([*updates, np.zeros(parameters, np.float32)]):
                save_file({"w": row}, work_directory / str(index))
            *files, base = (TensorFile(work_directory / str(index)) for index in range(count + 1))
            ours = partial(measure_deviations, Layout(tensors=(spec,)), [(f, base) for f in files])
            seconds = _time_functions({name: partial(baseline, updates), "ours": ours}, repeats)
        table.measurements[str(count)] = seconds
        table.add_row(
            count, name, *map(format_median, seconds.values()), format_ratios(*seconds.values())
        )
    return table


def _compute_naive_deviations(updates: np.ndarray) -> object:
    return [
        np.abs(row - np.median(np.delete(updates, index, axis=0), axis=0)).max()
        for index, row in enumerate(updates)
    ]


def _compute_torch_median(updates: np.ndarray) -> object:
    return torch.from_numpy(updates).median(dim=0)
