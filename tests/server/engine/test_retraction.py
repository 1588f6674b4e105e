import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedwarden_common.standing import Standing
from fedwarden_server.admin.actions import Action, apply_action
from fedwarden_server.aggregation.registry import RULES
from fedwarden_server.analysis.jobs import AnalysisResult
from fedwarden_server.policies.base import Policy, PolicyDecision


class RetractingPolicy(Policy):
    onset = 1

    def decide_standing(self, number, standing, state, finding):
        if finding.flagged:
            return PolicyDecision(Standing.BANNED, retract_from=self.onset)
        return PolicyDecision(Standing.TRUSTED)


class FlagCountingPolicy(Policy):
    def decide_standing(self, number, standing, state, finding):
        flags = state.get("flags", 0) + finding.flagged
        return PolicyDecision(Standing.SUSPECT if flags else Standing.TRUSTED, {"flags": flags})


@pytest.fixture
def make_retracting_fixture(make_fixture):
    def create_fixture(onset=1, run=None, **defence):
        fixture = make_fixture(
            defence={"detector": "median", "retract": True} | defence, run=run or {}
        )
        fixture.engine.defence.policy = RetractingPolicy(fixture.engine.settings)
        fixture.engine.defence.policy.onset = onset
        return fixture

    return create_fixture


DELTAS = {"a": 1, "b": 1, "m": 10}


def test_a_flagged_update_is_in_no_later_model(make_retracting_fixture):
    fixture = make_retracting_fixture()
    fixture.run_round(DELTAS, flags={"m"})
    assert (fixture.get_displacement(1, "model"), fixture.get_displacement(1)) == (4, 1)
    fixture.run_round(DELTAS, flags={"m"})
    assert (fixture.get_displacement(2, "model"), fixture.get_displacement(2)) == (2, 2)


def test_a_ban_retracts_each_update_since_the_onset_exactly_once(make_retracting_fixture):
    fixture = make_retracting_fixture(onset=2)
    for flags in ([], [], [], ["m"], ["m"], [], ["m"]):
        number = fixture.run_round(DELTAS, flags)
    assert fixture.get_displacement(3) == 12
    assert fixture.get_displacement(4) == 4 + 3
    assert fixture.get_displacement(number) == 4 + 6


def test_two_bans_can_retract_from_the_same_round(make_retracting_fixture):
    fixture = make_retracting_fixture()
    for flags in ([], ["m"], ["m", "n"]):
        fixture.run_round(DELTAS | {"n": 20}, flags)
    assert fixture.get_displacement(3) == 3


def test_a_later_ban_does_not_bring_back_what_an_earlier_one_retracted(make_retracting_fixture):
    fixture = make_retracting_fixture(run={"keep_updates": 3})
    for flags in ([], [], ["m"], ["m"], ["m", "n"]):
        fixture.run_round(DELTAS | {"n": 19}, flags)
    assert fixture.get_displacement(5) == 7 + 7 + 1 + 1 + 1


@pytest.mark.parametrize(
    "changed_settings",
    [{"rule": "median"}, {"clip": True}, {"sample_counts": {"b": 1000}}, {"rule": "trimmed-mean"}],
)
def test_a_retraction_replays_each_round_with_its_own_settings(
    make_retracting_fixture, changed_settings
):
    fixture, changes = make_retracting_fixture(), {"a": 1, "b": 2, "c": 9, "m": 50}
    policy = fixture.engine.defence.policy
    for _ in range(2):
        fixture.run_round(changes, flags=[], sample_counts={"b": 100})
    fixture.restart(**changed_settings)
    fixture.engine.defence.policy = policy
    number = fixture.run_round(dict.fromkeys(changes, 0), flags=["m"])
    assert fixture.get_displacement(number) == 2 * (1 * 10 + 2 * 30 + 9 * 10) / 50


@settings(max_examples=15)
@given(
    rule=st.sampled_from(list(RULES)),
    changes=st.lists(st.lists(st.integers(-9, 9), min_size=5, max_size=5), min_size=2, max_size=4),
)
def test_a_retraction_equals_a_run_without_the_client(make_retracting_fixture, rule, changes):
    attacked, clean = make_retracting_fixture(rule=rule), make_retracting_fixture(rule=rule)
    for number, row in enumerate(changes, 1):
        attacked.run_round(dict(zip("mabcd", row, strict=True)), ["m"] * (number == len(changes)))
        clean.run_round(dict(zip("abcd", row[1:], strict=True)), [])
    assert attacked.get_displacement(number) == clean.get_displacement(number).expected


def test_retraction_reaches_no_further_than_the_retained_updates(make_retracting_fixture):
    fixture = make_retracting_fixture(run={"keep_updates": 2})
    for flags in ([], [], [], ["m"]):
        fixture.run_round(DELTAS, flags)
    assert fixture.get_displacement(4) == 4 + 4 + 1 + 1


def test_what_a_rollback_removed_is_not_subtracted_again(make_retracting_fixture):
    fixture = make_retracting_fixture()
    fixture.run_round(DELTAS, flags=[])
    engine = fixture.engine
    apply_action(engine.directory, engine.journal, Action(verb="rollback", round=0), "test")
    assert fixture.get_displacement(fixture.run_round(DELTAS, flags=["m"])) == 1


def test_with_lag_0_a_flagged_update_never_reaches_a_client(make_retracting_fixture):
    fixture = make_retracting_fixture(lag=0, retract=False)
    fixture.run_round(DELTAS, flags={"m"})
    assert fixture.get_displacement(1, "model") == 1


def test_a_suspects_update_counts_only_once_it_is_approved(make_retracting_fixture):
    fixture = make_retracting_fixture()
    fixture.engine.defence.policy.newcomer_standing = Standing.SUSPECT
    fixture.run_round({"a": 1, "b": 1}, flags=[])
    fixture.run_round({"a": 1, "b": 1, "late": 4}, flags=[])
    assert (fixture.get_displacement(2, "model"), fixture.get_displacement(2)) == (2, 3)


def test_the_papers_preset_retracts_nothing(make_fixture):
    fixture = make_fixture(defence={"detector": "median"})
    fixture.run_round(DELTAS, flags={"m"})
    fixture.run_round(DELTAS, flags={"m"})
    assert fixture.get_displacement(2) == 4 + 1


def test_a_analysis_interrupted_after_its_bans_is_analysed_alike_and_counts_once(make_fixture):
    fixture = make_fixture(defence={"detector": "warden"})
    engine, finish = fixture.engine, fixture.engine.finish_job

    def finish_after_interruption(result):
        job = engine.advance_to_job()
        engine.apply_early_decisions(result)
        assert fixture.standings["m"] is Standing.SUSPECT
        assert engine.advance_to_job() == job
        assert engine.apply_early_decisions(result) == []
        finish(result)

    def finish_job(result):
        (finish_after_interruption if isinstance(result, AnalysisResult) else finish)(result)

    engine.finish_job = finish_job
    engine.defence.policy = FlagCountingPolicy(engine.settings)
    fixture.run_round(DELTAS, flags={"m"})
    assert engine.journal.get_clients_by_name()["m"].policy_memory == {"flags": 1}
