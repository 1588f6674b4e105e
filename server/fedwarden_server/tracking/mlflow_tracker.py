"""Sends metrics to a run on an MLflow tracking server. The position is that run's id."""

import os

from fedwarden_server.tracking.series import MetricBatch
from fedwarden_server.tracking.tracker import Tracker

RUN_TAG = "fedwarden.run"
_ENVIRONMENT_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",  # else the library reports its use to a third party
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # the exporter retries, after its warning
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    # These three keep the library's own text out of the coordinator's output.
    "MLFLOW_CONFIGURE_LOGGING": "false",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


class MlflowTracker(Tracker):
    """Writes to the run in `experiment` at `uri` that has the tag `run_id`.

    If there is none, creates it as `run_name`.
    """

    name = "mlflow"

    def __init__(self, uri: str, experiment: str, run_id: str, run_name: str) -> None:
        self._uri, self._experiment = uri, experiment
        self._run_id, self._run_name = run_id, run_name
        for variable, value in _ENVIRONMENT_DEFAULTS.items():
            os.environ.setdefault(variable, value)

    def resume(self, position: str) -> bool:
        from mlflow import MlflowClient

        self._client = client = MlflowClient(self._uri)
        experiment = client.get_experiment_by_name(self._experiment)
        experiment_id = (
            experiment.experiment_id if experiment else client.create_experiment(self._experiment)
        )
        runs = client.search_runs([experiment_id], f"tags.`{RUN_TAG}` = '{self._run_id}'")
        tags = {RUN_TAG: self._run_id}
        run = runs[0] if runs else client.create_run(experiment_id, None, tags, self._run_name)
        self._mlflow_run_id = str(run.info.run_id)
        if run.info.status != "RUNNING":
            client.update_run(self._mlflow_run_id, status="RUNNING")
        return position == self._mlflow_run_id

    def write_batch(self, batch: MetricBatch) -> str:
        from mlflow.entities import Metric

        # The server drops a metric that it already has with the same value, time and step.
        milliseconds = int(1000 * batch.time)
        metrics = [Metric(*item, milliseconds, batch.round) for item in batch.values.items()]
        self._client.log_batch(self._mlflow_run_id, metrics, synchronous=True)
        return self._mlflow_run_id

    def finish_run(self) -> None:
        self._client.set_terminated(self._mlflow_run_id)
