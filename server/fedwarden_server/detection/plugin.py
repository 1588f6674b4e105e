"""The plug-in interface of detectors."""

from typing import Any, ClassVar

from fedwarden_common.errors import ConfigurationError
from fedwarden_server.detection import base
from fedwarden_server.detection.base import DetectorContext, MeasurementKind, RoundMeasurements
from fedwarden_server.detection.finding import DetectionResult, DetectorState
from fedwarden_server.plugins import Plugin, report_plugin_errors
from fedwarden_server.settings.schema import Settings


class Detector(Plugin, base.BaseDetector):
    """Base class of plug-in detectors, which implement `score_updates`.

    Clipping, retraction and the fit stay on unless a subclass turns them off.
    """

    kind = "detector"
    entry_point_group = "fedwarden.detectors"

    policy: ClassVar[str] = "majority"
    uses_clipping: ClassVar[bool] = True
    uses_retraction: ClassVar[bool] = True
    uses_fit: ClassVar[bool] = True
    required_measurements: frozenset[MeasurementKind] = frozenset()

    def __init__(self, options: Any, settings: Settings, context: DetectorContext) -> None:
        """Stores its arguments. Raises `ConfigurationError` if the run lacks validation data."""
        Plugin.__init__(self, options)
        base.BaseDetector.__init__(self, settings, context)
        needs_data = any(kind.needs_validation for kind in self.required_measurements)
        if needs_data and not context.validation_count:
            raise ConfigurationError(
                f"the detector {type(self).__name__} requires model outputs, and this run has no "
                "validation data. Start a run with `--validation DATA`."
            )


def run_detector(
    name: str, detector: base.BaseDetector, measurements: RoundMeasurements, state: DetectorState
) -> DetectionResult:
    """Returns the result of `detector`. Raises `PluginError` if a plug-in fails.

    Otherwise its exception would end the worker, which the supervisor attributes to an update.
    """
    if not isinstance(detector, Detector):
        return detector.score_updates(measurements, state)
    with report_plugin_errors(f"the detector {name}", type(detector)):
        result: object = detector.score_updates(measurements, state)
        if not isinstance(result, DetectionResult):
            raise TypeError(f"it returned {type(result).__name__}, not DetectionResult")
        if unknown := result.findings.keys() - {update.client for update in measurements.updates}:
            raise ValueError(f"it has findings for {sorted(unknown)}, which sent no update")
        # The journal stores `state` and `details` as JSON.
        return DetectionResult.model_validate_json(result.model_dump_json())
