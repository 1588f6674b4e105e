"""Every `fedwarden ...` command that a message or the manual suggests works as printed."""

import ast
import os
import re
import shlex
import shutil
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from fedwarden_common import cli
from fedwarden_common.errors import FedwardenError
from fedwarden_common.formatting import COORDINATOR_CONFIG_FILE, add_directory_option
from fedwarden_server.backup.snapshot import create_backup
from fedwarden_server.cli.backend import open_backend
from fedwarden_server.storage.directory import RunDirectory
from support.harness import create_run_directory, run_cli

ROOT = Path(__file__).parents[1]
FIXTURE = ROOT / "tests/fixtures/format-1-mid-round/coordinator"
# What a reader, or an f-string, puts in place of each placeholder.
PLACEHOLDERS = {
    r"\{flag\}\{[^}]*\}|--operator NAME": "--operator admin",
    r"\{[^}]*(number|round)[^}]*\}|\bROUND\b": "3",
    r"\{[^}]*root[^}]*\}|\b(RUN_|NEW_)?DIR\b": "directory",
    r"\{[^}]*\}|\bNAME\b(\.\.\.)?": "c",
    r"\bFILE\b(?!\.)": "run.backup",
    r"\bMODEL\b": "mlp",
    r"(?<=--seed )S\b": "1",
}
# These need a network, or take minutes. Other tests run them.
PARSED_ONLY = ("serve", "join", "train", "doctor", "init", *cli.COMMANDS["Lab"])


def find_messages(path):
    """Yields a module's strings, without docstrings and with each f-string field in braces."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    skipped = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if node in skipped:
            continue
        if isinstance(node, ast.JoinedStr):
            skipped.update(node.values)
            yield "".join(
                part.value if isinstance(part, ast.Constant) else f"{{{ast.unparse(part.value)}}}"
                for part in node.values
            )
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def find_commands():
    """Maps each file to the commands that it suggests."""
    texts = {}
    for package in ("common", "server", "client", "lab"):
        texts |= {p: "\n".join(find_messages(p)) for p in (ROOT / package).rglob("*.py")}
    for pattern in ("server/**/page/*.js", "deploy/monitoring/**/*.yml", "*.md", "docs/*.md"):
        texts |= {path: path.read_text() for path in ROOT.glob(pattern)}
    del texts[ROOT / "common/fedwarden_common/formatting.py"]  # its pattern is no message
    commands = {}
    for path, text in sorted(texts.items()):
        # A message whose subcommand is an f-string field quotes a command, and suggests none.
        found = re.findall(r"`fedwarden ([^`{][^`]*)`", text)
        if path.suffix == ".md":
            # In the manual's prose, one word names a command and is no command line.
            found = [command for command in found if " " in command]
            for block in re.findall(r"```sh\n(.*?)```", text, re.DOTALL):
                found += re.findall(
                    r"(?m)(?:^| )fedwarden (?!fedwarden)(.*)", block.replace("\\\n", "")
                )
        if found:
            commands[path.relative_to(ROOT).as_posix()] = found
    return commands


COMMANDS_BY_FILE = find_commands()


@cache
def build_app(name):
    return cli._build_app(name)


def fill_placeholders(command):
    for pattern, value in PLACEHOLDERS.items():
        command = re.sub(pattern, value, command)
    return command


def parse_arguments(arguments):
    """Raises the usage error that the command line would give, and runs nothing."""
    command, context = typer.main.get_command(build_app(arguments[0])), None
    while hasattr(command, "commands"):
        context = command.make_context("fedwarden", list(arguments), context)
        command, arguments = command.commands[arguments[0]], arguments[1:]
    with suppress(typer.Exit):  # as --help does
        command.make_context(command.name, list(arguments), context)


def test_the_search_finds_commands_of_each_kind():
    assert "export" in COMMANDS_BY_FILE["server/fedwarden_server/quality/final_model.py"]
    assert "release {name}" in COMMANDS_BY_FILE["server/fedwarden_server/queries/standings.py"]
    assert "serve -d run" in COMMANDS_BY_FILE["README.md"]
    with pytest.raises(Exception, match=r"(?i)missing"):
        parse_arguments(["ban"])


@pytest.mark.parametrize("file", COMMANDS_BY_FILE)
def test_a_suggested_command_parses_and_runs(file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index, command in enumerate(COMMANDS_BY_FILE[file]):
        root = tmp_path / f"my $run {index}"
        printed = add_directory_option(f"`fedwarden {fill_placeholders(command)}`", root).strip("`")
        arguments = shlex.split(printed, comments=True)[1:]
        Path("run.backup").touch()
        Path("model.safetensors").touch()  # `predict` checks that it exists
        if arguments[0] in PARSED_ONLY or str(root) not in arguments:
            parse_arguments(arguments)
            continue
        shutil.copytree(FIXTURE, root)
        if arguments[0] == "restore":
            create_backup(RunDirectory(root), Path("run.backup"))
        result = CliRunner().invoke(build_app(arguments[0]), arguments, catch_exceptions=False)
        assert result.exit_code == 0, f"{printed}: {result.output}"


def test_an_error_names_the_directory_in_its_advice(tmp_path):
    root = shutil.copytree(FIXTURE, tmp_path / "my $run")
    run_cli("backup", "FILE", "-d", root, cwd=tmp_path)
    (root / "state/manifest.json").write_text("{")
    advice = run_cli("export", "-d", root.name, cwd=tmp_path, check=False).stderr.split("`")[1]
    assert advice == "fedwarden restore -d 'my $run' FILE"
    run_cli(*shlex.split(advice)[1:], cwd=tmp_path)

    (tmp_path / "model.safetensors").write_text("initial weights")
    assert "as model-2.safetensors" in run_cli("export", "-d", root, cwd=tmp_path).stdout
    assert (tmp_path / "model.safetensors").read_text() == "initial weights"


def test_a_command_for_another_directory_does_not_get_this_one(tmp_path, monkeypatch):
    monkeypatch.setitem(os.environ, "FEDWARDEN_DIR", "elsewhere")
    for message in ("`fedwarden invite a -d RUN_DIR`", "`fedwarden simulate`"):
        assert add_directory_option(message, tmp_path) == message
    (tmp_path / COORDINATOR_CONFIG_FILE).touch()
    assert add_directory_option("`fedwarden serve`, `fedwarden doctor`", tmp_path) == (
        f"`fedwarden serve -d RUN_DIR`, `fedwarden doctor -d {tmp_path}`"
    )


@pytest.mark.parametrize(
    "option",
    [
        *(f"--host={host}" for host in ("0.0.0.0", "[::]", "0", "0:0::0", "::ffff:0.0.0.0")),
        '--set=network.hosts=["localhost", "0.0.0.0"]',
    ],
)
def test_init_rejects_a_wildcard_address(option, tmp_path):
    arguments = ["init", "--model", "mlp", option, "-d", str(tmp_path / "run")]
    with pytest.raises(FedwardenError, match=r"clients cannot connect to it.*network\.listen"):
        CliRunner().invoke(build_app("init"), arguments, catch_exceptions=False)
    assert not (tmp_path / "run").exists()


def test_a_stored_run_with_a_wildcard_address_opens_but_makes_no_token(tmp_path):
    backend = open_backend(create_run_directory(tmp_path, network={"hosts": ["0.0.0.0"]}).root)
    backend.export_model(None, tmp_path / "model.safetensors")
    with pytest.raises(FedwardenError, match=r"network\.hosts in fedwarden\.toml: 0\.0\.0\.0"):
        backend.create_invitations(["a"], "client", 60)
