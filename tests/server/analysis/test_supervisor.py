"""A failed worker is restarted, and a failure is attributed only to an update that causes it."""

import asyncio
import logging
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from safetensors.numpy import load_file, save_file

from fedwarden_common.errors import FedwardenError
from fedwarden_server.analysis.jobs import AnalysisJob, EvaluationJob, EvaluationResult
from fedwarden_server.analysis.supervisor import WorkerSupervisor
from fedwarden_server.engine.round_engine import RoundEngine
from fedwarden_server.storage.rows import ClientRow
from support.fault_injection import start_coordinator
from support.harness import TIMEOUT_SECONDS, create_run_directory, wait_until
from support.scripted_clients import apply_training_step, build_linear_model

NAMES = "abcd"


@pytest.fixture
def run_supervised(tmp_path, monkeypatch):
    """Return a function that runs `check(engine, supervisor)` with workers that have `fault`."""
    start = asyncio.create_subprocess_exec

    def run_supervised(fault, check):
        def start_faulty(python, *arguments, **options):
            script = Path(__file__).with_name("faulty_worker.py")
            return start(python, "-P", script, fault, arguments[-1], **options)

        async def main():
            supervisor = WorkerSupervisor(directory)
            try:
                return await check(engine, supervisor)
            finally:
                await supervisor.stop()

        monkeypatch.setattr(asyncio, "create_subprocess_exec", start_faulty)
        directory = create_run_directory(
            tmp_path, build_linear_model(), defence={"detector": "warden"}
        )
        engine = RoundEngine(directory, durable=False)
        engine.journal.clients.put(*(ClientRow(name=name) for name in NAMES))
        return asyncio.run(main())

    return run_supervised


async def run_round(engine, supervisor, faulty_clients=""):
    """Run one round with faulty updates from `faulty_clients`; return the flags' reason codes."""
    directory, round_ = engine.directory, engine.open_round(NAMES)
    for seed, name in enumerate(NAMES):
        weights = apply_training_step(
            load_file(directory.get_model_path(round_.base)), 10 * round_.number + seed
        )
        if name in faulty_clients:
            weights["bias"][0] = 777
        save_file(weights, directory.incoming / name)
        engine.submit_update(name, round_.number, directory.incoming / name, 10)
    engine.close_round(round_.number)
    while job := engine.advance_to_job():
        engine.finish_job(await supervisor.run(job))
    flags = engine.journal.findings.select("round = ? AND flagged", round_.number)
    return {finding.client: finding.ground for finding in flags}


@pytest.mark.parametrize("fault", ["dies", "dies in shared work"])
def test_update_that_repeatedly_crashes_the_worker_is_flagged(run_supervised, fault):
    async def check(engine, supervisor):
        assert await run_round(engine, supervisor, "c") == {"c": "unanalysable"}
        approved = engine.journal.participations.select("cleared")
        assert [row.client for row in approved] == ["a", "b", "d"]

    run_supervised(fault, check)


def test_hanging_update_gets_the_full_timeout_only_once(run_supervised, caplog):
    async def check(engine, supervisor):
        directory, default_settings = engine.directory, engine.settings
        short_timeout = default_settings.analysis.model_copy(update={"timeout_seconds": 6})
        directory.settings = default_settings.model_copy(update={"analysis": short_timeout})
        assert await run_round(engine, supervisor, "c") == {"c": "unanalysable"}
        directory.settings = default_settings  # its timeout exceeds the test's
        assert await run_round(engine, supervisor, "c") == {"c": "unanalysable"}
        assert engine.journal.get_clients_by_name()["c"].standing == "banned"

    with caplog.at_level(logging.WARNING, "fedwarden"):
        run_supervised("hangs", check)
    assert sum("hung in round 2, at the update of c" in line for line in caplog.messages) == 1


def test_worker_log_entries_reach_the_coordinator_log(run_supervised, caplog):
    with caplog.at_level(logging.INFO, "fedwarden"):
        run_supervised("none", lambda engine, supervisor: run_round(engine, supervisor, "c"))
    entries = [(record.levelname, record.event, record.message) for record in caplog.records]
    assert ("INFO", "analysis.test", "about to fail at c") in entries


def test_out_of_memory_failure_is_not_attributed_to_a_client(run_supervised):
    async def check(engine, supervisor):
        with pytest.raises(FedwardenError, match=r"no update is the cause.*more memory"):
            await run_round(engine, supervisor)
        assert not engine.journal.findings.select()

    run_supervised("runs out of memory", check)


def test_failed_evaluation_does_not_stop_the_run(run_supervised, tmp_path):
    job = EvaluationJob(round=1, model=tmp_path)
    assert run_supervised(
        "cannot evaluate", lambda _, supervisor: supervisor.run(job)
    ) == EvaluationResult(round=1)


def test_killed_worker_is_restarted_and_exits_with_the_coordinator(new_run):
    run = start_coordinator(new_run(run={"min_clients": 1}, defence={"detector": "warden"}))
    (client,), coordinator = run.connect_clients("a"), psutil.Process(run.process.pid)
    (first,) = wait_until(coordinator.children)
    assert wait_until(lambda: Path(f"/proc/{first.pid}/oom_score_adj").read_text() == "1000\n")
    first.kill()
    client.submit_update(1)
    wait_until(lambda: run.read_log("round.done"))
    assert len(run.read_log("analysis.restarted")) == 1
    (second,) = coordinator.children()
    run.process.kill()
    wait_until(lambda: not second.is_running() or second.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.parametrize("closed_pipe", ["stdout", "stdin"])
def test_worker_exits_silently_when_a_pipe_closes(tmp_path, closed_pipe):
    directory = create_run_directory(tmp_path, build_linear_model(), defence={"detector": "warden"})
    model = directory.get_model_path(RoundEngine(directory).journal.get_latest_round().model)
    models = {"base": model, "initial_model": model, "verified_model": model, "earlier_bases": []}
    job = AnalysisJob(
        round=1, updates=[], detector_states={"warden": {}}, **models
    ).model_dump_json()
    command = [sys.executable, "-P", "-m", "fedwarden_server.analysis.worker", directory.root]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as worker:
        print(directory.settings.model_dump_json(), job, sep="\n", file=worker.stdin, flush=True)
        if closed_pipe == "stdout":
            worker.stdout.close()
        else:
            assert worker.stdout.readline()
            worker.stdin.write(job[:9])
            worker.stdin.close()
        assert (worker.wait(TIMEOUT_SECONDS), worker.stderr.read()) == (0, "")
