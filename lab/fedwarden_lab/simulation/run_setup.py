"""Creates a coordinator's run directory for a scenario."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import nn

from fedwarden_common.data.contract import DataContract
from fedwarden_common.errors import ConfigurationError
from fedwarden_common.tasks.selection import create_task
from fedwarden_common.user_code import is_function_spec
from fedwarden_lab.data.examples import TensorExamples
from fedwarden_lab.simulation.baselines import is_lab_rule
from fedwarden_lab.simulation.scenario import NONE, Scenario
from fedwarden_server.admin.create_run import create_run
from fedwarden_server.settings.file import apply_overrides, parse_settings
from fedwarden_server.settings.schema import Settings
from fedwarden_server.storage.directory import RunDirectory


@contextmanager
def open_run_path(output_directory: Path | None) -> Iterator[Path]:
    """Yield `output_directory`, or a temporary directory if it is None."""
    with TemporaryDirectory(prefix="fedwarden-") as temporary_directory:
        yield output_directory or Path(temporary_directory)


def build_settings(scenario: Scenario) -> Settings:
    """Return the coordinator settings for `scenario`. Raises `ConfigurationError` if invalid."""
    active_detector = scenario.detector if scenario.act else NONE
    values: dict[str, dict[str, Any]] = {
        "run": {
            "model": scenario.model,
            "rounds": scenario.rounds,
            "min_clients": len(scenario.participant_names),
            "sample": scenario.sample,
            "seed": scenario.seed,
        },
        "training": dict(scenario.training),
        "defence": {
            "detector": active_detector,
            "watch": [name for name in scenario.detectors if name not in (active_detector, NONE)],
            "rule": "fedavg" if is_lab_rule(scenario.aggregation) else scenario.aggregation,
        },
    }
    if is_function_spec(scenario.task or ""):
        values["run"]["task"] = scenario.task
    settings = parse_settings(apply_overrides(values, scenario.settings), "the settings")
    if settings.run.local_tensors or settings.config:
        raise ConfigurationError(
            "simulated clients keep no local tensors and read no [config] table. Remove "
            "run.local_tensors and config, or use `fedwarden serve` with real clients."
        )
    if settings.training.has_schedule and scenario.aggregation == "fltrust":
        raise ConfigurationError(
            "fltrust trains its root update at a constant learning rate. Remove training.schedule "
            "and training.warmup_rounds."
        )
    return settings


def create_scenario_run(
    root: Path,
    scenario: Scenario,
    model: nn.Module,
    contract: DataContract,
    validation: TensorExamples | None,
) -> RunDirectory:
    """Create and return a run at `root` for `scenario`, with `model`, `contract` and
    `validation`."""
    tensors = (validation.x, validation.y) if validation else None
    task = create_task(contract, scenario.task)
    return create_run(root, build_settings(scenario), model, contract, tensors, task)
