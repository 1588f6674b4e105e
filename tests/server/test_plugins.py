"""Plug-ins and the Python interface, with the examples of docs/extending.md."""

import re
import subprocess
import sys
import tomllib
from contextlib import closing
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
from safetensors.numpy import load_file

import fedwarden_server
from fedwarden_client import join
from fedwarden_common.standing import Standing
from fedwarden_lab.ports import find_free_ports
from fedwarden_server import FedwardenError, PluginError
from fedwarden_server.backup.snapshot import create_backup
from fedwarden_server.policies.base import Policy, PolicyDecision
from fedwarden_server.settings.file import apply_overrides, format_settings, parse_settings
from fedwarden_server.storage.directory import RunDirectory
from support.harness import TIMEOUT_SECONDS, RawClient, create_run_directory, wait_until
from support.scripted_clients import run_in_background

PAGE = (Path(__file__).parents[2] / "docs/extending.md").read_text()
SETTINGS, PYPROJECT = re.findall(r"```toml\n(.*?)```", PAGE, re.DOTALL)
DETECTOR, RULE, OPTIMIZER, CREATE_RUN, SERVE_RUN = re.findall(r"```python\n(.*?)```", PAGE, re.S)
DELTAS = {"a": 0.125, "b": 0.25, "c": 0.375}


def get_tables(path, source):
    """Writes `source` to `path`, and returns the settings that select its class."""
    path.write_text(source)
    name, base = re.search(r"class (\w+)\((\w+)", source).groups()
    if base == "ServerOptimizer":
        return {"server_optimizer": {"name": f"{path}:{name}"}}
    return {"defence": {"detector" if base == "Detector" else "rule": f"{path}:{name}"}}


def test_an_installed_detector_and_a_rule_and_an_optimizer_in_files(new_run, tmp_path):
    package, target = tmp_path / "package", tmp_path / "site-packages"
    package.mkdir()
    (package / "large_norm.py").write_text(DETECTOR)
    (package / "pyproject.toml").write_text(PYPROJECT)
    options = ["--no-index", "--no-build-isolation", "--no-cache-dir", "--target", target]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, package], check=True)
    run = new_run(run={"rounds": 2, "min_clients": 4, "grace_seconds": 100})
    (run.root / "centered_clipping.py").write_text(RULE)
    (run.root / "fedadagrad.py").write_text(OPTIMIZER)
    tables = run.directory.settings.model_dump() | tomllib.loads(SETTINGS)
    run.directory.settings = parse_settings(tables, "test")
    run.directory.settings_file.write_text(format_settings(run.directory.settings))

    clients = run.serve(env={"PYTHONPATH": str(target)}).connect_clients(*DELTAS, "mallory")
    for number in (1, 2):
        for client in clients:
            client.submit_update(number, DELTAS.get(client.name, 50))
    wait_until(lambda: clients[-1].standing is Standing.BANNED)
    run.finish()

    with run.open_journal() as journal:
        finding = journal.findings.select("flagged")[0]
        assert (finding.client, finding.detector) == ("mallory", "large-norm")
        assert finding.threshold == pytest.approx(4 * 0.3125 * 15**0.5)
        assert journal.get_round(2).rule_options == {"radius": 0.5}
    displacement = run.export_model()["bias"] - run.export_model(0)["bias"]
    assert displacement == pytest.approx(0.1 / 1.004 + 0.1 / (2**0.5 + 0.004), abs=1e-5)
    create_backup(run.directory, tmp_path / "backup.zip")
    assert "fedadagrad.py" in ZipFile(tmp_path / "backup.zip").namelist()


def test_a_replay_uses_the_options_that_the_rule_had(make_fixture, tmp_path):
    class RetractingPolicy(Policy):
        def decide_standing(self, number, standing, state, finding):
            standing = Standing.BANNED if finding.flagged else Standing.TRUSTED
            return PolicyDecision(standing, retract_from=1)

    tables = get_tables(tmp_path / "rule.py", RULE)
    tables["defence"] |= {"detector": "median", "retract": True}
    run, deltas = make_fixture(**tables), {"a": 0, "b": 0, "c": 3, "m": -9}
    run.run_round(deltas, [])
    directory = run.engine.directory
    plugins = {"CenteredClipping": {"radius": 1.5}}
    directory.settings = directory.settings.model_copy(update={"plugins": plugins})
    run.restart()
    run.engine.defence.policy = RetractingPolicy(directory.settings)
    run.run_round(deltas, ["m"])
    assert run.get_displacement(2) == 0.1 / 3 + 1.5 / 3


@pytest.mark.parametrize(
    ("source", "old", "new", "message"),
    [
        (DETECTOR, "* median", "/ 0 * median", "detector .* line 13 of .*ZeroDivisionError"),
        (DETECTOR, "return DetectionResult", "return dict", "returned dict, not DetectionResult"),
        (DETECTOR, "update.client:", "'nobody':", "'nobody'.*sent no update"),
        (DETECTOR, "state=state", "state={'x': object()}", "Unable to serialize"),
        (RULE, "np.median", "exit(1) or np.median", "rule .* line 16 of .*SystemExit"),
        (RULE, "cohort.weights @", "np.nan * cohort.weights @", "delta of weight is not finite"),
        (RULE, "cohort.weights @", "", r"has shape \(3, 12\), not \(12,\)"),
        (RULE, "yield block", "if block.name == 'weight': yield block", "no delta for .* bias"),
        (OPTIMIZER, "+= delta**2", "+= np.inf", "state 'sum_of_squares' of weight is not finite"),
        (OPTIMIZER, "return ", "return None, ", "server optimizer .*ValueError"),
        (OPTIMIZER, '"] += ', '_"] = ', "not `state_names`"),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_a_faulty_plugin_is_named_and_loses_nothing(
    make_fixture, tmp_path, source, old, new, message
):
    working = get_tables(tmp_path / "working.py", source)
    expected = make_fixture(**working)
    expected.run_round(DELTAS)
    run = make_fixture(**get_tables(tmp_path / "faulty.py", source.replace(old, new)))
    with pytest.raises(PluginError, match=message):
        run.run_round(DELTAS)

    directory = run.engine.directory
    directory.settings = parse_settings(directory.settings.model_dump() | working, "test")
    run.restart()
    run.engine.close_round(1)
    run.run_jobs()
    assert run.engine.journal.get_round(1).vetted == expected.engine.journal.get_round(1).vetted
    assert set(run.standings.values()) == {Standing.TRUSTED}


@pytest.mark.parametrize(
    ("source", "plugins", "message"),
    [
        (RULE, {"CenteredClipping": {"radios": 1}}, "Did you mean 'radius'"),
        (RULE, {"CenteredClipping": {"radius": -1}}, "radius: Input should be greater than 0"),
        (RULE, {"CenterClipping": {}}, "no plug-in in use. Did you mean 'CenteredClipping'"),
        ("import missing\n" + RULE, {}, "line 1: ModuleNotFoundError"),
        (RULE.replace("(Aggregator)", "(object)"), {}, "subclass of fedwarden_server.Aggregator"),
        (RULE.replace("(PluginOptions)", ""), {}, "subclass of fedwarden_server.PluginOptions"),
        (RULE.replace("aggregate_updates", "run"), {}, "abstract method 'aggregate_updates'"),
        (
            "from fedwarden_server import MeasurementKind\n"
            f"{DETECTOR}    required_measurements = {{MeasurementKind.VALIDATION_OUTPUTS}}",
            {},
            "has no validation data",
        ),
    ],
    ids=lambda _: "",
)
def test_an_unusable_plugin_is_refused_before_a_run_is_written(tmp_path, source, plugins, message):
    tables = get_tables(tmp_path / "plugin.py", source)
    with pytest.raises(FedwardenError, match=message):
        create_run_directory(tmp_path / "run", plugins=plugins, **tables)
    assert not (tmp_path / "run").exists()


def test_overrides_reach_a_plugins_table_and_survive_the_settings_file():
    overrides = {"plugins.my.rule.radius": 2, "plugins.my.rule.layers": ["a"], "plugins.B.x": {}}
    settings = parse_settings(apply_overrides({"run": {"model": "mlp"}}, overrides), "test")
    written = tomllib.loads(format_settings(settings))["plugins"]
    assert written == {"my.rule": {"radius": 2, "layers": ["a"]}, "B": {"x": {}}}


def test_every_public_name_can_be_imported():
    scope = {}
    exec("from fedwarden_server import *", scope)
    assert scope.keys() >= {*fedwarden_server.__all__, "Detector", "Aggregator", "ServerOptimizer"}


def test_a_coordinator_runs_in_a_thread_of_a_python_program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    network = f'"network": {{"hosts": ["127.0.0.1"], "port": {find_free_ports()}}}'
    scope = {}
    exec(CREATE_RUN.replace("settings={", f"settings={{{network}, "), scope)
    serving = run_in_background(exec, SERVE_RUN, scope)
    for name, token in scope["tokens"].items():
        join(token, tmp_path / name, timeout=TIMEOUT_SECONDS)
    clients = [RawClient(tmp_path / name) for name in scope["tokens"]]
    for number in (1, 2):
        for client in clients:
            client.submit_update(number, 0.001)
    for client in clients:
        client.close_when_finished()
    serving.result(TIMEOUT_SECONDS)

    assert scope["status"]["finished"]
    with closing(RunDirectory(scope["run"].directory).open_journal()) as journal:
        assert journal.get_round(2).server_optimizer == "fedyogi"
    assert all(np.isfinite(values).all() for values in load_file("model.safetensors").values())
