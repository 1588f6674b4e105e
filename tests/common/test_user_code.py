import pytest

from fedwarden_common.user_code import parse_function_spec


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("model.py:build", ("model.py", "build")),
        ("model.py", ("model.py", "")),
        ("C:/models/model.py:build", ("C:/models/model.py", "build")),
        ("C:/models/model.py", ("C:/models/model.py", "")),
    ],
)
def test_a_function_spec_round_trips(spec, expected):
    assert parse_function_spec(spec) == expected
    assert str(parse_function_spec(spec)) == spec


@pytest.mark.parametrize("spec", ["small-cnn", "data.csv", "C:/data", "model.pyc:build", ""])
def test_other_arguments_are_not_function_specs(spec):
    assert parse_function_spec(spec) is None
