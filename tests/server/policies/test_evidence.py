from hypothesis import given
from hypothesis import strategies as st

from fedwarden_common.standing import Standing
from fedwarden_server.detection.finding import Finding
from fedwarden_server.policies.evidence import EvidencePolicy


def decide_sequence(scores, standing=Standing.TRUSTED, proof=None, gap=1):
    policy, state, decisions = EvidencePolicy(None), {}, []
    for index, score in enumerate(scores, 1):
        finding = Finding(flagged=score > 1, score=score, threshold=1, proof=proof)
        decisions.append(policy.decide_standing(index * gap, standing, state, finding))
        standing, state = decisions[-1].standing, decisions[-1].state
    return decisions


def format_standings(*args, **options):
    """Returns the first letter of the standing after each update."""
    return "".join(decision.standing[0] for decision in decide_sequence(*args, **options))


def test_no_single_update_bans():
    assert format_standings([100, 0, 0, 0]) == "ssst"


def test_strong_attacks_are_banned_sooner_than_subtle_ones():
    assert [format_standings([score] * 9).index("b") + 1 for score in (1.8, 1.6, 1.4)] == [2, 3, 6]


@given(st.lists(st.floats(0, 1.27), max_size=200))
def test_scoring_near_the_threshold_never_bans(scores):
    assert "b" not in format_standings(scores)


def test_flags_that_prove_nothing_never_ban():
    assert format_standings([50] * 30, proof=0) == "s" * 30


def test_attacking_every_third_round_stays_out_of_the_model_and_is_banned():
    assert format_standings([3, 0, 0] * 4) == "ssssssbbbbbb"


def test_missing_rounds_expires_no_evidence():
    assert format_standings([3, 3], gap=100) == "sb"


def test_a_repeat_offender_needs_twice_as_many_clean_updates():
    assert format_standings([3, 3, *[0] * 4, 3, 3, *[0] * 8]) == "sbbbbt" + "sbbbbbbbbt"


def test_a_banned_client_that_only_just_passes_stays_banned():
    assert format_standings([3, 3, *[0.9] * 10]) == "s" + "b" * 11


def test_a_newcomer_earns_trust():
    decisions = decide_sequence([0, 0, 0], EvidencePolicy.newcomer_standing)
    assert [decision.recovery_condition for decision in decisions] == [
        "2 more clean updates",
        "1 more clean update",
        "",
    ]
    assert decisions[-1].standing is Standing.TRUSTED


def test_a_ban_retracts_the_raised_scores_that_led_up_to_it():
    decisions = decide_sequence([0.7, 0.1, 0.7, 0.9, 3, 0.2, 3, 3])
    assert [decision.retract_from for decision in decisions] == [*[None] * 7, 3]


def test_a_ban_for_a_transient_attack_retracts_nothing():
    finding = Finding(flagged=True, score=3, threshold=1, details={"heals": True})
    decision = EvidencePolicy(None).decide_standing(
        9, Standing.SUSPECT, {"evidence": 1, "onset": 3}, finding
    )
    assert (decision.standing, decision.retract_from) == (Standing.BANNED, None)
