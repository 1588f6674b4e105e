"""Runs lab clients against the coordinator's round engine, in one process."""

import math
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from fedwarden_common.weights import load_weights, save_weights
from fedwarden_lab.simulation.driver import EngineDriver
from fedwarden_lab.simulation.evaluation import evaluate_model
from fedwarden_lab.simulation.participant_factory import CPU, ParticipantFactory
from fedwarden_lab.simulation.quantization import QuantizationRoundTrip
from fedwarden_lab.simulation.recording import RunRecorder
from fedwarden_lab.simulation.results import (
    CurvePoint,
    EvaluationMetrics,
    SimulationResult,
    read_result,
)
from fedwarden_lab.simulation.rule_factory import build_rule
from fedwarden_lab.simulation.run_setup import create_scenario_run, open_run_path
from fedwarden_lab.simulation.scenario import Scenario
from fedwarden_lab.simulation.trainer_pool import TrainerPool
from fedwarden_lab.training.weights import Weights
from fedwarden_server.engine.round_engine import RoundEngine
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.rows import RoundRow

CURVE_POINTS = 30  # evaluating a long run every round could cost more than training


def simulate(
    scenario: Scenario,
    *,
    device: torch.device = CPU,
    output_directory: Path | None = None,
    resume: bool = False,
    record: Path | None = None,
    shadow_attacks: Sequence[str] = (),
    on_round: Callable[[], object] = lambda: None,
) -> SimulationResult:
    """Run `scenario` and return its result.

    Args:
        scenario: The run's parameters.
        device: The device for training and analysis.
        output_directory: Where to keep the run directory; temporary if None.
        resume: Whether to continue an unfinished run in `output_directory`.
        record: A directory in which to save every update for `replay_recording`.
        shadow_attacks: Attacks whose updates the selected attackers also record, without
            aggregation.
        on_round: Called after each round.

    Raises:
        FedwardenError: The scenario is invalid for its data or model.
    """
    start_time = time.perf_counter()
    torch.set_num_threads(1)  # more threads would make the summation order machine-dependent
    simulation = _Simulation(scenario, device, record, shadow_attacks)
    with open_run_path(output_directory) as root:
        directory = RunDirectory(root)
        if not (resume and directory.settings_file.exists() and simulation.is_resumable):
            if resume:
                shutil.rmtree(root, ignore_errors=True)
            directory = simulation.create_scenario_run(root)
        engine = RoundEngine(directory, rule=simulation.rule, durable=False)
        with closing(engine.journal):
            result = simulation.run(EngineDriver(engine, scenario.participant_names), on_round)
    result.seconds = time.perf_counter() - start_time
    return result


class _Simulation:
    def __init__(
        self,
        scenario: Scenario,
        device: torch.device,
        record: Path | None,
        shadow_attacks: Sequence[str],
    ) -> None:
        self.scenario, self.device = scenario, device
        self.factory = factory = ParticipantFactory(scenario)
        self.rule = build_rule(factory, device)
        self.model = factory.create_model()
        self.test_model = factory.create_model()
        self.trainer_pool = TrainerPool(factory, self.model, device)
        self.participants = [
            factory.create_participant(name, device) for name in scenario.participant_names
        ]
        for attack in shadow_attacks:
            shadow_factory = ParticipantFactory(scenario.replace(attack=attack))
            self.participants += [
                shadow_factory.create_participant(name, device)
                for name in scenario.selected_attackers
            ]
        self.recorder = RunRecorder(record, factory) if record else None

    @property
    def is_resumable(self) -> bool:
        """False if a client or a baseline rule has state that the journal does not store."""
        attacks = [participant.attack for participant in self.participants if participant.attack]
        is_stateful = self.scenario.compact or any(attack.is_stateful for attack in attacks)
        return self.rule is None and not is_stateful

    def create_scenario_run(self, root: Path) -> RunDirectory:
        scenario = self.scenario.with_settings({"analysis.device": str(self.device)})
        return create_scenario_run(
            root, scenario, self.model, self.factory.task.contract, self.factory.splits.validation
        )

    def run(self, driver: EngineDriver, on_round: Callable[[], object]) -> SimulationResult:
        journal, scenario = driver.journal, self.scenario
        spacing = math.ceil(scenario.rounds / CURVE_POINTS)
        evaluated_rounds = range(spacing, scenario.rounds, spacing) if scenario.curve else range(0)
        for _ in range(journal.get_latest_round().number - 1):
            on_round()
        quantizer = (
            QuantizationRoundTrip(driver.engine.directory) if self.scenario.compact else None
        )
        for round_ in driver.iter_rounds():
            if round_.number - 1 in evaluated_rounds:
                journal.notes.get_note(f"lab/test/{round_.number - 1}", dict[str, Any]()).set(
                    dict(self._evaluate(driver))
                )
            self._run_round(driver, round_, quantizer)
            on_round()
        if self.recorder:
            self.recorder.finish()
        last_round, metrics = journal.get_latest_round().number, self._evaluate(driver)
        result = read_result(journal, self.scenario, driver.get_poisoned_updates(), metrics)
        if scenario.curve:
            earlier = [
                CurvePoint(
                    round=n, **journal.notes.get_note(f"lab/test/{n}", dict[str, Any]()).get()
                )
                for n in evaluated_rounds
                if n < last_round
            ]
            result.curve = [*earlier, CurvePoint(round=last_round, **dict(metrics))]
        return result

    def _run_round(
        self, driver: EngineDriver, round_: RoundRow, quantizer: QuantizationRoundTrip | None
    ) -> None:
        directory = driver.engine.directory
        layout, base = directory.manifest.layout, directory.get_model_path(round_.base)
        load_weights(self.model, layout, quantizer.download(base) if quantizer else base)
        if self.recorder:
            self.recorder.open_round(base)
        selected = driver.get_selected_clients(round_.number)
        active = [participant for participant in self.participants if participant.name in selected]
        updates = self.trainer_pool.compute_updates(round_.number, Weights.read(self.model), active)
        for participant, update in zip(active, updates, strict=True):
            update.weights.to(CPU).write(self.model)
            save_weights(self.model, layout.exchanged_tensors, driver.temporary_path)
            shadow_attack = (
                None if participant.scenario is self.scenario else participant.scenario.attack
            )
            if quantizer:
                quantizer.upload(f"{participant.name}/{shadow_attack}", driver.temporary_path, base)
            if self.recorder:
                self.recorder.add(participant.name, shadow_attack, update, driver.temporary_path)
            if shadow_attack is None:
                driver.submit_update(
                    participant.name, round_.number, update.sample_count, update.poisoned
                )

    def _evaluate(self, driver: EngineDriver) -> EvaluationMetrics:
        directory = driver.engine.directory
        verified_model = directory.get_model_path(
            str(driver.journal.get_latest_verified_round().vetted)
        )
        load_weights(self.test_model, directory.manifest.layout, verified_model)
        return evaluate_model(self.test_model, self.factory, self.device)
