"""Median-deviation detection (Shalom, Leshem and Bajwa).

U is the L-infinity distance of a client's update from the coordinate-wise median of the others.
Its mean over an interval is compared with delta_u * sqrt(N). Intervals count a client's own
updates, so that they also hold when clients are sampled or skip rounds.
"""

from math import sqrt
from statistics import fmean, median_low

from fedwarden_common.standing import ReasonCode
from fedwarden_server.detection.base import BaseDetector, MeasurementKind, RoundMeasurements
from fedwarden_server.detection.finding import DetectionResult, DetectorState, Finding

COHORT_FACTOR = 3  # threshold as a multiple of the median U, if delta_u is not set


class MedianDeviation(BaseDetector):
    """Flags a client whose mean U over `median.interval` updates exceeds the threshold."""

    policy = "majority"
    required_measurements = frozenset({MeasurementKind.MEDIAN_DEVIATION})
    limitations = ("it assumes that all clients hold the same kind of data",)

    def score_updates(
        self, measurements: RoundMeasurements, state: DetectorState
    ) -> DetectionResult:
        """Score `measurements`; `state` holds each client's history in its current interval."""
        deviations = {
            update.client: update.deviation
            for update in measurements.updates
            if update.deviation is not None
        }
        if len(deviations) < 3:
            alarm = "too few clients to compare: the median detector needs 3 updates a round"
            return DetectionResult(findings={}, state=state, alarms=[alarm])
        interval, delta = self.settings.median.interval, self.settings.median.delta
        round_threshold = (
            delta * sqrt(len(deviations))
            if delta
            else COHORT_FACTOR * median_low(deviations.values())
        )

        findings, state = {}, dict(state)
        for client, deviation in deviations.items():
            history = [*state.get(client, []), [deviation, round_threshold]]
            mean, threshold = (fmean(column) for column in zip(*history, strict=True))
            is_complete = len(history) >= interval
            state[client] = [] if is_complete else history
            findings[client] = Finding(
                flagged=mean > threshold,
                score=mean,
                threshold=threshold,
                ground=ReasonCode.GEOMETRY,
                reason=f"departs from the others' median by {mean:.3g} on average over "
                f"{len(history)} of {interval} updates (threshold {threshold:.3g})",
                conclusive=is_complete,
            )
        return DetectionResult(findings=findings, state=state)
