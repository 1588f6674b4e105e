"""The statistics of one round's updates that the signals share, and a signal's result type."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress

import numpy as np

from fedwarden_common.standing import EXCLUDED_STANDINGS, Standing
from fedwarden_common.tensors import Array
from fedwarden_server.detection.base import LossChange, RoundMeasurements, UpdateFeatures
from fedwarden_server.detection.finding import DetectorState
from fedwarden_server.detection.warden.probe_predictions import (
    ProbeLabels,
    ProbePredictions,
)
from fedwarden_server.detection.warden.row_correlation import (
    RowCorrelation,
    compute_row_correlation,
)

EPSILON = 1e-12  # keeps quotients and logarithms finite
IID_NORM_DISPERSION = 0.12  # of the log norms
INCONCLUSIVE_SCORE = 0.7  # no flag, but high enough that a later ban retracts the update
CONCLUSIVE_SCORE = 4.0  # of an update that fails a test with a binary outcome
# Row correlation over its noise limit. Differentially private updates stay below this.
MAX_NOISY_CORRELATION = 3
MAX_ERASED_FRACTION = 0.5  # halfway between a trained matrix and an unrelated one
MIN_UPDATE_COUNT, MIN_PEER_COUNT = 3, 2  # the smallest cohort that has a majority
MIN_BASELINE_COUNT = 9  # values behind a baseline; earlier rounds fill up a smaller cohort
MAX_REFERENCE_MODELS = 8  # averaged into `reference_logits`
MAX_SAMPLED_PEERS = 32  # bounds the memory of an element-wise median
MIN_CLASSES_FOR_VISIBLE_SKEW = 10  # see `latent_skew`
SKEW_AVERAGE_ROUNDS = 4  # time constant of the moving average of `latent_skew`
MIN_BRIER_SKILL = 0.05  # relative decrease in Brier score from a uniform prediction's


@dataclass(frozen=True)
class SignalScores:
    """One signal's result for every update of a round."""

    scores: Array  # 1 is the threshold for a flag
    proof: Array  # on the same scale, the part that counts toward a ban
    format_reason: Callable[[int], str]  # takes an update's index

    def expand(self, mask: Array) -> SignalScores:
        """Returns these scores of the updates in `mask` for all updates, with 0 for the others."""
        scores, proof = np.zeros((2, len(mask)))
        scores[mask], proof[mask] = self.scores, self.proof
        return SignalScores(scores, proof, lambda i: self.format_reason(int(mask[:i].sum())))


class CohortStatistics:
    """One round's updates, and the peers that each update is compared with.

    Args:
        measurements: The round's measurements.
        class_names: The model's classes; empty unless it is a classifier.
        state: The detector's state. The signals modify its copy, `self.state`.
        input_names: The table column of each input feature; empty if unknown.
    """

    def __init__(
        self,
        measurements: RoundMeasurements,
        class_names: tuple[str, ...],
        state: DetectorState,
        input_names: tuple[str, ...] = (),
    ):
        self.measurements, self.updates = measurements, measurements.updates
        self._class_names, self.input_names = class_names, input_names
        self.norms = np.array([update.norm for update in self.updates])
        self.state = dict(state)
        self.probe = None
        if measurements.probe_labels is not None:
            self.probe = ProbeLabels(measurements.probe_labels, class_names)
        self.is_banned = np.array([u.standing in EXCLUDED_STANDINGS for u in self.updates])
        is_on_time = np.array([not update.is_late for update in self.updates])
        # A mask of the reference updates. It includes suspects only if too few clients are
        # trusted, as when most join late: the alternative is to analyse no update.
        self.peers = is_on_time & [update.standing is Standing.TRUSTED for update in self.updates]
        if self.peers.sum() < MIN_PEER_COUNT:
            self.peers = is_on_time & ~self.is_banned
        self.reported_counts = np.array([max(1, u.sample_count) for u in self.updates], float)
        self.sample_counts = self.reported_counts
        if self.peers.any():
            # Some limits are wider for a small client, so a small count needs a small norm too.
            relative_norms = self.norms / (np.median(self.norms[self.peers]) + EPSILON)
            median_count = np.median(self.reported_counts[self.peers])
            implied_counts = median_count * relative_norms.clip(max=1) ** 2
            self.sample_counts = np.maximum(self.reported_counts, implied_counts)

    def __len__(self) -> int:
        return len(self.updates)

    @property
    def can_compare(self) -> bool:
        """Whether the round has enough updates and peers to be analysed."""
        return len(self) >= MIN_UPDATE_COUNT and int(self.peers.sum()) >= MIN_PEER_COUNT

    def select_updates(self, mask: Array) -> CohortStatistics:
        """Returns the cohort of the updates in `mask`, which shares this one's state.

        Updates that were measured because they are unusual are not its peers.
        """
        if mask.all():
            return self
        measurements = replace(self.measurements, updates=list(compress(self.updates, mask)))
        subset = CohortStatistics(measurements, self._class_names, self.state, self.input_names)
        subset.state, subset.norm_dispersion = self.state, self.norm_dispersion
        subset.sample_counts = self.sample_counts[mask]
        subset.exclude_from_peers(np.array([not update.is_sampled for update in subset.updates]))
        subset.exclude_from_peers(~self.peers[mask])
        return subset

    def exclude_from_peers(self, is_flagged: Array) -> None:
        """Removes the updates in `is_flagged` from the peers, if `MIN_PEER_COUNT` remain."""
        if (self.peers & ~is_flagged).sum() >= MIN_PEER_COUNT:
            self.peers &= ~is_flagged

    @property
    def sampled_peer_indices(self) -> Array:
        """The indices of at most `MAX_SAMPLED_PEERS` evenly spaced peers."""
        indices = np.flatnonzero(self.peers)
        return indices[:: len(indices) // MAX_SAMPLED_PEERS + 1]

    def update_baseline(self, key: str, values: Array, quantile: float = 0.5) -> float:
        """Stores the peers' `values` under the state's `key`, and returns their `quantile`.

        Higher values must be more anomalous. A few sampled clients can agree by chance, so earlier
        rounds may raise the result, but never lower it. Call it once a round for each `key`.
        """
        current = values[self.peers]
        pooled = np.concatenate([current, self.state.get(key, [])])
        pooled = pooled[: max(MIN_BASELINE_COUNT, len(current))]
        self.state[key] = pooled[:MIN_BASELINE_COUNT].tolist()
        return float(max(np.quantile(pooled, quantile), np.quantile(current, quantile)))

    def create_zero_scores(self) -> SignalScores:
        """Returns the result of a signal that does not apply to this round."""
        return SignalScores(np.zeros(len(self)), np.zeros(len(self)), lambda _: "")

    @cached_property
    def features(self) -> list[UpdateFeatures]:
        """Each update's features."""
        return [update.features for update in self.updates if update.features]

    @cached_property
    def trajectory_cosines(self) -> Array:
        """Each update's cosine with the global model's trajectory."""
        return np.array([features.cosine_to_trajectory for features in self.features])

    @property
    def has_trajectory(self) -> bool:
        """Whether the global model differs from its initial weights."""
        return bool(self.trajectory_cosines.any())

    @cached_property
    def norm_dispersion(self) -> float:
        """The median absolute deviation of the log norms, up to 1; under 0.1 for IID clients."""
        log_norms = np.log(self.norms[~self.is_banned] + EPSILON)
        return min(1, float(np.median(np.abs(log_norms - np.median(log_norms)))))

    @cached_property
    def latent_skew(self) -> float:
        """An estimate, from the norms, of label skew that the peers' predictions do not show.

        With many classes, every non-IID client lacks some, so the peers' baselines include that
        effect. With few, most peers may hold all classes while one honest client does not.
        """
        class_deficit = (
            MIN_CLASSES_FOR_VISIBLE_SKEW / self.probe.class_count - 1 if self.probe else 0
        )
        current = 1.6 * max(0, self.norm_dispersion - 0.06) * max(0, class_deficit)
        # One round's clients may be similar by chance.
        average: float = self.state.get("skew", current)
        self.state["skew"] = average + (current - average) / SKEW_AVERAGE_ROUNDS
        return max(current, average)

    @cached_property
    def loss_changes(self) -> list[LossChange]:
        """The loss changes that were measured, in the order of the updates."""
        return [update.loss_change for update in self.updates if update.loss_change]

    @property
    def is_iid(self) -> bool:
        """Whether the updates' norms are as similar as those of clients with IID data."""
        return self.norm_dispersion < IID_NORM_DISPERSION

    @cached_property
    def sketches(self) -> Array:
        """Each update's sketch at unit L2 norm, or zeros for a zero update."""
        sketches = np.stack([features.sketch for features in self.features])
        unit: Array = sketches / (np.linalg.norm(sketches, axis=1, keepdims=True) + EPSILON)
        return unit

    @cached_property
    def row_correlations(self) -> list[RowCorrelation]:
        """The row correlation of each update's submatrix."""
        return [compute_row_correlation(features.submatrix) for features in self.features]

    @cached_property
    def collinearity(self) -> Array:
        """Each update's `RowCorrelation.collinearity`. Low rank makes most statistics noisier."""
        return np.array([correlation.collinearity for correlation in self.row_correlations])

    @property
    def is_noisy(self) -> Array:
        """Whether the rows of each update correlate little more than those of noise."""
        return np.array(
            [
                correlation.excess < MAX_NOISY_CORRELATION * correlation.noise_limit < np.inf
                for correlation in self.row_correlations
            ]
        )

    @cached_property
    def is_unrelated(self) -> Array:
        """Whether each client's weights are unrelated to the ones that it was to train from."""
        return np.array([f.erased_fraction > MAX_ERASED_FRACTION for f in self.features])

    def get_submatrix(self, index: int) -> Array:
        """Returns the submatrix of update `index`, at its scale before normalization."""
        submatrix: Array = self.features[index].submatrix * self.norms[index]
        return submatrix

    @cached_property
    def predictions(self) -> list[tuple[ProbePredictions, ProbePredictions]]:
        """For each update, the probe predictions of its trained model and of its base model."""
        assert self.probe
        base_outputs = {id(u.base_probe_outputs): u.base_probe_outputs for u in self.updates}
        bases = {
            key: ProbePredictions(self.probe, outputs, keeps_results=True)
            for key, outputs in base_outputs.items()
            if outputs is not None
        }
        return [
            (
                ProbePredictions(self.probe, update.probe_outputs),
                bases[id(update.base_probe_outputs)],
            )
            for update in self.updates
            if update.probe_outputs is not None
        ]

    @cached_property
    def reference_models(self) -> list[ProbePredictions]:
        """The peers with the lowest Brier scores, so that a poisoned majority is not among them."""
        ranked = sorted(
            (self.predictions[index][0] for index in np.flatnonzero(self.peers)),
            key=lambda model: model.balanced_brier_score,
        )
        return ranked[: min(MAX_REFERENCE_MODELS, max(MIN_PEER_COUNT, len(ranked) // 2))]

    @cached_property
    def reference_logits(self) -> Array:
        """The mean of the reference models' centred logits."""
        logits: Array = np.mean(
            [model.compute_centred_logits() for model in self.reference_models], axis=0
        )
        return logits

    @property
    def is_at_chance_level(self) -> bool:
        """Whether even the reference models predict at chance level.

        An outlier may then be the first client to have learned something.
        """
        if not self.probe:
            return False
        brier_score = np.mean([model.balanced_brier_score for model in self.reference_models])
        return bool(brier_score > (1 - MIN_BRIER_SKILL) * self.probe.uniform_brier_score)
