import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedwarden_common.errors import ConfigurationError
from fedwarden_common.layout import TensorRole, TensorSpec
from fedwarden_common.standing import Standing
from fedwarden_server.admin.actions import Action, apply_action
from fedwarden_server.aggregation.registry import SERVER_OPTIMIZERS
from fedwarden_server.aggregation.server_optimizer import NamedOptimizer
from fedwarden_server.plugins import create_plugin
from fedwarden_server.policies.base import Policy, PolicyDecision

FLOWER = json.loads(Path(__file__).with_name("flower_reference.json").read_text())
DELTAS = [{"a": 0.1, "b": 0.3}, {"a": -0.2, "b": 0.1}, {"a": 0.05, "b": 0.4}]
each_optimizer = pytest.mark.parametrize("name", SERVER_OPTIMIZERS)


class RetractingPolicy(Policy):
    def decide_standing(self, number, standing, state, finding):
        if finding.flagged:
            return PolicyDecision(Standing.BANNED, retract_from=1)
        return PolicyDecision(Standing.TRUSTED)


@pytest.fixture
def make_run(make_fixture):
    def create_run(name, lag=1, **options):
        defence = {"detector": "median", "retract": True, "lag": lag}
        run = make_fixture(defence=defence, server_optimizer={"name": name}, **options)
        run.engine.defence.policy = RetractingPolicy(run.engine.settings)
        return run

    return create_run


def change_optimizer(run, **table):
    directory = run.engine.directory
    values = directory.settings.model_dump() | {"server_optimizer": table}
    directory.settings = type(directory.settings).model_validate(values)
    run.restart()
    run.engine.defence.policy = RetractingPolicy(run.engine.settings)


def get_result(run):
    round_ = run.engine.journal.get_latest_verified_round()
    return round_.vetted, round_.optimizer_state


def assert_same_tensors(run, expected_run):
    for digest, expected_digest in zip(get_result(run), get_result(expected_run), strict=True):
        tensors, expected = run.read_model(digest), expected_run.read_model(expected_digest)
        assert tensors.keys() == expected.keys()
        for key, values in tensors.items():
            np.testing.assert_allclose(values, expected[key], rtol=1e-4, atol=1e-5, err_msg=key)


@pytest.mark.parametrize("case", FLOWER["cases"], ids=lambda case: case["settings"]["name"])
def test_every_round_agrees_with_flower(make_fixture, case):
    model = torch.nn.Linear(4, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    run, counts = (
        make_fixture(model=model, server_optimizer=case["settings"]),
        FLOWER["sample_counts"],
    )
    for rows, expected in zip(np.float32(FLOWER["deltas"]), case["models"], strict=True):
        deltas = {
            client: lambda base, row=row: {"weight": base["weight"] + row}
            for client, row in zip(counts, rows, strict=True)
        }
        run.run_round(deltas, sample_counts=counts)
        weight = run.read_model(get_result(run)[0])["weight"][0]
        np.testing.assert_allclose(weight, expected, rtol=1e-5, atol=1e-7)


@each_optimizer
@settings(max_examples=4)
@given(
    lag=st.sampled_from([0, 1]),
    rows=st.lists(st.lists(st.integers(1, 9), min_size=3, max_size=3), min_size=3, max_size=4),
)
def test_a_retraction_equals_a_run_without_the_client(make_run, name, lag, rows):
    attacked, clean = make_run(name, lag), make_run(name, lag)
    for number, (m, a, b) in enumerate(rows, 1):
        attacked.run_round({"m": -m, "a": a / 8, "b": b / 8}, ["m"] * (number >= len(rows) - 1))
        clean.run_round({"a": a / 8, "b": b / 8}, [])
    assert attacked.get_events("update.retracted")
    assert_same_tensors(attacked, clean)


@each_optimizer
@pytest.mark.parametrize("later", [{"name": "none"}, {"name": "fedyogi", "learning_rate": 3}])
def test_a_replay_uses_the_optimizer_that_each_round_stored(make_run, name, later):
    attacked, clean = make_run(name), make_run(name)
    for run, extra in ((attacked, {"m": -5}), (clean, {})):
        for deltas in DELTAS[:2]:
            run.run_round(deltas | extra, [])
        change_optimizer(run, **later)
        run.run_round(DELTAS[2] | extra, list(extra))
    assert attacked.get_displacement(3) == clean.get_displacement(3).expected


@each_optimizer
def test_a_rollback_restores_the_optimizer_state(make_run, name):
    undone, straight = make_run(name), make_run(name)
    for deltas in (DELTAS[0], {"a": 7, "b": 9}):
        undone.run_round(deltas, [])
    engine = undone.engine
    apply_action(engine.directory, engine.journal, Action(verb="rollback", round=1), "test")
    straight.run_round(DELTAS[0], [])
    for run in (undone, straight):
        run.run_round(DELTAS[1], [])
    assert get_result(undone) == get_result(straight)


@each_optimizer
def test_killing_the_coordinator_changes_nothing(make_fixture, new_run, name):
    tables = {"server_optimizer": {"name": name}, "run": {"rounds": 3, "keep_models": 2}}
    undisturbed, live = make_fixture(**tables), new_run(**tables).serve()
    clients = live.connect_clients("a", "b")
    for number, deltas in enumerate(DELTAS, 1):
        undisturbed.run_round(deltas)
        for client in clients:
            client.submit_update(number, deltas[client.name])
        if number == 2:  # while the round is being aggregated
            live.process.kill()
            live.process.wait()
            live.serve()
            clients = [live.connect(client.root) for client in clients]
    live.clients = clients
    live.finish()
    with live.open_journal() as journal:
        assert (journal.get_round(3).vetted, journal.get_round(3).optimizer_state) == get_result(
            undisturbed
        )


@each_optimizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_huge_updates_leave_the_model_and_the_state_finite(make_run, name, dtype):
    run = make_run(name, model=torch.nn.Linear(4, 3, dtype=dtype))
    for delta in (1e12, -1e12, 1):
        run.run_round({"a": delta, "b": 0}, [])
    assert run.engine.journal.participations.get_accepted(1)[0].norm > 1e12
    for digest in get_result(run):
        assert all(np.isfinite(values).all() for values in run.read_model(digest).values())


@each_optimizer
def test_a_step_saturates_at_the_limit_of_float32(name):
    spec = TensorSpec(name="x", dtype="F32", shape=(), role=TensorRole.PARAMETER)
    optimizer = create_plugin(SERVER_OPTIMIZERS[name], name, {"learning_rate": 1000})
    parameters, deltas = ({"x": np.float32([3e38])} for _ in range(2))
    state = NamedOptimizer(name, optimizer).update_parameters([spec], parameters, deltas, None)
    assert all(np.isfinite(values).all() for values in (parameters | state).values())


def test_buffers_are_averaged_and_not_optimized(make_run):
    run = make_run("fedadam", model=torch.nn.BatchNorm1d(2))
    run.run_round({"a": 1, "b": 3}, [])
    model = run.read_model(get_result(run)[0])
    assert model["running_mean"].tolist() == [2, 2]
    assert np.abs(model["bias"]).max() < 0.02


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"name": "fedadm"}, "Did you mean 'fedadam'"),
        ({"name": "fedadam", "momentum": 0.5}, "fedadam: unknown setting 'momentum'"),
        ({"name": "fedavgm", "momentum": 1}, "momentum: Input should be less than 1"),
        ({"learning_rate": 0.1}, "has no effect"),
    ],
)
def test_invalid_settings_are_refused(make_fixture, table, message):
    with pytest.raises(ConfigurationError, match=message):
        make_fixture(server_optimizer=table)
