"""Trains in each run that the coordinator serves, on one enrolment."""

import math
import os
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from fedwarden_client.connection import Connection, RunChangedError
from fedwarden_client.federation import (
    ClientDisconnectedError,
    Federation,
    connect,
    resolve_directory,
)
from fedwarden_common.credentials import Credentials
from fedwarden_common.errors import ConfigurationError, DataError, ModelError, RunStateError
from fedwarden_common.log import log
from fedwarden_proto.v1.federation_pb2 import RunDescription

POLL_INTERVAL_SECONDS = 2
RETRY_INTERVAL_SECONDS = 300
# These may not apply to the next run. A revoked key or a corrupted file would.
_RUN_ERRORS = (ModelError, DataError, ConfigurationError, RunStateError, ClientDisconnectedError)


def follow_runs(
    train_run: Callable[[Federation], object],
    directory: str | os.PathLike[str] | None = None,
    *,
    compact: bool = False,
) -> None:
    """Calls `train_run` for the current run, and for each later or extended one. Never returns.

    If the site's model, data or options do not suit a run, that is logged, and the run is tried
    again after `RETRY_INTERVAL_SECONDS`, as is one that `train_run` leaves unfinished.

    Args:
        train_run: Builds a model, and iterates over the `rounds` of the federation that it gets.
            Its other exceptions propagate.
        directory: As for `connect`.
        compact: As for `connect`.

    Raises:
        ConfigurationError: `directory` has not joined a federation.
        StorageError: A file in `directory` is corrupted.
        AuthenticationError: The key is revoked or the certificate has expired.
    """
    root = resolve_directory(directory)
    finished_ids, retry_times = set[str](), dict[str, float]()

    def is_due(run: RunDescription) -> bool:
        has_work = run.has_pending_rounds or run.run_id not in finished_ids
        return has_work and time.monotonic() >= retry_times.get(run.run_id, -math.inf)

    while True:
        run_id = _wait_for_run(root, is_due, expects_outage=bool(finished_ids))
        try:
            with connect(root, compact=compact) as federation:
                run_id = federation.run_id
                train_run(federation)
                is_finished = federation.is_finished
        except RunChangedError:
            log("info", "run.changed", "the coordinator now serves another run")
            continue
        except _RUN_ERRORS as error:
            log("error", "run.skipped", f"this site cannot train in this run: {error}")
            is_finished = False
        if is_finished:
            finished_ids.add(run_id)
        else:
            retry_times[run_id] = time.monotonic() + RETRY_INTERVAL_SECONDS
        log("info", "run.awaited", "waiting for the next run")


def _wait_for_run(
    root: Path, is_due: Callable[[RunDescription], bool], *, expects_outage: bool
) -> str:
    """Returns the id of a run that `is_due`. Its connection renews the certificate meanwhile."""
    reported_problem = ""
    with closing(Connection(Credentials(root), expects_outage=expects_outage)) as connection:
        while True:
            try:
                if is_due(description := connection.describe_run()):
                    return description.run_id
            except RunStateError as error:  # the run requires a newer client
                if str(error) != reported_problem:
                    log("error", "run.skipped", reported_problem := str(error))
            time.sleep(POLL_INTERVAL_SECONDS)
