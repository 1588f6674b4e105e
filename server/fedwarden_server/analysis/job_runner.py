"""Runs analysis jobs (measurement, then detection) and evaluation jobs."""

import time

from fedwarden_common.errors import ModelError
from fedwarden_common.standing import ReasonCode
from fedwarden_server.analysis.jobs import (
    AnalysisJob,
    AnalysisResult,
    EvaluationJob,
    FitJob,
    FitResult,
    Job,
    JobResult,
)
from fedwarden_server.analysis.measurements import ProgressCallback, measure_round
from fedwarden_server.defence import build_defence
from fedwarden_server.detection.finding import DetectionResult, Finding
from fedwarden_server.detection.plugin import run_detector
from fedwarden_server.storage.directory import RunDirectory

_UNANALYSABLE_FINDING = Finding(
    flagged=True,
    score=100,
    threshold=1,
    ground=ReasonCode.UNANALYSABLE,
    reason="its model overflows or breaks the analysis",
)


class JobRunner:
    """Runs jobs for the run in `directory`, reporting each step to `on_progress`."""

    def __init__(
        self, directory: RunDirectory, on_progress: ProgressCallback = lambda _: None
    ) -> None:
        self._directory, self._on_progress = directory, on_progress
        self._detectors = build_defence(directory).detectors
        self._evaluator = None
        if directory.manifest.validation:
            # Imported here, because a run without validation data never needs torch.
            from fedwarden_server.analysis.evaluator import Evaluator

            self._evaluator = Evaluator(directory)

    def run(self, job: Job) -> JobResult:
        """Run `job` and return the result of the corresponding kind."""
        if isinstance(job, EvaluationJob):
            assert self._evaluator
            return self._evaluator.evaluate(job)
        return self._run_analysis(job)

    def fit_step(self, job: FitJob) -> FitResult:
        """Run the fit `job`. The result has a `failure` if the model has no usable gradient."""
        assert self._evaluator
        try:
            return self._evaluator.fit_step(job)
        except (RuntimeError, ModelError) as error:
            return FitResult(round=job.round, failure=str(error).partition("\n")[0])

    def _run_analysis(self, job: AnalysisJob) -> AnalysisResult:
        start_time = time.perf_counter()
        required = {
            kind for detector in self._detectors.values() for kind in detector.required_measurements
        }
        measurements = measure_round(
            job, required, self._directory, self._evaluator, self._on_progress
        )
        unanalysable = {u.client for u in job.updates} - {u.client for u in measurements.updates}
        detections = {}
        for name, detector in self._detectors.items():
            detection = DetectionResult(findings={}, state=job.detector_states[name])
            if measurements.updates:
                detection = run_detector(name, detector, measurements, job.detector_states[name])
            detection.findings.update(dict.fromkeys(sorted(unanalysable), _UNANALYSABLE_FINDING))
            detections[name] = detection
        return AnalysisResult(
            round=job.round, detections=detections, seconds=time.perf_counter() - start_time
        )
