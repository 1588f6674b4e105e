import grpc
import numpy as np
import pytest

from fedwarden_common.errors import FedwardenError
from fedwarden_common.standing import Standing
from support.harness import run_cli, shift_weights, wait_until


def assert_same_model(actual, expected):
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-5)


def get_standing(run, name):
    with run.open_journal() as journal:
        return journal.get_clients_by_name()[name].standing


def test_a_timed_ban_leaves_updates_out_and_then_ends(new_run):
    run = new_run(run={"grace_seconds": 100}).serve()
    a, b = run.connect_clients("a", "b")
    start = a.download_weights(1)
    assert run.apply_action("ban", "b", seconds=7 * 86400) == "b is banned for 7 days"
    a.submit_update(1, 1)
    b.submit_update(1, 9)
    assert_same_model(a.download_weights(2), shift_weights(start, 1))
    assert b.standing == "banned"
    run.apply_action("ban", "b", seconds=0.2)
    wait_until(lambda: b.standing == "trusted" and run.read_log("client.unbanned"))
    assert run.read_log("operator.expired")[0]["client"] == "b"


def test_a_vouch_overrides_the_policy_until_it_is_released(poisoned_run):
    run = poisoned_run().serve()
    run.connect_all()
    mallory = run.clients[-1]
    run.apply_action("vouch", "mallory", reason="the only site with night images")
    for number in (1, 2):
        run.submit_updates(number, 8)
    wait_until(lambda: len(run.read_log("round.done")) == 2)
    assert [(e["used"], e["flagged"]) for e in run.read_log("round.done")] == [(4, 1), (4, 1)]
    assert not run.read_log("client.banned")
    assert run.apply_action("release", "mallory").endswith("which holds it banned")
    wait_until(lambda: mallory.standing == "banned")
    run.apply_action("unban", "mallory")
    wait_until(lambda: mallory.standing == "trusted")
    run.submit_updates(3, 8)  # an unban gives no immunity
    wait_until(lambda: mallory.standing == "banned")


def test_a_pause_lets_the_open_round_finish_and_outlasts_a_restart(new_run):
    run = new_run().serve()
    a, b = run.connect_clients("a", "b")
    a.submit_update(1)
    run.apply_action("pause")
    b.submit_update(1)
    wait_until(lambda: run.read_log("round.paused"))
    run.process.kill()
    run.process.wait()
    run.serve()
    wait_until(lambda: len(run.read_log("round.paused")) == 2)
    a, b = run.connect(a.root), run.connect(b.root)
    assert len(run.read_log("round.opened")) == 1
    run.apply_action("resume")
    assert a.wait_for_assignment(2)


def test_a_rollback_discards_the_open_round_and_resumes_from_the_retained_model(new_run):
    run = new_run(run={"rounds": 5}).serve()
    a, b = run.connect_clients("a", "b")
    expected, _ = a.submit_update(1), b.submit_update(1)
    a.submit_update(2, 50)
    b.submit_update(2, 50)
    a.submit_update(3, 50)
    wait_until(lambda: len(run.read_log("round.done")) == 2)
    assert run.apply_action("rollback", round=1).startswith(
        "round 3 now ends on the model of round 1"
    )
    assert_same_model(b.download_weights(4), expected)
    for number in (4, 5):
        a.submit_update(number)
        b.submit_update(number)
    run.finish()
    assert_same_model(run.export_model(), shift_weights(expected, 2))
    run.apply_action("rollback", round=1)  # also once the run is over
    assert_same_model(run.export_model(), expected)


def test_a_rollback_to_a_model_with_retracted_updates_warns(new_run, write_history):
    run = new_run()
    write_history(run, ["mallory", "a"], 4)
    with run.open_journal() as journal:
        journal.participations.put(
            journal.participations.select_first("round = 2 AND client = 'mallory'").replace(
                retracted_in=3
            )
        )
    warning = "holds updates of mallory that were retracted later; that of round 1 does not"
    result = run_cli("export", run.work_directory / "m.safetensors", "--round", 2, "-d", run.root)
    assert warning in result.stderr
    assert warning in run.apply_action("rollback", round=2)
    assert "retracted" not in run.apply_action("rollback", round=3)


def test_revoking_closes_the_connection(new_run):
    run = new_run().serve()
    _, b = run.connect_clients("a", "b")
    run.apply_action("revoke", "b")
    assert b.stream_errors.get(timeout=60).code() is grpc.StatusCode.UNAUTHENTICATED
    with pytest.raises(FedwardenError, match="Invite it again"):
        run.apply_action("unban", "b")


def test_every_action_is_journalled_with_who_took_it_also_while_stopped(new_run, monkeypatch):
    monkeypatch.setenv("LOGNAME", "op")
    run = new_run()
    run.invite("a")
    verbs = ["ban", "unban", "vouch", "release", "revoke"]
    standings = [
        (run.apply_action(verb, "a", reason="why"), get_standing(run, "a"))[1] for verb in verbs
    ]
    assert standings == ["banned", "trusted", "trusted", "trusted", "disconnected"]
    for verb in ("pause", "resume", "rollback"):
        run.apply_action(verb, reason="why", round=0)
    with run.open_journal() as journal:
        events = journal.events.select("name GLOB 'operator.*'")
    assert [event.name[9:] for event in events] == [*verbs, "pause", "resume", "rollback"]
    assert {(event.fields["by"], event.fields["reason"]) for event in events} == {("op", "why")}


def test_a_ban_does_not_give_a_disconnected_client_the_model_back(new_run):
    run = new_run()
    run.invite("a")
    with run.open_journal() as journal:
        journal.clients.put(
            journal.get_clients_by_name()["a"].replace(policy_standing=Standing.DISCONNECTED)
        )
    run.apply_action("ban", "a")
    assert get_standing(run, "a") == "disconnected"


@pytest.mark.parametrize(
    ("verb", "fields", "expected_message"),
    [
        ("rollback", {}, "name the round"),
        ("rollback", {"round": 7}, "no verified model"),
        ("ban", {"client": "nobody"}, "no client 'nobody'"),
        ("pause", {"reason": "x" * 1001}, "too long"),
    ],
)
def test_a_rejected_action_leaves_no_trace(new_run, verb, fields, expected_message):
    run = new_run()
    with pytest.raises(FedwardenError, match=expected_message):
        run.apply_action(verb, **fields)
    with run.open_journal() as journal:
        assert not journal.events.select()
