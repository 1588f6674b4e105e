"""Builds global models on their own thread, so that no ban or upload waits for aggregation."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from fedwarden_common.errors import FedwardenError
from fedwarden_server.engine.model_builder import ModelBuild
from fedwarden_server.engine.model_plan import ModelPlan
from fedwarden_server.runtime.state_executor import StateExecutor


class BuildExecutor:
    """Runs `build_models` for one plan at a time, and commits its result on `executor`."""

    def __init__(
        self, executor: StateExecutor, build_models: Callable[[ModelPlan], ModelBuild]
    ) -> None:
        self._executor, self._build_models = executor, build_models
        self._thread = ThreadPoolExecutor(1, "model-build")
        self._loop, self._is_closed = asyncio.get_running_loop(), False
        self._calls: set[asyncio.Task[Any]] = set()

    def wrap_coroutine[A, R](self, function: Callable[[A], Awaitable[R]]) -> Callable[[A], R]:
        """Returns `function` as a blocking call for the build thread, which `close` cancels."""

        async def call(argument: A) -> R:
            if self._is_closed or not (task := asyncio.current_task()):
                raise asyncio.CancelledError
            self._calls.add(task)
            task.add_done_callback(self._calls.discard)
            return await function(argument)

        return lambda arg: asyncio.run_coroutine_threadsafe(call(arg), self._loop).result()

    async def build_and_commit(
        self, plan: ModelPlan, replan: Callable[[], object], commit: Callable[[ModelBuild], bool]
    ) -> None:
        """Builds `plan`, then runs `commit`, which discards the build if the plan is outdated.

        The caller finds out from the journal whether to plan again. An error of the build is
        raised only if `replan` still returns `plan`, because a rollback can prune its inputs.
        """
        loop = asyncio.get_running_loop()
        try:
            build = await loop.run_in_executor(self._thread, self._build_models, plan)
        except OSError, FedwardenError:
            if await self._executor.read(replan) == plan:
                raise
        else:
            await self._executor.write(partial(commit, build))

    async def close(self) -> None:
        """Waits for a build in progress, which must not outlast the run's lock."""
        self._is_closed = True
        for task in self._calls:
            task.cancel()
        await asyncio.to_thread(self._thread.shutdown, cancel_futures=True)
