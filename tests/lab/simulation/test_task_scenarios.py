import json

import numpy as np
import pytest
import torch

from fedwarden_common.settings import TrainingSettings
from fedwarden_common.training import train
from fedwarden_lab.data.grouping import compute_groups, group_targets
from fedwarden_lab.experiments import runner
from fedwarden_lab.simulation.participant_factory import CPU, ParticipantFactory
from fedwarden_lab.simulation.recording import replay_recording
from fedwarden_lab.simulation.scenario import Scenario
from fedwarden_lab.simulation.simulator import simulate
from fedwarden_lab.training.trainer import Trainer
from fedwarden_lab.training.weights import Weights
from fedwarden_server.storage.directory import RunDirectory
from support.harness import invoke_cli


@pytest.mark.parametrize(
    ("workload", "primary_metric", "bounds"),
    [
        ("binary", "auroc", (0.9, 1)),
        ("multilabel", "average_precision", (0.7, 1)),
        ("regression", "r2", (0.8, 1)),
        ("segmentation", "dice", (0.9, 1)),
        ("language", "perplexity", (1, 2)),
        ("dict", "accuracy", (0.7, 1)),
        ("custom", "within_one", (0.8, 1)),
    ],
)
def test_every_task_trains_on_a_skewed_split_and_replays(
    create_task_scenario, tmp_path, workload, primary_metric, bounds
):
    scenario = create_task_scenario(workload, split="dirichlet:1", curve=True)
    result = simulate(scenario, output_directory=tmp_path / "run", record=tmp_path / "recording")
    assert result.primary_metric == RunDirectory(tmp_path / "run").manifest.metrics[0].name
    assert result.primary_metric == primary_metric
    assert bounds[0] <= result.score <= bounds[1]
    assert result.curve[0].metrics["loss"] > result.curve[-1].metrics["loss"] == result.loss
    assert replay_recording(tmp_path / "recording", scenario).flags == result.flags


def test_clients_balance_classes_as_the_train_command_does(create_task_scenario):
    def fit_client(balance_classes):
        factory = ParticipantFactory(
            create_task_scenario("binary", balance_classes=balance_classes)
        )
        shard, model = factory.create_participant("c01").shard, factory.create_model()
        trainer = Trainer(factory.create_model(), factory.task, CPU)
        simulated = trainer.fit(Weights.read(model), shard, TrainingSettings(), seed=1).vector
        train(model, shard.to_dataset(), TrainingSettings(), seed=1, device=CPU, task=factory.task)
        assert simulated.equal(Weights.read(model).vector)
        return simulated

    assert fit_client(None).equal(fit_client(True))
    assert not fit_client(None).equal(fit_client(False))


def test_groups_are_quantiles_rarest_labels_and_dominant_classes(create_task_scenario):
    assert group_targets([torch.arange(20.0)], "regression").tolist() == [i // 2 for i in range(20)]
    labels = torch.tensor([[1, 0, 0], [1, 1, 0], [1, 1, 1], [0, 0, 0]])
    assert group_targets([labels], "multilabel").tolist() == [0, 1, 2, -1]
    factory = ParticipantFactory(create_task_scenario("segmentation"))
    assert compute_groups(factory.splits, factory.task, np.arange(6)).tolist() == [1, 2] * 3


def test_command_takes_the_data_options_of_init(tmp_path):
    rows = [f"{index % 7},{index % 3},{index % 7 + index % 3},{index}" for index in range(300)]
    (tmp_path / "rows.csv").write_text("\n".join(["dose,ward,days,order", *rows]))
    options = "--model mlp --task regression --label days --column ward=category --clients 2"
    options += " --column order=ignored --rounds 2 --detector none --json"
    paths = ["--data", str(tmp_path / "rows.csv"), "-d", str(tmp_path / "run")]
    output = invoke_cli("simulate", *options.split(), *paths)
    assert json.loads(output)["primary_metric"] == "r2"
    contract = RunDirectory(tmp_path / "run").manifest.contract
    assert [(c.name, c.width) for c in contract.columns] == [("dose", 1), ("ward", 3)]


def test_cache_key_depends_on_the_contents_of_the_model_file(tmp_path):
    paths, scenario = set(), Scenario(model=f"{tmp_path}/model.py:build")
    for source in ("width = 8", "width = 9", "width = 8"):
        (tmp_path / "model.py").write_text(source)
        paths.add(runner.ExperimentRunner(tmp_path, {}).get_result_path(scenario))
    assert len(paths) == 2


def test_cache_key_omits_defaults_and_depends_on_the_code(tmp_path, monkeypatch):
    assert not Scenario().model_dump().keys() & {"task", "columns", "balance_classes"}
    cache = runner.ExperimentRunner(tmp_path, {})
    path = cache.get_result_path(Scenario())
    assert path == cache.get_result_path(Scenario()) != cache.get_result_path(Scenario(label="a"))
    monkeypatch.setattr(runner, "compute_code_version", lambda: "another")
    assert cache.get_result_path(Scenario()) != path
