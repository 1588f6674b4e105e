"""Prometheus metrics. They are read from the journal at each scrape, so a restart resets none."""

import shutil
from collections.abc import Iterator, Mapping

from prometheus_client import PROCESS_COLLECTOR, CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from fedwarden_server.alerts import ALERT_EVENTS
from fedwarden_server.queries.results import RunStatus
from fedwarden_server.queries.status import get_run_status
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.journal import Journal
from fedwarden_server.storage.rows import BAN_EVENTS
from fedwarden_server.web.site_gauges import collect_site_gauges

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
MAX_CLIENT_SERIES = 20  # of each metric that is labelled with a client name
_UPDATE_STATUSES = ("used", "left out", "retracted", "refused", "skipped", "missed", "discarded")
_COUNTED_EVENTS = (*BAN_EVENTS, "client.suspect", "defence.alarm", "update.retracted")


def render_metrics(directory: RunDirectory, journal: Journal) -> bytes:
    """Returns the metrics of the run and of this process in Prometheus's text format."""
    registry = CollectorRegistry()
    registry.register(_RunCollector(directory, journal))
    registry.register(PROCESS_COLLECTOR)
    return generate_latest(registry)


class _RunCollector:
    def __init__(self, directory: RunDirectory, journal: Journal) -> None:
        self._directory, self._journal = directory, journal

    def collect(self) -> Iterator[Metric]:
        with self._journal.read_transaction():
            status = get_run_status(self._directory, self._journal)
        yield from _collect_unlabelled_gauges(status, shutil.disk_usage(self._directory.state).free)
        yield from _collect_labelled_gauges(status)
        yield from collect_site_gauges(status, MAX_CLIENT_SERIES)
        events = CounterMetricFamily("fedwarden_events", "Events in the journal.", labels=["event"])
        for event in _COUNTED_EVENTS:
            events.add_metric([event], self._journal.events.count_by_name(event))
        yield events


def _collect_unlabelled_gauges(status: RunStatus, free_bytes: int) -> Iterator[Metric]:
    completed, best = status.last_completed, status.best
    gauges: list[tuple[str, str, float | None]] = [
        ("round", "The latest round number.", status.round),
        ("rounds_planned", "The value of run.rounds.", status.planned_round_count),
        ("round_vetted", "The latest round that passed analysis.", status.verified_round),
        (
            "round_closed_timestamp_seconds",
            "When the last completed round closed.",
            completed.closed_at,
        ),
        ("paused", "1 while an operator has paused the run.", status.is_paused),
        ("finished", "1 once the last round is verified.", status.is_finished),
        ("accuracy_ratio", "Validation accuracy of the verified model.", completed.accuracy),
        ("loss", "Validation loss of the verified model.", completed.loss),
        ("round_best", "The round with the best primary metric.", best.round if best else None),
        ("stopped_early", "1 if early stopping has finished the run.", status.is_stopped_early),
        ("clients_connected", "Clients with an open control stream.", status.connected_count),
        (
            "round_flagged_updates",
            "Updates flagged in the last completed round.",
            completed.flagged_count,
        ),
        ("disk_free_bytes", "Free space under the run directory.", free_bytes),
    ]
    for name, description, value in gauges:
        if value is not None:
            yield GaugeMetricFamily(f"fedwarden_{name}", description, float(value))


def _collect_labelled_gauges(status: RunStatus) -> Iterator[Metric]:
    completed, active_alerts = status.last_completed, {alert.event for alert in status.alerts}
    scored_clients = [client for client in status.clients if client.threshold]
    scored_clients.sort(key=lambda client: client.score_ratio, reverse=True)
    primary = status.primary_metric
    yield _create_gauge(
        "validation_metric",
        "Validation metrics of the verified model.",
        "metric",
        completed.metrics,
    )
    yield _create_gauge(
        "primary_metric",
        "The primary metric of the verified model.",
        "metric",
        {primary: completed.metrics.get(primary)},
    )
    yield _create_gauge(
        "primary_metric_best",
        "The primary metric of the best round.",
        "metric",
        {primary: status.best.metrics[primary] if status.best else None},
    )
    yield _create_gauge(
        "clients",
        "Clients by standing.",
        "standing",
        {standing.value: count for standing, count in status.standing_counts.items()},
    )
    yield _create_gauge(
        "round_updates",
        "Updates of the last completed round, by status.",
        "fate",
        {name: completed.update_status_counts.get(name, 0) for name in _UPDATE_STATUSES},
    )
    yield _create_gauge(
        "round_duration_seconds",
        "The last completed round, its slowest training and upload, and its analysis.",
        "part",
        dict(completed.seconds),
    )
    yield _create_gauge(
        "concern",
        "1 while the alert of that name applies.",
        "event",
        {event: event in active_alerts for event in ALERT_EVENTS},
    )
    yield _create_gauge(
        "client_suspicion_ratio",
        f"Score over threshold in the last completed round, for the {MAX_CLIENT_SERIES} highest.",
        "client",
        {client.name: client.score_ratio for client in scored_clients[:MAX_CLIENT_SERIES]},
    )


def _create_gauge(
    name: str, description: str, label: str, values: Mapping[str, float | None]
) -> Metric:
    family = GaugeMetricFamily(f"fedwarden_{name}", description, labels=[label])
    for label_value, value in values.items():
        if value is not None:
            family.add_metric([label_value], float(value))
    return family
