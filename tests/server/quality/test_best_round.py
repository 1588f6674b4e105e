import json
import logging
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families
from safetensors import safe_open

from fedwarden_common.errors import ConfigurationError, RunStateError
from fedwarden_common.metrics import MetricSpec
from fedwarden_common.standing import Standing
from fedwarden_server.admin.actions import Action, apply_action
from fedwarden_server.admin.export_model import export_model
from fedwarden_server.backup.snapshot import create_backup
from fedwarden_server.cli.export import export
from fedwarden_server.cli.formatting import format_status
from fedwarden_server.engine.events import log_run_finished
from fedwarden_server.policies.base import Policy, PolicyDecision
from fedwarden_server.quality.degradation import compute_degradation
from fedwarden_server.queries.status import get_run_status
from fedwarden_server.web.metrics import render_metrics


class BanningPolicy(Policy):
    def decide_standing(self, number, standing, state, finding):
        if finding.flagged:
            return PolicyDecision(Standing.BANNED, retract_from=3)
        return PolicyDecision(Standing.TRUSTED)


def get_status(run):
    return get_run_status(run.engine.directory, run.engine.journal)


def roll_back(run, number):
    action = Action(verb="rollback", round=number)
    apply_action(run.engine.directory, run.engine.journal, action, "operator")


def export_metadata(run, number=None, **options):
    path = run.root / "export.safetensors"
    export_model(run.engine.directory, run.engine.journal, number, path, **options)
    with safe_open(path, framework="np") as file:
        return file.metadata()


def test_an_imbalanced_run_is_announced_by_auroc_everywhere(make_scored_run, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("fedwarden"), "propagate", True)
    caplog.set_level(logging.INFO, "fedwarden")
    run = make_scored_run(run={"rounds": 3})
    run.score_rounds(0.7, 0.76, 0.75)
    directory, journal = run.engine.directory, run.engine.journal
    log_run_finished(directory, journal)

    assert caplog.records[-1].getMessage() == (
        "the run is complete at AUROC 0.750, recall 0.500, loss 0.250. `fedwarden export` saves "
        "the last model, and `fedwarden export --best` that of round 2, with AUROC 0.760."
    )
    event = run.get_events("round.done")[-1]
    assert "updates used, AUROC 0.750, recall 0.500, loss 0.250 (" in event.message
    assert (event.fields["accuracy"], event.fields["metrics"]["auroc"]) == (0.94, 0.75)
    assert list(format_status(get_status(run), Path(), show_all=False))[1:4] == [
        "Model    model.py:build: verified at round 3, AUROC 0.750, recall 0.500, loss 0.250",
        "Metrics  accuracy 94.0%",
        "Best     round 2: AUROC 0.760, recall 0.500, loss 0.250. `fedwarden export --best` "
        "saves it.",
    ]
    families = text_string_to_metric_families(render_metrics(directory, journal).decode())
    samples = {(s.name, s.labels.get("metric")): s.value for f in families for s in f.samples}
    assert samples["fedwarden_primary_metric", "auroc"] == 0.75
    assert samples["fedwarden_primary_metric_best", "auroc"] == 0.76
    assert samples["fedwarden_validation_metric", "recall"] == 0.5
    assert samples["fedwarden_round_best", None] == 2


def test_only_the_primary_metric_advises_a_rollback(make_scored_run):
    run = make_scored_run()
    run.score_rounds(
        *({"auroc": 0.6 + n / 20, "accuracy": 0.9 - n / 5, "loss": 3**n} for n in range(4))
    )
    assert not get_status(run).alerts
    run.reopen(evaluation={"primary_metric": "loss"})
    (alert,) = get_status(run).alerts
    assert alert.message.startswith("loss rose from 1.000 in round 1 to 27.0 in round 4.")


def test_evaluation_settings_that_the_run_cannot_follow_are_refused(make_scored_run, make_fixture):
    with pytest.raises(ConfigurationError, match=r"'auc'.*one of auroc, average_precision"):
        make_scored_run(evaluation={"primary_metric": "auc"})
    with pytest.raises(ConfigurationError, match="one of auroc"):
        make_scored_run().reopen(evaluation={"primary_metric": "auc"})
    with pytest.raises(ConfigurationError, match="need validation data"):
        make_fixture(evaluation={"patience": 3})


@pytest.mark.parametrize(
    ("name", "best", "tolerable", "far_worse"),
    [
        ("accuracy", 0.9, 0.86, 0.84),
        ("accuracy", 90, 86, 84),
        ("auroc", 0.76, 0.74, 0.73),
        ("average_precision", 0.08, 0.07, 0.05),
        ("r2", -40, -41, -43),
        ("perplexity", 200, 215, 225),
        ("loss", 0.4, 0.49, 0.51),
        ("loss", -2, -1.6, -1.4),
        ("profit", 1000, 910, 890),
    ],
)
def test_each_kind_of_metric_has_its_tolerance(name, best, tolerable, far_worse):
    spec = MetricSpec(name=name, higher_is_better=far_worse < best)
    assert 0 < compute_degradation(spec, best, tolerable) < 1
    assert compute_degradation(spec, best, far_worse) > 1


@pytest.mark.parametrize(
    ("last_score", "description"), [(0.69, "AUROC 0.690"), ({}, "AUROC undefined")]
)
def test_a_far_worse_model_is_not_the_default(make_scored_run, capsys, last_score, description):
    run = make_scored_run()
    run.score_rounds(0.7, 0.76, last_score)
    export(run.root / "model.safetensors", root=run.root)
    output = capsys.readouterr()
    assert "saved the model of round 2" in output.out
    assert f"round 3 is far worse, with {description}" in output.err
    assert export_metadata(run, 3)["round"] == "3"
    with pytest.raises(ConfigurationError, match="one of them"):
        export_metadata(run, 3, best=True)


def test_the_best_model_outlives_pruning_and_a_newer_best_that_is_undone(make_scored_run, tmp_path):
    run = make_scored_run(run={"keep_models": 4, "keep_updates": 2, "keep_history": 2})
    run.score_rounds(0.7, 0.9, *[0.89] * 8, 0.95, 0.89)
    assert len(list(run.engine.directory.models.iterdir())) <= 7
    assert get_status(run).best.round == 11
    roll_back(run, 10)
    assert run.engine.journal.get_round(13).metrics["auroc"] == 0.89

    metadata = export_metadata(run, best=True)
    assert (metadata["round"], json.loads(metadata["metrics"])["auroc"]) == ("2", 0.9)
    index, _ = create_backup(run.engine.directory, tmp_path / "backup")
    assert f"state/models/{run.engine.journal.get_round(2).vetted}.safetensors" in index.digests
    roll_back(run, 2)
    run.score_rounds(0.8)
    assert run.get_displacement(15) == 6


def test_a_model_with_retracted_updates_is_never_the_best(make_scored_run):
    defence = {"detector": "median", "retract": True}
    run = make_scored_run(defence=defence, run={"keep_updates": 2, "keep_history": 2})
    run.engine.defence.policy = BanningPolicy(run.engine.settings)
    run.score_rounds(0.7, 0.75, 0.99)
    journal = run.engine.journal
    run.score_rounds(0.72, flags="c")
    assert 3 in journal.reports.get_retractions().get(("c", "retracted"), [])
    assert get_status(run).best.round == 2
    run.score_rounds(*[0.72] * 5, flags="c")
    assert 3 not in journal.reports.get_retractions().get(("c", "retracted"), [])  # pruned
    assert get_status(run).best.round == 2

    roll_back(run, 3)
    run.score_rounds(0.98, 0.5, flags="c")
    assert get_status(run).best.round == 2
    assert "from 0.980" in get_status(run).alerts[0].message


def test_a_run_without_validation_has_no_best_round(make_fixture):
    run = make_fixture()
    run.run_round({"a": 1})
    with pytest.raises(RunStateError, match="no validation data"):
        export_model(run.engine.directory, run.engine.journal, None, Path("unused"), best=True)


def test_the_best_round_is_the_best_ancestor_of_the_latest(make_scored_run):
    @settings(max_examples=12, deadline=None, derandomize=True, database=None)
    @given(
        st.lists(st.sampled_from([0.5, 0.6, 0.7, 0.8]) | st.integers(0, 9), min_size=6, max_size=10)
    )
    def check_steps(steps):
        run, ancestors = make_scored_run(), [[]]
        for step in steps:
            if isinstance(step, float):
                run.score_rounds(step)
                ancestors.append([*ancestors[-1], (step, len(ancestors))])
            else:
                roll_back(run, step % len(ancestors))
                ancestors.append(ancestors[step % len(ancestors)])
            best = get_status(run).best
            assert (best and best.round) == max(ancestors[-1], default=(0, None))[1]

    check_steps()
