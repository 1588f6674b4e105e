"""Builds the aggregation rules that only the simulator has."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from fedwarden_common.errors import ConfigurationError
from fedwarden_common.layout import Block
from fedwarden_common.tensors import Array, TensorFile
from fedwarden_common.weights import load_weights, save_weights
from fedwarden_lab.arguments import parse_arguments
from fedwarden_lab.data.examples import create_rng
from fedwarden_lab.simulation import peer_rules
from fedwarden_lab.simulation.baselines import (
    BASELINE_RULES,
    PEER_PARAMETERS,
    build_baseline_rule,
    create_flat_rule,
    get_weights,
)
from fedwarden_lab.simulation.participant_factory import ParticipantFactory
from fedwarden_lab.simulation.run_setup import build_settings
from fedwarden_lab.training.trainer import Trainer
from fedwarden_lab.training.weights import Weights
from fedwarden_server.aggregation.cohort import AggregationRule, Cohort


def build_rule(factory: ParticipantFactory, device: torch.device) -> AggregationRule | None:
    """Return the rule of the scenario of `factory`, or None if it is one of the coordinator's.

    FLTrust trains on `device`. Raises `ConfigurationError` if the rule does not suit the scenario.
    """
    scenario = factory.scenario
    if scenario.aggregation in BASELINE_RULES:
        counts = len(scenario.participant_names), len(scenario.attacker_names)
        return build_baseline_rule(scenario.aggregation, *counts)
    name, _, argument = scenario.aggregation.partition(":")
    if name not in PEER_PARAMETERS:
        return None
    try:
        values = parse_arguments(argument, PEER_PARAMETERS[name])
    except ConfigurationError as error:
        raise ConfigurationError(f"Cannot use the rule {scenario.aggregation!r}: {error}") from None
    if name == "fltrust":
        return _build_fltrust(factory, device)
    if name == "alignins":
        return create_flat_rule(
            lambda deltas, cohort, blocks: peer_rules.aggregate_alignins(
                deltas, _read_vector(cohort.base, blocks), values[0]
            )
        )
    optimizer = (
        peer_rules.FedAvgMRule(*values) if name == "fedavgm" else peer_rules.FedAdamRule(*values)
    )
    return create_flat_rule(lambda deltas, cohort, _: optimizer(deltas, get_weights(cohort)))


def _read_vector(tensors: TensorFile, blocks: Sequence[Block]) -> Array:
    return np.concatenate([tensors.read(block) for block in blocks])


def _build_fltrust(factory: ParticipantFactory, device: torch.device) -> AggregationRule:
    if not (validation := factory.splits.validation):
        raise ConfigurationError("fltrust trains on the validation data. Drop `--validation none`.")
    trainer = Trainer(factory.create_model(), factory.task, device, factory.scenario.bfloat16)
    settings = build_settings(factory.scenario).training
    rng = create_rng(factory.scenario.seed, "fltrust")

    def compute_step(deltas: Array, cohort: Cohort, blocks: Sequence[Block]) -> Array:
        load_weights(trainer.model, cohort.layout, cohort.base.path)
        trainer.fit(Weights.read(trainer.model), validation, settings, int(rng.integers(2**31)))
        with TemporaryDirectory(prefix="fedwarden-") as directory:
            path = Path(directory) / "trained"
            save_weights(trainer.model, cohort.layout.parameters, path)
            trained = _read_vector(TensorFile(path), blocks)
        return peer_rules.aggregate_fltrust(deltas, trained - _read_vector(cohort.base, blocks))

    return create_flat_rule(compute_step)
