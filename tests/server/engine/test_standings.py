"""A client regains trust only by analysed updates, and always has a way to do so."""

import pytest
from safetensors.numpy import save_file

from fedwarden_common.errors import FedwardenError
from fedwarden_common.standing import Standing
from fedwarden_server.admin.actions import Action, apply_action
from support.harness import shift_weights

DELTAS = {"a": 1, "b": 1, "m": 10}


def test_updates_that_were_not_analysed_are_not_used_and_restore_no_trust(make_fixture):
    fixture = make_fixture(defence={"detector": "warden"})
    fixture.run_round(DELTAS, flags={"m"})
    for _ in range(5):
        number = fixture.run_round({"a": 1, "m": 1.5})
    assert fixture.standings["m"] is Standing.SUSPECT
    assert fixture.get_displacement(number) == number
    assert not fixture.engine.journal.findings.select("round > 1")


def test_no_round_opens_for_suspects_or_newcomers_alone(make_fixture):
    fixture = make_fixture(defence={"detector": "warden"})
    fixture.run_round(DELTAS | {"n": 1, "o": 1}, flags={"m", "n", "o"})
    journal = fixture.engine.journal
    journal.clients.put(
        journal.get_clients_by_name()["a"].replace(name="newcomer", first_round=None)
    )
    assert fixture.engine.open_round(["m", "n", "o", "newcomer"]) is None
    assert fixture.standings["newcomer"] is Standing.SUSPECT
    assert fixture.engine.open_round(["m", "a"]).number == 2


def test_without_a_detector_suspects_are_trusted_and_bans_are_reported(make_fixture):
    fixture = make_fixture(defence={"detector": "warden"})
    fixture.run_round(DELTAS, flags=[])
    fixture.run_round(DELTAS | {"late": 1}, flags=[])
    journal = fixture.engine.journal
    journal.clients.put(journal.get_clients_by_name()["m"].replace(policy_standing=Standing.BANNED))
    assert fixture.standings["late"] is Standing.SUSPECT
    for _ in range(2):
        fixture.restart(detector="none")
    before = fixture.get_displacement(2).expected
    assert fixture.get_displacement(fixture.run_round(DELTAS | {"late": 4})) == before + 2
    assert [event.client for event in fixture.get_events("client.still_banned")] == ["m"]


def test_a_slow_suspects_update_is_analysed_while_its_base_model_is_retained(make_fixture):
    fixture = make_fixture(
        defence={"detector": "warden"}, run={"keep_updates": 2, "keep_models": 12}
    )
    engine, journal = fixture.engine, fixture.engine.journal
    fast_clients = {"a": 1, "b": 1, "c": 1}
    fixture.run_round(fast_clients | {"slow": 1}, flags={"slow"})
    started = engine.open_round([*fast_clients, "slow"])
    save_file(
        shift_weights(fixture.read_model(started.base), 1),
        path := engine.directory.incoming / "slow",
    )
    engine.close_round(started.number)
    fixture.run_jobs()
    for _ in range(10):
        fixture.run_round(fast_clients)

    current = engine.open_round(fast_clients)
    assert engine.submit_update("slow", started.number, path, 10).round == current.number == 13
    for name in fast_clients:
        save_file(shift_weights(fixture.read_model(current.base), 1), path)
        engine.submit_update(name, current.number, path, 10)
    engine.close_round(current.number)
    fixture.run_jobs()
    assert journal.findings.select("round = 13 AND client = 'slow'")


@pytest.mark.parametrize("damaged_round", [0, 2])
def test_analysis_never_reads_a_corrupted_model_and_a_rollback_recovers(
    make_fixture, damaged_round
):
    fixture = make_fixture(defence={"detector": "warden"})
    engine, deltas = fixture.engine, {"a": 1, "b": 1, "c": 1}
    for _ in range(4):
        fixture.run_round(deltas)
    path = engine.directory.get_model_path(engine.journal.get_round(damaged_round).vetted)
    path.write_bytes(path.read_bytes()[:-1] + b"\x7f")
    with pytest.raises(FedwardenError, match=f"{path.name} is corrupted"):
        fixture.run_round(deltas)
    apply_action(engine.directory, engine.journal, Action(verb="rollback", round=4), "test")
    assert engine.journal.findings.select("round = ?", fixture.run_round(deltas))
