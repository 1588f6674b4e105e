from math import sqrt

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from fedwarden_common.layout import Layout
from fedwarden_common.standing import Standing
from fedwarden_common.tensors import TensorFile
from fedwarden_server.analysis.deviation import compute_max_deviations, measure_deviations
from fedwarden_server.detection.base import DetectorContext, RoundMeasurements, UpdateMeasurements
from fedwarden_server.detection.finding import Finding
from fedwarden_server.detection.median_deviation import MedianDeviation
from fedwarden_server.policies.majority import MajorityPolicy
from fedwarden_server.settings.schema import Settings


def compute_equation_4(updates):
    return [
        np.abs(row - np.median(np.delete(updates, j, axis=0), axis=0)).max()
        for j, row in enumerate(updates)
    ]


@given(st.integers(0, 2**32), st.integers(2, 40), st.integers(1, 6), st.booleans())
def test_one_sort_gives_every_leave_one_out_median(seed, client_count, width, ties):
    updates = np.random.default_rng(seed).normal(size=(client_count, width)).astype(np.float32)
    updates = updates.round() if ties else updates
    np.testing.assert_allclose(
        compute_max_deviations(updates), compute_equation_4(updates), atol=1e-6
    )


@pytest.mark.parametrize("client_count", [3, 4, 11])
def test_blockwise_deviations_match_equation_4(tmp_path, client_count):
    rng = np.random.default_rng(client_count)
    *weights, base = rng.standard_t(5, (client_count + 1, 200_000)).astype(np.float32)
    for index, row in enumerate([base, *weights]):
        save_file({"w": row}, tmp_path / str(index))
    start, *files = (TensorFile(tmp_path / str(index)) for index in range(client_count + 1))
    layout = Layout(
        tensors=[{"name": "w", "dtype": "F32", "shape": base.shape, "role": "parameter"}]
    )
    measured = measure_deviations(layout, [(file, start) for file in files])
    np.testing.assert_allclose(measured, compute_equation_4(weights - base), rtol=1e-6)


def get_interval_flags(deviations, **median):
    """Return each interval's flags for `deviations`, a matrix of rounds x clients."""
    detector = MedianDeviation(
        Settings(run={"model": "mlp"}, median=median), DetectorContext(0, None)
    )
    state, result = {}, []
    for round_number, row in enumerate(deviations, start=1):
        updates = [
            UpdateMeasurements(str(j), Standing.TRUSTED, 1, 1.0, is_late=False, deviation=u)
            for j, u in enumerate(row)
        ]
        detection = detector.score_updates(RoundMeasurements(round_number, updates), state)
        state = detection.state
        if flags := [f.flagged for f in detection.findings.values() if f.conclusive]:
            result.append(flags)
    return result


@given(st.integers(0, 2**32), st.integers(3, 8))
def test_intervals_agree_with_equation_3(seed, client_count):
    deviations = np.random.default_rng(seed).random((17, client_count))
    expected = [
        [sum(deviations[k : k + 5, j]) / 5 > 0.22 * sqrt(client_count) for j in range(client_count)]
        for k in (0, 5, 10)
    ]
    assert get_interval_flags(deviations, delta=0.22) == expected


def test_the_default_threshold_follows_the_cohorts_scale():
    for scale in (1e-5, 1, 1e5):
        assert get_interval_flags(np.tile([1, 1.2, 0.9, 2, 5], (5, 1)) * scale) == [
            [False] * 4 + [True]
        ]


def test_two_clients_are_too_few_to_compare():
    assert get_interval_flags([[1, 100]] * 5) == []


@given(st.lists(st.booleans(), max_size=20))
def test_the_vote_agrees_with_equations_5_and_6(flags):
    policy, standing, state = MajorityPolicy(Settings(run={"model": "mlp"})), Standing.TRUSTED, {}
    ignored = False
    for k, flag in enumerate(flags, start=1):
        decision = policy.decide_standing(
            5 * k, standing, state, Finding(flagged=flag, score=0, threshold=1)
        )
        standing, state = decision.standing, decision.state
        if sum(flags[:k]) / k > 1 / 2:
            ignored = True
        if sum(flags[:k]) / k < 1 / 2:
            ignored = False
        assert standing == ("banned" if ignored else "trusted")
