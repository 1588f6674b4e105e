"""Prometheus gauges for the metrics that sites report, with a bounded number of series."""

from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from fedwarden_server.queries.results import RunStatus


def collect_site_gauges(status: RunStatus, max_site_count: int) -> Iterator[Metric]:
    """Yields the pooled metrics, and the ranking metric of the worst `max_site_count` sites."""
    means = GaugeMetricFamily(
        "fedwarden_site_mean",
        "Weighted mean of the values that sites report, without banned sites.",
        labels=["stage", "metric"],
    )
    stages = {"training": status.site_training, "evaluation": status.site_evaluation}
    for stage, summary in stages.items():
        for name, value in (summary.pooled if summary else {}).items():
            means.add_metric([stage, name], value)
    yield means
    if not (summary := status.site_evaluation):
        return
    yield GaugeMetricFamily(
        "fedwarden_site_evaluation_round", "The round whose model the sites scored.", summary.round
    )
    labels, name = ["client", "metric"], summary.ranking_metric
    sites = [site for site in summary.sites if site.is_pooled and name in site.metrics]
    for gauge_name, description, count in (
        (
            "site_evaluation",
            f"As reported by the {max_site_count} worst-served sites.",
            max_site_count,
        ),
        ("site_evaluation_worst", "As reported by the worst-served site.", 1),
    ):
        gauge = GaugeMetricFamily(f"fedwarden_{gauge_name}", description, labels=labels)
        for site in sites[:count]:
            gauge.add_metric([site.client, name], site.metrics[name])
        yield gauge
