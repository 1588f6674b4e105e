"""The generator of docker-compose.yml and its `setup` service. test_compose.py runs both."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]


def run_generator(output, *arguments):
    script = REPOSITORY / "deploy" / "make_compose.py"
    command = [sys.executable, "-S", script, "--output", output, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_committed_file_is_what_the_generator_writes(tmp_path):
    assert run_generator(tmp_path / "out.yml").returncode == 0
    assert (tmp_path / "out.yml").read_text() == (REPOSITORY / "docker-compose.yml").read_text()


def test_each_client_gets_a_service_and_volumes_of_its_own(tmp_path):
    run_generator(tmp_path / "out.yml", "--clients=120", "--poisoners=3", "--host=fl.example.org")
    text = (tmp_path / "out.yml").read_text()
    for name in (f"c{number:02}" for number in range(1, 121)):
        assert text.count(f"\n  {name}:\n") == 2  # the service and the volume
        assert text.count(f'"{name}:/state"') == text.count(f'"{name}-inbox:/inbox:ro"') == 1
    assert text.count("- --poisoner=") == 3
    assert '["coordinator", "fl.example.org"]' in text
    assert "7400-7401:7400-7401" in text


@pytest.mark.parametrize("option", ["--clients=0", "--poisoners=3", "--host=a\nb: c"])
def test_invalid_option_writes_no_file(tmp_path, option):
    result = run_generator(tmp_path / "out.yml", option)
    assert f"error: {option.partition('=')[0]}" in result.stderr
    assert not (tmp_path / "out.yml").exists()


def test_setup_replaces_an_expired_token_but_never_a_revoked_clients(new_run, tmp_path):
    issue_tokens = runpy.run_path(str(REPOSITORY / "deploy" / "provision.py"))["issue_tokens"]
    run, names = new_run(), ["current", "expired", "revoked"]
    for name in names:
        (tmp_path / name).mkdir()

    def run_setup():
        issue_tokens(run.directory, tmp_path, names)
        return [(tmp_path / name / "token").read_text() for name in names]

    before = run_setup()
    run.invite("expired", seconds=-1)
    run.apply_action("revoke", "revoked")
    after = run_setup()
    assert [old == new for old, new in zip(before, after, strict=True)] == [True, False, True]
