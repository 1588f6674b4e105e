"""The detector interface and its inputs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar, NamedTuple

from fedwarden_common.standing import Standing
from fedwarden_common.tensors import Array
from fedwarden_server.detection.finding import DetectionResult, DetectorState
from fedwarden_server.settings.schema import Settings


class MeasurementKind(Enum):
    """An optional measurement, computed once per round if any detector requires it."""

    VALIDATION_OUTPUTS = auto()  # each client's model on the whole validation set
    MEDIAN_DEVIATION = auto()  # maximum deviation from the median of the other updates
    PROBE_OUTPUTS = auto()  # clients' models on the probe set
    LOSS_CHANGE = auto()  # clients' `LossChange`, for any task
    UPDATE_FEATURES = auto()  # each update's `UpdateFeatures`

    @property
    def needs_validation(self) -> bool:
        """Whether the measurement is skipped in a run without validation data."""
        return self not in {MeasurementKind.MEDIAN_DEVIATION, MeasurementKind.UPDATE_FEATURES}


class LossChange(NamedTuple):
    """A client's validation loss less its base model's; see `analysis.loss_change`."""

    mean: float
    standard_error: float
    example_count: int
    offset_effect: float  # the increase if the base model's outputs shift as the client's did
    base_loss: float
    constant_loss: float  # of the best prediction that ignores the inputs
    # The next three compare the outputs, less their means, with the base model's.
    slope: float = 1  # of the client's, in a linear regression
    best_slope: float = 1  # that minimizes the base model's loss; under 1 if it is overconfident
    relative_offset: float = 0  # change in the means, over the base outputs' standard deviation


class LayerNovelty(NamedTuple):
    """The top direction of a layer's update after whitening; see `analysis.layer_whitening`."""

    name: str  # of the weight tensor
    gain: float  # log of its energy, over the update's energy before whitening
    dominance: float  # log of its share of the energy after whitening
    offset_share: float | None  # near 1 if all examples have it; in a first layer with a bias
    top_inputs: tuple[int, ...]  # the indices of the layer's inputs that contribute most to it
    input_count: int  # of the inputs that contribute comparably to the first of those
    sketch: Array  # random projection of the whole whitened update


@dataclass(frozen=True)
class UpdateFeatures:
    """Features of an update after normalization to unit L2 norm."""

    sketch: Array  # random projection that preserves angles between updates
    submatrix: Array  # evenly spaced rows and columns of the largest weight matrix
    cosine_to_trajectory: float  # cosine with (verified model - initial model)
    # By layer, the sum of squared weights of each input. Empty in a run with validation data.
    input_energy: dict[str, Array]
    cosine_to_others: float = 0  # cosine with the sum of the round's other normalized updates
    # Cosine of (update - previous update) with (base - previous base); 0 without a previous one.
    response_cosine: float = 0
    novelties: tuple[LayerNovelty, ...] = ()  # of the sum of this update and the previous one
    input_mean_shift: float = 0  # norm of the change in the first BatchNorm layer's running mean
    # Of the base's largest matrix. It is 1 for an unrelated matrix, and near 0 after training.
    erased_fraction: float = 0


@dataclass
class UpdateMeasurements:
    """The measurements of one update. An optional field is None unless a detector requires it."""

    client: str
    standing: Standing
    sample_count: int  # as reported by the client, after capping
    norm: float
    is_late: bool  # trained from an earlier round's base model
    outputs: Array | None = None  # examples x outputs
    deviation: float | None = None
    # In a large cohort, only some updates get the next four; see `analysis.update_selection`.
    probe_outputs: Array | None = None  # examples x classes
    base_probe_outputs: Array | None = None  # of the model that it was trained from
    batch_norm_variances: Array | None = None  # see `analysis.batch_norm_stats`
    loss_change: LossChange | None = None
    is_sampled: bool = True  # False if it got those four, or did not, because of its own traits
    features: UpdateFeatures | None = None
    previous_norm: float | None = None  # of the client's previous update, unless pruned


@dataclass
class RoundMeasurements:
    """The measurements of one round: per update, and shared by all updates."""

    round: int
    updates: Sequence[UpdateMeasurements]  # sorted by client name
    labels: Array | None = None  # of the validation examples
    base_outputs: Array | None = None  # validation outputs of the round's base model
    probe_labels: Array | None = None  # labels of the probe set
    recent_steps: Array | None = None  # submatrices of the global model's recent deltas
    parameter_count: int = 0
    is_tabular: bool = False  # whether the validation inputs are rows of numbers


@dataclass(frozen=True)
class DetectorContext:
    """The run's validation example count, class names and input names."""

    validation_count: int
    classes: tuple[str, ...] | None  # None if the model is not known to be a classifier
    input_names: tuple[str, ...] = ()  # the table column of each input feature, if there is one


class BaseDetector(ABC):
    """Base class of detectors: a pure function of the measurements and its own state."""

    # Defaults for defence.policy, .clip, .retract and .fit with this detector.
    policy: ClassVar[str]
    uses_clipping: ClassVar[bool] = False
    uses_retraction: ClassVar[bool] = False
    uses_fit: ClassVar[bool] = False

    required_measurements: frozenset[MeasurementKind]
    limitations: tuple[str, ...] = ()  # logged at start-up

    def __init__(self, settings: Settings, context: DetectorContext) -> None:
        """Store `settings` and `context`. Raises `ConfigurationError` if the run is unsupported."""
        self.settings = settings
        self.context = context

    @abstractmethod
    def score_updates(
        self, measurements: RoundMeasurements, state: DetectorState
    ) -> DetectionResult:
        """Assess the updates of one round.

        Args:
            measurements: The round's measurements, with at least one update.
            state: The `state` of this detector's previous result; empty at first.

        Returns:
            The findings by client, and the state for the next round.
        """
