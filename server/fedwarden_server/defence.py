"""Resolves the names in the settings to detectors, a policy, a rule and a server optimizer."""

from collections.abc import Mapping
from pathlib import Path

from fedwarden_common.errors import validate_choice
from fedwarden_server.aggregation.cohort import AggregationRule
from fedwarden_server.aggregation.server_optimizer import NamedOptimizer
from fedwarden_server.components import ComponentFactory
from fedwarden_server.detection.base import DetectorContext
from fedwarden_server.detection.finding import DetectionResult, Finding
from fedwarden_server.policies.registry import POLICIES
from fedwarden_server.settings.schema import Settings
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.rows import RoundRow

MIN_FIT_EXAMPLES, MAX_FIT_EXAMPLES = 50, 2048
NO_FIT_LIMITATION = (
    "the aggregation weights are not fitted, so only clipping bounds an undetected attack. The fit "
    f"needs {2 * MIN_FIT_EXAMPLES} validation examples, and must be on at `init`"
)


def count_fit_examples(validation_count: int) -> int:
    """Returns how many of `validation_count` examples a new run with the fit reserves for it."""
    half = validation_count // 2
    return min(half, MAX_FIT_EXAMPLES) if half >= MIN_FIT_EXAMPLES else 0


class Defence:
    """The defence that `settings` configure, with detectors built for `context`.

    `fit_count` validation examples are reserved for the fit, which is off without them.
    Plug-in files are relative to `root`. Raises `FedwardenError` for an unknown name, or for a
    plug-in that cannot be loaded.
    """

    def __init__(
        self, settings: Settings, context: DetectorContext, fit_count: int, root: Path
    ) -> None:
        options = settings.defence
        self._factory = factory = ComponentFactory(settings, root)
        self.active_detector = None if options.detector == "none" else options.detector
        self.detectors = {
            name: factory.create_detector(name, context)
            for name in (self.active_detector, *options.watch)
            if name
        }
        preset = self.detectors.get(options.detector)
        self.policy_name = options.policy or (preset.policy if preset else "none")
        self.policy = POLICIES[validate_choice("policy", self.policy_name, POLICIES)](settings)
        self.clips = bool(preset and preset.uses_clipping) if options.clip is None else options.clip
        self.retracts = (
            bool(preset and preset.uses_retraction) if options.retract is None else options.retract
        )
        requests_fit = bool(preset and preset.uses_fit) if options.fit is None else options.fit
        self._lacks_fit_data = requests_fit and not fit_count
        self.fits = requests_fit and fit_count > 0 and options.rule == "fedavg"
        self._rule_options = factory.resolve_rule_options()
        self.rule = factory.create_rule(options.rule, options.tolerate, self._rule_options)
        self._optimizer_options = factory.resolve_optimizer_options()
        name = settings.server_optimizer.name
        self._optimizer_name = None if name == "none" else name
        self.settings = options
        self.lag = options.lag
        self.retraction_window = settings.run.keep_updates

    def record_step_settings(self, round_: RoundRow) -> RoundRow:
        """Returns `round_` with the current rule and server optimizer, and all their options."""
        return round_.replace(
            rule=self.settings.rule,
            tolerate=self.settings.tolerate,
            rule_options=self._rule_options,
            server_optimizer=self._optimizer_name,
            server_optimizer_options=self._optimizer_options,
        )

    def get_rule(self, round_: RoundRow) -> AggregationRule:
        """Returns the rule that `round_` recorded, or the current one if it recorded none."""
        name, tolerate, options = round_.rule, round_.tolerate, round_.rule_options
        current = self.settings.rule, self.settings.tolerate, self._rule_options
        if name is None or tolerate is None or (name, tolerate, options) == current:
            return self.rule
        return self._factory.create_rule(name, tolerate, options)

    def create_optimizer(self, round_: RoundRow) -> NamedOptimizer | None:
        """Returns the server optimizer that `round_` recorded, or None if it used none."""
        name, options = round_.server_optimizer, round_.server_optimizer_options
        return self._factory.create_optimizer(name, options or {}) if name else None

    def get_active_findings(
        self, detections: Mapping[str, DetectionResult]
    ) -> Mapping[str, Finding]:
        """Returns the active detector's findings in `detections`, by client name."""
        detection = detections.get(self.active_detector or "")
        return detection.findings if detection else {}

    def format_summary(self) -> str:
        """Returns the configuration as one line for the log."""
        passive_detectors = [name for name in self.detectors if name != self.active_detector]
        parts = [
            f"detector {self.active_detector or 'none'}",
            *([f"watching with {', '.join(passive_detectors)}"] if passive_detectors else []),
            f"policy {self.policy_name}",
            f"clipping {'on' if self.clips else 'off'}",
            f"retraction {'on' if self.retracts else 'off'}",
            f"rule {self.settings.rule}" + ", fitted to the validation loss" * self.fits,
            *([f"server optimizer {self._optimizer_name}"] if self._optimizer_name else []),
            f"lag {self.lag}",
        ]
        return ", ".join(parts)

    @property
    def limitations(self) -> list[str]:
        """What the detectors cannot detect in this run, each prefixed with the detector's name."""
        return [
            f"{name}: {limitation}"
            for name, detector in self.detectors.items()
            for limitation in detector.limitations
        ] + [NO_FIT_LIMITATION] * self._lacks_fit_data


def build_defence(directory: RunDirectory) -> Defence:
    """Returns the defence for the settings and manifest of `directory`."""
    manifest = directory.manifest
    contract = manifest.contract
    names = tuple(column.name for column in contract.columns or () for _ in range(column.width))
    context = DetectorContext(manifest.validation_examples, contract.classifier_classes, names)
    return Defence(directory.settings, context, manifest.fit_examples, directory.root)
