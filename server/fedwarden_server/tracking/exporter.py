"""Runs a thread for each tracker, which follows the journal and stores its cursor in a file.

No round waits for it. What it could not send is sent later, also after a restart.
"""

import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from importlib.util import find_spec
from pathlib import Path

from pydantic import BaseModel, ValidationError
from xxhash import xxh3_64_hexdigest

from fedwarden_common.errors import ConfigurationError
from fedwarden_common.files import write_private_file
from fedwarden_common.log import log
from fedwarden_server.quality.early_stopping import is_run_finished
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.journal import Journal
from fedwarden_server.tracking.mlflow_tracker import MlflowTracker
from fedwarden_server.tracking.series import MetricBatch, read_round_batch, read_site_batch
from fedwarden_server.tracking.tensorboard_tracker import TensorBoardTracker
from fedwarden_server.tracking.tracker import Tracker

POLL_INTERVAL_SECONDS = 1.0
MAX_RETRY_DELAY_SECONDS = 300
DRAIN_TIMEOUT_SECONDS = 20  # how long `serve` waits at exit for each tracker
# A model is on offer until two more are verified, and its last reports arrive in the round after.
SITE_REPORT_DELAY_ROUNDS = 3


class _Cursor(BaseModel):
    """What a tracker has received."""

    position: str = ""
    round: int = 0
    site_rounds: set[int] = set()  # a set, because the final model may be that of an early round


@contextmanager
def export_metrics(directory: RunDirectory) -> Iterator[None]:
    """Sends the metrics of `directory` to the trackers in its settings, until the block ends.

    Raises `ConfigurationError` if a tracker's library is not installed.
    """
    with ExitStack() as stack:
        for tracker in _create_trackers(directory):
            if not find_spec(tracker.name):
                raise ConfigurationError(
                    f"the [tracking] table needs {tracker.name}. Install it with "
                    f"`pip install 'fedwarden[{tracker.name}]'`."
                )
            exporter = MetricExporter(directory, tracker)
            exporter.start()
            stack.callback(exporter.stop)
        yield


def _create_trackers(directory: RunDirectory) -> list[Tracker]:
    settings, trackers = directory.settings.tracking, list[Tracker]()
    if not (settings.tensorboard_directory or settings.mlflow_uri):
        return trackers
    with closing(directory.open_journal()) as journal:
        initial = journal.get_round(0)
    # The same after a move or a restore, and different for each `init`.
    run_id = xxh3_64_hexdigest(f"{initial.base} {initial.opened_at}".encode())
    if settings.tensorboard_directory:
        log_directory = directory.root / Path(settings.tensorboard_directory).expanduser()
        trackers.append(TensorBoardTracker(log_directory, f"{directory.root.name}-{run_id[:8]}"))
    if uri := settings.mlflow_uri:
        trackers.append(MlflowTracker(uri, settings.mlflow_experiment, run_id, directory.root.name))
    return trackers


class MetricExporter:
    """Sends the metrics of the run in `directory` to `tracker`, each once."""

    def __init__(self, directory: RunDirectory, tracker: Tracker) -> None:
        self._directory, self._tracker = directory, tracker
        self._cursor_file = directory.state / f"{tracker.name}.cursor"
        self._cursor: _Cursor | None = None  # None until the tracker has resumed
        self._sent_state: tuple[int, bool] | None = None
        self._has_failed = False
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run, name=tracker.name, daemon=True)

    def start(self) -> None:
        """Starts the thread."""
        self._thread.start()

    def stop(self) -> None:
        """Makes a last attempt, and waits for it for at most `DRAIN_TIMEOUT_SECONDS`."""
        self._stop_event.set()
        self._thread.join(DRAIN_TIMEOUT_SECONDS)
        if self._thread.is_alive():
            self._report_failure(f"it took over {DRAIN_TIMEOUT_SECONDS} s")

    def _run(self) -> None:
        delay = POLL_INTERVAL_SECONDS
        with closing(self._directory.open_journal()) as journal:
            while True:
                is_last_attempt = self._stop_event.is_set()
                try:
                    self._send_pending(journal)
                    self._has_failed, delay = False, POLL_INTERVAL_SECONDS
                except Exception as error:  # the libraries document no error types
                    self._report_failure(f"{type(error).__name__}: {error}")
                    self._cursor = self._sent_state = None
                    delay = min(2 * delay, MAX_RETRY_DELAY_SECONDS)
                if is_last_attempt:
                    return
                self._stop_event.wait(delay)

    def _send_pending(self, journal: Journal) -> None:
        directory = self._directory
        last_round = journal.rounds.get_latest_done().number
        # Once the clients have left, no further site report can arrive.
        has_drained = journal.notes.shutdown_round.get() == last_round
        is_complete = has_drained and is_run_finished(directory, journal)
        if (last_round, is_complete) == self._sent_state:
            return
        cursor = self._cursor = self._cursor or self._resume_tracker()
        while cursor.round < last_round:
            cursor.round += 1
            self._send_batch(cursor, read_round_batch(directory, journal, cursor.round))
        last_site_round = last_round - (0 if is_complete else SITE_REPORT_DELAY_ROUNDS)
        site_rounds = set(journal.site_evaluations.get_recent_rounds(last_round + 1))
        cursor.site_rounds &= site_rounds
        for number in sorted(site_rounds - cursor.site_rounds):
            if number <= last_site_round:
                cursor.site_rounds.add(number)
                self._send_batch(cursor, read_site_batch(directory, journal, number))
        if is_complete:
            self._tracker.finish_run()
        self._sent_state = last_round, is_complete

    def _resume_tracker(self) -> _Cursor:
        try:
            cursor = _Cursor.model_validate_json(self._cursor_file.read_bytes())
        except FileNotFoundError, ValidationError:
            cursor = _Cursor()
        if self._tracker.resume(cursor.position):
            return cursor
        self._cursor_file.unlink(missing_ok=True)
        return _Cursor()

    def _send_batch(self, cursor: _Cursor, batch: MetricBatch) -> None:
        cursor.position = self._tracker.write_batch(batch)
        write_private_file(self._cursor_file, cursor.model_dump_json().encode())

    def _report_failure(self, cause: str) -> None:
        if not self._has_failed:
            self._has_failed = True
            cause = re.sub(r"://[^/\s]*@", "://", cause)[:300]  # a URI may hold a password
            message = (
                f"cannot send metrics to {self._tracker.name} ({cause}). They are kept, and sent "
                "when it works again, or by the next `fedwarden serve`."
            )
            log("warning", "tracking.failed", message, tracker=self._tracker.name)
