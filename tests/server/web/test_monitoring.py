import json
import re
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

from fedwarden_lab.ports import find_free_ports
from support.harness import wait_until

MONITORING = Path(__file__).parents[3] / "deploy" / "monitoring"
CONFIG, RULES = (MONITORING / "prometheus" / name for name in ("prometheus.yml", "alerts.yml"))
STEP_SECONDS = 3  # three scrape intervals, like the step of the dashboard's annotations


class Prometheus:
    """The program at `path`, which scrapes `run` every second with the project's configuration."""

    def __init__(self, path, run):
        self._address, directory = f"127.0.0.1:{find_free_ports()}", run.work_directory
        config = CONFIG.read_text().replace("dashboard:7402", f"127.0.0.1:{run.port + 2}")
        config = re.sub(r"interval: \d+s", "interval: 1s", config).replace("alerts.yml", str(RULES))
        (directory / "prometheus.yml").write_text(config)
        flags = [
            f"--config.file={directory / 'prometheus.yml'}",
            f"--storage.tsdb.path={directory / 'series'}",
            f"--web.listen-address={self._address}",
            "--scrape.discovery-reload-interval=100ms",  # the default delays the first scrape
        ]
        run.spawn([path, *flags], directory / "prometheus.log")

    def query(self, expression, endpoint="query", **parameters):
        query = urlencode({"query": expression, **parameters})
        url = f"http://{self._address}/api/v1/{endpoint}?{query}"
        with suppress(OSError), build_opener(ProxyHandler({})).open(url) as response:
            if series := json.load(response)["data"]["result"]:
                return series
        time.sleep(0.2)  # the caller may be polling
        return []

    def query_values(self, expression):
        return [float(row["value"][1]) for row in self.query(expression)]

    def query_range(self, expression, end_offset=0):
        end = time.time() + end_offset
        start = end - 100 * STEP_SECONDS
        return self.query(expression, "query_range", start=start, end=end, step=STEP_SECONDS)


def test_promtool_accepts_the_rules_and_they_fire_as_expected(find_program):
    cases = Path(__file__).with_name("alert_cases.yml")
    for arguments in (
        ["check", "config", CONFIG],
        ["check", "rules", RULES],
        ["test", "rules", cases],
    ):
        subprocess.run([find_program("promtool"), *arguments], check=True)


def test_a_real_prometheus_scrapes_every_series_that_the_rules_and_grafana_use(
    new_run, write_history, find_program, get
):
    run = new_run(run={"rounds": 9}, defence={"detector": "median"})
    write_history(run, ["mallory", *(f"c{n}" for n in range(999))], 3, accuracy=[0.8, 0.9, 0.5])
    run.serve()
    exposition = get(run, "/metrics").text
    subprocess.run(
        [find_program("promtool"), "check", "metrics"], input=exposition.encode(), check=True
    )
    assert len(re.findall("^[a-z]", exposition, re.MULTILINE)) < 80

    prometheus = Prometheus(find_program("prometheus"), run)
    query_prometheus = prometheus.query_values
    wait_until(lambda: query_prometheus('ALERTS{alertname="FedwardenModelDeclining"}'))
    wait_until(lambda: query_prometheus(f"up offset {STEP_SECONDS}s"))
    assert query_prometheus('fedwarden_clients{standing="banned"}') == [1]
    assert query_prometheus('fedwarden_client_suspicion_ratio{client="mallory"}') == [9 / 4]
    assert query_prometheus("fedwarden_accuracy_ratio") == [0.5]
    assert query_prometheus('fedwarden_round_updates{fate="used"}') == [999]

    for selector in re.findall(r"fedwarden_\w+(?:\{.*?\})?", RULES.read_text()):
        assert query_prometheus(selector), selector

    dashboard = json.loads((MONITORING / "grafana" / "dashboards" / "fedwarden.json").read_text())
    for target in (target for panel in dashboard["panels"] for target in panel["targets"]):
        series = (prometheus.query if target.get("instant") else prometheus.query_range)(
            target["expr"]
        )
        legend_labels = re.findall(r"\{\{(\w+)\}\}", target["legendFormat"])
        legends = {tuple(row["metric"][label] for label in legend_labels) for row in series}
        assert len(legends) == len(series) > 0, target["expr"]

    run.apply_action("ban", "c1")
    run.apply_action("unban", "mallory")
    wait_until(lambda: query_prometheus('fedwarden_events_total{event="client.unbanned"} > 0'))
    for annotation in dashboard["annotations"]["list"]:
        expression = annotation["expr"].replace("$__interval", f"{STEP_SECONDS}s")
        # Each event is marked once, however the steps are aligned with the scrapes.
        for offset in range(STEP_SECONDS):
            series = prometheus.query_range(expression, end_offset=STEP_SECONDS + offset)
            assert [len(row["values"]) for row in series] == [1], expression


def test_serve_exits_only_after_prometheus_has_scraped_the_finished_run(new_run, find_program):
    run = new_run(run={"rounds": 1, "min_clients": 1}).serve()
    prometheus, (client,) = Prometheus(find_program("prometheus"), run), run.connect_clients("a")
    wait_until(lambda: prometheus.query_values("fedwarden_finished") == [0])
    client.submit_update(1)
    run.finish()
    wait_until(lambda: prometheus.query_values("up") == [0])
    assert prometheus.query_values("last_over_time(fedwarden_finished[7d])") == [1]
