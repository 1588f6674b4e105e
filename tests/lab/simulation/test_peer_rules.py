import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from fedwarden_common.errors import FedwardenError
from fedwarden_lab.simulation import peer_rules
from fedwarden_lab.simulation.simulator import simulate


def test_fltrust_weights_rescaled_deltas_by_their_positive_cosine():
    deltas = np.array([[10.0, 0], [3, 4], [-1, 1], [0, 0]])
    # Cosines 1, 0.6, negative and 0. Rescaled, the first two are (2, 0) and (1.2, 1.6).
    expected = [(2 + 0.6 * 1.2) / 1.6, 0.6 * 1.6 / 1.6]
    assert peer_rules.aggregate_fltrust(deltas, np.array([2.0, 0])) == pytest.approx(expected)
    assert not peer_rules.aggregate_fltrust(deltas[2:], np.array([2.0, 0])).any()


def test_alignins_drops_outliers_of_either_statistic_and_clips_the_rest():
    inliers = [[3.0, 0, 0, 0], [4, 0, 0, 0], [8, 0, 0, 0]]
    opposite_sign, aligned_with_model = [-4, 0, 0, 0], [4, 0, 0, 3]
    deltas = np.array([*inliers, opposite_sign, aligned_with_model])
    step = peer_rules.aggregate_alignins(deltas, np.array([0.0, 0, 0, 1]), radius=1)
    assert step == pytest.approx([(3 + 4 + 4) / 3, 0, 0, 0])


def test_server_optimizers_follow_their_recurrences():
    deltas, weights = np.array([[1.0], [5.0]]), [0.75, 0.25]  # their mean is 2
    fedavgm = peer_rules.FedAvgMRule(momentum=0.5, learning_rate=0.1)
    assert [fedavgm(deltas, weights)[0] for _ in range(3)] == pytest.approx([0.2, 0.3, 0.35])
    fedadam = peer_rules.FedAdamRule(learning_rate=0.1, beta1=0.5, beta2=0.75, tau=1)
    expected = [0.1 * 1 / (1.75**0.5 + 1), 0.1 * 1.5 / (2.3125**0.5 + 1)]
    assert [fedadam(deltas, weights)[0] for _ in range(2)] == pytest.approx(expected)


def test_momentum_is_applied_once_a_round(create_task_scenario, tmp_path):
    simulate(create_task_scenario("regression", aggregation="fedavgm:0.5"), record=tmp_path)

    def read_bias(round_number, name):
        return load_file(tmp_path / str(round_number) / f"{name}.safetensors")["0.bias"]

    mean = sum(read_bias(3, index) for index in range(3)) / 3
    last_step = read_bias(3, "base") - read_bias(2, "base")
    torch.testing.assert_close(read_bias(4, "base"), mean + 0.5 * last_step)


def test_peers_resist_an_attack_that_breaks_fedavg(create_task_scenario):
    scenario = create_task_scenario("dict", attack="sign-flip:6", attackers=1, clients=5, rounds=6)
    assert simulate(scenario).score < 0.5
    for rule in ("fltrust", "alignins"):
        assert simulate(scenario.replace(aggregation=rule)).score > 0.7, rule


@pytest.mark.parametrize(
    ("values", "expected_message"),
    [
        ({"aggregation": "fltrust", "validation": "none"}, "trains on the validation data"),
        ({"aggregation": "fedadam:0.1:2"}, "BETA1 is a number from 0 to 1"),
        ({"aggregation": "fedavgm:1:1:1"}, "takes MOMENTUM:LEARNING_RATE"),
    ],
)
def test_invalid_rule_is_refused(create_task_scenario, values, expected_message):
    with pytest.raises(FedwardenError, match=expected_message):
        simulate(create_task_scenario("regression", **values))
