import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from fedwarden_common.metrics import MetricSpec
from fedwarden_common.standing import Standing
from fedwarden_server.cli.formatting import format_client_history, format_status
from fedwarden_server.queries.client_history import get_client_history
from fedwarden_server.queries.status import get_run_status
from fedwarden_server.storage.rows import ClientRow, SiteEvaluationRow
from fedwarden_server.web.metrics import render_metrics
from support.harness import create_run_directory


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = create_run_directory(tmp_path_factory.mktemp("run"))
    journal = directory.open_journal(durable=False)
    journal.clients.put(*(ClientRow(name=name) for name in "abc"))
    journal.clients.put(ClientRow(name="mallory", override=Standing.BANNED))
    yield directory, journal
    journal.close()


def store_reports(journal, round_number, **reports):
    journal.site_evaluations.put(
        *(
            SiteEvaluationRow(round=round_number, client=name, samples=count, metrics=metrics)
            for name, (count, metrics) in reports.items()
        )
    )


def summarize_reports(run, specs=(), **reports):
    directory, journal = run
    directory.manifest.metrics = specs
    journal.site_evaluations.delete_through(9)
    store_reports(journal, 1, **reports)
    return get_run_status(directory, journal).site_evaluation


def test_every_view_limits_counts_and_leaves_a_banned_site_out(run):
    directory, journal = run
    name = 'dice "x" \\'
    values = {"a": (100, 0.9), "b": (300, 0.6), "c": (10**9, 0.8), "mallory": (500, -7)}
    summary = summarize_reports(run, **{k: (n, {name: v}) for k, (n, v) in values.items()})
    expected = (100 * 0.9 + 300 * 0.6 + 300 * 0.8) / 700
    assert summary.pooled == {name: pytest.approx(expected)}
    assert [site.client for site in summary.sites] == ["b", "c", "a", "mallory"]

    lines = format_status(get_run_status(directory, journal), directory.root, show_all=False)
    text = " ".join(" ".join(lines).split())
    assert "0.7286 (weighted mean of the values that 3 site(s) report); worst: b, 0.6" in text
    assert "mallory 500 -7 banned: not in the mean" in text
    history = get_client_history(directory, journal, journal.get_client("b"), 1, 5)
    assert list(format_client_history(history, directory.root))[-1].split() == ["1", "300", "0.6"]
    families = text_string_to_metric_families(render_metrics(directory, journal).decode())
    samples = {family.name: [(s.labels, s.value) for s in family.samples] for family in families}
    assert samples["fedwarden_site_evaluation_worst"] == [({"client": "b", "metric": name}, 0.6)]
    assert samples["fedwarden_site_mean"] == [
        ({"stage": "evaluation", "metric": name}, pytest.approx(expected))
    ]


@pytest.mark.parametrize(
    ("primary", "names", "expected"),
    [
        ("cost", ["accuracy", "cost"], ("cost", "c")),
        ("cost", ["loss", "val_AUC"], ("val_AUC", "a")),
        (None, ["count", "test_rmse"], ("test_rmse", "c")),
        (None, ["kappa"], ("kappa", "a")),
    ],
)
def test_the_worst_site_follows_the_direction_of_the_ranking_metric(run, primary, names, expected):
    specs = (MetricSpec(name=primary, higher_is_better=False),) if primary else ()
    reports = {site: (1, dict.fromkeys(names, index)) for index, site in enumerate("abc")}
    summary = summarize_reports(run, specs, **reports)
    assert (summary.ranking_metric, summary.worst_site) == expected


def test_one_site_chooses_neither_the_ranking_metric_nor_the_round(run):
    directory, journal = run
    specs = (MetricSpec(name="auroc", higher_is_better=True),)
    summarize_reports(run, specs, a=(1, {"loss": 1}), b=(1, {"loss": 2}), c=(1, {"auroc": 0}))
    store_reports(journal, 2, c=(1, {"auroc": 0}))
    summary = get_run_status(directory, journal).site_evaluation
    assert (summary.round, summary.ranking_metric, summary.worst_site) == (1, "loss", "b")
    journal.prune_history(1)
    assert [row.round for row in journal.site_evaluations.get_all()] == [2]


METRICS = st.dictionaries(st.sampled_from(["loss", "f1", "x"]), st.floats(-1e30, 1e30), min_size=1)
REPORTS = st.tuples(st.integers(1, 2**53), METRICS)


@given(st.dictionaries(st.sampled_from(["a", "b", "c", "mallory"]), REPORTS, min_size=1))
def test_a_pooled_value_lies_between_those_of_the_unbanned_sites(run, reports):
    summary = summarize_reports(run, **reports)
    assert (summary.worst_site or "only banned") in summary.format_summary()
    for name, pooled in summary.pooled.items():
        values = [m[name] for site, (_, m) in reports.items() if site != "mallory" and name in m]
        tolerance = 1e-9 * max(1, *map(abs, values))
        assert min(values) - tolerance <= pooled <= max(values) + tolerance
