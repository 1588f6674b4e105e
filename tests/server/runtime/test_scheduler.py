"""No single client can stop a run, or make every round wait."""

import time
from dataclasses import replace
from math import ceil

from hypothesis import given
from hypothesis import strategies as st

from fedwarden_common.standing import Standing
from fedwarden_proto.v1 import federation_pb2 as pb
from fedwarden_server.engine.scheduling import (
    ParticipantState,
    StragglerBackoff,
    WaitReason,
    get_wait_state,
)
from fedwarden_server.settings.schema import RunSettings
from support.fault_injection import start_coordinator
from support.harness import wait_until
from support.scripted_clients import apply_training_step, build_linear_model

RUN_SETTINGS, DEADLINE = RunSettings(model="any"), 100
participant_lists = st.lists(
    st.tuples(st.sampled_from(Standing), st.booleans(), st.booleans()), min_size=1, max_size=8
).map(lambda rows: [ParticipantState(str(index), *row) for index, row in enumerate(rows)])


def get_wait_at(now, participants, is_previous_verified=True):
    return get_wait_state(
        participants,
        now=now,
        deadline=DEADLINE,
        grace_deadline=1,
        is_previous_verified=is_previous_verified,
        run=RUN_SETTINGS,
    )


@given(participant_lists, st.sampled_from([0, 50, 200]), st.booleans())
def test_a_round_closes_only_with_a_verified_predecessor_and_a_quorum(
    participants, now, is_previous_verified
):
    trusted = [
        participant for participant in participants if participant.standing is Standing.TRUSTED
    ]
    if get_wait_at(now, participants, is_previous_verified) is None:
        assert is_previous_verified
        assert now > DEADLINE or all(
            participant.has_responded or participant.absent for participant in trusted
        )
        assert sum(participant.has_responded for participant in trusted) >= max(
            1, ceil(len(trusted) / 2)
        )


@given(participant_lists)
def test_one_unresponsive_client_cannot_keep_a_round_open(participants):
    unresponsive, *others = participants
    others = [replace(participant, has_responded=True) for participant in others]
    if any(participant.standing is Standing.TRUSTED for participant in others):
        assert get_wait_at(DEADLINE, [replace(unresponsive, has_responded=False), *others]) is None


@given(participant_lists)
def test_clients_under_observation_get_no_more_than_the_grace(participants):
    participants = [
        replace(s, has_responded=s.has_responded or s.standing is Standing.TRUSTED)
        for s in participants
    ]
    participants.append(ParticipantState("prompt", Standing.TRUSTED, has_responded=True))
    assert get_wait_at(2, participants) is None
    assert (wait := get_wait_at(0, participants)) is None or wait.reason is WaitReason.GRACE


def test_a_newcomer_is_waited_for_until_the_deadline():
    participants = [
        ParticipantState("prompt", Standing.TRUSTED, has_responded=True),
        ParticipantState("slow", Standing.SUSPECT, has_responded=False, newcomer=True),
    ]
    assert get_wait_at(DEADLINE - 1, participants).clients == ("slow",)
    assert get_wait_at(DEADLINE, participants) is None


def test_a_client_that_never_responds_is_waited_for_with_exponential_backoff():
    backoff, waited = StragglerBackoff(), []
    for round_number in range(1, 200):
        if backoff.should_wait("a", round_number):
            waited.append(round_number)
            backoff.record_timeout("a", round_number)
    assert waited == [1, 2, 5, 14, 41, 106, 171]
    backoff.record_response("a")
    assert backoff.should_wait("a", 172)


def test_a_client_that_restarts_in_every_round_does_not_cost_every_deadline(new_run):
    run = start_coordinator(new_run(run={"rounds": 4, "min_clients": 2, "deadline_seconds": 1.5}))
    a, crashing = run.connect_clients("a", "crashing")
    for round_number in range(1, 5):
        a.wait_for_assignment(round_number)
        crashing.close()
        crashing = run.connect(crashing.root)
        a.submit_update(round_number)
    run.finish()
    waits = [e for e in run.read_log("round.waiting") if e["round"] and "crashing" in e["clients"]]
    assert {entry["round"] for entry in waits} <= {1, 2}
    assert waits


def test_reconnecting_does_not_delay_the_first_round(new_run):
    run = start_coordinator(new_run(run={"min_clients": 1}), first_round_delay_seconds=1)
    run.enrol_client("missing")
    root = run.enrol_client("flapping")
    for _ in range(40):
        run.connect(root).close()
        time.sleep(0.1)
        if run.read_log("round.opened"):
            return
    raise AssertionError("the first round never opened")


def test_a_banned_client_alone_cannot_consume_the_rounds(new_run):
    run = start_coordinator(new_run(), wait_log_delay_seconds=0.5)
    a, banned = run.connect_clients("a", "banned")
    banned.wait_for_assignment(1)
    run.apply_action("ban", "banned")
    run.apply_action("pause")
    banned.submit_update(1)
    a.submit_update(1)
    a.stub.Leave(pb.LeaveRequest())
    a.close()
    wait_until(lambda: run.read_log("client.offline") and run.read_log("round.done"))
    run.apply_action("resume")
    wait_until(lambda: run.read_log("round.no_quorum"))
    assert len(run.read_log("round.opened")) == 1
    run.connect(a.root).wait_for_assignment(2)


def test_clients_that_survive_an_outage_do_not_finish_the_run_alone(new_run):
    run = new_run(run={"min_clients": 4, "reconnect_seconds": 0.2})
    start_coordinator(run, wait_log_delay_seconds=0.5)
    local, *remote = run.connect_clients("local", "b", "c", "d")
    local.submit_update(1)
    remote[0].submit_update(1)
    for client in remote:  # after the quorum, so this round can close
        client.close()
    wait_until(lambda: run.read_log("round.done") and run.read_log("round.no_quorum"))
    assert len(run.read_log("round.opened")) == 1
    run.connect(remote[1].root).wait_for_assignment(2)


def test_a_run_without_trusted_clients_blocks_until_the_operator_trusts_one(new_run):
    options = {"rounds": 4, "min_clients": 1, "reconnect_seconds": 0.2, "grace_seconds": 0}
    run = start_coordinator(new_run(run=options, defence={"detector": "warden"}))
    (first,) = run.connect_clients("first")
    first.wait_for_assignment(1)
    (late,) = run.connect_clients("late")
    first.submit_update(1)
    first.submit_update(2)
    time.sleep(0.3)
    late.submit_update(2)  # a newcomer gets the whole deadline, whatever the grace
    late.submit_update(3)
    first.close()
    wait_until(lambda: run.read_log("round.no_quorum"))
    assert late.standing == "suspect"
    run.apply_action("revoke", "first")
    wait_until(lambda: "no trusted client" in run.read_log("round.no_quorum")[-1]["message"])
    assert [entry["used"] for entry in run.read_log("round.done")] == [1, 1]
    run.apply_action("unban", "late")
    late.submit_update(4)
    run.finish()
    assert [entry["used"] for entry in run.read_log("round.done")] == [1, 1, 1, 1]


def test_leaving_skipping_and_a_new_key_do_not_reset_the_evidence(new_run):
    options = {"rounds": 30, "min_clients": 6, "grace_seconds": 600}
    run = start_coordinator(
        new_run(model=build_linear_model(), run=options, defence={"detector": "warden"})
    )
    *honest, mallory = run.connect_clients(*"abcde", "mallory")

    def play_round(round_number, step_scale=None):
        for seed, client in enumerate(honest):
            client.upload(
                round_number,
                apply_training_step(
                    client.download_weights(round_number), 100 * round_number + seed
                ),
            )
        if step_scale:
            mallory.upload(
                round_number,
                apply_training_step(
                    mallory.download_weights(round_number), round_number, step_scale
                ),
            )

    def read_client_row():
        with run.open_journal() as journal:
            return journal.get_clients_by_name()["mallory"]

    play_round(1, 1)
    play_round(2, -50)
    wait_until(lambda: mallory.standing == "suspect")
    before = read_client_row()
    for round_number in range(3, 9):
        mallory.stub.Skip(pb.SkipRequest(round=mallory.wait_for_assignment(round_number).round))
        play_round(round_number)
    mallory.stub.Leave(pb.LeaveRequest())
    mallory.close()
    for round_number in range(9, 21):
        play_round(round_number)
    honest[0].wait_for_assignment(21)
    run.apply_action("revoke", "mallory")
    mallory = run.connect(run.enrol_client("mallory"))
    assert read_client_row().replace(key_id=before.key_id) == before
    play_round(21)
    play_round(22, -50)
    wait_until(lambda: mallory.standing == "banned")
