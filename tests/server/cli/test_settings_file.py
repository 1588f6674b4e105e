"""Writing `fedwarden.toml`, and `--set TABLE.KEY=VALUE`."""

import tomllib

import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from fedwarden_common.errors import ConfigurationError
from fedwarden_server.settings.file import apply_overrides, format_settings, parse_assignments
from fedwarden_server.settings.schema import Settings


@hypothesis_settings(max_examples=30)
@given(st.text(), st.dictionaries(st.text(), st.integers(1, 10**9), max_size=3))
def test_written_settings_read_back_unchanged(model, sample_counts):
    settings = Settings(run={"model": model}, defence={"sample_counts": sample_counts})
    assert Settings.model_validate(tomllib.loads(format_settings(settings))) == settings


def test_a_value_is_toml_or_else_a_string():
    assignments = ["run.rounds=3", "run.model=a=b", "defence.sample_counts={north = 5}"]
    assert apply_overrides({"run": {"rounds": 1, "seed": 7}}, parse_assignments(assignments)) == {
        "run": {"rounds": 3, "seed": 7, "model": "a=b"},
        "defence": {"sample_counts": {"north": 5}},
    }


@pytest.mark.parametrize("assignment", ["run.rounds", "rounds=3"])
def test_an_assignment_needs_a_table_and_a_value(assignment):
    with pytest.raises(ConfigurationError, match="rounds"):
        apply_overrides({}, parse_assignments([assignment]))
