"""Takes closed rounds through analysis, verification and evaluation, while the next one trains."""

import asyncio
from functools import partial
from typing import NoReturn

from fedwarden_server.analysis.jobs import AnalysisResult, JobResult
from fedwarden_server.analysis.supervisor import WorkerSupervisor
from fedwarden_server.engine.model_plan import ModelPlan
from fedwarden_server.engine.round_engine import RoundEngine
from fedwarden_server.runtime.build_executor import BuildExecutor
from fedwarden_server.runtime.state_executor import StateExecutor

PUSH_SECONDS_PER_CLIENT = 0.0005


class AnalysisPipeline:
    """Runs each step that `engine` reports: jobs on `supervisor`, model builds on `builder`."""

    def __init__(
        self,
        engine: RoundEngine,
        executor: StateExecutor,
        builder: BuildExecutor,
        supervisor: WorkerSupervisor,
    ) -> None:
        self._engine, self._executor = engine, executor
        self._builder, self._supervisor = builder, supervisor
        self._change_event = asyncio.Event()
        executor.change_listeners.append(self._on_change)

    async def run(self) -> NoReturn:
        """Processes rounds, oldest first, until it is cancelled."""
        engine = self._engine
        if engine.defence.detectors or engine.directory.manifest.validation:
            await self._supervisor.start()  # the worker loads while the first round trains
        while True:
            self._change_event.clear()
            step = await self._executor.read(engine.get_next_step)
            if step is None:
                await self._change_event.wait()
            elif isinstance(step, ModelPlan):
                await self._builder.build_and_commit(
                    step, engine.get_next_step, engine.commit_verification
                )
            else:
                result = step if isinstance(step, JobResult) else await self._supervisor.run(step)
                if isinstance(result, AnalysisResult):
                    await self._push_early_decisions(result)
                await self._executor.write(partial(engine.finish_job, result))

    def _on_change(self, client: str | None) -> None:
        if client is None:
            self._change_event.set()

    async def _push_early_decisions(self, result: AnalysisResult) -> None:
        findings = self._engine.defence.get_active_findings(result.detections)
        if any(finding.flagged for finding in findings.values()):
            clients = await self._executor.write_rows(
                partial(self._engine.apply_early_decisions, result)
            )
            # Committing the remaining findings would hold the GIL while these streams need it.
            await asyncio.sleep(PUSH_SECONDS_PER_CLIENT * len(clients))
