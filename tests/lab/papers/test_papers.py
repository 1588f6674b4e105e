import json
from dataclasses import replace

import numpy as np
import pytest

from fedwarden_lab.papers.aadd import DETECTORS, AaddExperiment, select_detectors
from fedwarden_lab.papers.aadd_protocol import PUBLISHED, create_aadd_scenario
from fedwarden_lab.simulation.participant_factory import ParticipantFactory
from fedwarden_lab.simulation.results import ConfusionCounts
from fedwarden_lab.simulation.simulator import simulate
from fedwarden_lab.training.trainer import Trainer
from fedwarden_lab.training.weights import Weights
from support.harness import run_cli

pytest.importorskip("matplotlib")


def test_the_published_counts_add_up_to_the_papers_totals():
    total = sum((result.flags for result in PUBLISHED.values()), ConfusionCounts())
    assert total == ConfusionCounts(tp=74, fn=86, fp=13, tn=627)


def test_an_aadd_client_alternates_between_two_halves():
    scenario = create_aadd_scenario(0, 1, 3, examples=40).replace(data="mnist-sample", model="mlp")
    factory, batches = ParticipantFactory(scenario), []
    participant, model = factory.create_participant("c01"), factory.create_model()

    class SpyTrainer(Trainer):
        def fit(self, start, examples, *_):
            batches.append(examples.x)
            return start

    for round_number in (1, 2, 3):
        participant.compute_update(
            round_number,
            Weights.read(model),
            SpyTrainer(model, factory.task, "cpu"),
            scenario.training,
        )
    x = participant.shard.x
    assert all(a.equal(b) for a, b in zip(batches, (x[:20], x[20:], x[:20]), strict=True))


def test_aadd_tables_compare_each_detector_with_the_paper(tmp_path):
    clean = create_aadd_scenario(0, 2, 2, examples=40).replace(data="mnist-sample", model="mlp")
    experiment, cache = AaddExperiment(clean, 1, ["lazy"]), {}

    def get_result(scenario):
        key = scenario.model_dump_json()
        return cache.get(key) or cache.setdefault(key, simulate(scenario))

    confusion, accuracy, labels, acting = experiment.tabulate(get_result)
    assert confusion.rows[0][:2] == ["lazy", "6 / 26 / 3 / 125 (aadd2)"]
    for cell in confusion.rows[0][2:]:
        tp, fn, fp, tn = map(int, cell.split(" / "))
        assert (tp + fn, fp + tn) == (4, 16)
    assert [row[0] for row in accuracy.rows] == ["baseline", "lazy", "lazy, blacklisted"]
    assert labels.rows[0][1].endswith("(81)")
    assert acting.header[2:] == list(DETECTORS)
    assert len(replace(experiment, acting_epochs=0).tabulate(get_result)) == 3
    experiment.plot(get_result, tmp_path)
    assert (tmp_path / "aadd.png").stat().st_size

    # Detectors that only watch change nothing, so accuracy can be measured without them.
    unwatched = replace(experiment, detectors=select_detectors(["none"]))
    assert unwatched.tabulate(get_result) == [accuracy, labels]


@pytest.mark.soak
def test_the_median_command_writes_its_results_and_runs_nothing_twice(tmp_path):
    rng = np.random.default_rng(0)
    y = rng.integers(10, size=100)
    np.savez(tmp_path / "tiny.npz", x=rng.integers(255, size=(100, 6, 6), dtype=np.uint8), y=y)
    command = ["paper", "median", "-d", tmp_path, "--data", tmp_path / "tiny.npz", "--json"]
    command += ["--clients", 4, "--seeds", 1, "--rounds", 6, "--jobs", 1]
    first = json.loads(run_cli(*command).stdout)
    assert (len(first["runs"]), first["missing"]) == (5, 0)
    assert [row[2:5] for row in first["tables"][1]["rows"]] == [["1 of 1", "6", "0"]] * 2
    assert len(list(tmp_path.glob("median-figure-*.png"))) == 3

    modification_times = {file: file.stat().st_mtime_ns for file in (tmp_path / "runs").iterdir()}
    assert json.loads(run_cli(*command).stdout)["tables"] == first["tables"]
    assert modification_times == {file: file.stat().st_mtime_ns for file in modification_times}
