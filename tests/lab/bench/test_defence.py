import json

import numpy as np
import pytest

from fedwarden_common.errors import FedwardenError
from support.harness import invoke_cli, run_cli


@pytest.mark.soak
def test_grid_runs_on_a_custom_table(blobs_path, tmp_path):
    command = [
        "bench",
        "defence",
        "-d",
        tmp_path,
        "--data",
        blobs_path,
        "--part",
        "majority",
        "--json",
    ]
    command += ["--attack", "relabel", "--rounds", 2, "--examples", 50, "--jobs", 1]
    report = json.loads(run_cli(*command).stdout)
    assert (len(report["runs"]), report["missing"]) == (6, 0)
    assert {(run["scenario"]["data"], run["scenario"]["model"]) for run in report["runs"]} == {
        (blobs_path, "mlp")
    }


def test_data_without_classes_is_rejected(tmp_path):
    x = np.random.default_rng(0).normal(size=(200, 3))
    np.savez(tmp_path / "prices.npz", x=x, y=x.sum(axis=1))
    options = ["--data", tmp_path / "prices.npz", "--part", "honest", "-d", tmp_path / "runs"]
    with pytest.raises(FedwardenError, match="has no classes"):
        invoke_cli("bench", "defence", *options)
