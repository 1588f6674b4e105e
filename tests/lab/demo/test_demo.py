import json
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest

from fedwarden_common.errors import FedwardenError
from fedwarden_lab.demo.client import check_network_support
from fedwarden_lab.simulation.results import SimulationResult
from fedwarden_lab.simulation.simulator import simulate
from support.harness import FEDWARDEN_COMMAND, TIMEOUT_SECONDS, wait_until

# Runs in a subprocess, because `LiveRun` forks and other tests leave gRPC threads running.
LIVE_RUN_SCRIPT = """
import sys
from pathlib import Path
from fedwarden_lab.demo.live import LiveRun
from fedwarden_lab.demo.processes import ProcessGroup
from fedwarden_lab.simulation.scenario import Scenario

with ProcessGroup() as process_group:
    run = LiveRun(Scenario.model_validate_json(sys.argv[1]), Path(sys.argv[2]), process_group)
    print(run.wait_for_result(lambda event: None).model_dump_json())
"""
NO_EXTRAS_SCRIPT = """
import sys
sys.modules.update(matplotlib=None, torchvision=None)
from fedwarden_common.cli import main
main()
"""


def run_script(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, timeout=2 * TIMEOUT_SECONDS)
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_demo_bans_both_attackers_and_unbans_the_one_that_stops(tmp_path):
    result = json.loads(run_script(NO_EXTRAS_SCRIPT, "demo", "--json", "-d", tmp_path))
    temporary_attacker = min(result["poisoned"], key=lambda name: len(result["poisoned"][name]))
    assert sorted(ban["client"] for ban in result["bans"]) == result["attackers"]
    assert len(result["attackers"]) == 2
    assert [unban["client"] for unban in result["unbans"]] == [temporary_attacker]
    assert result["accuracy"] > 0.93
    assert sum(result["flags"].values()) == 8 * 16
    logs = {log.stem: log.read_text() for log in Path(result["logs"]).glob("c0*.log")}
    assert sorted(name for name, text in logs.items() if "banned" in text) == result["attackers"]


def test_a_simulated_and_a_networked_run_reach_the_same_decisions(tabular_scenario, tmp_path):
    scenario = tabular_scenario.replace(
        attack="sign-flip:8",
        attackers=1,
        stop=2,
        rounds=9,
        sample=0.8,
        detector="median",
        watch=("aadd2",),
        settings={"median.interval": 2},
    )
    live = SimulationResult.model_validate_json(
        run_script(LIVE_RUN_SCRIPT, scenario.model_dump_json(), tmp_path)
    )
    simulated = simulate(scenario)
    assert simulated.bans and simulated.unbans
    assert live.model_dump(exclude={"seconds"}) == simulated.model_dump(exclude={"seconds"})


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_demo(tmp_path, stop):
    def is_alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    demo = psutil.Popen(
        [*FEDWARDEN_COMMAND, "demo", "-d", tmp_path],
        stderr=subprocess.PIPE,
        text=True,
        # A shell's background job ignores SIGINT, and the demo would inherit that.
        preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL),
    )
    try:
        # The watchdog, the coordinator, its analysis worker and eight clients.
        wait_until(lambda: len(demo.children(recursive=True)) >= 11)
        children = demo.children(recursive=True)
    finally:
        demo.send_signal(stop)
    assert "Traceback" not in demo.communicate(timeout=TIMEOUT_SECONDS)[1]
    assert demo.returncode != 0, "the demo ran to completion"
    wait_until(lambda: not any(map(is_alive, children)), "every process to end")


def test_omniscient_attack_is_rejected_in_a_networked_run(tabular_scenario):
    with pytest.raises(FedwardenError, match="fedwarden simulate"):
        check_network_support(tabular_scenario.replace(attack="alie", attackers=1))
