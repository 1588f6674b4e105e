"""The built-in aggregation rules and server optimizers by name."""

from collections.abc import Callable
from functools import partial

from fedwarden_server.aggregation.cohort import AggregationRule
from fedwarden_server.aggregation.fedavg import aggregate_fedavg
from fedwarden_server.aggregation.fedavgm import FedAvgM
from fedwarden_server.aggregation.fedopt import FedAdam, FedYogi
from fedwarden_server.aggregation.median import aggregate_median
from fedwarden_server.aggregation.multi_krum import aggregate_multi_krum
from fedwarden_server.aggregation.server_optimizer import ServerOptimizer
from fedwarden_server.aggregation.trimmed_mean import aggregate_trimmed_mean

# Each takes the fraction of attackers to tolerate.
RULES: dict[str, Callable[[float], AggregationRule]] = {
    "fedavg": lambda _: aggregate_fedavg,
    "median": lambda _: aggregate_median,
    "trimmed-mean": lambda tolerate: partial(aggregate_trimmed_mean, tolerate=tolerate),
    "multi-krum": lambda tolerate: partial(aggregate_multi_krum, tolerate=tolerate),
}

SERVER_OPTIMIZERS: dict[str, type[ServerOptimizer]] = {
    "fedavgm": FedAvgM,
    "fedadam": FedAdam,
    "fedyogi": FedYogi,
}
