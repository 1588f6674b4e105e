"""The JSON messages between the coordinator and the analysis worker."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from fedwarden_common.metrics import Metrics
from fedwarden_common.standing import Standing
from fedwarden_server.detection.finding import DetectionResult, DetectorState


class AnalysisUpdate(BaseModel):
    """One accepted update to analyse."""

    round: int  # the round that it was trained for
    weights: Path
    base: Path  # the model that it was trained from
    client: str
    standing: Standing
    sample_count: int  # as reported by the client, after capping
    norm: float
    previous: Path | None  # the client's previous update, unless pruned
    previous_base: Path | None = None  # the model that `previous` was trained from
    previous_norm: float | None = None


class AnalysisJob(BaseModel):
    """A request to measure one closed round and run the detectors on it."""

    kind: Literal["analysis"] = "analysis"
    round: int
    base: Path
    initial_model: Path  # the initial model
    verified_model: Path  # the verified model of the previous round
    earlier_bases: list[Path]  # base models of the retained earlier rounds, oldest first
    updates: list[AnalysisUpdate]  # sorted by client name
    detector_states: dict[str, DetectorState]  # by detector
    unanalysable_clients: list[str] = []  # their updates have already crashed a worker


class EvaluationJob(BaseModel):
    """A request to evaluate `model` on the validation set."""

    kind: Literal["evaluation"] = "evaluation"
    round: int
    model: Path


class FitUpdate(BaseModel):
    """One update to aggregate, with its FedAvg weight and its norm before clipping."""

    path: Path
    weight: float
    clip_scale: float
    norm: float
    is_vouched: bool = False  # by an operator, so that the fit may not lower its weight


class FitJob(BaseModel):
    """A request to fit the step from the model `start` with `updates`, trained from `base`."""

    kind: Literal["fit"] = "fit"
    round: int
    start: Path
    optimizer_state: Path | None
    base: Path
    updates: list[FitUpdate]
    clip_buffers: bool
    trained_count: int  # the examples that the median client trained on, times the epochs


class FitResult(BaseModel):
    """The fitted coefficients of a step, or the reason why there are none."""

    kind: Literal["fit"] = "fit"
    round: int
    weights: list[float] = []  # of the job's clipped updates
    momentum: float | None = None
    output_bias: dict[str, list[float]] = {}  # by tensor name; added to the verified model only
    failure: str | None = None


class AnalysisResult(BaseModel):
    """Every detector's result for one round, and the analysis time."""

    kind: Literal["analysis"] = "analysis"
    round: int
    detections: dict[str, DetectionResult] = {}  # by detector
    seconds: float = 0


class EvaluationResult(BaseModel):
    """Validation metrics of a round's model. Empty if it could not be evaluated."""

    kind: Literal["evaluation"] = "evaluation"
    round: int
    metrics: Metrics = {}


Job = AnalysisJob | EvaluationJob
JobResult = AnalysisResult | EvaluationResult


class WorkerMessage(BaseModel):
    """One line of worker output. With only `current_client`, or nothing, it reports progress."""

    result: JobResult | FitResult | None = None
    error: str | None = None  # a configuration error, which a worker restart would not fix
    log_entry: tuple[str, str, str] | None = None  # level, event and message
    current_client: str | None = None
