import numpy as np
import pytest
import torch

from fedwarden_common.data.contract import DataContract
from fedwarden_server.analysis.jobs import AnalysisResult, EvaluationJob, EvaluationResult
from fedwarden_server.detection.finding import DetectionResult, Finding
from fedwarden_server.engine.round_engine import RoundEngine
from fedwarden_server.storage.directory import RunDirectory


@pytest.fixture
def make_scored_run(make_fixture):
    """An in-process binary run with 6% positives, whose evaluations return scripted metrics."""

    def create_run(**tables):
        validation = torch.zeros(100, 4), torch.tensor([1] * 6 + [0] * 94)
        contract = DataContract(classes=("no", "yes"), task="binary")
        run = make_fixture(
            model=torch.nn.Linear(4, 2), contract=contract, validation=validation, **tables
        )
        run.root, results = run.engine.directory.root, {}

        def run_job(job):
            if isinstance(job, EvaluationJob):
                return EvaluationResult(round=job.round, metrics=results["metrics"])
            findings = {
                name: Finding(flagged=name in results["flags"], score=0, threshold=1)
                for name in "abc"
            }
            detector = run.engine.defence.active_detector
            return AnalysisResult(
                round=job.round, detections={detector: DetectionResult(findings=findings)}
            )

        def score_rounds(*scores, flags=()):
            """Runs a round for each of `scores`: an AUROC, or all metrics."""
            for score in scores:
                is_auroc = np.isscalar(score)
                others = {"accuracy": 0.94, "recall": 0.5, "loss": 0.25}
                results.update(
                    metrics={"auroc": score} | others if is_auroc else score, flags=flags
                )
                run.run_round({"a": 1, "b": 1, "c": 4})

        def reopen(**tables):
            settings = run.engine.settings
            changes = {k: getattr(settings, k).model_copy(update=v) for k, v in tables.items()}
            directory = RunDirectory(run.root)
            directory.settings = settings.model_copy(update=changes)
            run.engine.journal.close()
            run.engine = RoundEngine(directory, durable=False)

        run.run_jobs = lambda *_: run.engine.run_pending_jobs(run_job)
        run.score_rounds, run.reopen = score_rounds, reopen
        return run

    return create_run
