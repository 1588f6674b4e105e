"""Collects the public interface, which users import from `fedwarden_server`."""

from fedwarden_common.errors import FedwardenError as FedwardenError
from fedwarden_common.standing import ReasonCode as ReasonCode
from fedwarden_common.tensors import Array as Array
from fedwarden_server.aggregation.aggregator import Aggregator as Aggregator
from fedwarden_server.aggregation.cohort import Cohort as Cohort
from fedwarden_server.aggregation.cohort import ParameterDelta as ParameterDelta
from fedwarden_server.aggregation.server_optimizer import ServerOptimizer as ServerOptimizer
from fedwarden_server.api.run import Run as Run
from fedwarden_server.detection.base import DetectorContext as DetectorContext
from fedwarden_server.detection.base import MeasurementKind as MeasurementKind
from fedwarden_server.detection.base import RoundMeasurements as RoundMeasurements
from fedwarden_server.detection.base import UpdateMeasurements as UpdateMeasurements
from fedwarden_server.detection.finding import DetectionResult as DetectionResult
from fedwarden_server.detection.finding import DetectorState as DetectorState
from fedwarden_server.detection.finding import Finding as Finding
from fedwarden_server.detection.plugin import Detector as Detector
from fedwarden_server.plugins import PluginError as PluginError
from fedwarden_server.plugins import PluginOptions as PluginOptions
