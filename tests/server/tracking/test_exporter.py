import json
import logging
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fedwarden_server.storage.rows import SiteEvaluationRow
from fedwarden_server.tracking import exporter
from fedwarden_server.tracking.exporter import export_metrics
from support.harness import wait_until


class MlflowMock(BaseHTTPRequestHandler):
    """The calls of MLflow's REST API that the tracker makes, for one experiment."""

    def do_POST(self):
        server, path = self.server, self.path.split("?")[0].split("/mlflow/")[-1]
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        server.authorizations.append(self.headers["Authorization"])
        if server.is_available:
            if path == "runs/create":
                server.runs.append({"info": {"run_id": "a" * 32, "status": "RUNNING"}})
            elif path == "runs/update":
                server.runs[0]["info"]["status"] = body["status"]
            server.metrics += body.get("metrics", [])
        response = {
            "experiments/get-by-name": {"experiment": {"experiment_id": "1"}},
            "runs/search": {"runs": server.runs},
            "runs/create": {"run": next(iter(server.runs), None)},
        }.get(path, {})
        self.send_response(200 if server.is_available else 503)
        self.end_headers()
        self.wfile.write(json.dumps(response).encode())

    do_GET = do_POST  # noqa: N815

    def log_message(self, *_):
        pass


@pytest.fixture
def mlflow_server(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | {"MLFLOW_TRACKING_TOKEN": "secret"})
    with ThreadingHTTPServer(("127.0.0.1", 0), MlflowMock) as server:
        server.runs, server.metrics, server.authorizations, server.is_available = [], [], [], True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def run_rounds(run, count):
    journal = run.engine.journal
    for _ in range(count):
        number = run.run_round({"north": 1, "south": 1})
        metrics = {"loss": 1 / number, "hits@5": 1, "hits#5": 2}
        journal.rounds.put(journal.get_round(number).with_metrics(metrics))
        journal.site_evaluations.put(
            SiteEvaluationRow(round=number, client="north", samples=9, metrics={"f1": 0.25}),
            SiteEvaluationRow(round=number, client="south", samples=9, metrics={"f1": 0.75}),
        )


def export_once(run):
    with export_metrics(run.engine.directory):
        pass


def test_the_event_file_has_each_round_once_across_restarts_and_a_crash(make_fixture):
    run = make_fixture(run={"rounds": 6}, tracking={"tensorboard_directory": "logs"})
    directory = run.engine.directory

    def read_series():
        (path,) = directory.root.glob("logs/*/*")
        events = EventAccumulator(str(path)).Reload()
        return {
            tag: [(event.step, event.value) for event in events.Scalars(tag)]
            for tag in events.Tags()["scalars"]
        }

    run_rounds(run, 2)
    export_once(run)
    cursor = (directory.state / "tensorboard.cursor").read_bytes()
    run_rounds(run, 2)
    export_once(run)
    assert read_series()["site_evaluation/pooled/f1"] == [(1, 0.5)]  # later ones may be incomplete
    (directory.state / "tensorboard.cursor").write_bytes(cursor)  # as if killed before the save
    run_rounds(run, 2)
    run.engine.journal.notes.shutdown_round.set(6)
    export_once(run)

    series, steps = read_series(), range(1, 7)
    assert series["validation/loss"] == [(n, pytest.approx(1 / n)) for n in steps]
    assert series["updates/used"] == [(n, 2) for n in steps]
    assert series["site_evaluation/worst/f1"] == [(n, 0.25) for n in steps]
    assert series["site_evaluation/sites/south/f1"] == [(n, 0.75) for n in steps]
    assert sum(tag.startswith("validation/hits_5-") for tag in series) == 2
    next(directory.root.glob("logs/*/*")).unlink()
    export_once(run)
    assert read_series() == series


def test_mlflow_continues_one_run_after_an_outage_with_one_warning(
    make_fixture, mlflow_server, caplog, monkeypatch
):
    monkeypatch.setattr(logging.getLogger("fedwarden"), "propagate", True)
    monkeypatch.setattr(exporter, "POLL_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(exporter, "DRAIN_TIMEOUT_SECONDS", 120)
    uri = f"http://user:password@127.0.0.1:{mlflow_server.server_port}"
    run = make_fixture(run={"rounds": 4}, tracking={"mlflow_uri": uri})
    run_rounds(run, 2)
    export_once(run)
    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"

    mlflow_server.is_available = False
    mlflow_server.authorizations.clear()
    with export_metrics(run.engine.directory):
        run_rounds(run, 2)
        run.engine.journal.notes.shutdown_round.set(4)
        wait_until(lambda: len(mlflow_server.authorizations) >= 3)
        mlflow_server.is_available = True

    (warning,) = [record for record in caplog.records if record.name == "fedwarden"]
    assert warning.event == "tracking.failed"
    assert "password" not in warning.getMessage()
    steps = [int(m["step"]) for m in mlflow_server.metrics if m["key"] == "validation/loss"]
    assert steps == [1, 2, 3, 4]
    assert [run["info"]["status"] for run in mlflow_server.runs] == ["FINISHED"]
    assert all(mlflow_server.authorizations)
