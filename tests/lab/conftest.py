from pathlib import Path

import numpy as np
import pytest

from fedwarden_lab.simulation.scenario import Scenario


@pytest.fixture(scope="session")
def blobs_path(tmp_path_factory):
    """A table of four well-separated classes, on which a round takes milliseconds."""
    rng = np.random.default_rng(0)
    y = rng.integers(4, size=2400)
    x = 2 * rng.normal(size=(4, 12))[y] + rng.normal(size=(len(y), 12))
    path = tmp_path_factory.mktemp("data") / "blobs.npz"
    np.savez(path, x=x.astype(np.float32), y=y)
    return str(path)


@pytest.fixture
def tabular_scenario(blobs_path):
    return Scenario(data=blobs_path, model="mlp", clients=6, rounds=4, detector="none")


@pytest.fixture
def image_scenario():
    return Scenario(clients=5, rounds=2, examples=64, validation_size=200, detector="none")


@pytest.fixture
def create_task_scenario():
    """Return a function that gives the scenario of a workload in task_workloads.py."""
    path = Path(__file__).with_name("task_workloads.py")

    def create_scenario(name, **values):
        defaults = {
            "data": f"{path}:load_{name}",
            "model": f"{path}:build_{name}",
            "task": f"{path}:AbsoluteErrorTask" if name == "custom" else None,
            "clients": 3,
            "rounds": 4,
            "training": {"batch_size": 16, "learning_rate": 0.05},
            "detector": "none",
        }
        return Scenario.create(**defaults | values)

    return create_scenario
