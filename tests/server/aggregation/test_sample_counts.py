from statistics import median_low

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedwarden_common.standing import Standing
from fedwarden_server.aggregation.sample_counts import SampleCounts

CLAIMS = st.integers(1, 2**63 - 1) | st.integers(1, 2000)


def build_counts(claims, confirmed=None):
    return SampleCounts.from_claims(dict(enumerate(claims)), (), confirmed or {})


def get_weights(claims, confirmed=None):
    return list(build_counts(claims, confirmed).get_weights().values())


@given(st.lists(CLAIMS, min_size=3, max_size=20))
def test_no_claim_outweighs_all_the_others(claims):
    weights = get_weights(claims)
    assert sum(weights) == pytest.approx(1)
    assert 0 < min(weights) <= max(weights) <= 0.5


@given(st.lists(st.integers(1, 900), min_size=2, max_size=10), st.data())
def test_no_minority_widens_a_bound_beyond_the_stated_factors(honest, data):
    false_claims = data.draw(st.lists(CLAIMS, min_size=1, max_size=len(honest) - 1))
    counts = build_counts([*honest, *false_claims])
    weights = list(counts.get_weights().values())
    assert max(weights[len(honest) :]) <= 3 * max(weights[: len(honest)]) * (1 + 1e-9)
    assert all(1 <= counts.get_norm_factor(client) <= 2 for client in counts.claims)
    assert max(map(counts.get_effective_count, counts.claims)) <= 2 * max(honest)


def test_ordinary_claims_are_taken_as_they_are():
    assert get_weights(range(1, 11)) == pytest.approx(np.arange(1, 11) / 55)
    assert get_weights([100, 300]) == [0.25, 0.75]
    assert get_weights([100, 10**9]) == [0.5, 0.5]


def test_confirmed_claims_are_not_limited():
    claims = [8, 8, 8, 8, 8, 13, 25, 564, 677, 1902]
    confirmed = {6: 25, 7: 564, 8: 700, 9: 1902}
    assert get_weights(claims, confirmed) == pytest.approx(np.array(claims) / sum(claims))
    assert build_counts(claims, confirmed).get_norm_factor(9) == 1902 / median_low(claims)
    assert build_counts([*claims[:9], 5000], confirmed).get_effective_count(9) == 1902


@pytest.mark.parametrize("deflated", ["", "abc"])
def test_inflated_and_deflated_claims_move_the_model_by_a_bounded_amount(make_fixture, deflated):
    fixture = make_fixture(defence={"clip": True})
    claims = dict.fromkeys("abcdefghi", 100) | dict.fromkeys(deflated, 1) | {"m": 50_000}
    number = fixture.run_round(dict.fromkeys("abcdefghi", 1) | {"m": -1000}, sample_counts=claims)
    honest_count = sum(claims.values()) - claims["m"]
    assert fixture.get_displacement(number) == (honest_count - 300 * 2 * 2) / (honest_count + 300)
    (warning,) = fixture.get_events("update.weight_limited")
    assert "the claims of m " in warning.message


@pytest.mark.parametrize("claims", [{"m": 5000}, {"m": 5000, "a": 1, "b": 1, "c": 1}, {"m": 1}])
def test_no_claim_hides_an_oversized_update_from_the_detector(make_fixture, claims):
    fixture, generator = make_fixture(defence={"detector": "warden"}), np.random.default_rng(0)

    def add_noise(scale):
        return lambda weights: {
            name: values + scale * generator.uniform(0.5, 1.5, values.shape).astype(np.float32)
            for name, values in weights.items()
        }

    fixture.run_round(dict.fromkeys("abcdefghi", add_noise(1)) | {"m": add_noise(30)}, None, claims)
    (finding,) = fixture.engine.journal.findings.select("client = 'm'")
    assert finding.details["signals"]["oversize"] > 1
    assert fixture.standings["m"] is Standing.SUSPECT
