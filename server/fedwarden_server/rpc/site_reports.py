"""Validates and stores the metrics that clients report. No decision reads them."""

from collections.abc import Mapping

from pydantic import ValidationError

from fedwarden_common.errors import format_validation_error
from fedwarden_common.metrics import Metrics
from fedwarden_common.privacy import PrivacySpend
from fedwarden_common.site_metrics import MAX_METRIC_COUNT, MAX_SAMPLE_COUNT, find_metric_problem
from fedwarden_common.standing import Standing
from fedwarden_proto.v1 import federation_pb2 as pb
from fedwarden_server.runtime.evaluation_offers import was_offered
from fedwarden_server.runtime.state_executor import StateExecutor
from fedwarden_server.settings.schema import Settings
from fedwarden_server.storage.journal import Journal
from fedwarden_server.storage.rows import SiteEvaluationRow


def filter_metrics(metrics: Mapping[str, float]) -> Metrics:
    """Returns the valid entries of `metrics`, sorted by name, or none if there are too many."""
    if len(metrics) > MAX_METRIC_COUNT:
        return {}
    return {
        name: value
        for name, value in sorted(metrics.items())
        if not find_metric_problem(name, value)
    }


class SiteReportHandler:
    """Receives evaluations and privacy spends. `journal` is used only on `executor`."""

    def __init__(self, settings: Settings, executor: StateExecutor, journal: Journal) -> None:
        self._settings, self._executor, self._journal = settings, executor, journal

    async def store_report(self, client: str, report: pb.EvaluationReport) -> str | None:
        """Commits `report`, replacing that of `client` for its round, or returns why not."""
        snapshot = self._executor.snapshot
        if snapshot.clients[client].standing is Standing.DISCONNECTED:
            return "a disconnected client is offered no model"
        if not 1 <= report.samples <= MAX_SAMPLE_COUNT:
            return f"samples must be between 1 and {MAX_SAMPLE_COUNT}"
        if not (metrics := filter_metrics(report.metrics)):
            return f"a report needs 1 to {MAX_METRIC_COUNT} finite metrics with valid names"
        row = SiteEvaluationRow(
            round=report.round, client=client, samples=report.samples, metrics=metrics
        )
        final = snapshot.final_round
        is_final = final and (final.number, final.vetted) == (report.round, report.digest)

        def commit_row() -> str | None:
            if not (
                is_final or was_offered(self._journal, self._settings, row.round, report.digest)
            ):
                return f"that model was not offered for round {row.round}, or its offer has expired"
            with self._journal.transaction():
                self._journal.site_evaluations.put(row)
            return None

        return await self._executor.write_row(commit_row)

    async def store_privacy_spend(self, client: str, report: pb.PrivacySpend) -> str | None:
        """Commits `report`, replacing that of `client`, or returns why not."""
        try:
            spend = PrivacySpend(**{f: getattr(report, f) for f in PrivacySpend.model_fields})
        except ValidationError as error:
            return format_validation_error(error)

        def commit_note() -> None:
            with self._journal.transaction():
                self._journal.notes.get_privacy_note(client).set(spend.model_dump())

        await self._executor.write_row(commit_note)
        return None
