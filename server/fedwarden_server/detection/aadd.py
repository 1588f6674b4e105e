"""Average accuracy deviation detection (Valadi, Englund, Spanier and O'Brien).

Version 1.0 flags a client whose model is less accurate than the mean of all clients by more than
a threshold. Version 2.0 also applies a wider threshold to each label.
"""

from math import log

import numpy as np

from fedwarden_common.errors import ConfigurationError, suggest_choice
from fedwarden_common.standing import ReasonCode
from fedwarden_server.detection.base import (
    BaseDetector,
    DetectorContext,
    MeasurementKind,
    RoundMeasurements,
)
from fedwarden_server.detection.finding import DetectionResult, DetectorState, Finding
from fedwarden_server.settings.schema import Settings


def compute_epsilon(round_number: int) -> float:
    """Return the paper's accuracy margin for `round_number`, as a fraction."""
    x = round_number + 1
    return float(x ** (-2 / 3) * (3300 * log(x)) ** (1 / 3) * 1.6 / 100)


class Aadd1(BaseDetector):
    """AADD 1.0. Raises `ConfigurationError` without a classifier and validation data, or if
    `aadd.skip_labels` names an unknown class."""

    policy = "blacklist"
    required_measurements = frozenset({MeasurementKind.VALIDATION_OUTPUTS})
    checks_labels = False
    limitations = ("it assumes that all clients hold the same kind of data",)

    def __init__(self, settings: Settings, context: DetectorContext) -> None:
        super().__init__(settings, context)
        if not context.validation_count or not context.classes:
            raise ConfigurationError(
                "AADD compares accuracies, so it needs a classifier and validation data. "
                "Give `init` --validation DATA, or choose another detector."
            )
        self.classes = context.classes
        for label in settings.aadd.skip_labels:
            if label not in self.classes:
                hint = suggest_choice(label, self.classes)
                raise ConfigurationError(f"aadd.skip_labels: there is no class {label!r}. {hint}")

    def score_updates(
        self, measurements: RoundMeasurements, state: DetectorState
    ) -> DetectionResult:
        """Flag each update in `measurements` whose accuracy is below the mean by the margin."""
        labels, aadd = measurements.labels, self.settings.aadd
        assert labels is not None
        if len(measurements.updates) < 2:  # one update always equals the mean
            return DetectionResult(
                findings={}, alarms=["too few clients to compare: AADD needs 2 updates"]
            )
        correct = np.array(
            [u.outputs.argmax(1) == labels for u in measurements.updates if u.outputs is not None]
        )
        # One column for overall accuracy, then one for each label that is checked.
        checks = [("accuracy", correct.mean(axis=1), aadd.scale)]
        if self.checks_labels:
            checks += [
                (f"accuracy on class {name}", correct[:, labels == c].mean(1), aadd.label_scale)
                for c, name in enumerate(self.classes)
                if name not in aadd.skip_labels and (labels == c).any()
            ]
        accuracies = np.column_stack([column for _, column, _ in checks])
        means = accuracies.mean(axis=0)
        margins = (aadd.epsilon or compute_epsilon(measurements.round)) * np.array(
            [c[2] for c in checks]
        )

        findings = {}
        for update, row in zip(measurements.updates, accuracies, strict=True):
            scores = (means - row) / margins
            worst_index = int(scores.argmax())
            findings[update.client] = Finding(
                flagged=bool((row < means - margins).any()),
                score=scores[worst_index],
                threshold=1,
                ground=ReasonCode.VALIDATION,
                reason=f"{checks[worst_index][0]} is {row[worst_index]:.1%} against a mean of "
                f"{means[worst_index]:.1%} (margin {margins[worst_index]:.1%})",
            )
        return DetectionResult(findings=findings)


class Aadd2(Aadd1):
    """AADD 2.0: version 1.0 plus a check of each label's accuracy."""

    checks_labels = True
