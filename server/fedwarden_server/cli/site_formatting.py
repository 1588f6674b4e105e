"""Formats the metrics that sites report, for `status` and `explain`."""

from collections.abc import Iterator, Mapping, Sequence

from fedwarden_server.cli.tables import format_table
from fedwarden_server.queries.results import ClientHistory, RunStatus, SiteMetrics

MAX_METRIC_COLUMNS = 6  # --json has them all


def format_site_summaries(status: RunStatus, max_row_count: int | None) -> Iterator[str]:
    """Yields the sites' evaluations, the worst first, with at most `max_row_count` sites."""
    lines = [("Training", status.site_training), ("Sites", status.site_evaluation)]
    if rows := [(label, summary.format_summary()) for label, summary in lines if summary]:
        yield ""
        yield from format_table(rows)
    if not (summary := status.site_evaluation):
        return
    names = list(summary.pooled or [summary.ranking_metric])[:MAX_METRIC_COLUMNS]
    sites = summary.sites[:max_row_count]
    table_rows = [
        (
            site.client,
            *_format_site_cells(site, names),
            "" if site.is_pooled else "banned: not in the mean",
        )
        for site in sites
    ]
    table_rows.append(("mean of sites", "", *_format_values(summary.pooled, names), ""))
    yield ""
    yield from format_table(table_rows, ("SITE", "EXAMPLES", *names, ""))
    if omitted_count := len(summary.sites) - len(sites):
        yield f"and {omitted_count} more: --all lists them"


def format_privacy_spends(status: RunStatus, max_row_count: int | None) -> Iterator[str]:
    """Yields the privacy spends of at most `max_row_count` sites, the most depleted first."""
    spends = [(client.name, client.privacy) for client in status.clients if client.privacy]
    spends.sort(key=lambda entry: -entry[1].epsilon / entry[1].max_epsilon)
    rows = [
        (
            name,
            *(f"{value:.4g}" for value in (spend.epsilon, spend.max_epsilon, spend.delta)),
            "exhausted: skips rounds" if spend.exhausted else "",
        )
        for name, spend in spends[:max_row_count]
    ]
    if rows:
        yield ""
        yield from format_table(rows, ("PRIVACY (SELF-REPORTED)", "EPSILON", "BUDGET", "DELTA", ""))
    if omitted_count := len(spends) - len(rows):
        yield f"and {omitted_count} more: --all lists them"


def format_client_metrics(history: ClientHistory) -> Iterator[str]:
    """Yields a table of the training metrics and one of the evaluations that a client reported."""
    tables = {"TRAINING IN ROUND": history.training, "MODEL OF ROUND": history.evaluations}
    for title, reports in tables.items():
        if reports:
            names = list(reports[-1].metrics)
            rows = [(str(report.round), *_format_site_cells(report, names)) for report in reports]
            yield ""
            yield from format_table(rows, (f"{title} (SELF-REPORTED)", "EXAMPLES", *names))


def _format_site_cells(site: SiteMetrics, names: Sequence[str]) -> list[str]:
    return [f"{site.samples:,}", *_format_values(site.metrics, names)]


def _format_values(metrics: Mapping[str, float], names: Sequence[str]) -> list[str]:
    return [f"{metrics[name]:.4g}" if name in metrics else "-" for name in names]
