from types import SimpleNamespace

import pytest

from fedwarden_common.standing import Standing
from fedwarden_server.analysis.update_selection import select_updates
from fedwarden_server.detection.base import UpdateMeasurements


def create_updates(count):
    features = SimpleNamespace(cosine_to_trajectory=0.2, cosine_to_others=0.3)
    return [
        UpdateMeasurements(f"c{i}", Standing.TRUSTED, 10, 1, is_late=False, features=features)
        for i in range(count)
    ]


@pytest.mark.parametrize(("count", "expected_count"), [(3, 3), (12, 12), (13, 12), (1000, 12)])
def test_the_number_of_models_to_run_is_bounded(count, expected_count):
    assert len(select_updates(create_updates(count), 1)[0]) == expected_count


def test_unusual_and_untrusted_clients_are_always_run_and_the_others_in_turn():
    updates, sampled = create_updates(40), set()
    updates[5].norm = 9
    updates[6].features = SimpleNamespace(cosine_to_trajectory=-0.2, cosine_to_others=0)
    updates[7].standing, updates[8].standing = Standing.SUSPECT, Standing.BANNED
    for round_number in range(1, 40):
        selected, sample = select_updates(updates, round_number)
        assert selected >= sample | {"c5", "c6", "c7", "c8"}
        sampled |= sample
    assert len(sampled) == 38
