import json

import pytest
from typer.testing import CliRunner

from fedwarden_common.errors import FedwardenError
from fedwarden_lab.bench.commands import timings
from fedwarden_lab.cli.bench import bench


def test_a_row_has_both_scales_and_their_ratio():
    def time_part(directory, scale):
        (directory / "new").mkdir()  # fails unless each scale gets a directory of its own
        yield "job", 0.5 + scale

    table = timings.tabulate_timings({"part": time_part}, lambda: None)
    assert table.rows == [["job", "1.5", "10.5", "7.0x"]]


@pytest.mark.soak
def test_a_failed_command_is_not_timed(tmp_path):
    with pytest.raises(FedwardenError, match="holds no run"):
        timings._time_command(tmp_path, "export")


@pytest.mark.soak
def test_every_part_runs(tmp_path, flower_python):
    options = ["--flower-python", flower_python, "-d", str(tmp_path)]
    result = CliRunner().invoke(bench, ["commands", *options], catch_exceptions=False)
    measurements = json.loads((tmp_path / "commands.json").read_text())["measurements"]
    assert [len(seconds) for seconds in measurements.values()] == [2] * 16
    assert "| `export`" in result.stdout
