"""Records a run's updates, so that any detector can be run on them without retraining."""

import shutil
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Literal

import torch
from pydantic import BaseModel, ValidationError
from safetensors.torch import load_file, save_file

from fedwarden_common.data.batches import flatten_inputs, unflatten_inputs
from fedwarden_common.data.contract import DataContract
from fedwarden_common.errors import ConfigurationError, StorageError, suggest_choice
from fedwarden_lab.data.examples import TensorExamples
from fedwarden_lab.simulation.driver import EngineDriver
from fedwarden_lab.simulation.participant import ParticipantUpdate
from fedwarden_lab.simulation.participant_factory import (
    CPU,
    ParticipantFactory,
    build_initial_model,
)
from fedwarden_lab.simulation.results import EvaluationMetrics, SimulationResult, read_result
from fedwarden_lab.simulation.run_setup import create_scenario_run, open_run_path
from fedwarden_lab.simulation.scenario import NONE, Scenario
from fedwarden_server.engine.round_engine import RoundEngine

INDEX_FILE = "recording.json"
VALIDATION_FILE = "validation.safetensors"
ATTACK_FIELDS = ("attackers", "start", "stop", "every", "burst", "diehards")


class RecordedUpdate(BaseModel):
    """The metadata of one recorded update."""

    client: str
    twin: str | None
    """The shadow attack, if the update was recorded but not aggregated."""
    samples: int
    poisoned: bool


class Recording(BaseModel):
    """The contents of `recording.json`."""

    format: Literal[1] = 1
    scenario: Scenario
    contract: DataContract
    rounds: list[list[RecordedUpdate]] = []

    @classmethod
    def read(cls, recording_directory: Path) -> Recording:
        """Return the recording in `recording_directory`. Raises `StorageError` if incomplete."""
        try:
            return cls.model_validate_json((recording_directory / INDEX_FILE).read_bytes())
        except FileNotFoundError, NotADirectoryError, ValidationError:
            raise StorageError(
                f"{recording_directory} holds no complete recording. Create one with "
                "`simulate --record`."
            ) from None

    @property
    def shadow_attacks(self) -> set[str]:
        """The names of the recorded shadow attacks."""
        return {
            recorded_update.twin
            for recorded_updates in self.rounds
            for recorded_update in recorded_updates
            if recorded_update.twin
        }


def _get_weights_path(recording_directory: Path, round_number: int, name: int | str) -> Path:
    return recording_directory / str(round_number) / f"{name}.safetensors"


class RunRecorder:
    """Writes a run of the scenario of `factory` to `recording_directory`.

    Raises `StorageError` if the directory is not empty.
    """

    def __init__(self, recording_directory: Path, factory: ParticipantFactory) -> None:
        if recording_directory.exists() and any(recording_directory.iterdir()):
            raise StorageError(f"{recording_directory} is not empty. Record into a new directory.")
        self._directory, self._validation = recording_directory, factory.splits.validation
        self._recording = Recording(scenario=factory.scenario, contract=factory.task.contract)

    def open_round(self, base: Path) -> None:
        """Start the next round, whose base model is the file `base`."""
        self._recording.rounds.append([])
        target = _get_weights_path(self._directory, len(self._recording.rounds), "base")
        target.parent.mkdir(parents=True)
        shutil.copyfile(base, target)

    def add(self, client: str, twin: str | None, update: ParticipantUpdate, file: Path) -> None:
        """Record the `update` of `client`, stored in `file`; `twin` names a shadow attack."""
        rounds = self._recording.rounds
        shutil.copyfile(file, _get_weights_path(self._directory, len(rounds), len(rounds[-1])))
        rounds[-1].append(
            RecordedUpdate(
                client=client, twin=twin, samples=update.sample_count, poisoned=update.poisoned
            )
        )

    def finish(self) -> None:
        """Write the validation data and the index, which completes the recording."""
        if self._validation:
            tensors = flatten_inputs(self._validation.x) | {"y": self._validation.y.contiguous()}
            save_file(tensors, self._directory / VALIDATION_FILE)
        (self._directory / INDEX_FILE).write_text(self._recording.model_dump_json())


def replay_recording(
    recording_directory: Path,
    scenario: Scenario,
    *,
    device: torch.device = CPU,
    output_directory: Path | None = None,
    on_round: Callable[[], object] = lambda: None,
) -> SimulationResult:
    """Run the defence of `scenario` on the updates in `recording_directory`, on `device`.

    `scenario` is the recorded one with another defence or with a shadow attack; otherwise
    `ConfigurationError` is raised. Every round starts from its recorded base model, so the result
    has flags and bans but no accuracy. The run directory is kept in `output_directory`, if given,
    and `on_round` is called after each round.
    """
    start_time = time.perf_counter()
    recording = Recording.read(recording_directory)
    shadow_attack = _select_shadow_attack(recording, scenario)
    validation = None
    if (recording_directory / VALIDATION_FILE).exists() and scenario.validation != NONE:
        tensors = load_file(recording_directory / VALIDATION_FILE)
        validation = TensorExamples(unflatten_inputs(tensors), tensors["y"])
    replayed = scenario.replace(sample=1).with_settings({"analysis.device": str(device)})
    model = build_initial_model(scenario, recording.contract)

    with open_run_path(output_directory) as root:
        directory = create_scenario_run(root, replayed, model, recording.contract, validation)
        driver = EngineDriver(RoundEngine(directory, durable=False), scenario.participant_names)
        with closing(driver.journal):
            for round_, recorded_updates in zip(
                driver.iter_rounds(), [*recording.rounds, []], strict=False
            ):
                round_number = round_.number
                if (
                    not recorded_updates
                ):  # the recorded run ended early, and its last round is analysed
                    break
                shutil.copyfile(
                    _get_weights_path(recording_directory, round_number, "base"),
                    driver.temporary_path,
                )
                base = driver.engine.tensor_store.move_model(driver.temporary_path)
                driver.journal.rounds.put(round_.replace(base=base))
                selected = driver.get_selected_clients(round_number)
                for index, recorded_update in enumerate(recorded_updates):
                    name = recorded_update.client
                    is_attacking = (
                        name in scenario.attacker_names
                        and round_number in scenario.get_schedule(name)
                    )
                    if name in selected and recorded_update.twin == (
                        shadow_attack if is_attacking else None
                    ):
                        shutil.copyfile(
                            _get_weights_path(recording_directory, round_number, index),
                            driver.temporary_path,
                        )
                        driver.submit_update(
                            name, round_number, recorded_update.samples, recorded_update.poisoned
                        )
                on_round()
            result = read_result(
                driver.journal, scenario, driver.get_poisoned_updates(), EvaluationMetrics()
            )
    result.seconds = time.perf_counter() - start_time
    return result


def _select_shadow_attack(recording: Recording, scenario: Scenario) -> str | None:
    """Return the shadow attack whose updates replace the attackers', if any."""
    recorded = recording.scenario
    if scenario.attack in recording.shadow_attacks:
        if scenario.attackers > recorded.attackers:
            raise ConfigurationError(
                f"The recording has twins of only {recorded.attackers} clients."
            )
        return scenario.attack
    if scenario.attack != recorded.attack:
        choices = {recorded.attack, *recording.shadow_attacks}
        raise ConfigurationError(
            f"The recording has no twins for {scenario.attack!r}. "
            f"{suggest_choice(scenario.attack, choices)}"
        )
    if any(getattr(scenario, name) != getattr(recorded, name) for name in ATTACK_FIELDS):
        raise ConfigurationError(
            "Only twins can change the attackers or their schedule in a replay."
        )
    return None
