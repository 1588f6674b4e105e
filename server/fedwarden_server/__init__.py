"""The coordinator. The names in `__all__` are its public interface; see docs/extending.md."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedwarden_server.api import *  # noqa: F403

__all__ = [  # noqa: F405
    "Aggregator",
    "Array",
    "Cohort",
    "DetectionResult",
    "Detector",
    "DetectorContext",
    "DetectorState",
    "FedwardenError",
    "Finding",
    "MeasurementKind",
    "ParameterDelta",
    "PluginError",
    "PluginOptions",
    "ReasonCode",
    "RoundMeasurements",
    "Run",
    "ServerOptimizer",
    "UpdateMeasurements",
]


def __getattr__(name: str) -> object:
    # Imported on first use, because every command imports this package and few need NumPy.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("fedwarden_server.api"), name)
