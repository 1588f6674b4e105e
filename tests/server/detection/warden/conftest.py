import numpy as np
import pytest

from fedwarden_lab.simulation.scenario import Scenario
from fedwarden_lab.simulation.simulator import simulate


def create_table(classes, features=24, rows=7000, spread=0.8):
    rng = np.random.default_rng(classes)
    y = rng.integers(classes, size=rows)
    x = spread * rng.normal(size=(classes, features))[y] + rng.normal(size=(rows, features))
    return x.astype(np.float32), y


def create_weak_signal_table():
    """Three classes separated by 6 of 180 columns, so that training converges slowly."""
    rng = np.random.default_rng(0)
    y = rng.choice(3, size=3000, p=[0.5, 0.25, 0.25])
    x = rng.normal(size=(len(y), 180))
    x[:, :6] += rng.normal(size=(3, 6))[y]
    return x.astype(np.float32), y


def create_correlated_table():
    """Six features, each repeated six times with independent noise."""
    x, y = create_table(6, 6, spread=1.5)
    x = np.tile(x, 6) + 0.2 * np.random.default_rng(0).normal(size=(len(y), 36))
    return (x / x.std(axis=0)).astype(np.float32), y


def create_letters_table():
    """26 classes in 16 columns: slow convergence, and a trigger covers many of the columns."""
    x, y = create_table(26, 16, spread=1.2)
    return x / x.std(axis=0), y


def create_sparse_table():
    """Adds sparse columns, most of which are zero in every validation row."""
    x, y = create_table(6)
    rare = 16 * (np.random.default_rng(0).random((len(y), 12)) < 0.0005)
    return np.hstack([x, rare], dtype=np.float32), y


def create_outlier_table():
    x, y = create_table(6, 9)
    x[:, 3] /= 20  # the scale after standardization
    x[::1000, 3] = 30
    return x, y


@pytest.fixture(scope="session")
def tables(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tables")
    x, y = create_table(6)
    arrays = {
        "six": (x, y),
        "two": create_table(2, spread=0.4),
        "three": create_table(3, 8),
        "sparse": create_sparse_table(),
        "outliers": create_outlier_table(),
        "letters": create_letters_table(),
        "weak-signal": create_weak_signal_table(),
        "correlated": create_correlated_table(),
        "hundred": create_table(100, 48, 12000),
        "regression": (x, np.tanh(x[:, :4]).sum(axis=1)),
    }
    for name, (x, y) in arrays.items():
        np.savez(directory / name, x=x, y=y)
    return {name: str(directory / f"{name}.npz") for name in arrays}


@pytest.fixture
def run_simulation(tables):
    """Return a function that simulates ten clients with an MLP and default settings."""

    def run_scenario(data="six", output_directory=None, **values):
        defaults = {"model": "mlp", "rounds": 5, "seed": 7, "validation_size": 600}
        return simulate(
            Scenario.create(data=tables.get(data, data), **defaults | values),
            output_directory=output_directory,
        )

    return run_scenario
