"""The detectors by name."""

from fedwarden_server.detection.aadd import Aadd1, Aadd2
from fedwarden_server.detection.base import BaseDetector
from fedwarden_server.detection.median_deviation import MedianDeviation
from fedwarden_server.detection.warden.detector import Warden

DETECTORS: dict[str, type[BaseDetector]] = {
    "aadd1": Aadd1,
    "aadd2": Aadd2,
    "median": MedianDeviation,
    "warden": Warden,
}
