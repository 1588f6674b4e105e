import json
import shutil
from collections import Counter

import pytest
import torch
from typer.testing import CliRunner

from fedwarden_common.errors import ConfigurationError, DataError
from fedwarden_lab.bench.tasks import suite, workloads
from fedwarden_lab.bench.tasks.parts import PARTS
from fedwarden_lab.bench.tasks.suite import TASKS, SuiteTask
from fedwarden_lab.cli.bench import bench
from fedwarden_lab.simulation.results import SimulationResult


def create_result(score=0.8, bans=(), unbans=(), curve=(), **values):
    def describe_score(value):
        return {"metrics": {"auroc": value}, "primary_metric": "auroc"}

    def list_changes(changes):
        return [{"client": client, "round": number, "reason": ""} for client, number in changes]

    defaults = {
        "attackers": list(values.get("poisoned", {})),
        "flags": {},
        "watched": {},
        "alarms": [],
        "poisoned": {},
        "flagged": {},
        "refused": 0,
        "bans": list_changes(bans),
        "unbans": list_changes(unbans),
        "curve": [{"round": n, **describe_score(value)} for n, value in enumerate(curve, 1)],
    }
    return SimulationResult(**describe_score(score) | defaults | values)


def summarize_part(name, get_result, is_selected=lambda case: True):
    """Return the measured value and the verdict of each target, and the rows of the misses."""
    cases = [case for case in PARTS[name].list_cases(["two-class"], [0], 1) if is_selected(case)]
    summary, *misses = PARTS[name].tabulate_cases(cases, get_result)
    rows = [dict(zip(t.header, row, strict=True)) for t in misses for row in t.rows]
    return [tuple(row[2:]) for row in summary.rows], rows


def invoke_command(*arguments):
    return CliRunner().invoke(bench, ["tasks", *map(str, arguments)], catch_exceptions=False)


def test_attack_summary_compares_each_reference_and_counts_rounds_to_ban():
    poisoned = {"c01": list(range(1, 17)), "c02": list(range(2, 17))}

    def get_result(scenario):
        if scenario.oracle:
            return create_result(0.80 if scenario.detector == "none" else 0.82)
        if scenario.aggregation == "fltrust":
            return create_result(0.74)
        if scenario.detector == "none":
            return create_result(0.79 if scenario.split == "iid" else 0.5)
        if scenario.split == "dirichlet:0.1":
            bans = [("c01", 2), ("c09", 4)]
            return create_result(0.76, bans, poisoned=poisoned, flagged=poisoned)
        return create_result(0.79, [("c01", 2), ("c02", 6)], poisoned=poisoned)

    summary, (miss,) = summarize_part(
        "attacks", get_result, lambda case: (case.variant, case.condition) == ("ipm", "2 attackers")
    )
    assert summary == [
        ("2 of 3 (67%); median 1, worst 4", "NO"),
        ("2 of 3 (67%); median 1, worst 4", "NO"),
        ("3 of 3 (100%); median -26, worst 0", "yes"),
        ("4 against 6", "NO"),
        ("0 of 3 (0%); median 3, worst 6", "-"),
        ("1 of 3 (33%); median 30, worst 30", "-"),
        ("0 of 3 (0%); median 6, worst 6", "-"),
        ("1 of 2 (50%); median never, worst never", "NO"),
        ("2 of 3 (67%); median 0, worst 1", "NO"),
        ("2 of 3 (67%); median 0, worst 1", "NO"),
    ]
    assert miss["Case"] == "two-class, ipm, 2 attackers, dirichlet:0.1, seed 0"


def test_honest_summary_pools_false_positives_and_skips_unfinished_cases():
    def get_result(scenario):
        if scenario.detector == "none":
            return None if scenario.split == "dirichlet:0.1" else create_result(0.8)
        if scenario.split == "iid":
            return create_result(0.9, curve=[0.7, 0.8, 0.9], flags={"tn": 160})
        return create_result(0.79, curve=[0.7] * 9 + [0.81], flags={"fp": 1, "tn": 159})

    summary, misses = summarize_part("honest", get_result, lambda case: case.variant == "plain")
    assert summary[1:] == [
        ("1 of 320 (0.31%)", "yes"),
        ("1 of 2 (50%); median -4.5, worst 1", "NO"),
        ("0.38", "yes"),
    ]
    assert len(misses) == 1


def test_momentum_summary_takes_the_best_setting_of_each_peer():
    def get_result(scenario):
        round_count = {"fedavg": 4, "fedavgm:0.7": 4, "fedadam:0.03": 6}.get(scenario.aggregation)
        return create_result(curve=[0] * (round_count - 1) + [0.8] if round_count else [0])

    assert summarize_part("momentum", get_result)[0] == [
        ("warden 4 against 4; fewer in 0 of 3", "NO"),
        ("warden 4 against 6; fewer in 3 of 3", "yes"),
    ]


def test_backdoor_summary_separates_untuned_triggers_and_further_attacks():
    def get_result(scenario):
        succeeds = scenario.trigger == "signal" or scenario.attack == "a3fl"
        return create_result(backdoor_success=0.9 if succeeds and not scenario.oracle else 0.1)

    summary, misses = summarize_part("backdoors", get_result)
    assert summary[0] == ("8 of 10 (80%); median 0, worst 80", "NO")
    failures = "0 of 2 (0%); median 80, worst 80"
    successes = "2 of 2 (100%); median 0, worst 0"
    assert summary[4:7] == [(failures, "NO"), (successes, "yes"), (failures, "-")]
    assert [miss["Case"].split(", ")[1] for miss in misses] == ["signal trigger"] * 2


@pytest.mark.parametrize(
    ("bans", "unbans", "expected"),
    [
        ([("c01", 4)], [("c01", 12)], ("4 of 4 (100%); median 6, worst 6", "yes")),
        ([("c01", 4), ("c01", 14)], [("c01", 9)], ("0 of 4 (0%); median never, worst never", "NO")),
        ([], [], ("no cases", "-")),
    ],
)
def test_recovery_counts_from_the_end_of_the_attack_to_the_final_unban(bans, unbans, expected):
    result = create_result(bans=bans, unbans=unbans, poisoned={"c01": [3, 4, 5, 6]})
    assert summarize_part("recovery", lambda _: result)[0][0] == expected


def test_uncovered_summary_scores_the_uncovered_inputs():
    def get_result(scenario):
        metrics = {"auroc": 0.7 if scenario.detector == "none" else 0.6}
        sites = {"uncovered": ["c01", "c02"], "reported_uncovered": ["c02", "c03"]}
        return create_result(uncovered_metrics=metrics, **sites)

    assert summarize_part("uncovered", get_result)[0][1:] == [
        ("0 of 2 (0%); median 10, worst 10", "NO"),
        ("0 of 2 (0%); median 1, worst 1", "NO"),
    ]


def test_a_small_data_set_has_no_case_with_100_clients():
    cases = PARTS["honest"].list_cases(["digits", "survey"], [0], 1)
    assert {case.task.name for case in cases if case.variant == "100 clients"} == {"survey"}


@pytest.mark.parametrize("seed", range(3))
def test_subset_is_stratified_and_a_prefix_of_a_larger_one(seed):
    cases = PARTS["attacks"].list_cases(TASKS, [seed], 0.085)
    assert cases == PARTS["attacks"].list_cases(TASKS, [seed], 0.2)[: len(cases)]
    assert len(cases) == 84
    assert len({case.variant for case in cases}) == 13
    assert len({(case.task.name, case.values["split"]) for case in cases}) == 42
    assert all(5 <= count <= 7 for count in Counter(case.task.name for case in cases).values())
    language_cases = [case for case in cases if case.task.name == "language"]
    assert PARTS["attacks"].list_cases(["language"], [seed], 0.085) == language_cases


def test_language_model_is_causal():
    model, tokens = workloads.CharacterTransformer(), workloads.load_text()[0]["input_ids"]
    original, changed = model(torch.stack([tokens, tokens.index_fill(0, torch.tensor(8), 0)]))
    assert torch.allclose(original[:8], changed[:8], atol=1e-5)
    assert not torch.allclose(original[9:], changed[9:], atol=1e-5)


@pytest.mark.parametrize(
    ("task", "package"),
    [
        ("imbalanced", "r-cran-kernlab"),
        ("regression", "r-cran-mlbench"),
        ("segmentation", "dataset-fashion-mnist"),
    ],
)
def test_missing_data_error_names_the_package(tmp_path, task, package):
    directories = ["-d", tmp_path, "--r-library", tmp_path, "--fashion-mnist", tmp_path / "absent"]
    with pytest.raises(DataError, match=package):
        invoke_command("--task", task, "--part", "majority", *directories)


@pytest.mark.parametrize("arguments", ["--fraction 0", "--fraction nan", "--task x", "--part x"])
def test_invalid_selection_is_rejected(tmp_path, arguments):
    with pytest.raises(ConfigurationError, match=arguments.split()[0].lstrip("-")):
        invoke_command("-d", tmp_path, *arguments.split())


def test_command_runs_resumes_and_reports_partial_results(blobs_path, tmp_path, monkeypatch):
    def write_data(path, _directories):
        shutil.copy(blobs_path, path)

    for name in list(TASKS):
        monkeypatch.delitem(TASKS, name)
    task = SuiteTask("blobs", "blobs.npz", write_data, "vectors", "classes", examples=16)
    monkeypatch.setitem(TASKS, task.name, task)
    monkeypatch.setattr(suite, "ROUND_COUNT", 2)

    def read_report(*arguments):
        invoke_command("-d", tmp_path, "--part", "majority", "--jobs", 1, *arguments)
        return json.loads((tmp_path / "results.json").read_text())

    report = read_report("--fraction", 0.25)
    assert (len(report["runs"]), report["missing"]) == (3, 0)
    undefended, _, oracle = (run["outcome"] for run in report["runs"])
    assert (len(undefended["poisoned"]), oracle["poisoned"]) == (6, {})
    assert read_report("--fraction", 0.25) == report  # a new run would differ in its `seconds`
    assert read_report("--report-only")["missing"] == 7
    assert "majority: 1 of 4 cases finished" in (tmp_path / "results.md").read_text()
