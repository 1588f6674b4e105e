"""The series that trackers receive. To add one, add it to the values of a `MetricBatch`."""

import re
from typing import NamedTuple

from xxhash import xxh32_hexdigest

from fedwarden_common.metrics import Metrics
from fedwarden_server.queries.results import SiteSummary
from fedwarden_server.queries.site_metrics import get_site_evaluation, get_site_training
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.journal import Journal

MAX_SITE_COUNT = 50  # with more, only the pooled and the worst values get a series
_MAX_NAME_LENGTH = 80  # of each part of a key. MLflow allows 250 characters in all.


class MetricBatch(NamedTuple):
    """Values by series key for one round. `time` is the Unix time at which that round closed."""

    round: int
    time: float
    values: Metrics


def read_round_batch(directory: RunDirectory, journal: Journal, round_number: int) -> MetricBatch:
    """Returns the validation metrics, update counts and training metrics of a done round."""
    round_ = journal.get_round(round_number)
    values = _prefix_keys("validation", round_.metrics)
    if rows := journal.participations.get_by_round(round_number):  # unless they are pruned
        flagged = journal.findings.get_flagged(round_number, directory.settings.defence.detector)
        counts = {"used": sum(row.cleared for row in rows), "flagged": len(flagged)}
        values |= _prefix_keys("updates", {name: float(count) for name, count in counts.items()})
    summary = get_site_training(directory, journal, journal.get_clients_by_name(), round_number)
    values |= _convert_summary("site_training", summary)
    return MetricBatch(round_number, round_.closed_at or round_.opened_at, values)


def read_site_batch(directory: RunDirectory, journal: Journal, round_number: int) -> MetricBatch:
    """Returns the sites' evaluations of the model of `round_number`, which must have some."""
    round_ = journal.get_round(round_number)
    summary = get_site_evaluation(directory, journal, journal.get_clients_by_name(), round_number)
    values = _convert_summary("site_evaluation", summary)
    return MetricBatch(round_number, round_.closed_at or round_.opened_at, values)


def _convert_summary(prefix: str, summary: SiteSummary | None) -> Metrics:
    if not summary or not summary.worst_site:
        return {}
    ranking_metric = summary.ranking_metric
    worst = {ranking_metric: summary.sites[0].metrics[ranking_metric]}
    values = _prefix_keys(f"{prefix}/pooled", summary.pooled)
    values |= _prefix_keys(f"{prefix}/worst", worst)
    for site in summary.sites if len(summary.sites) <= MAX_SITE_COUNT else ():
        if site.is_pooled:
            metrics = {name: site.metrics[name] for name in summary.pooled if name in site.metrics}
            values |= _prefix_keys(f"{prefix}/sites/{_encode_name(site.client)}", metrics)
    return values


def _prefix_keys(prefix: str, metrics: Metrics) -> Metrics:
    return {f"{prefix}/{_encode_name(name)}": value for name, value in metrics.items()}


def _encode_name(name: str) -> str:
    """Returns `name` in the characters that MLflow accepts. A hash keeps changed names distinct."""
    encoded = re.sub(r"[^\w.\- ]|^\.|^$", "_", name)[:_MAX_NAME_LENGTH]
    return name if encoded == name else f"{encoded}-{xxh32_hexdigest(name.encode())}"
