from itertools import product

import pytest

from fedwarden_server.engine.phases import (
    IllegalTransitionError,
    RoundTrigger,
    apply_transition,
    can_transition,
    create_round,
)
from fedwarden_server.storage.rows import RoundPhase

# Written out, so that a change to the product's table fails here.
EXPECTED_PHASES = {
    "OPEN": {"CLOSE": "CLOSED", "ROLL_BACK": "DONE"},
    "CLOSED": {"DECIDE": "DECIDED", "ROLL_BACK": "DONE"},
    "DECIDED": {"VERIFY": "VERIFIED", "ROLL_BACK": "DONE"},
    "VERIFIED": {"EVALUATE": "DONE", "ROLL_BACK": "DONE"},
    "DONE": {},
}


@pytest.mark.parametrize(("phase", "trigger"), list(product(RoundPhase, RoundTrigger)))
def test_only_legal_transitions_are_applied(phase, trigger):
    round_ = create_round(1, "digest", opened_at=0).replace(phase=phase)
    expected = EXPECTED_PHASES[phase.name].get(trigger.name)
    assert can_transition(round_, trigger) == bool(expected)
    if expected:
        assert apply_transition(round_, trigger).phase.name == expected
    else:
        with pytest.raises(IllegalTransitionError, match=f"round 1 in phase {phase.name}"):
            apply_transition(round_, trigger)
