"""Restarts the analysis worker after a failure, and isolates an update that causes failures."""

import asyncio
import os
import signal
import sys
import time
from asyncio.subprocess import PIPE, Process
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from fedwarden_common.errors import FedwardenError
from fedwarden_common.log import log
from fedwarden_server.analysis.jobs import (
    AnalysisJob,
    EvaluationResult,
    FitJob,
    FitResult,
    Job,
    JobResult,
    WorkerMessage,
)
from fedwarden_server.storage.directory import RunDirectory

ATTRIBUTION_FAILURE_COUNT = 2  # a single failure may be transient, such as an out-of-memory kill
MAX_UNATTRIBUTED_FAILURES = 4  # consecutive failures that are attributed to no update
# A client whose update has broken a worker before gets a shorter timeout: this factor times the
# longest time of any other update, plus the margin.
OFFENDER_TIMEOUT_FACTOR = 10
OFFENDER_TIMEOUT_MARGIN_SECONDS = 2
_MAX_MESSAGE_BYTES = 1 << 30


class WorkerLostError(Exception):
    """The worker died or hung (`cause`) while processing the update of `current_client`, if any."""

    def __init__(self, cause: str, current_client: str | None) -> None:
        super().__init__(cause)
        self.current_client = current_client


class WorkerSupervisor:
    """Owns the analysis worker process of the run in `directory`."""

    def __init__(self, directory: RunDirectory) -> None:
        self._directory = directory
        self._process: Process | None = None
        self._lock = asyncio.Lock()  # the worker runs one job at a time
        self._offenders: set[str] = set()
        self._max_update_seconds: float | None = None  # longest time per update, offenders excluded

    async def start(self) -> Process:
        """Start the worker unless it is running, and return its process."""
        if self._process is None:
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "fedwarden_server.analysis.worker"),
                self._directory.root,
                stdin=PIPE,
                stdout=PIPE,
                limit=_MAX_MESSAGE_BYTES,
                start_new_session=True,  # SIGINT goes to the coordinator, which stops the worker
            )
            # Make the Linux OOM killer choose the worker before the coordinator.
            with suppress(OSError):
                Path(f"/proc/{self._process.pid}/oom_score_adj").write_text("1000")
            assert self._process.stdin
            self._process.stdin.write(self._directory.settings.model_dump_json().encode() + b"\n")
        return self._process

    async def stop(self) -> None:
        """Kill the worker's process group and wait for it to exit."""
        process, self._process = self._process, None
        if process:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # the model may have spawned processes
            await process.communicate()

    async def run(self, job: Job) -> JobResult:
        """Run `job` in the worker, restarting it after a failure, and return the result.

        A client whose update causes the failures is added to `job.unanalysable_clients`. Raises
        `FedwardenError` on a configuration error, or if analysis keeps failing for another reason.
        """
        async with self._lock:
            result = await self._run_with_restarts(job)
        assert not isinstance(result, FitResult)
        return result

    async def fit_step(self, job: FitJob) -> FitResult:
        """Run the fit `job` like any other. Repeated failures give a result with a `failure`."""
        async with self._lock:
            result = await self._run_with_restarts(job)
        assert isinstance(result, FitResult)
        return result

    async def _run_with_restarts(self, job: Job | FitJob) -> JobResult | FitResult:
        failures, unattributed_count = Counter[str | None](), 0
        while unattributed_count < MAX_UNATTRIBUTED_FAILURES:
            try:
                return await self._run_once(job)
            except WorkerLostError as error:
                client = error.current_client
                location = f"round {job.round}" + (f", at the update of {client}" if client else "")
                message = f"the analysis worker {error} in {location}; starting another"
                log("warning", "analysis.restarted", message, round=job.round, client=client)
            failures[client] += 1
            unattributed_count += 1
            if isinstance(job, AnalysisJob) and (
                offender := await self._find_offender(job, client, failures)
            ):
                job.unanalysable_clients.append(offender)
                self._offenders.add(offender)
                failures, unattributed_count = Counter(), 0
        if isinstance(job, FitJob):  # analysis finds the update that is the cause, if one is
            return FitResult(round=job.round, failure="the analysis worker keeps failing")
        if not isinstance(job, AnalysisJob):  # no decision depends on an evaluation
            message = (
                f"the model of round {job.round} cannot be evaluated; the cause is logged above"
            )
            log("warning", "analysis.unscored", message, round=job.round)
            return EvaluationResult(round=job.round)
        raise FedwardenError(
            f"the analysis of round {job.round} failed {MAX_UNATTRIBUTED_FAILURES} times, and no "
            "update is the cause. Fix the error logged above, give the machine more memory or "
            "raise analysis.timeout_seconds, then run `serve` again."
        )

    async def _find_offender(
        self, job: AnalysisJob, client: str | None, failures: Counter[str | None]
    ) -> str | None:
        """Return the client whose update makes `job` fail, or None if that is not yet certain.

        `client` was being processed at the latest failure; `failures` counts them by client.
        """
        if client in self._offenders:
            return client
        # Insufficient memory also fails at the same update every time, so run a control job.
        if failures[client] < ATTRIBUTION_FAILURE_COUNT or await self._fails_with(job, ()):
            return None
        if client:
            return client
        names = [u.client for u in job.updates if u.client not in job.unanalysable_clients]
        # Bisect on the length of the prefix of `names` whose updates are included.
        passing_count, failing_count = 0, len(names)
        while failing_count - passing_count > 1:
            middle = (passing_count + failing_count) // 2
            if await self._fails_with(job, names[:middle]):
                failing_count = middle
            else:
                passing_count = middle
        if names and await self._fails_with(job, names[:failing_count]):
            return names[passing_count]
        return None

    async def _fails_with(self, job: AnalysisJob, included: Collection[str]) -> bool:
        """Return whether `job` fails with all updates but those of `included` set to zero."""
        updates = [
            u if u.client in included else u.model_copy(update={"weights": u.base, "norm": 0.0})
            for u in job.updates
        ]
        try:
            await self._run_once(job.model_copy(update={"updates": updates}))
        except WorkerLostError:
            return True
        return False

    async def _run_once(self, job: Job | FitJob) -> JobResult | FitResult:
        process, current_client = await self.start(), None
        assert process.stdin and process.stdout
        process.stdin.write(job.model_dump_json().encode() + b"\n")
        while True:
            start_time, line, cause = time.monotonic(), b"", "hung"
            with suppress(TimeoutError):
                async with asyncio.timeout(self._get_timeout(current_client)):
                    line, cause = await process.stdout.readline(), "died"
            if not line.endswith(b"\n"):
                await self.stop()
                raise WorkerLostError(cause, current_client)
            message = WorkerMessage.model_validate_json(line)
            if message.log_entry:
                log(*message.log_entry)
                continue
            if current_client and current_client not in self._offenders:
                self._max_update_seconds = max(
                    self._max_update_seconds or 0, time.monotonic() - start_time
                )
            if message.error:
                raise FedwardenError(f"analysis cannot run: {message.error}")
            if message.result:
                return message.result
            current_client = message.current_client

    def _get_timeout(self, client: str | None) -> float:
        timeout = self._directory.settings.analysis.timeout_seconds
        if client in self._offenders and self._max_update_seconds is not None:
            return min(
                timeout,
                OFFENDER_TIMEOUT_MARGIN_SECONDS
                + OFFENDER_TIMEOUT_FACTOR * self._max_update_seconds,
            )
        return timeout
