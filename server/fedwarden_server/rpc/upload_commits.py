"""Group commit: uploads that are ready at the same time share one transaction and its fsyncs."""

import asyncio
from collections.abc import Sequence
from functools import partial

from fedwarden_server.engine.admission import ReceivedUpload, UploadAdmission
from fedwarden_server.runtime.state_executor import StateExecutor
from fedwarden_server.storage.rows import ParticipationRow

MAX_BATCH_SIZE = 32  # a ban may wait for one batch


class UploadCommitter:
    """Commits uploads with `admission` on `executor`, one batch at a time."""

    def __init__(self, executor: StateExecutor, admission: UploadAdmission) -> None:
        self._executor, self._admission = executor, admission
        self._queue: list[tuple[ReceivedUpload, asyncio.Future[ParticipationRow]]] = []
        self._task: asyncio.Task[None] | None = None

    async def commit_upload(self, received: ReceivedUpload) -> ParticipationRow:
        """Returns the committed row of `received`. A client may have one call in progress.

        Raises `UpdateRejectedError` if it is no longer admissible, or the error of its batch.
        """
        future = asyncio.Future[ParticipationRow]()
        self._queue.append((received, future))
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._drain_queue())
        return await future

    async def _drain_queue(self) -> None:
        while batch := self._queue[:MAX_BATCH_SIZE]:
            del self._queue[:MAX_BATCH_SIZE]
            uploads, futures = zip(*batch, strict=True)
            results: Sequence[ParticipationRow | Exception]
            try:
                results = await self._executor.write_rows(
                    partial(self._admission.commit_uploads, uploads)
                )
            except Exception as error:
                results = [error] * len(futures)
            for future, result in zip(futures, results, strict=True):
                if future.cancelled():
                    continue
                if isinstance(result, Exception):
                    future.set_exception(result)
                else:
                    future.set_result(result)
