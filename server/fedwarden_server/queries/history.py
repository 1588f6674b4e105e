"""The history of a whole run, and the data of a report."""

import time

from fedwarden_common.metrics import MetricSpec, get_metric_label, is_percentage
from fedwarden_server.queries.client_history import get_finding_details
from fedwarden_server.queries.results import (
    ChartMarker,
    EventSummary,
    MetricSeries,
    QualityPoint,
    RunHistory,
    RunReport,
)
from fedwarden_server.queries.round_matrix import (
    get_displayed_detector,
    get_matrix_columns,
    get_max_round_count,
)
from fedwarden_server.queries.status import get_run_status
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.journal import Journal

_MAX_MARKER_COUNT = 1000
_MAX_EVENT_COUNT = 100  # of round summaries, and again of all other events
_REPORT_FINDING_COUNT = 600  # with details, from a report's last rounds


def get_run_history(directory: RunDirectory, journal: Journal) -> RunHistory:
    """Returns the validation metrics of every completed round, the bans, and the latest events."""
    events = [
        *journal.events.get_by_name("round.done", limit=_MAX_EVENT_COUNT),
        *journal.events.get_notable(_MAX_EVENT_COUNT),
    ]
    events.sort(key=lambda event: event.id or 0)
    history = journal.reports.get_metric_history()
    return RunHistory(
        quality=[QualityPoint(n, row.get("accuracy"), row.get("loss")) for n, row in history],
        metrics=[
            _create_series(spec, [row.get(spec.name) for _, row in history])
            for spec in directory.manifest.list_metrics(directory.settings)
        ],
        markers=list(map(ChartMarker._make, journal.reports.get_chart_markers(_MAX_MARKER_COUNT))),
        events=[EventSummary.model_validate(event, from_attributes=True) for event in events],
        classes=directory.manifest.contract.classes,
        detector=get_displayed_detector(directory.settings),
        max_round_count=get_max_round_count(journal),
        retraction_window=directory.settings.run.keep_updates,
    )


def _create_series(spec: MetricSpec, values: list[float | None]) -> MetricSeries:
    return MetricSeries(
        name=spec.name,
        label=get_metric_label(spec.name),
        higher_is_better=spec.higher_is_better,
        is_percentage=all(is_percentage(spec.name, value or 0) for value in values),
        values=values,
    )


def get_run_report(directory: RunDirectory, journal: Journal, last_round: int) -> RunReport:
    """Returns the data of a report whose round matrix ends at `last_round` or the latest round."""
    detector = get_displayed_detector(directory.settings)
    status = get_run_status(directory, journal)
    last_round = min(last_round, status.round)
    first_round = max(1, last_round - get_max_round_count(journal) + 1)
    last_completed = min(last_round, status.last_completed.round)
    first_detailed = last_completed - _REPORT_FINDING_COUNT // (len(status.clients) + 1)
    findings = journal.findings.get_for_report(
        detector, first_round, first_detailed, last_completed
    )
    return RunReport(
        status=status,
        run_history=get_run_history(directory, journal),
        matrix=get_matrix_columns(journal, detector, first_round, last_round),
        findings=get_finding_details(journal, findings),
        created_at=time.time(),
    )
