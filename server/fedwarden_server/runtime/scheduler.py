"""Opens and closes rounds in real time, by the rules of `engine.scheduling`."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial

from fedwarden_common.channel import DEAD_CONNECTION_SECONDS
from fedwarden_common.standing import EXCLUDED_STANDINGS, Standing
from fedwarden_server.admin.actions import expire_overrides
from fedwarden_server.engine.round_engine import RoundEngine, has_trusted_client
from fedwarden_server.engine.scheduling import (
    ParticipantState,
    StragglerBackoff,
    WaitReason,
    WaitState,
    get_wait_state,
    is_below_quorum,
)
from fedwarden_server.runtime.build_executor import BuildExecutor
from fedwarden_server.runtime.limits import CoordinatorLimits
from fedwarden_server.runtime.sessions import SessionRegistry
from fedwarden_server.runtime.state_executor import StateExecutor
from fedwarden_server.runtime.wait_logger import WaitLogger
from fedwarden_server.storage.rows import ParticipationStatus, RoundPhase

POLL_INTERVAL_SECONDS = 0.5


class RoundScheduler:
    """Decides from `sessions` and the clock when `engine` opens, expands and closes a round."""

    def __init__(
        self,
        engine: RoundEngine,
        executor: StateExecutor,
        builder: BuildExecutor,
        sessions: SessionRegistry,
        wait_logger: WaitLogger,
        limits: CoordinatorLimits,
    ) -> None:
        self._engine, self._executor, self._builder = engine, executor, builder
        self._sessions, self._wait_logger, self._limits = sessions, wait_logger, limits
        self._settings = engine.settings.run
        notes, round_number = engine.journal.notes, executor.snapshot.round.number
        # The clients of a completed run have exited, so an extension starts like a new run.
        self._start_round = notes.shutdown_round.get()
        is_starting = round_number == self._start_round
        self._last_available = set[str]([] if is_starting else notes.available_clients.get())
        sessions.expect_reconnects(self._last_available, time.monotonic())
        self._backoff = StragglerBackoff()
        # A restart must not make a suspect or banned client miss the round that it interrupted.
        self._min_grace_ends = {round_number: time.monotonic() + self._settings.reconnect_seconds}
        self._timed_round = 0  # the round that the following times refer to
        self._started_at = self._deadline = self._next_model_check_at = 0.0
        self._grace_ends: float | None = None
        self._awaited_clients: set[str] = set()
        self._change_event = asyncio.Event()
        executor.change_listeners.append(self.notify_change)
        executor.directive_listeners.append(sessions.notify_sessions)

    def notify_change(self, client: str | None) -> None:
        """Re-evaluates the round if a change to `client`, or any change if None, can affect it."""
        # Re-evaluating the round after every response would take quadratic time per round.
        participation = self._executor.snapshot.participations.get(client or "")
        if participation and participation.outcome is not ParticipationStatus.ASKED:
            self._awaited_clients.discard(participation.client)
        if client is None or not self._awaited_clients:
            self._change_event.set()

    def record_departure(self, client: str) -> None:
        """Records that `client` called Leave, so that no round waits for it."""
        self._sessions.departed.add(client)
        self._awaited_clients.discard(client)
        self.notify_change(client)

    async def run(self) -> None:
        """Schedules rounds, and returns when the last one is done."""
        while not self._executor.snapshot.finished:
            self._change_event.clear()
            cpu_start = time.thread_time()
            if wait := await self._run_step():
                now = time.monotonic()
                self._wait_logger.record_wait(self._executor.snapshot.round, wait, now)
                self._awaited_clients = set(
                    wait.clients if wait.reason is WaitReason.CLIENTS else ()
                )
                timeout = min(POLL_INTERVAL_SECONDS, (wait.until or float("inf")) - now)
                with suppress(TimeoutError):
                    async with asyncio.timeout(timeout):
                        if wait.reason in (WaitReason.START, WaitReason.QUORUM, WaitReason.TRUST):
                            # Thousands may be connecting, and each step iterates over all of them.
                            await asyncio.sleep(10 * (time.thread_time() - cpu_start))
                        await self._change_event.wait()
        self._sessions.downloaded_digests.clear()

    async def drain_clients(self) -> None:
        """Returns when every client has left, or its time for the final model is over.

        A client that evaluates the final model leaves only after its report is committed.
        """
        sessions, started_at = self._sessions, time.monotonic()
        expected, connected = sessions.get_available_clients(started_at), set[str]()
        while True:
            now = time.monotonic()
            connected |= {name for name in sessions.by_client if not sessions.is_absent(name, now)}
            timeouts = (
                (expected, self._limits.drain_seconds),
                # An idle session may be on a dead connection that no ping has detected yet.
                (connected, DEAD_CONNECTION_SECONDS + self._settings.reconnect_seconds),
                (sessions.downloaded_digests, self._settings.deadline_seconds),
            )
            awaited = (
                n for names, timeout in timeouts if now < started_at + timeout for n in names
            )
            if not any(sessions.is_reachable(name, now) for name in awaited):
                return
            await asyncio.sleep(0.02)

    async def _run_step(self) -> WaitState | None:
        """Takes one step and returns None, or returns why no step is possible."""
        snapshot, now = self._executor.snapshot, time.monotonic()
        clients = snapshot.clients.values()
        if any(row.override_until and row.override_until <= time.time() for row in clients):
            await self._executor.write(lambda: expire_overrides(self._engine.journal, time.time()))
            return None
        if snapshot.round.phase is RoundPhase.OPEN:
            return await self._advance_open_round(now)
        if wait := self._get_opening_wait(now):
            return await self._add_invitations(wait) if wait.reason is WaitReason.START else wait
        self._last_available = available = self._sessions.get_available_clients(now)
        await self._executor.write(partial(self._engine.open_round, available))
        return None

    def _get_opening_wait(self, now: float) -> WaitState | None:
        """Returns why the next round cannot open, or None if it can."""
        snapshot, sessions = self._executor.snapshot, self._sessions
        if not snapshot.round.model or snapshot.round.number >= snapshot.round_limit:
            return WaitState(WaitReason.ANALYSIS)
        if snapshot.paused:
            return WaitState(WaitReason.PAUSED)
        eligible = {
            client.name
            for client in snapshot.clients.values()
            if client.role == "client" and client.standing is not Standing.DISCONNECTED
        }
        if is_first := snapshot.round.number == self._start_round:
            available = eligible & sessions.by_client.keys()
            has_too_few = len(available) < self._settings.min_clients
        else:
            available = eligible & sessions.get_available_clients(now)
            has_too_few = self._is_below_quorum(available)
        missing = tuple(sorted(eligible - available))
        if has_too_few or not available:
            return WaitState(WaitReason.START, missing)
        if not has_trusted_client(snapshot.clients, available):
            return WaitState(WaitReason.TRUST, tuple(sorted(available)))
        opens_at = sessions.last_new_client_at + self._limits.first_round_delay_seconds
        if is_first and missing and now < opens_at:
            return WaitState(WaitReason.START, missing, opens_at)
        return None

    async def _add_invitations(self, wait: WaitState) -> WaitState:
        """Reads the journal, because `invite` runs in another process and misses the snapshot."""
        expiries = await self._executor.read(self._engine.journal.invitations.get_pending_expiries)
        now, known = time.time(), {*wait.clients, *expiries, *self._sessions.by_client}
        return replace(
            wait,
            clients=tuple(name for name in wait.clients if name not in expiries),
            invited=tuple(name for name, expiry in expiries.items() if expiry > now),
            expired=tuple(name for name, expiry in expiries.items() if expiry <= now),
            shortfall=max(0, self._settings.min_clients - len(known)),
        )

    def _is_below_quorum(self, available: set[str]) -> bool:
        clients = self._executor.snapshot.clients
        expected = self._last_available - self._sessions.departed
        previous_count = sum(clients[name].standing is Standing.TRUSTED for name in expected)
        usable_count = sum(clients[name].standing not in EXCLUDED_STANDINGS for name in available)
        return is_below_quorum(previous_count, usable_count, self._settings)

    async def _advance_open_round(self, now: float) -> WaitState | None:
        snapshot, deadline_seconds = self._executor.snapshot, self._settings.deadline_seconds
        round_number = snapshot.round.number
        if self._timed_round != round_number:
            self._timed_round, self._grace_ends = round_number, None
            self._started_at, self._deadline = now, now + deadline_seconds
            self._next_model_check_at = now + self._limits.model_check_delay_seconds
        if now >= self._next_model_check_at:
            self._next_model_check_at = now + min(now - self._started_at, deadline_seconds)
            await self._executor.read(self._engine.check_served_models)
            return None
        participants = [
            ParticipantState(
                name,
                snapshot.clients[name].standing,
                has_responded=participation.outcome is not ParticipationStatus.ASKED,
                absent=self._sessions.is_absent(name, now)
                or not self._backoff.should_wait(name, round_number),
                drawn=participation.drawn,
                newcomer=snapshot.clients[name].is_newcomer,
            )
            for name, participation in snapshot.participations.items()
        ]
        wait = get_wait_state(
            participants,
            now=now,
            deadline=self._deadline,
            grace_deadline=self._grace_ends,
            is_previous_verified=snapshot.previous_round_verified,
            run=self._settings,
        )
        if now >= self._deadline:
            for participant in participants:
                if participant.is_awaited and not (participant.has_responded or participant.absent):
                    self._backoff.record_timeout(participant.client, round_number)
        if wait is None:
            await self._close_round(round_number, participants, now)
        elif wait.reason is WaitReason.GRACE:
            self._grace_ends = max(wait.until or now, self._min_grace_ends.get(round_number, 0))
        elif wait.reason in (WaitReason.QUORUM, WaitReason.TRUST):
            await self._expand_cohort(self._sessions.get_available_clients(now))
        return wait

    async def _expand_cohort(self, available: set[str]) -> None:
        snapshot = self._executor.snapshot
        unselected = available - snapshot.participations.keys()
        if any(snapshot.clients[name].standing is not Standing.DISCONNECTED for name in unselected):
            await self._executor.write(partial(self._engine.expand_cohort, available))
            # Without a new deadline, the round would close on the first of their responses.
            self._deadline = time.monotonic() + self._settings.deadline_seconds

    async def _close_round(
        self, round_number: int, participants: list[ParticipantState], now: float
    ) -> None:
        """Tries once. After a ban during the build, the next step checks the quorum again."""
        self._sessions.record_missed_round(p.client for p in participants if not p.has_responded)
        for participant in participants:
            if participant.has_responded:
                self._backoff.record_response(participant.client)
        available = self._sessions.get_available_clients(now)
        if self._is_below_quorum(available):
            available = set()
        else:
            self._last_available = available
        plan_close = partial(self._engine.plan_close, round_number)
        if plan := await self._executor.read(plan_close):
            commit_close = partial(self._engine.commit_close, next_available=available)
            await self._builder.build_and_commit(plan, plan_close, commit_close)
