"""Analyses one round locally, then on the manual's Ray cluster, whose processes are killed.

It must run in its own network and PID namespaces.
"""

import logging.handlers
import os
import re
import shlex
import subprocess
import sys
import threading
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

import psutil
import torch

from fedwarden_common.data.contract import DataContract
from fedwarden_common.user_code import call_function
from fedwarden_common.weights import save_weights
from fedwarden_server.analysis import ray_inference
from fedwarden_server.analysis.job_runner import JobRunner
from fedwarden_server.engine.round_engine import RoundEngine
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.rows import ClientRow
from support.harness import create_run_directory, wait_until

ADDRESS = "127.0.0.1:6379"
work_directory = Path(sys.argv[1])
(work_directory / "model.py").write_text(f"""
import os, pathlib, sys, time, torch

class Model(torch.nn.Linear):
    def forward(self, x):
        trigger = pathlib.Path({str(work_directory / "trigger")!r})
        if ray := sys.modules.get("ray"):
            with trigger.with_name("tasks").open("a") as file:
                print(os.getpid(), len(ray.get_gpu_ids()), file=file)
        if ray and trigger.exists():  # the first task records its raylet and hangs
            trigger.write_text(str(os.getppid()))
            trigger.rename(trigger.with_name("triggered"))
            time.sleep(600)
        return super().forward(x)

def build():
    model = Model(3, 3)
    model.weight.data = 3 * torch.eye(3)
    model.bias.requires_grad_(False)
    return model
""")
torch.manual_seed(0)
model, labels = call_function(f"{work_directory}/model.py:build"), torch.arange(300) % 3
directory = create_run_directory(
    work_directory / "run",
    model,
    DataContract(classes=("x", "y", "z")),
    (torch.eye(3)[labels] + 0.2 * torch.randn(300, 3), labels),
    run={"model": f"{work_directory}/model.py:build"},
    defence={"detector": "warden", "watch": ["aadd2"]},
)
engine, names = RoundEngine(directory), list("abcdem")
local_runner, fits = JobRunner(directory), []


def record_fit(fit_job):
    fits.append((fit_job, local_runner.fit_step(fit_job)))
    return fits[-1][1]


engine.fit_step = record_fit
engine.journal.clients.put(*(ClientRow(name=name) for name in names))
engine.open_round(names)
for name in names:
    model.weight.data = 3 * torch.eye(3)[[1, 0, 2] if name == "m" else [0, 1, 2]]
    model.weight.data += 0.05 * torch.randn(3, 3)
    save_weights(model, directory.manifest.layout.exchanged_tensors, work_directory / "update")
    engine.submit_update(name, 1, work_directory / "update", 10)
engine.close_round(1)
job = engine.advance_to_job()
expected = local_runner.run(job).detections
assert expected["aadd2"].findings["m"].flagged
assert expected["warden"].findings["m"].flagged
((fit_job, expected_fit),) = fits
assert len(expected_fit.weights) == len(names)

logs = logging.handlers.BufferingHandler(100)
logging.getLogger("fedwarden").addHandler(logs)
logging.getLogger("fedwarden").setLevel(logging.INFO)
ray_inference.RECONNECT_DELAY_SECONDS = 0


def create_runner(**changes):
    cluster_directory = RunDirectory(directory.root)
    analysis = directory.settings.analysis.model_copy(update={"cluster": ADDRESS, **changes})
    cluster_directory.settings = directory.settings.model_copy(update={"analysis": analysis})
    return JobRunner(cluster_directory)


def run_job(runner):
    """Check the results of the fit and the analysis, and return the events that they logged."""
    logs.flush()
    assert runner.fit_step(fit_job) == expected_fit
    assert runner.run(job).detections == expected
    return [record.event for record in logs.buffer]


def run_ray_command(command, *options):
    program, *arguments = shlex.split(command.replace("10.0.0.5:6379", ADDRESS), comments=True)
    if arguments[0] == "start":
        arguments += ["--node-ip-address=127.0.0.1", "--object-store-memory=80000000", *options]
    subprocess.run([Path(sys.executable).with_name(program), *arguments], check=True)


def kill_busy_node():
    wait_until((work_directory / "triggered").exists)
    raylet = psutil.Process(int((work_directory / "triggered").read_text()))
    for process in (raylet, *raylet.children()):
        process.kill()


# Without a head or a GPU, the coordinator works by itself.
assert run_job(create_runner(timeout_seconds=0.1, device="cuda")) == ["analysis.local"]
for driver in psutil.Process().children():
    driver.kill()

manual = (Path(__file__).parents[3] / "docs/scaling.md").read_text()
token_command, head_command, node_command = re.findall(r"^ray .*", manual, re.MULTILINE)
run_ray_command(token_command)
run_ray_command(head_command)
runner = create_runner(timeout_seconds=400)
for _ in range(2):
    run_ray_command(node_command, "--num-cpus=1", "--num-gpus=1")

# A call into Ray that blocks, as after a network partition, times out. A new driver connects.
driver = wait_until(runner._evaluator._runner._find_connected_driver)
driver._socket.settimeout(0.1)
psutil.Process(driver._process.pid).suspend()
assert run_job(runner) == ["analysis.local"]
assert "no result in 0.1 s" in logs.buffer[0].getMessage()
wait_until(lambda: time.sleep(0.5) or "analysis.cluster" in run_job(runner), "the reconnection")

(work_directory / "tasks").write_text("")
assert run_job(runner) == []
tasks = [line.split() for line in (work_directory / "tasks").read_text().splitlines()]
assert {gpu_count for _, gpu_count in tasks} == {"1"}
assert len({process_id for process_id, _ in tasks}) <= 2, "each node reuses its process"

(work_directory / "trigger").touch()
killer = threading.Thread(target=kill_busy_node)
killer.start()
assert run_job(runner) == []
killer.join()

(head,) = [process for process in psutil.process_iter() if process.name() == "gcs_server"]
head.kill()
assert run_job(runner) == ["analysis.local"]
assert run_job(runner) == []
print("passed", flush=True)
os._exit(0)  # exiting the PID namespace kills the cluster
