"""What may happen between the plan, the build and the commit of a model."""

import pytest
from safetensors.numpy import save_file

from fedwarden_server.admin.actions import Action, apply_action
from fedwarden_server.engine.model_plan import ModelPlan
from fedwarden_server.storage.rows import ClientRow, RoundPhase
from support.harness import shift_weights

DELTAS = {"a": 1, "b": 1, "m": 10}


def submit_updates(fixture, deltas):
    engine = fixture.engine
    round_ = engine.journal.get_latest_round()
    for name, delta in deltas.items():
        path = engine.directory.incoming / name
        save_file(shift_weights(fixture.read_model(round_.base), delta), path)
        engine.submit_update(name, round_.number, path, 10)


def run_action(engine, verb, **fields):
    apply_action(engine.directory, engine.journal, Action(verb=verb, **fields), "test")


@pytest.fixture
def open_first_round(make_fixture):
    def create_fixture(**defence):
        fixture = make_fixture(defence=defence)
        fixture.engine.journal.clients.put(*(ClientRow(name=name) for name in [*DELTAS, "slow"]))
        fixture.engine.open_round([*DELTAS, "slow"])
        submit_updates(fixture, DELTAS)
        return fixture

    return create_fixture


@pytest.mark.parametrize("lag", [0, 1])
@pytest.mark.parametrize("verb", ["ban", "revoke"])
def test_a_client_banned_during_the_build_is_in_no_model(open_first_round, verb, lag):
    fixture = open_first_round(lag=lag)
    engine = fixture.engine
    build = engine.build_models(engine.plan_close(1))
    run_action(engine, verb, client="m")
    assert engine.commit_close(build) == (lag == 0)  # with lag 0, the close builds no model
    engine.close_round(1)
    fixture.run_jobs()
    assert (fixture.get_displacement(1, "model"), fixture.get_displacement(1)) == (1, 1)


def test_an_upload_during_the_build_does_not_postpone_the_close(open_first_round):
    fixture = open_first_round(detector="median", retract=True)
    engine = fixture.engine
    build = engine.build_models(engine.plan_close(1))
    submit_updates(fixture, {"slow": 8})
    assert engine.commit_close(build)
    fixture.run_jobs(flags=[], names=[*DELTAS, "slow"])
    assert (fixture.get_displacement(1, "model"), fixture.get_displacement(1)) == (4, 5)


@pytest.mark.parametrize("step", ["close", "verification"])
def test_a_rollback_during_the_build_is_not_overwritten(open_first_round, step):
    fixture = open_first_round(lag=int(step == "close"))
    engine = fixture.engine
    if step == "verification":
        engine.close_round(1)
        engine.finish_job(engine.get_next_step())
    build = engine.build_models(engine.plan_close(1) or engine.get_next_step())
    run_action(engine, "rollback", round=0)
    expected = engine.journal.get_round(1)
    assert not getattr(engine, f"commit_{step}")(build)
    assert engine.journal.get_round(1) == expected
    assert (engine.plan_close(1), engine.get_next_step()) == (None, None)


def test_planning_writes_nothing_and_building_needs_no_journal(open_first_round):
    engine = open_first_round(lag=0).engine
    engine.close_round(1)
    engine.finish_job(engine.get_next_step())
    change_count = engine.journal.connection.total_changes
    models = set(engine.directory.models.iterdir())
    plan = engine.get_next_step()
    assert isinstance(plan, ModelPlan)
    assert engine.journal.get_round(1).phase is RoundPhase.DECIDED
    assert engine.journal.connection.total_changes == change_count
    assert set(engine.directory.models.iterdir()) == models
    engine.journal.close()
    digest = engine.build_models(plan).checkpoints[-1].model
    assert set(engine.directory.models.iterdir()) - models == {
        engine.directory.get_model_path(digest)
    }


def test_pruning_skips_the_files_of_a_build_until_its_commit(open_first_round):
    engine = open_first_round().engine
    build = engine.build_models(engine.plan_close(1))
    engine.tensor_store.prune_models([])
    expected = {engine.directory.get_model_path(digest) for digest, _ in build.checkpoints}
    assert len(expected) == 2
    assert set(engine.directory.models.iterdir()) == expected
    assert engine.commit_close(build)
    engine.tensor_store.prune_models([])
    assert not list(engine.directory.models.iterdir())
