"""Logs what the scheduler waits for, once a wait is unusually long, with exponential backoff."""

from collections import deque

from fedwarden_common.formatting import format_list
from fedwarden_common.log import log
from fedwarden_server.alerts import Alert
from fedwarden_server.engine.scheduling import WaitReason, WaitState
from fedwarden_server.runtime.limits import DEFAULT_LIMITS, CoordinatorLimits
from fedwarden_server.settings.schema import RunSettings
from fedwarden_server.storage.rows import RoundPhase, RoundRow

MAX_LOG_INTERVAL_SECONDS = 600
# Short waits for analysis accumulate. They raise an alert if they total more than MIN_LAG_SECONDS
# and more than half of the duration of the last LAG_WINDOW_ROUNDS rounds.
LAG_WINDOW_ROUNDS = 10
MIN_LAG_SECONDS = 10
_LAG_ADVICE = "Raise analysis.threads, or give the coordinator a GPU."
_IMMEDIATE_REASONS = (WaitReason.QUORUM, WaitReason.TRUST, WaitReason.PAUSED)


class WaitLogger:
    """Turns the scheduler's wait states into log lines, alerts and the status `message`."""

    def __init__(self, settings: RunSettings, limits: CoordinatorLimits = DEFAULT_LIMITS) -> None:
        self._settings, self._delay_seconds = settings, limits.wait_log_delay_seconds
        self._wait_key: tuple[int, WaitReason] | None = None
        self._started_at = self._interval = self._next_log_at = self._training_seconds = 0.0
        self._analysis_lag = _AnalysisLag()
        self._alert: Alert | None = None
        self._shortfall = 0
        self.message = ""  # describes the current wait

    @property
    def alerts(self) -> list[Alert]:
        """The active alerts, at most one per event name."""
        by_event = {
            alert.event: alert for alert in (self._analysis_lag.alert, self._alert) if alert
        }
        return list(by_event.values())

    def record_wait(self, round_: RoundRow, wait: WaitState, now: float) -> None:
        """Records that `round_` is in state `wait` at monotonic time `now`, and logs it if due."""
        self._analysis_lag.record_wait(round_, wait.reason, now)
        if self._wait_key != (round_.number, wait.reason):
            if self._wait_key and self._wait_key[1] is WaitReason.CLIENTS:
                self._training_seconds = now - self._started_at
            self._wait_key, self._started_at, self._alert = (round_.number, wait.reason), now, None
            expected_seconds = self._training_seconds if wait.reason is WaitReason.CLIENTS else 0
            self._interval = min(
                self._delay_seconds + 1.5 * expected_seconds, self._settings.deadline_seconds / 2
            )
            is_immediate = wait.reason in _IMMEDIATE_REASONS or round_.number == 0
            self._next_log_at = now if is_immediate else now + self._interval
        if self._shortfall and not wait.shortfall and wait.reason is WaitReason.START:
            self._next_log_at = now  # the last line's advice to invite clients is obsolete
        self._shortfall = wait.shortfall
        level, event, self.message = self._describe_wait(round_, wait, now)
        if level == "warning" and (self._alert or now >= self._next_log_at):
            self._alert = Alert(event, self.message)
        if now >= self._next_log_at:
            log(level, event, self.message, round=round_.number, clients=wait.clients[:100])
            self._interval = min(2 * self._interval, MAX_LOG_INTERVAL_SECONDS)
            self._next_log_at = now + self._interval

    def _describe_wait(self, round_: RoundRow, wait: WaitState, now: float) -> tuple[str, str, str]:
        """Returns the log level, the event name and the message."""
        names, number = format_list(wait.clients), round_.number
        if wait.reason is WaitReason.START:
            hint = _describe_missing_clients(wait)
            if number:
                message = f"round {number + 1} has too few clients to open; {hint}"
                return "warning", "round.no_quorum", message
            message = f"waiting for clients: round 1 needs {self._settings.min_clients}; {hint}"
            return "info", "round.waiting", message
        if wait.reason is WaitReason.TRUST:
            message = (
                f"the run is blocked at round {number}, because no trusted client participates. "
                "Reconnect one, or trust one with `fedwarden unban NAME`"
                + (f". Not trusted: {names}" if names else "")
            )
            return "warning", "round.no_quorum", message
        if wait.reason is WaitReason.QUORUM:
            message = (
                f"round {number} has no quorum and is waiting for {names}. Reconnect them, or "
                "`fedwarden revoke NAME` those that have left permanently."
            )
            return "warning", "round.no_quorum", message
        if wait.reason is WaitReason.ANALYSIS and round_.phase is RoundPhase.OPEN:
            message = f"round {number} is waiting for the analysis of round {number - 1}"
            return "warning", "analysis.behind", f"{message}. {_LAG_ADVICE}"
        if wait.reason is WaitReason.ANALYSIS:  # expected in the last round, and with lag 0
            return "info", "round.waiting", f"round {number} is being analysed"
        if wait.reason is WaitReason.PAUSED:
            return "info", "round.paused", f"paused after round {number}, until `fedwarden resume`"
        remaining_seconds = (wait.until or now) - now
        message = f"round {number} is waiting for {names}, {remaining_seconds:.0f} s more"
        return "info", "round.waiting", message


def _describe_missing_clients(wait: WaitState) -> str:
    """Suggests `invite` only for names without a valid token, because it replaces the token."""
    groups = {
        "not connected": wait.clients,
        "invited, and yet to join with their tokens": wait.invited,
        "expired tokens, which `fedwarden invite NAME` replaces": wait.expired,
    }
    parts = [f"{label}: {format_list(names)}" for label, names in groups.items() if names]
    if wait.shortfall or not parts:
        parts.append(f"add {wait.shortfall or 1} more with `fedwarden invite NAME`")
    return "; ".join(parts)


class _AnalysisLag:
    """Measures how long the recent rounds were blocked by the analysis of their predecessors."""

    def __init__(self) -> None:
        # (blocked seconds, total seconds) per round
        self._durations: deque[tuple[float, float]] = deque(maxlen=LAG_WINDOW_ROUNDS)
        self._round_number, self._is_blocked = 0, False
        self._opened_at = self._recorded_at = self._blocked_seconds = self._next_log_at = 0.0
        self.alert: Alert | None = None

    def record_wait(self, round_: RoundRow, reason: WaitReason, now: float) -> None:
        self._blocked_seconds += (now - self._recorded_at) * self._is_blocked
        self._recorded_at = now
        self._is_blocked = reason is WaitReason.ANALYSIS and round_.phase is RoundPhase.OPEN
        if round_.number == self._round_number:
            return
        if self._round_number > 2:  # the first analysis includes the worker's start-up
            self._durations.append((self._blocked_seconds, now - self._opened_at))
        self._round_number, self._opened_at, self._blocked_seconds = round_.number, now, 0.0
        blocked, total = (sum(times[index] for times in self._durations) for index in (0, 1))
        self.alert = None
        if len(self._durations) >= 3 and blocked > max(MIN_LAG_SECONDS, total / 2):
            message = (
                f"the last {len(self._durations)} rounds spent {blocked:.0f} of {total:.0f} s "
                f"waiting for analysis. {_LAG_ADVICE}"
            )
            self.alert = Alert("analysis.behind", message)
            if now >= self._next_log_at:
                self._next_log_at = now + MAX_LOG_INTERVAL_SECONDS
                log("warning", *self.alert, round=round_.number)
