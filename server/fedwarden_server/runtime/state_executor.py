"""Runs journal operations on the state thread, and publishes each result after its commit."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Self

from fedwarden_common.log import log
from fedwarden_server.quality.early_stopping import (
    get_round_limit,
    is_limit_pending,
    is_run_finished,
)
from fedwarden_server.quality.final_model import select_final_model
from fedwarden_server.runtime.evaluation_offers import get_offered_rounds
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.journal import Journal
from fedwarden_server.storage.rows import (
    ClientRow,
    EventRow,
    ParticipationRow,
    RoundPhase,
    RoundRow,
)


@dataclass(frozen=True)
class StateSnapshot:
    """The committed state, which the event loop reads instead of the journal."""

    round: RoundRow  # the latest
    participations: dict[str, ParticipationRow]  # in that round, by client name
    clients: dict[str, ClientRow]  # includes operators
    previous_round_verified: bool  # and evaluated, if early stopping depends on that
    paused: bool
    round_limit: int  # the last round that may open
    finished: bool
    final_round: RoundRow | None  # once finished: the round whose verified model is the result
    offered_rounds: list[RoundRow]  # whose verified models the clients may evaluate
    model_sizes: dict[str, int]  # in bytes and by digest, of the models that clients may download

    @classmethod
    def read(cls, directory: RunDirectory, journal: Journal) -> Self:
        """Returns the state of `journal`, with the sizes of the model files in `directory`."""
        round_ = journal.get_latest_round()
        finished = is_run_finished(directory, journal)
        final_round = select_final_model(directory, journal).final if finished else None
        is_previous_verified = journal.get_latest_verified_round().number >= round_.number - 1
        offered_rounds = get_offered_rounds(directory, journal)
        served_digests = [
            directory.manifest.frozen,
            round_.base if round_.phase is RoundPhase.OPEN else None,
            final_round.vetted if final_round else None,
            *(offered.model for offered in offered_rounds),
        ]
        return cls(
            round=round_,
            participations={
                row.client: row for row in journal.participations.get_by_round(round_.number)
            },
            clients={client.name: client for client in journal.clients.get_all()},
            previous_round_verified=is_previous_verified
            and not is_limit_pending(directory, journal, round_.number),
            paused=journal.notes.paused.get(),
            round_limit=get_round_limit(directory, journal),
            finished=finished,
            final_round=final_round,
            offered_rounds=offered_rounds,
            model_sizes={
                digest: directory.get_model_path(digest).stat().st_size
                for digest in served_digests
                if digest
            },
        )

    def get_directive_inputs(self) -> object:
        """Returns all that the control streams depend on, for comparison with another snapshot."""
        return (
            (self.round, self.finished, self.final_round, self.model_sizes),
            [(offer.number, offer.model, offer.output_bias) for offer in self.offered_rounds],
            {name: (row.standing, row.ground, row.key_id) for name, row in self.clients.items()},
            {name: row.outcome for name, row in self.participations.items()},
        )


class StateExecutor:
    """Serializes all use of `journal` on one thread, and keeps `snapshot` current.

    Operations must be short, because bans and upload admission queue behind them. Each method
    returns the result of its operation, or raises its exception.
    """

    def __init__(self, directory: RunDirectory, journal: Journal) -> None:
        self._directory, self._journal = directory, journal
        self.snapshot = StateSnapshot.read(directory, journal)
        # Called on the event loop, with a client's name if the change affects only that client.
        self.change_listeners: list[Callable[[str | None], None]] = []
        # The same, but only for changes that may alter a directive.
        self.directive_listeners: list[Callable[[str | None], None]] = []
        self.event_listeners: list[Callable[[EventRow], None]] = [_log_event]
        self._loop = asyncio.get_running_loop()
        self._thread = ThreadPoolExecutor(1, "state")
        self._last_event_id = journal.events.get_last_id()
        self._pending_events: list[EventRow] = []  # committed, and not yet published

    async def read[T](self, query: Callable[[], T]) -> T:
        """Runs `query`, which must not write. Nothing is published."""
        return await self._loop.run_in_executor(self._thread, query)

    async def write[T](self, operation: Callable[[], T]) -> T:
        """Runs `operation`, then reloads the whole snapshot."""

        def prepare_update(_: T) -> Callable[[], None]:
            snapshot = StateSnapshot.read(self._directory, self._journal)
            return partial(self._replace_snapshot, snapshot)

        return await self._commit(operation, prepare_update)

    async def write_row[T](self, operation: Callable[[], T]) -> T:
        """Runs `operation`, which returns the only snapshot row that it changed, or else None."""
        return await self._commit(operation, lambda row: partial(self._patch_snapshot, row))

    async def write_rows[T](self, operation: Callable[[], list[T]]) -> list[T]:
        """Runs `operation`, whose result includes every snapshot row that it changed.

        Its events are published after the woken streams have run, so that no ban waits for the log.
        """
        return await self._commit(
            operation, lambda rows: partial(self._patch_snapshot, *rows), defers_events=True
        )

    async def close(self) -> None:
        """Waits for the queued operations, then closes the journal."""
        await asyncio.to_thread(self._thread.shutdown)
        self._journal.close()

    async def _commit[T](
        self,
        operation: Callable[[], T],
        prepare_update: Callable[[T], Callable[[], None]],
        *,
        defers_events: bool = False,
    ) -> T:
        def commit_and_publish() -> T:
            result = operation()
            # Scheduled from the state thread, so that results are published in commit order even
            # if the caller is cancelled.
            self._loop.call_soon_threadsafe(
                self._publish, prepare_update(result), self._read_new_events(), defers_events
            )
            return result

        return await self._loop.run_in_executor(self._thread, commit_and_publish)

    def _read_new_events(self) -> list[EventRow]:
        events = self._journal.events.get_after(self._last_event_id)
        self._last_event_id = max((event.id or 0 for event in events), default=self._last_event_id)
        return events

    def _publish(
        self, update_snapshot: Callable[[], None], events: list[EventRow], defers_events: bool
    ) -> None:
        update_snapshot()
        self._pending_events += events
        if defers_events:
            self._loop.call_soon(self._publish_events)
        else:
            self._publish_events()

    def _publish_events(self) -> None:
        events, self._pending_events = self._pending_events, []
        for event in events:
            for listener in self.event_listeners:
                listener(event)

    def _replace_snapshot(self, snapshot: StateSnapshot) -> None:
        previous, self.snapshot = self.snapshot, snapshot
        # Clients whose standing changed are notified first, so that a ban is sent first.
        for name, client in previous.clients.items():
            if client.standing is not snapshot.clients[name].standing:
                self._notify_listeners(name)
        is_visible = previous.get_directive_inputs() != snapshot.get_directive_inputs()
        self._notify_listeners(None, is_visible=is_visible)

    def _patch_snapshot(self, *rows: object) -> None:
        for row in rows:
            if isinstance(row, ClientRow):
                self.snapshot.clients[row.name] = row
                self._notify_listeners(row.name)
            elif isinstance(row, ParticipationRow) and row.round == self.snapshot.round.number:
                self.snapshot.participations[row.client] = row
                self._notify_listeners(row.client)

    def _notify_listeners(self, client: str | None, *, is_visible: bool = True) -> None:
        for listener in chain(
            self.directive_listeners if is_visible else (), self.change_listeners
        ):
            listener(client)


def _log_event(event: EventRow) -> None:
    fields = {"round": event.round, "client": event.client, **event.fields}
    log(event.level, event.name, event.message, **fields)
