"""Flower's and ByzFL's robust aggregators, wrapped as aggregation rules.

Each is given the true number of attackers, which the default defence does not know.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType

import numpy as np

from fedwarden_common.errors import ConfigurationError
from fedwarden_common.layout import Block
from fedwarden_common.tensors import Array
from fedwarden_lab.arguments import Parameter
from fedwarden_lab.extras import require_package
from fedwarden_server.aggregation.cohort import AggregationRule, Cohort, ParameterDelta

# Maps deltas (one per row) and their weights to the aggregated delta.
type Aggregator = Callable[[Array, list[float]], Array]


def _import_flower() -> ModuleType:
    require_package("flwr", "peers")
    os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
    return import_module("flwr.server.strategy.aggregate")


def _import_byzfl() -> ModuleType:
    require_package("byzfl", "peers")
    return import_module("byzfl")


def _wrap_flower(function: str, **options: object) -> Aggregator:
    aggregate = getattr(_import_flower(), function)

    def combine(updates: Array, weights: list[float]) -> Array:
        results = [([row], weight) for row, weight in zip(updates, weights, strict=True)]
        return np.asarray(aggregate(results, **options)[0])

    return combine


def _build_trimmed_mean(client_count: int, attacker_count: int) -> Aggregator:
    # Flower rounds the proportion down to whole clients.
    return _wrap_flower(
        "aggregate_trimmed_avg", proportiontocut=(attacker_count + 0.25) / client_count
    )


def _build_bulyan(_: int, attacker_count: int) -> Aggregator:
    krum = _import_flower().aggregate_krum
    return _wrap_flower(
        "aggregate_bulyan", num_malicious=attacker_count, aggregation_rule=krum, to_keep=0
    )


def _build_nnm_trimmed_mean(_: int, attacker_count: int) -> Aggregator:
    mix, trim = _import_byzfl().NNM(attacker_count), _import_byzfl().TrMean(attacker_count)
    return lambda updates, _: trim(mix(updates))


def _build_nnm_centred_clipping(_: int, attacker_count: int) -> Aggregator:
    mix, clip = _import_byzfl().NNM(attacker_count), _import_byzfl().CenteredClipping()

    def combine(updates: Array, _: list[float]) -> Array:
        mixed = mix(updates)
        # ByzFL's default radius of 100 would clip nothing here, so use the median distance.
        distances = np.linalg.norm(mixed - (0 if clip.m is None else clip.m), axis=1)
        clip.tau = max(float(np.median(distances)), 1e-12)
        return np.asarray(clip(mixed))

    return combine


@dataclass(frozen=True)
class BaselineRule:
    """An aggregator factory of (clients, attackers), and the minimum client count by attackers."""

    build: Callable[[int, int], Aggregator]
    get_min_clients: Callable[[int], int] = lambda attacker_count: 2 * attacker_count + 1


BASELINE_RULES = {
    "flower-median": BaselineRule(lambda _, __: _wrap_flower("aggregate_median")),
    "flower-trimmed-mean": BaselineRule(_build_trimmed_mean),
    "flower-krum": BaselineRule(
        lambda _, f: _wrap_flower("aggregate_krum", num_malicious=f, to_keep=0), lambda f: 2 * f + 3
    ),
    "flower-multi-krum": BaselineRule(
        lambda n, f: _wrap_flower("aggregate_krum", num_malicious=f, to_keep=n - f),
        lambda f: 2 * f + 3,
    ),
    "flower-bulyan": BaselineRule(_build_bulyan, lambda f: 4 * f + 3),
    "byzfl-nnm-trimmed-mean": BaselineRule(_build_nnm_trimmed_mean),
    "byzfl-nnm-centred-clipping": BaselineRule(_build_nnm_centred_clipping),
}


PEER_PARAMETERS: dict[str, dict[str, Parameter]] = {
    "fltrust": {},
    "alignins": {"RADIUS": Parameter(1.0, 0)},
    "fedavgm": {"MOMENTUM": Parameter(0.9, 0, 1), "LEARNING_RATE": Parameter(1.0, 0)},
    "fedadam": {
        "LEARNING_RATE": Parameter(0.01, 0),
        "BETA1": Parameter(0.9, 0, 1),
        "BETA2": Parameter(0.99, 0, 1),
        "TAU": Parameter(0.001, 1e-12),
    },
}
"""The arguments of the rules in `peer_rules`, which are not told the number of attackers."""


def is_lab_rule(spec: str) -> bool:
    """Return whether `spec` (`NAME[:ARGUMENTS]`) is a rule that the coordinator does not have."""
    return spec in BASELINE_RULES or spec.partition(":")[0] in PEER_PARAMETERS


def get_weights(cohort: Cohort) -> list[float]:
    """Return the aggregation weight of each update of `cohort`."""
    return [update.weight for update in cohort.updates]


def create_flat_rule(
    compute_step: Callable[[Array, Cohort, Sequence[Block]], Array],
) -> AggregationRule:
    """Return a rule that calls `compute_step` with whole deltas as rows, and their blocks."""

    def aggregate(cohort: Cohort) -> ParameterDelta:
        blocks, parts = zip(*cohort.iter_stacked_deltas(), strict=True)
        step = compute_step(np.hstack(parts), cohort, blocks)
        ends = np.cumsum([part.shape[1] for part in parts])
        return list(zip(blocks, np.split(step, ends[:-1]), strict=True))

    return aggregate


def is_applicable(name: str, client_count: int, attacker_count: int) -> bool:
    """Return whether rule `name` is defined for `client_count` with `attacker_count` attackers."""
    return client_count >= BASELINE_RULES[name].get_min_clients(attacker_count)


def build_baseline_rule(name: str, client_count: int, attacker_count: int) -> AggregationRule:
    """Return baseline `name` for rounds of `client_count` clients and `attacker_count` attackers.

    Raises `ConfigurationError` if the rule is undefined for these counts or is not installed.
    """
    if not is_applicable(name, client_count, attacker_count):
        raise ConfigurationError(
            f"{name} is not defined for {attacker_count} attackers among fewer than "
            f"{BASELINE_RULES[name].get_min_clients(attacker_count)} clients."
        )
    combine = BASELINE_RULES[name].build(client_count, attacker_count)
    rule = create_flat_rule(lambda deltas, cohort, _: combine(deltas, get_weights(cohort)))

    def aggregate(cohort: Cohort) -> ParameterDelta:
        if not is_applicable(name, len(cohort.updates), attacker_count):
            return []  # validation rejected so many updates that the rule is undefined
        return rule(cohort)

    return aggregate
