"""Runs a coroutine to completion even if the call that started it is cancelled."""

import asyncio
from collections.abc import Coroutine
from typing import Any

_running_tasks: set[asyncio.Task[Any]] = set()  # the event loop holds only weak references


async def run_shielded[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Returns the result of `coroutine`, which a cancellation of the caller does not interrupt.

    `asyncio.shield` would log a traceback for every upload that loses its connection.
    """
    task = asyncio.create_task(coroutine)
    _running_tasks.add(task)
    task.add_done_callback(_release_task)
    await asyncio.wait([task])
    return task.result()


def _release_task(task: asyncio.Task[Any]) -> None:
    _running_tasks.discard(task)
    if not task.cancelled():
        task.exception()  # marks it as retrieved, because the caller may be gone
