"""The metrics that sites report, by site and pooled. They are claims, and only ever displayed."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from math import fsum

from fedwarden_common.metrics import MetricSpec
from fedwarden_common.site_metrics import MAX_METRIC_COUNT
from fedwarden_common.standing import EXCLUDED_STANDINGS, Standing
from fedwarden_server.aggregation.sample_counts import SampleCounts
from fedwarden_server.queries.results import SiteMetrics, SiteSummary
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.journal import Journal
from fedwarden_server.storage.rows import ClientRow, ParticipationRow, SiteEvaluationRow

# Words that give the direction of a metric that the run's task does not define.
_LOWER_IS_BETTER = re.compile(
    r"loss|error|entropy|perplexity|brier|distance|hausdorff"
    r"|(?<![a-z])(err|r?mse|mae|mape|nll|b?ce|ece|ppl|fpr|fnr|[wc]er|hd)(?![a-z])"
)
_HIGHER_IS_BETTER = re.compile(r"acc|au(ro|pr)?c|f1|dice|iou|r2|precision|recall")

type _Report = SiteEvaluationRow | ParticipationRow


def get_site_evaluation(
    directory: RunDirectory,
    journal: Journal,
    clients: Mapping[str, ClientRow],
    final_round: int | None,
) -> SiteSummary | None:
    """Returns the sites' results for one verified model, or None if no site has reported.

    That is the model of `final_round`, or else the newest whose reports are not still arriving.
    """
    table = journal.site_evaluations
    rows = [] if final_round is None else table.get_by_round(final_round)
    rows = rows or max(map(table.get_by_round, table.get_recent_rounds(2)), key=len, default=[])
    return _summarize_reports(directory, clients, rows)


def get_site_training(
    directory: RunDirectory, journal: Journal, clients: Mapping[str, ClientRow], round_number: int
) -> SiteSummary | None:
    """Returns the training metrics that came with the updates of round `round_number`, or None."""
    rows = journal.participations.get_reporting(round_number)
    return _summarize_reports(directory, clients, rows)


def get_client_evaluations(
    journal: Journal, client: ClientRow, last_round: int, round_count: int
) -> list[SiteMetrics]:
    """Returns the last `round_count` evaluations by `client`, up to round `last_round`."""
    rows = journal.site_evaluations.get_by_client(client.name, last_round, round_count)
    return [_convert_report(row, client) for row in rows]


def get_client_training(
    journal: Journal, client: ClientRow, last_round: int, round_count: int
) -> list[SiteMetrics]:
    """As `get_client_evaluations`, for the training metrics."""
    rows = journal.participations.get_reporting_by_client(client.name, last_round, round_count)
    return [_convert_report(row, client) for row in rows]


def _convert_report(row: _Report, client: ClientRow) -> SiteMetrics:
    return SiteMetrics(
        client=row.client,
        round=row.round,
        samples=row.samples,
        metrics=row.metrics or {},
        is_pooled=client.standing not in EXCLUDED_STANDINGS,
    )


def _summarize_reports(
    directory: RunDirectory, clients: Mapping[str, ClientRow], rows: Sequence[_Report]
) -> SiteSummary | None:
    if not rows:
        return None
    sites = [_convert_report(row, clients[row.client]) for row in rows]
    pooled_sites = [site for site in sites if site.is_pooled]
    manifest = directory.manifest
    run_specs = manifest.list_metrics(directory.settings) if manifest.metrics else []
    specs = _rank_metrics(run_specs, pooled_sites or sites)
    name, sign = specs[0].name, 1 if specs[0].higher_is_better else -1
    sites.sort(key=lambda s: (not s.is_pooled, sign * s.metrics.get(name, sign * float("inf"))))
    confirmed = directory.settings.defence.sample_counts
    return SiteSummary(
        round=rows[0].round,
        ranking_metric=name,
        higher_is_better=specs[0].higher_is_better,
        worst_site=sites[0].client if pooled_sites else None,
        pooled={
            spec.name: _pool_metric(spec.name, pooled_sites, clients, confirmed)
            for spec in specs
            if pooled_sites
        },
        sites=sites,
    )


def _rank_metrics(
    run_specs: Sequence[MetricSpec], sites: Sequence[SiteMetrics]
) -> list[MetricSpec]:
    """Returns the reported metrics, the one that best compares `sites` first.

    One that at least half of the sites report comes first, so that no single site chooses it. Among
    those the order is the task's, then known scores, known losses, and the rest.
    """
    site_counts = Counter(name for site in sites for name in site.metrics)
    indices = {spec.name: index for index, spec in enumerate(run_specs)}

    def get_sort_key(name: str) -> tuple[bool, int, bool, bool, int, str]:
        is_loss = bool(_LOWER_IS_BETTER.search(name.lower()))
        is_unknown = not (is_loss or _HIGHER_IS_BETTER.search(name.lower()))
        is_rare = 2 * site_counts[name] < len(sites)
        return (
            is_rare,
            indices.get(name, len(indices)),
            is_unknown,
            is_loss,
            -site_counts[name],
            name,
        )

    return [
        run_specs[indices[name]]
        if name in indices
        else MetricSpec(name=name, higher_is_better=not _LOWER_IS_BETTER.search(name.lower()))
        for name in sorted(site_counts, key=get_sort_key)[:MAX_METRIC_COUNT]
    ]


def _pool_metric(
    name: str,
    sites: Sequence[SiteMetrics],
    clients: Mapping[str, ClientRow],
    confirmed: Mapping[str, int],
) -> float:
    reporting = {site.client: site for site in sites if name in site.metrics}
    claims = {client: site.samples for client, site in reporting.items()}
    trusted = [client for client in claims if clients[client].standing is Standing.TRUSTED]
    weights = SampleCounts.from_claims(claims, trusted, confirmed).get_weights()
    return fsum(weight * reporting[client].metrics[name] for client, weight in weights.items())
