"""The manual's links, examples and commands, run as they are written."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from fedwarden_common.cli import COMMANDS
from fedwarden_lab.ports import find_free_ports
from fedwarden_server.settings.file import format_settings
from fedwarden_server.settings.schema import Settings
from support.harness import FEDWARDEN_COMMAND, TIMEOUT_SECONDS, invoke_cli, run_cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))]


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def read_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_and_commands_exist(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in read_anchors(target), f"{path}#{anchor}"
    command_names = re.findall(r"(?:^|`)fedwarden ([a-z]+)", page.read_text(), re.MULTILINE)
    assert set(command_names) <= {name for group in COMMANDS.values() for name in group}


def test_the_settings_page_shows_the_file_that_init_writes():
    defaults = Settings(run={"model": "small-cnn", "seed": 0})
    assert read_code_blocks("docs/settings.md", "toml") == [format_settings(defaults)]


def test_readme_commands_train_a_model(new_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = read_code_blocks("README.md", "sh")[1].replace("coordinator.example", "localhost")
    lines = [shlex.split(line, comments=True) for line in text.splitlines()]
    init, invite, serve, train, status, export = (arguments[1:] for arguments in lines if arguments)
    spawn = new_run().spawn

    run_cli(*init, "--port", find_free_ports(), "--rounds", 1, "--min-clients", 1)
    assert "initial model" in run_cli(*export).stderr
    token = run_cli(*invite).stdout.split()[0]
    coordinator = spawn([*FEDWARDEN_COMMAND, *serve], tmp_path / "log")
    assert "run is complete" in run_cli(*(token if w == "TOKEN" else w for w in train)).stderr
    assert coordinator.wait(TIMEOUT_SECONDS) == 0
    assert "north" in run_cli(*status).stdout
    assert "round 1" in run_cli(*export).stdout
    np.testing.assert_equal(
        load_file("edge/final-model.safetensors"), load_file("model.safetensors")
    )

    scope = {}
    exec(read_code_blocks("docs/models-and-data.md", "python")[-1], scope)
    assert scope["names"] == list("0123456789")
    assert scope["accuracy"] > 0.85


def test_the_example_model_starts_a_run(tmp_path):
    (tmp_path / "model.py").write_text(read_code_blocks("docs/models-and-data.md", "python")[0])
    model = f"{tmp_path}/model.py:build"
    output = invoke_cli("init", "-d", tmp_path, "--model", model, "--validation", "mnist-sample")
    assert "50,890 trained parameters" in output


def test_the_architecture_page_matches_the_server():
    page, server = (ROOT / "docs/architecture.md").read_text(), ROOT / "server/fedwarden_server"
    for path in re.findall(r"`(\w+/\w+\.py)`", page):
        assert (server / path).exists(), path
    units = [*server.glob("[a-z]*.py"), *(file.parent for file in server.glob("*/__init__.py"))]
    assert [unit.stem for unit in units if f"`{unit.stem}`" not in page] == []
