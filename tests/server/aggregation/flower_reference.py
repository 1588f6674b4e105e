"""Prints flower_reference.json: the models of Flower's strategies after each round.

Run it with the interpreter of an environment that has flwr, whose pins conflict with ours.
"""

import json
import time

import flwr
import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, Metadata, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAdam, FedAvgM, FedYogi

SAMPLE_COUNTS = {"a": 10, "b": 20, "c": 25}
ADAPTIVE = {"beta_1": 0.8, "beta_2": 0.7, "tau": 0.02}
# Each strategy, with the [server_optimizer] table that corresponds to it.
CASES = [
    (FedAvgM(server_momentum=0.9), {"name": "fedavgm"}),
    (
        FedAvgM(server_learning_rate=0.5, server_momentum=0.6),
        {"name": "fedavgm", "learning_rate": 0.5, "momentum": 0.6},
    ),
    (FedAdam(eta=0.01), {"name": "fedadam"}),
    (FedAdam(**ADAPTIVE), {"name": "fedadam", "learning_rate": 0.1} | ADAPTIVE),
    (FedYogi(), {"name": "fedyogi"}),
    (FedYogi(eta=0.3, **ADAPTIVE), {"name": "fedyogi", "learning_rate": 0.3} | ADAPTIVE),
]


def create_record(weight):
    return ArrayRecord({"weight": Array(weight.astype(np.float32))})


def create_reply(weight, sample_count):
    metrics = MetricRecord({"num-examples": sample_count})
    metadata = Metadata(1, "id", 1, 0, "", "", time.time(), 600, "train")
    content = RecordDict({"arrays": create_record(weight), "metrics": metrics})
    return Message(content, metadata=metadata)


def run_strategy(strategy, deltas):
    weight, models = np.zeros(deltas.shape[-1], np.float32), []
    strategy.fraction_train = 0  # `configure_train` then records the model, and samples no node
    for number, rows in enumerate(deltas, 1):
        strategy.configure_train(number, create_record(weight), ConfigRecord(), None)
        replies = map(create_reply, weight + rows, SAMPLE_COUNTS.values(), strict=True)
        weight = strategy.aggregate_train(number, list(replies))[0]["weight"].numpy()
        models.append(weight.tolist())
    return models


if __name__ == "__main__":
    deltas = (np.random.default_rng(0).normal(size=(6, 3, 4)) * [0.001, 0.01, 0.1, 1]).round(5)
    cases = [{"settings": table, "models": run_strategy(s, deltas)} for s, table in CASES]
    inputs = {"sample_counts": SAMPLE_COUNTS, "deltas": deltas.tolist()}
    print(json.dumps({"flwr": flwr.__version__, **inputs, "cases": cases}))
