"""`fedwarden train`, as an edge machine runs it."""

import json
import multiprocessing
import shutil
import subprocess
import sys
from configparser import ConfigParser
from pathlib import Path

import numpy as np
import pytest

from fedwarden_client import join
from fedwarden_common.data.contract import DataContract
from fedwarden_common.models.catalogue import build_model
from fedwarden_common.tokens import decode_token
from fedwarden_lab.ports import find_free_ports
from support.harness import FEDWARDEN_COMMAND, TIMEOUT_SECONDS, run_cli, wait_until

UNITS = sorted((Path(__file__).parents[2] / "deploy" / "systemd").glob("*.service"))
MAIN = "from fedwarden_common.cli import main; main()"
# Each command is a process of its own, forked from one that has already imported torch.
FORK_CONTEXT = multiprocessing.get_context("forkserver")
FORK_CONTEXT.set_forkserver_preload(["torch", "numpy", "pydantic", "typer"])


def test_ten_authenticated_clients_take_thirteen_commands(tmp_path):
    data, run, commands = tmp_path / "data.npz", tmp_path / "run", []
    np.savez(data, x=np.random.default_rng(0).random((8, 4)), y=np.arange(8) % 2)

    def start_command(*arguments):
        code = f"import sys; sys.argv[1:] = {[*map(str, arguments)]}; {MAIN}"
        commands.append(FORK_CONTEXT.Process(target=exec, args=(code, {})))
        commands[-1].start()
        return commands[-1]

    names = [f"c{number}" for number in range(10)]
    try:
        options = ["--rounds=2", "--min-clients=10", f"--port={find_free_ports()}"]
        start_command(
            "init", "-d", run, "--model=mlp", "--classes=0,1", "--input-shape=4", *options
        ).join()
        tokens = run_cli("invite", "-d", run, *names).stdout.split()
        start_command("serve", "-d", run)
        for name, token in zip(names, tokens, strict=True):
            start_command("train", "-d", tmp_path / name, "--join", token, "--data", data)
        for command in commands:
            command.join(TIMEOUT_SECONDS)
        assert [command.exitcode for command in commands] == [0] * 12  # `invite` is the 13th
    finally:
        for command in commands:
            command.kill()
    events = json.loads(run_cli("events", "--json", "-d", run).stdout)
    selected_counts = [
        event["fields"]["asked"] for event in events if event["name"] == "round.done"
    ]
    assert selected_counts == [10, 10]


def test_train_resumes_with_a_used_token_and_respects_the_thread_limit(new_run, tmp_path):
    contract = DataContract(classes=("0", "1"), input_shape=(4,))
    run = new_run(
        model=build_model("mlp", contract), contract=contract, run={"model": "mlp", "rounds": 2}
    ).serve()
    data, token_file, root, log = (tmp_path / name for name in ("d.npz", "token", "a", "a.log"))
    np.savez(data, x=np.zeros((8, 4)), y=np.arange(8) % 2)
    token_file.write_text(run.invite("a") + "\r\n", encoding="utf-8-sig")
    command = [*FEDWARDEN_COMMAND, "train", "--token-file", token_file, "--data", data, "-d", root]
    command += ["--threads=1", "--log=json"]
    (other,) = run.connect_clients("b")

    first = run.spawn(command, log, {"OMP_NUM_THREADS": "2", "MKL_NUM_THREADS": "2"})
    wait_until(lambda: "round.sent" in log.read_text() or first.poll() is not None)
    assert '"threads": 1' in log.read_text()
    assert {path.stat().st_mode & 0o777 for path in root.glob("*.pem")} == {0o600}
    first.terminate()
    assert first.wait(TIMEOUT_SECONDS) == 0

    join(run.invite("a"), root)  # which leaves the token in the file unknown to the coordinator
    second = run.spawn(command, log)
    wait_until(lambda: len(run.read_log("client.connected")) == 3 or second.poll() is not None)
    other.submit_update(1)
    other.submit_update(2)
    assert second.wait(TIMEOUT_SECONDS) == 0, log.read_text()
    assert log.read_text().count("round.sent") == 2
    assert "token.ignored" in log.read_text()

    rejected = run_cli(
        *command[len(FEDWARDEN_COMMAND) :], "-d", tmp_path / "elsewhere", check=False
    )
    assert "unknown, or was replaced" in rejected.stderr


def test_token_decodes_despite_quotes_and_line_breaks(new_run):
    token = new_run().invite("a")
    assert decode_token(f' "{token[:70]}\r\n  {token[70:]}"\n') == decode_token(token)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
@pytest.mark.parametrize("unit", UNITS, ids=lambda unit: unit.name)
def test_systemd_accepts_the_unit(unit, tmp_path):
    copy = tmp_path / unit.name
    copy.write_text(unit.read_text().replace("/opt/fedwarden/bin/fedwarden", sys.executable))
    result = subprocess.run(["systemd-analyze", "verify", copy], capture_output=True, text=True)
    assert (result.returncode, unit.name in result.stderr) == (0, False), result.stderr


def test_an_oom_kill_of_the_worker_does_not_stop_the_coordinator_unit():
    unit = ConfigParser(strict=False, interpolation=None)
    unit.read(UNITS[0].with_name("fedwarden-coordinator.service"))
    assert unit["Service"]["OOMPolicy"] == "continue"
