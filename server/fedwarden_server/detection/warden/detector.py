"""`warden`: distinguishes poisoned updates from non-IID ones. See docs/defence.md."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fedwarden_common.standing import EXCLUDED_STANDINGS, ReasonCode
from fedwarden_server.detection.base import (
    BaseDetector,
    DetectorContext,
    MeasurementKind,
    RoundMeasurements,
    UpdateMeasurements,
)
from fedwarden_server.detection.finding import DetectionResult, DetectorState, Finding
from fedwarden_server.detection.warden import coverage
from fedwarden_server.detection.warden.backdoor import score_backdoor
from fedwarden_server.detection.warden.cohort import (
    MIN_UPDATE_COUNT,
    CohortStatistics,
    SignalScores,
)
from fedwarden_server.detection.warden.copying import score_copying
from fedwarden_server.detection.warden.energy_concentration import score_energy_concentration
from fedwarden_server.detection.warden.excess_norm import score_excess_norm
from fedwarden_server.detection.warden.free_riding import score_missing_gradient, score_zero_update
from fedwarden_server.detection.warden.harm import score_harm
from fedwarden_server.detection.warden.input_noise import score_input_noise
from fedwarden_server.detection.warden.label_flip import score_label_flip
from fedwarden_server.detection.warden.label_noise import score_label_noise
from fedwarden_server.detection.warden.probe_predictions import ProbePredictions
from fedwarden_server.detection.warden.response import score_response
from fedwarden_server.detection.warden.reversal import score_reversal
from fedwarden_server.detection.warden.sign_bias import score_sign_bias
from fedwarden_server.settings.schema import Settings

MAX_SCORE = 100  # keeps the stored scores finite
MIN_EXAMPLES_PER_CLASS = 20  # with fewer validation examples, a limitation is logged


type UpdateFilter = Callable[[UpdateMeasurements], bool]


def _has_features(update: UpdateMeasurements) -> bool:
    return update.features is not None


def _has_loss_change(update: UpdateMeasurements) -> bool:
    return update.loss_change is not None


def _has_probe_outputs(update: UpdateMeasurements) -> bool:
    return update.probe_outputs is not None


def _has_variances(update: UpdateMeasurements) -> bool:
    return update.batch_norm_variances is not None


class Signal(NamedTuple):
    """One test, and the reason code that a client receives when the test flags it."""

    compute_scores: Callable[[CohortStatistics], SignalScores]
    reason_code: ReasonCode
    is_measured: UpdateFilter = _has_features  # selects the updates that the test is of


# The keys are the signal names that findings store and users see. An update that one stage flags is
# not a peer in later stages. The first two stages are robust to a poisoned majority.
STAGES: list[dict[str, Signal]] = [
    {
        "idleness": Signal(score_zero_update, ReasonCode.GEOMETRY),
        "harm": Signal(score_harm, ReasonCode.VALIDATION, _has_loss_change),
    },
    {"copying": Signal(score_copying, ReasonCode.GEOMETRY)},
    {
        "hollowness": Signal(score_missing_gradient, ReasonCode.GEOMETRY),
        "response": Signal(score_response, ReasonCode.GEOMETRY),
        "reversal": Signal(score_reversal, ReasonCode.GEOMETRY),
        "oversize": Signal(score_excess_norm, ReasonCode.GEOMETRY),
        "tilt": Signal(score_sign_bias, ReasonCode.GEOMETRY),
    },
    {
        "flip": Signal(score_label_flip, ReasonCode.VALIDATION, _has_probe_outputs),
        "doubt": Signal(score_label_noise, ReasonCode.VALIDATION, _has_probe_outputs),
        "backdoor": Signal(score_backdoor, ReasonCode.VALIDATION),
        "gathering": Signal(score_energy_concentration, ReasonCode.GEOMETRY),
        "input noise": Signal(score_input_noise, ReasonCode.VALIDATION, _has_variances),
    },
]
SIGNALS = {name: signal for stage in STAGES for name, signal in stage.items()}
# The signal with the highest weighted score gives the reason. The default weight is 1, and these
# signals identify the attack more specifically.
REASON_WEIGHTS = {
    "idleness": 100,
    "hollowness": 10,
    "response": 3,
    "reversal": 3,
    "flip": 2,
    "doubt": 2,
}

# These depend on the validation data, and so cannot ban a client that it does not cover.
LOSS_SIGNALS = ("harm", "oversize", "flip", "doubt")

TOO_FEW_CLIENTS_ALARM = (
    f"too few clients to compare: with fewer than {MIN_UPDATE_COUNT} updates in a round, two of "
    "them from clients that are not banned, warden analyses none. Trusted clients' updates are "
    "used, and a suspect's are left out until `fedwarden unban NAME`"
)
FLAGGED_MAJORITY_ALARM = (
    "most clients are flagged or banned. Unless they really are poisoned, the validation data "
    "does not match theirs: check both"
)


class Warden(BaseDetector):
    """Evaluates the signals of `STAGES`, and flags an update if any score exceeds 1."""

    policy = "evidence"
    uses_clipping = True
    uses_retraction = True
    uses_fit = True

    def __init__(self, settings: Settings, context: DetectorContext) -> None:
        super().__init__(settings, context)
        has_probe_set = context.validation_count and len(context.classes or ()) > 1
        kinds = {
            MeasurementKind.UPDATE_FEATURES: True,
            MeasurementKind.LOSS_CHANGE: context.validation_count,
            MeasurementKind.PROBE_OUTPUTS: has_probe_set,
        }
        self.required_measurements = frozenset(kind for kind, is_used in kinds.items() if is_used)
        self.limitations = _list_limitations(context)

    def score_updates(
        self, measurements: RoundMeasurements, state: DetectorState
    ) -> DetectionResult:
        context = self.context
        cohort = CohortStatistics(measurements, context.classes or (), state, context.input_names)
        if not cohort.can_compare:
            return DetectionResult(findings={}, state=state, alarms=[TOO_FEW_CLIENTS_ALARM])
        results: dict[str, SignalScores] = {}
        for stage in STAGES:
            subsets: dict[UpdateFilter, CohortStatistics] = {}
            for name, (compute_scores, _, is_measured) in stage.items():
                mask = np.array([*map(is_measured, cohort.updates)])
                if mask.any():
                    subset = subsets.get(is_measured) or cohort.select_updates(mask)
                    subsets[is_measured] = subset
                    if subset.can_compare:
                        results[name] = compute_scores(subset).expand(mask)
            is_flagged = np.any([result.scores > 1 for result in results.values()], axis=0)
            cohort.exclude_from_peers(is_flagged)

        is_novel, is_clearly_novel = coverage.find_novel_updates(
            cohort, results["backdoor"].scores > 1, is_flagged
        )
        uncovered = coverage.list_uncovered_clients(cohort, is_clearly_novel)
        alarms = [coverage.format_alarm(client) for client in uncovered]
        findings = {
            update.client: _create_finding(
                cohort, results, index, is_novel[index] or update.client in uncovered
            )
            for index, update in enumerate(cohort.updates)
        }
        flagged_or_banned_count = sum(
            u.standing in EXCLUDED_STANDINGS or findings[u.client].flagged for u in cohort.updates
        )
        if 2 * flagged_or_banned_count > len(cohort):
            alarms.append(FLAGGED_MAJORITY_ALARM)
        return DetectionResult(findings=findings, state=cohort.state, alarms=alarms)


def _create_finding(
    cohort: CohortStatistics, results: dict[str, SignalScores], index: int, is_uncovered: bool
) -> Finding:
    scores = {name: _clip_score(result.scores[index]) for name, result in results.items()}
    details: dict[str, object] = {"signals": scores}
    if cohort.probe and (outputs := cohort.updates[index].probe_outputs) is not None:
        details["class_accuracy"] = ProbePredictions(cohort.probe, outputs).compute_class_accuracy()
    # Honest updates counteract a flip in every round. Retracting it as well would overshoot, and
    # assign the examples of similar classes to the source class.
    if [signal for signal, value in scores.items() if value > 1] == ["flip"]:
        details["heals"] = True
    score = max(scores.values(), default=0)
    proof = max(
        _clip_score(result.proof[index])
        for name, result in results.items()
        if not (is_uncovered and name in LOSS_SIGNALS)
    )
    finding = Finding(
        flagged=score > 1,
        score=score,
        threshold=1,
        proof=proof,
        details=details,
    )
    if not finding.flagged:
        return finding
    name = max(scores, key=lambda key: (scores[key] > 1) * scores[key] * REASON_WEIGHTS.get(key, 1))
    reason = results[name].format_reason(index)
    return finding.model_copy(update={"ground": SIGNALS[name].reason_code, "reason": reason})


def _clip_score(score: float) -> float:
    return round(min(float(score), MAX_SCORE), 3) if score > 0 else 0.0


def _list_limitations(context: DetectorContext) -> tuple[str, ...]:
    undetected = "it cannot see wrong labels, a faint backdoor or a poisoned majority"
    if not context.validation_count:
        return (f"without validation data it judges by geometry alone, and {undetected}",)
    class_count = len(context.classes or ())
    if class_count < 2:
        return (
            "the model does not give each example one class, so it has no test for a single "
            "flipped class",
        )
    limitations = []
    if class_count == 2:
        limitations.append("with two classes, flipping only one of them looks like lacking it")
    if context.validation_count < MIN_EXAMPLES_PER_CLASS * class_count:
        limitations.append(
            f"with under {MIN_EXAMPLES_PER_CLASS} validation examples a class, it may miss a "
            "single flipped class"
        )
    return tuple(limitations)
