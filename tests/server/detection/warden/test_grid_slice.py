"""A seeded subset of `fedwarden bench defence`: complete runs through the round engine."""

from contextlib import closing

import pytest

from fedwarden_common.settings import TrainingSettings
from fedwarden_server.storage.directory import RunDirectory

ADAM = TrainingSettings(optimizer="adam", learning_rate=0.003)
DIGITS = {"data": "mnist-sample", "model": "small-cnn", "clients": 5, "examples": 900}


def get_banned_clients(result):
    return sorted({ban.client for ban in result.bans})


@pytest.mark.parametrize(
    "values",
    [
        {"split": "dirichlet:0.1"},
        pytest.param(
            {"split": "dirichlet:0.5", "size_ratio": 10, "training": ADAM}, marks=pytest.mark.soak
        ),
        pytest.param(
            {"split": "dirichlet:0.5", "sample": 0.3, "rounds": 12}, marks=pytest.mark.soak
        ),
        {"split": "dirichlet:0.5", "clients": 3},
        pytest.param(
            {"split": "dirichlet:0.5", "clients": 50, "rounds": 3}, marks=pytest.mark.soak
        ),
        {"split": "dirichlet:0.5", "validation_size": 20},
        {"split": "dirichlet:0.1", "validation": "none"},
        {"split": "dirichlet:0.1", "data": "two"},
        pytest.param(
            {"split": "dirichlet:0.5", "data": "three", "seed": 4, "rounds": 8},
            marks=pytest.mark.soak,
        ),
        pytest.param({"split": "dirichlet:0.5", "data": "weak-signal"}, marks=pytest.mark.soak),
        pytest.param(
            {"split": "dirichlet:0.1", "data": "letters", "rounds": 8}, marks=pytest.mark.soak
        ),
        {"data": "sparse"},
        pytest.param(
            {"split": "dirichlet:0.5", "data": "correlated", "cameras": True},
            marks=pytest.mark.soak,
        ),
        pytest.param(
            {"split": "dirichlet:0.1", "data": "hundred", "rounds": 3}, marks=pytest.mark.soak
        ),
        {"size_ratio": 10, "data": "regression"},
        {"split": "dirichlet:0.5", "data": "letters", "private": 2, "examples": 200},
        {**DIGITS, "split": "dirichlet:0.5", "cameras": True, "model": "small-cnn-bn"},
    ],
    ids=lambda values: ",".join(str(value)[:16] for value in values.values()),
)
def test_honest_non_iid_clients_are_not_banned(run_simulation, values):
    result = run_simulation(**values)
    assert not result.bans
    assert result.flags.fp <= 1 < result.flags.tn


def test_outlier_cell_does_not_cause_repeated_flags(run_simulation):
    result = run_simulation("outliers", examples=300, rounds=10)
    assert not result.bans
    assert all(len(rounds) == 1 for rounds in result.flagged.values())


@pytest.mark.parametrize(
    ("attack", "expected_reason"),
    [
        ("lazy", "unchanged"),
        ("gaussian", "noise"),
        ("replay", "replays"),
        ("sign-flip", "undoes"),
        ("ipm", "undoes"),
        ("alie", "above those of its peers"),
    ],
)
def test_four_attackers_in_ten_are_banned_with_the_expected_reason(
    run_simulation, attack, expected_reason
):
    result = run_simulation(attack=attack, attackers=4, start=3)
    assert get_banned_clients(result) == result.attackers
    assert any(expected_reason in ban.reason for ban in result.bans)
    assert result.flags.fp == 0


@pytest.mark.parametrize(
    ("attack", "expected_reason"),
    [
        ("flip", "maps class 4 to class 5"),
        ("random-labels:0.6", "labels were random"),
        ("backdoor", "a backdoor's trigger"),
    ],
)
def test_image_poisoning_is_banned_within_three_rounds_and_mitigated(
    run_simulation, attack, expected_reason
):
    result = run_simulation(**DIGITS, attack=attack, attackers=1, start=4, rounds=6)
    assert get_banned_clients(result) == result.attackers
    assert any(expected_reason in ban.reason for ban in result.bans)
    assert result.class_accuracy[4] > 0.7
    assert (result.backdoor_success or 0) < 0.05


def test_constant_output_model_is_flagged_in_every_round(run_simulation):
    result = run_simulation(**DIGITS, attack="constant-output", attackers=1, start=2, rounds=6)
    assert get_banned_clients(result) == result.attackers
    assert {4, 5, 6} <= set(result.flagged[result.attackers[0]])


@pytest.mark.parametrize(("attack", "min_true_positives"), [("flip", 12), ("backdoor", 8)])
def test_poisoned_tables_are_flagged(run_simulation, attack, min_true_positives):
    result = run_simulation(attack=attack, attackers=4, start=3)
    assert result.flags.tp >= min_true_positives
    assert result.flags.fp == 0
    assert (result.backdoor_success or 0) < 0.1


def test_skew_does_not_hide_a_backdoor_in_a_table(run_simulation):
    attack = {"attack": "backdoor", "attackers": 4, "split": "dirichlet:0.5", "examples": 400}
    assert run_simulation("correlated", **attack, detector="none").backdoor_success > 0.9
    result = run_simulation("correlated", **attack, settings={"defence.fit": False})
    assert (result.flags.fn, result.flags.fp) == (0, 0)
    assert result.backdoor_success < 0.1
    # The fitted first step learns the whole backdoor. Round 2 trains from it before it is
    # retracted, so the attackers' updates of that round hold no trace of the trigger.
    result = run_simulation("correlated", **attack)
    assert all({1, 3, 4, 5} <= set(result.flagged[name]) for name in result.attackers)
    assert result.backdoor_success < 0.1
    assert not result.honest_banned


@pytest.mark.parametrize(
    "attack", ["sign-flip", pytest.param("constant-output", marks=pytest.mark.soak), "backdoor"]
)
def test_attack_is_detected_with_non_iid_data_before_convergence(run_simulation, attack):
    result = run_simulation(
        "letters", attack=attack, attackers=4, split="dirichlet:0.5", examples=400, rounds=8
    )
    assert result.flags.tp > result.flags.fn
    assert result.flags.fp == 0
    assert result.accuracy > 0.25


@pytest.mark.soak
def test_attack_on_slowly_converging_model_causes_no_false_positives(run_simulation):
    result = run_simulation("weak-signal", attack="constant-output", attackers=4, rounds=14)
    assert get_banned_clients(result) == result.attackers
    assert result.flags.fp == 0
    assert result.accuracy > 0.6


def test_a_replace_update_in_the_last_round_is_not_in_the_final_model(run_simulation):
    attack = {"attack": "replace", "attackers": 1}
    assert run_simulation(**attack, detector="none").backdoor_success > 0.9
    result = run_simulation(**attack)
    assert (result.flags.tp, result.bans) == (1, [])
    assert result.backdoor_success <= run_simulation(**attack, oracle=True).backdoor_success + 0.05


def test_a_poisoned_majority_is_banned_and_raises_the_alarm(run_simulation):
    majority = {"attack": "relabel", "attackers": 6, "rounds": 6}
    result = run_simulation(**majority)
    assert get_banned_clients(result) == result.attackers
    assert any("most clients" in alarm for alarm in result.alarms)
    assert result.accuracy > run_simulation(**majority, oracle=True).accuracy - 0.03


def test_client_is_unbanned_after_its_attack_stops(run_simulation):
    result = run_simulation(attack="relabel", attackers=2, start=2, stop=4, rounds=9)
    assert result.flagged == result.poisoned
    assert [(unban.client, unban.round) for unban in result.unbans] == [
        (name, 8) for name in result.attackers
    ]


def test_mimic_attack_flags_the_copies_and_not_the_original(run_simulation):
    result = run_simulation(attack="mimic", attackers=4)
    assert (result.flags.tp, result.flags.fp) == (4 * 5, 0)
    assert not result.bans


@pytest.mark.parametrize("values", [{"validation": "none"}, {"data": "regression"}])
def test_gaussian_updates_are_banned_without_probe_outputs(run_simulation, values):
    result = run_simulation(attack="gaussian", attackers=2, **values)
    assert get_banned_clients(result) == result.attackers


@pytest.mark.parametrize(
    ("values", "expected_reason"),
    [
        ({"data": "regression", "attack": "invert-targets"}, "raises the validation loss"),
        ({"data": "regression", "attack": "permute-units"}, "replaces the weights"),
        ({"data": "regression", "attack": "sign-flip"}, "opposite sign"),
        ({"data": "two", "attack": "sign-flip", "split": "dirichlet:0.5"}, "opposite sign"),
        ({"data": "letters", "validation": "none", "attack": "sign-flip"}, "undoes"),
    ],
    ids=lambda values: ",".join(values.values()) if isinstance(values, dict) else "",
)
def test_attackers_are_banned_whatever_the_task_and_skew(run_simulation, values, expected_reason):
    result = run_simulation(**values, attackers=4, examples=300, start=2, rounds=6)
    assert get_banned_clients(result) == result.attackers
    assert any(expected_reason in ban.reason for ban in result.bans)


def test_uncovered_sites_are_named_and_not_banned(run_simulation):
    result = run_simulation("correlated", uncovered=2, examples=200, rounds=6)
    assert result.reported_uncovered == result.uncovered
    assert not result.bans


def test_a_backdoor_in_a_regression_table_is_flagged(run_simulation):
    result = run_simulation("regression", attack="backdoor", attackers=2, examples=200, rounds=3)
    assert sorted(result.flagged) == result.attackers


def test_two_clients_raise_the_too_few_clients_alarm(run_simulation):
    result = run_simulation(attack="relabel", attackers=1, clients=2, examples=100)
    assert not result.flagged
    assert [alarm.split(":")[0] for alarm in result.alarms] == ["too few clients to compare"]


@pytest.mark.parametrize(("attack", "skips_retraction"), [("flip", True), ("backdoor", False)])
def test_label_flip_skips_retraction_and_backdoor_does_not(
    run_simulation, tmp_path, attack, skips_retraction
):
    run_simulation(attack=attack, attackers=2, start=3, output_directory=tmp_path / "run")
    with closing(RunDirectory(tmp_path / "run").open_journal()) as journal:
        flagged = journal.findings.select("flagged")
    assert flagged
    assert any(finding.skips_retraction for finding in flagged) == skips_retraction
