import numpy as np
import pytest
import torch

from fedwarden_server.aggregation.clipping import compute_clip_bound

DELTAS = dict(zip("abcdefg", [1, 2, 3, 4, 7, 8, 100], strict=True))


@pytest.mark.parametrize(
    ("rule", "expected"),
    [("fedavg", 125 / 7), ("median", 4), ("trimmed-mean", 24 / 5), ("multi-krum", 25 / 6)],
)
def test_each_rule_on_a_worked_example(make_fixture, rule, expected):
    fixture = make_fixture(defence={"rule": rule})
    assert fixture.get_displacement(fixture.run_round(DELTAS)) == expected
    assert fixture.get_displacement(fixture.run_round({"a": 1})) == expected + 1


def test_clipping_bounds_a_scaled_update_and_leaves_the_others(make_fixture):
    fixture = make_fixture(defence={"clip": True})
    assert fixture.get_displacement(fixture.run_round({"a": 1, "b": 1.1, "c": 0.9})) == 1
    assert fixture.get_displacement(fixture.run_round({"a": 1, "b": 1, "m": 1e6})).expected < 1 + 2


def test_the_clip_bound_has_a_floor_and_one_cohort_cannot_capture_it():
    assert compute_clip_bound([0, 0, 0], None) > 0
    assert compute_clip_bound([1e9, 1e9, 1], 1.0) < 5
    assert compute_clip_bound([0, 0, 1], 1.0) > 0.2


@pytest.mark.parametrize("short_update", [0, 0.01])
def test_neither_of_two_clients_clips_the_other(make_fixture, short_update):
    fixture = make_fixture(defence={"clip": True})
    for number in (1, 2, 3):
        fixture.run_round({"a": 1, "b": short_update})
        assert fixture.get_displacement(number) == number * (1 + short_update) / 2


@pytest.mark.parametrize("honest_clients", ["a", "ab", "abc", "abcdef"])
def test_one_client_cannot_move_a_constant_buffer(make_fixture, honest_clients):
    model = torch.nn.Linear(2, 2)
    model.register_buffer("scale", torch.tensor([0.1, -7.3, 0]))
    fixture = make_fixture(model=model, defence={"clip": True})

    def inflate_buffer(weights):
        return weights | {"scale": 2 * weights["scale"] + 1}

    for _ in range(5):
        number = fixture.run_round(dict.fromkeys(honest_clients, dict) | {"m": inflate_buffer})
    final_model = fixture.read_model(fixture.engine.journal.get_round(number).vetted)
    np.testing.assert_array_equal(final_model["scale"], model.scale)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_parameters_accumulate_steps_below_their_resolution(make_fixture, dtype):
    model = torch.nn.Linear(2, 2, bias=False).to(dtype)
    torch.nn.init.ones_(model.weight)
    fixture, resolution = make_fixture(model=model), torch.finfo(dtype).eps
    for index in range(16):
        number = fixture.run_round({"a": resolution, "b": 0, "c": 0, "d": 0})
        if index == 6:
            fixture.restart()
    final_model = fixture.read_model(fixture.engine.journal.get_round(number).vetted)
    assert (final_model["weight"].astype(float) == 1 + 4 * resolution).all()


def test_unchanged_updates_raise_one_warning_that_names_their_senders(make_fixture):
    fixture = make_fixture()
    fixture.run_round({"a": 1, "b": 1})
    assert not fixture.get_events("update.unchanged")
    fixture.run_round({"a": 0, "b": 0})
    fixture.run_round({"a": 0, "b": 0})
    (warning,) = fixture.get_events("update.unchanged")
    assert (warning.level, warning.round) == ("warning", 2)
    assert warning.message.startswith("a, b sent the parameters back unchanged")


def test_buffers_are_bounded_and_counters_are_never_averaged(make_fixture):
    fixture = make_fixture(model=torch.nn.BatchNorm1d(2), defence={"clip": True})

    def set_buffers(variance, count):
        state = {"running_var": np.full(2, variance, np.float32)}
        return lambda weights: weights | state | {"num_batches_tracked": np.array(count)}

    fixture.run_round(
        {"a": set_buffers(1, 5), "b": set_buffers(1.2, 8), "m": set_buffers(1e9, 10**12)}
    )
    model = fixture.read_model(fixture.engine.journal.get_round(1).vetted)
    assert model["num_batches_tracked"] == 8
    assert 1 < model["running_var"].min() <= model["running_var"].max() < 3


def test_float16_saturates_and_never_becomes_infinite(make_fixture):
    fixture = make_fixture(
        model=torch.nn.Linear(2, 2).half(), defence={"detector": "median", "retract": True}
    )

    def fill_weights(value):
        return lambda weights: {k: np.full_like(v, value) for k, v in weights.items()}

    fixture.run_round({"a": fill_weights(60_000), "m": fill_weights(-60_000)}, flags={"m"})
    fixture.run_round({"a": fill_weights(60_000), "m": fill_weights(0)}, flags={"m"})
    assert (fixture.read_model(fixture.engine.journal.get_round(2).vetted)["bias"] == 65_504).all()
