from math import log

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedwarden_common.errors import FedwardenError
from fedwarden_common.standing import Standing
from fedwarden_server.detection.aadd import Aadd1, Aadd2, compute_epsilon
from fedwarden_server.detection.base import DetectorContext, RoundMeasurements, UpdateMeasurements
from fedwarden_server.detection.finding import Finding
from fedwarden_server.policies.blacklist import BlacklistPolicy
from fedwarden_server.settings.schema import Settings

FIGURE_5 = [[60, 73, 75], [57, 68, 77], [62, 45, 43], [22, 67, 84], [59, 70, 65]]


def create_settings(**aadd):
    return Settings(run={"model": "mlp"}, aadd=aadd)


def get_flagged_clients(detector, round_number, predictions, labels, classes=3, **aadd):
    updates = [
        UpdateMeasurements(
            str(i), Standing.TRUSTED, 1, 1.0, is_late=False, outputs=np.eye(classes)[row]
        )
        for i, row in enumerate(predictions)
    ]
    context = DetectorContext(len(labels), tuple(map(str, range(classes))))
    result = detector(create_settings(**aadd), context).score_updates(
        RoundMeasurements(round_number, updates, labels), {}
    )
    return {int(client) for client, finding in result.findings.items() if finding.flagged}


def score_figure_5(detector, round_number=12, **aadd):
    labels = np.repeat(range(3), 100)
    is_correct = [np.concatenate([np.arange(100) < percent for percent in row]) for row in FIGURE_5]
    return get_flagged_clients(
        detector, round_number, np.where(is_correct, labels, (labels + 1) % 3), labels, **aadd
    )


def test_epsilon_matches_figure_3():
    assert (round(compute_epsilon(1), 4), round(compute_epsilon(16), 4)) == (0.1328, 0.0510)


def test_flags_match_figure_5():
    assert score_figure_5(Aadd1) == {2}
    assert score_figure_5(Aadd2) == {2, 3}


def test_skip_labels_are_not_checked():
    assert score_figure_5(Aadd2, skip_labels=["0"]) == {2}
    with pytest.raises(FedwardenError, match="no class 'cat'"):
        score_figure_5(Aadd2, skip_labels=["cat"])


def test_constant_epsilon_overrides_the_schedule():
    assert score_figure_5(Aadd1, 1, epsilon=0.04) == {2, 3}


def test_aadd_requires_validation_data():
    with pytest.raises(FedwardenError, match="--validation"):
        Aadd1(create_settings(), DetectorContext(0, ("a", "b")))


@given(st.integers(0, 2**32), st.integers(1, 9), st.integers(1, 60))
def test_both_versions_agree_with_the_formulas(seed, client_count, round_number):
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=30)
    accuracy_probability = rng.random((client_count, 3))[:, labels]
    predictions = np.where(
        rng.random(accuracy_probability.shape) < accuracy_probability, labels, (labels + 1) % 3
    )

    def get_clients_below(examples, scale):
        x = round_number + 1
        threshold = x ** (-1 / 1.5) * (3300 * log(x)) ** (1 / 3) * 1.6 * scale / 100
        accuracy = [sum(p[i] == labels[i] for i in examples) / len(examples) for p in predictions]
        return {
            j for j in range(client_count) if accuracy[j] < sum(accuracy) / client_count - threshold
        }

    overall = get_clients_below(range(30), 1)
    by_label = [
        get_clients_below([i for i in range(30) if labels[i] == c], 4.8) for c in set(labels)
    ]
    assert get_flagged_clients(Aadd1, round_number, predictions, labels) == overall
    assert get_flagged_clients(Aadd2, round_number, predictions, labels) == overall.union(*by_label)


def apply_blacklist(flags, rounds, **aadd):
    policy = BlacklistPolicy(create_settings(**aadd))
    state = {}
    standing = Standing.TRUSTED
    decisions = []
    for round_number in range(1, rounds + 1):
        finding = Finding(flagged=round_number in flags, score=0, threshold=1)
        decisions.append(policy.decide_standing(round_number, standing, state, finding))
        standing, state = decisions[-1].standing, decisions[-1].state
    return decisions


def test_a_flag_drops_only_the_next_update():
    assert [r.standing for r in apply_blacklist({2}, 3)] == ["trusted", "suspect", "trusted"]


def test_three_flags_in_the_last_ten_rounds_disconnect():
    assert apply_blacklist({1, 5, 11}, 11)[-1].standing == "suspect"
    permanent = apply_blacklist({1, 5, 10}, 10)[-1]
    assert (permanent.standing, permanent.until_round) == ("disconnected", None)
    assert apply_blacklist({1, 5, 10}, 10, disconnect_rounds=4)[-1].until_round == 14
