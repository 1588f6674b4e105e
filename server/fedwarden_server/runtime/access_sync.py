"""Keeps a served run's keys in step with the other runs of its enrolment."""

import asyncio
from functools import partial

from fedwarden_server.admin.shared_access import import_identities
from fedwarden_server.identity.linked_runs import ACCESS_EVENTS, exchange_records
from fedwarden_server.runtime.state_executor import StateExecutor
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.journal import Journal

POLL_INTERVAL_SECONDS = 1


class AccessSynchronizer:
    """Publishes the decisions in `journal`, and imports those that reach `directory`."""

    def __init__(self, directory: RunDirectory, executor: StateExecutor, journal: Journal) -> None:
        self._directory, self._executor, self._journal = directory, executor, journal

    async def run(self) -> None:
        """Synchronizes after each change on either side, until it is cancelled."""
        file, previous_version = self._directory.enrolment_file, None
        get_last_events = partial(self._journal.events.get_by_name, *ACCESS_EVENTS, limit=1)
        while True:
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
            if not file.exists():  # `init --clients-from` may link this run at any time
                continue
            version = file.stat().st_mtime_ns, await self._executor.read(get_last_events)
            if version != previous_version:
                previous_version = version
                record = await asyncio.to_thread(exchange_records, self._directory)
                await self._executor.write(partial(import_identities, self._journal, record))

    async def publish_decisions(self) -> None:
        """Stores this run's decisions in the linked runs, so that it can be deleted."""
        if self._directory.enrolment_file.exists():
            await asyncio.to_thread(exchange_records, self._directory)
