"""Records the events for rounds and changes of standing, from which the log is written."""

from collections import Counter
from collections.abc import Sequence

from fedwarden_common.formatting import format_list
from fedwarden_common.log import log
from fedwarden_common.metrics import format_headline
from fedwarden_common.standing import EXCLUDED_STANDINGS
from fedwarden_server.alerts import get_training_alerts
from fedwarden_server.quality.early_stopping import is_stopped_early
from fedwarden_server.quality.final_model import format_export_advice, select_final_model
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.journal import Journal
from fedwarden_server.storage.rows import (
    BAN_EVENTS,
    ClientRow,
    Level,
    ParticipationRow,
    ParticipationStatus,
    RoundRow,
)

# With more clients than this, routine changes of standing are logged only with --verbose.
VERBOSE_LOG_MAX_CLIENTS = 20


def save_client_change(
    journal: Journal,
    before: ClientRow,
    after: ClientRow,
    round_number: int,
    reason: str,
    by: str = "policy",
) -> None:
    """Stores `after`. If its standing differs from `before`, logs that with `reason` and `by`."""
    journal.clients.put(after)
    if after.standing is before.standing:
        return
    if before.standing in EXCLUDED_STANDINGS and after.standing not in EXCLUDED_STANDINGS:
        name, description = "unbanned", f"is unbanned and now {after.standing}"
    else:
        name, description = after.standing.value, f"is now {after.standing}"
    level: Level = "warning" if after.standing in EXCLUDED_STANDINGS else "info"
    if f"client.{name}" not in BAN_EVENTS and journal.count_clients() > VERBOSE_LOG_MAX_CLIENTS:
        level = "debug"  # the round summary counts the flags
    journal.record_event(
        level,
        f"client.{name}",
        f"{after.name} {description}: {reason}",
        round=round_number,
        client=after.name,
        standing=after.standing,
        reason=reason,
        by=by,
    )


def record_fit_failure(journal: Journal, round_number: int, cause: str) -> None:
    """Records that the step of round `round_number` is plain FedAvg, because of `cause`."""
    message = (
        f"round {round_number} uses unfitted weights, because the fit failed: {cause}. If the "
        "model has no gradient in eval mode, set defence.fit = false."
    )
    journal.record_event("warning", "round.unfitted", message, round=round_number)


def record_round_closed(
    journal: Journal, round_number: int, rows: Sequence[ParticipationRow]
) -> None:
    """Logs the close of a round, and the trusted clients in `rows` that did not respond."""
    if missed := [
        row.client for row in rows if row.outcome is ParticipationStatus.MISSED and row.was_trusted
    ]:
        message = f"round {round_number} closed without a response from {format_list(missed)}"
        journal.record_event("warning", "round.missed", message, round=round_number, clients=missed)
    journal.record_event(
        "debug", "round.closed", f"round {round_number} closed", round=round_number
    )


def record_round_done(directory: RunDirectory, journal: Journal, round_: RoundRow) -> None:
    """Logs the summary of the finished `round_`, and each training alert that is new."""
    settings, primary = directory.settings, directory.primary_metric.name
    rows = journal.participations.get_by_round(round_.number)
    status_counts = Counter(row.outcome for row in rows)
    used_count = sum(row.cleared for row in rows)
    flagged = journal.findings.get_flagged(round_.number, settings.defence.detector)
    seconds = (round_.closed_at or round_.opened_at) - round_.opened_at

    parts = [f"{used_count} of {len(rows)} updates used"]
    if round_.restored_from is not None:
        parts = [f"restored round {round_.restored_from}"]
    if flagged:
        parts.append(f"{len(flagged)} flagged")
    if settings.defence.detector != "none":
        finding_count = journal.findings.count_by_round(round_.number, settings.defence.detector)
        if (unanalysed_count := status_counts[ParticipationStatus.ACCEPTED] - finding_count) > 0:
            parts.append(f"{unanalysed_count} not analysed")
    parts += [
        f"{status_counts[status]} {status}"
        for status in (
            ParticipationStatus.REFUSED,
            ParticipationStatus.SKIPPED,
            ParticipationStatus.MISSED,
        )
        if status_counts[status]
    ]
    if headline := format_headline(round_.metrics, primary):
        parts.append(headline)
    journal.record_event(
        "info",
        "round.done",
        f"round {round_.number} of {settings.run.rounds}: {', '.join(parts)} ({seconds:.1f} s)",
        round=round_.number,
        asked=len(rows),
        used=used_count,
        flagged=len(flagged),
        accuracy=round_.accuracy,
        loss=round_.loss,
        seconds=seconds,
        primary_metric=primary,
        metrics=round_.metrics,
    )
    alerts, active_events = (
        get_training_alerts(directory, journal),
        journal.notes.active_alerts.get(),
    )
    for alert in alerts:
        if alert.event not in active_events:
            journal.record_event("warning", *alert, round=round_.number)
    if (events := [alert.event for alert in alerts]) != active_events:
        journal.notes.active_alerts.set(events)


def log_run_finished(directory: RunDirectory, journal: Journal) -> None:
    """Logs the metrics of the finished run's final model, and how to export it."""
    selection, primary = select_final_model(directory, journal), directory.primary_metric.name
    final, last_number = selection.final, journal.get_latest_round().number
    headline = format_headline(final.metrics, primary)
    sentences = [
        f"the run is complete at {headline}." if headline else "the run is complete.",
        format_export_advice(selection, primary),
    ]
    if has_stopped_early := is_stopped_early(directory, journal):
        rounds = directory.settings.run.rounds
        sentences.append(
            f"It stopped early, after round {last_number} of {rounds}. "
            f"`fedwarden serve --rounds {rounds + last_number}` extends it."
        )
    log(
        "info",
        "run.finished",
        " ".join(sentences),
        round=last_number,
        accuracy=final.accuracy,
        primary_metric=primary,
        metrics=final.metrics,
        final_round=final.number,
        best_round=selection.best.number if selection.best else None,
        stopped_early=has_stopped_early,
    )
