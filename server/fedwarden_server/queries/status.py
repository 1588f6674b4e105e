"""The current state of a run."""

import json
import time
from collections import Counter

from fedwarden_common.privacy import PrivacySpend
from fedwarden_common.standing import Standing
from fedwarden_server.alerts import get_training_alerts
from fedwarden_server.quality.early_stopping import is_run_finished, is_stopped_early
from fedwarden_server.quality.final_model import format_export_advice, select_final_model
from fedwarden_server.queries.results import (
    AlertSummary,
    BestRound,
    ClientStanding,
    ClientStatus,
    CompletedRound,
    MatrixCell,
    QueryResult,
    RunStatus,
)
from fedwarden_server.queries.round_matrix import get_displayed_detector, get_matrix_columns
from fedwarden_server.queries.site_metrics import get_site_evaluation, get_site_training
from fedwarden_server.queries.standings import get_client_standings
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.journal import Journal

# The coordinator touches `live.json` every 2 s. The margin is for a machine under load.
HEARTBEAT_TIMEOUT_SECONDS = 10


class _LiveState(QueryResult):
    """The content of `live.json`: state that only a running coordinator has."""

    connected: frozenset[str] = frozenset()
    wait_reason: str = ""
    alerts: tuple[AlertSummary, ...] = ()
    defence: str | None = None
    is_responsive: bool = True  # from the file's modification time


def get_run_status(directory: RunDirectory, journal: Journal) -> RunStatus:
    """Returns the status of the run in `directory`, whether or not `serve` is running."""
    settings, is_running = directory.settings, directory.is_locked
    live = _read_live_state(directory) if is_running else _LiveState()
    latest, completed = journal.get_latest_round(), journal.rounds.get_latest_done()
    detector = get_displayed_detector(settings)
    (column,) = get_matrix_columns(journal, detector, completed.number, completed.number)
    cells = {cell.client: cell for cell in column.cells}
    client_rows = journal.get_clients_by_name()
    is_finished = is_run_finished(directory, journal)
    clients = [
        _get_client_status(
            journal,
            standing,
            cells.get(standing.name),
            is_connected=standing.name in live.connected,
            is_in_progress=is_running and not is_finished,
        )
        for standing in get_client_standings(journal, client_rows.values())
    ]
    standing_counts = Counter(client.standing_label for client in clients)
    alarms = [
        AlertSummary(event="defence.alarm", message=alarm)
        for alarm in journal.notes.get_detector_alarms_note(detector).get()
    ]
    training_alerts = [
        AlertSummary(event=alert.event, message=alert.message)
        for alert in get_training_alerts(directory, journal)
    ]
    selection, primary = select_final_model(directory, journal), directory.primary_metric.name
    best = selection.best
    final_round = selection.final.number if is_finished else None
    return RunStatus(
        model=settings.run.model,
        round=latest.number,
        planned_round_count=settings.run.rounds,
        is_running=is_running,
        is_paused=journal.notes.paused.get(),
        is_finished=is_finished,
        wait_reason=live.wait_reason,
        alerts=[*alarms, *training_alerts, *live.alerts],
        verified_round=journal.get_latest_verified_round().number,
        detector=settings.defence.detector,
        defence=live.defence or f"detector {settings.defence.detector}",
        last_event_id=journal.events.get_last_id(),
        last_completed=CompletedRound(
            round=column.round,
            seconds=column.seconds,
            accuracy=completed.accuracy,
            loss=completed.loss,
            closed_at=completed.closed_at,
            update_status_counts=Counter(cell.update_status for cell in column.cells),
            flagged_count=sum(bool(cell.flagged) for cell in column.cells),
            metrics=completed.metrics,
            unanalysed_count=sum(cell.outcome == "not analysed" for cell in column.cells),
        ),
        standing_counts={standing: standing_counts[standing] for standing in Standing},
        clients=clients,
        primary_metric=primary,
        best=BestRound(round=best.number, metrics=best.metrics) if best else None,
        final_round=selection.final.number,
        export_advice=format_export_advice(selection, primary),
        is_stopped_early=is_stopped_early(directory, journal),
        site_evaluation=get_site_evaluation(directory, journal, client_rows, final_round),
        site_training=get_site_training(directory, journal, client_rows, completed.number),
        invited_count=standing_counts["invited"],
        is_responsive=live.is_responsive,
    )


def _get_client_status(
    journal: Journal,
    standing: ClientStanding,
    cell: MatrixCell | None,
    *,
    is_connected: bool,
    is_in_progress: bool,
) -> ClientStatus:
    privacy = journal.notes.get_privacy_note(standing.name).get()
    return ClientStatus(
        **vars(standing),
        is_connected=is_connected,
        score=cell.score if cell else None,
        threshold=cell.threshold if cell else None,
        privacy=PrivacySpend.model_validate(privacy) if privacy else None,
        is_offline=is_in_progress and standing.is_enrolled and not is_connected,
    )


def _read_live_state(directory: RunDirectory) -> _LiveState:
    try:
        state = json.loads(directory.live_file.read_text())
        heartbeat_age = time.time() - directory.live_file.stat().st_mtime
    except FileNotFoundError:  # the coordinator is still starting
        return _LiveState()
    is_responsive = heartbeat_age < HEARTBEAT_TIMEOUT_SECONDS
    return _LiveState.model_validate(state | {"is_responsive": is_responsive})
