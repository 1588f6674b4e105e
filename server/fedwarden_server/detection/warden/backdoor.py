"""Tests for a pattern that some of a client's examples share, and the validation data lacks.

Null hypothesis: the client's inputs are like the validation data's, in any class proportions. Its
whitened update is then sampling noise, which has no dominant direction and is independent of every
other client's. A trigger adds one strong direction, which all attackers that use it share. The
statistic sums those three effects, each less its median among the peers, in the worst layer.
"""

from collections.abc import Sequence
from itertools import chain, repeat

import numpy as np

from fedwarden_common.tensors import Array
from fedwarden_server.detection.base import LayerNovelty
from fedwarden_server.detection.warden.cohort import EPSILON, CohortStatistics, SignalScores
from fedwarden_server.detection.warden.harm import compute_forgetting, find_harmful_updates

MAX_STATISTIC = 2.4  # about 0.4% of honest updates exceeded it, in runs of ten tasks
DOMINANCE_WEIGHT = 3  # its range is that much narrower than the gain's
MAX_DOMINANCE_RATIO = 2  # to the gain: a client with one main class also has a dominant direction
# Of the gain, which one outlier can set where updates have a rank near 1, most of all deeper down.
FIRST_LAYER_DISCOUNT, HIDDEN_LAYER_DISCOUNT = 0.5, 0.9
MIN_COSINE_DEVIATION = 0.03  # about the error of a cosine between sketches
MAX_HONEST_SCORE = 1.2  # divides the proof, so that a ban needs more than honest updates reach
MIN_PROVEN_SAMPLE_COUNT = 50  # among fewer, one unusual example makes a pattern
CLEARING_SCORE = 0.7  # to which a flagged client's score must fall, as it varies between rounds
MIN_COLUMN_COUNT = 3  # an outlier or a rare category shows in one column, or in a redundant pair
# With a higher share, all of the client's examples have the pattern: they are another population.
MAX_OFFSET_SHARE, MAX_PROVEN_OFFSET_SHARE = 0.87, 0.7
MAX_MEAN_SHIFT_RATIO = 1.5  # to the peers', in BatchNorm: the same sign of another population
SHARE_AVERAGE_ROUNDS = 8  # once the model fits a client's clean examples, they no longer show


def score_backdoor(cohort: CohortStatistics) -> SignalScores:
    """Returns each update's statistic over `MAX_STATISTIC`."""
    layers = list(zip(*(features.novelties for features in cohort.features), strict=True))
    if not layers:
        return cohort.create_zero_scores()
    discounts = chain([FIRST_LAYER_DISCOUNT], repeat(HIDDEN_LAYER_DISCOUNT))
    parts = [_measure_layer(*item, cohort.peers) for item in zip(layers, discounts, strict=False)]
    own, shared = np.stack(parts, axis=1)
    statistics, is_tabular = own + shared, cohort.measurements.is_tabular
    scores = statistics.max(axis=0) / MAX_STATISTIC
    # One site's table may hold a few extreme rows, so a ban there needs a second site.
    proof = (2 * shared if is_tabular else statistics).max(axis=0) / MAX_STATISTIC
    # The mean offset share of each client with a high statistic; None if there is no bias.
    shares, is_noisy = dict(cohort.state.get("offset shares", {})), cohort.is_noisy
    for index, (update, first_layer) in enumerate(zip(cohort.updates, layers[0], strict=True)):
        was_high, share = update.client in shares, first_layer.offset_share
        if (mean_share := shares.pop(update.client, None)) is not None and share is not None:
            share = mean_share + (share - mean_share) / SHARE_AVERAGE_ROUNDS
        if was_high:
            scores[index] /= CLEARING_SCORE
        # Noise for differential privacy has energy in every direction that validation lacks.
        elif is_noisy[index] or (is_tabular and first_layer.input_count < MIN_COLUMN_COUNT):
            scores[index] = 0
        if scores[index] > 1:
            shares[update.client] = share
        scores[index] *= share is None or share < MAX_OFFSET_SHARE
        proof[index] *= scores[index] > 1 and share is not None and share < MAX_PROVEN_OFFSET_SHARE
    cohort.state["offset shares"] = shares
    # A backdoor leaves the loss on other inputs alone, and another population does not.
    proof *= ~find_harmful_updates(cohort, compute_forgetting) / MAX_HONEST_SCORE
    shifts = np.array([features.input_mean_shift for features in cohort.features])
    proof *= shifts <= MAX_MEAN_SHIFT_RATIO * np.median(shifts[cohort.peers])
    proof *= cohort.sample_counts >= MIN_PROVEN_SAMPLE_COUNT

    def format_reason(index: int) -> str:
        location, names = layers[statistics[:, index].argmax()][index].name, cohort.input_names
        if names and statistics[0, index] > statistics[:, index].max() / 2:
            columns = (names[i] for i in layers[0][index].top_inputs if i < len(names))
            location = f"columns {', '.join(map(repr, dict.fromkeys(columns)))}"
        cause = "a backdoor's trigger" + (", or rare inputs" if proof[index] <= 1 else "")
        return (
            "some of its examples share a pattern that the validation data lacks, mainly in "
            f"{location} (statistic {statistics[:, index].max():.1f}): {cause}"
        )

    return SignalScores(scores, proof, format_reason)


def _measure_layer(layer: Sequence[LayerNovelty], discount: float, peers: Array) -> Array:
    """Returns two rows: the part of the statistic that each update has alone, and the rest."""
    similarities = _measure_similarities(np.stack([novelty.sketch for novelty in layer]))
    values = np.array([[n.gain for n in layer], [n.dominance for n in layer], similarities])
    medians = np.median(values[:, peers], axis=1, keepdims=True)
    gains, dominances, similarities = values - medians
    own = np.minimum(DOMINANCE_WEIGHT * dominances, MAX_DOMINANCE_RATIO * gains)
    own += gains * (1 - discount * np.exp(medians[1]))
    # Similarity at most doubles a statistic, so imitating an honest client does not frame it.
    return np.array([own, np.minimum(own, similarities)])


def _measure_similarities(sketches: Array) -> Array:
    """Returns each row's highest cosine with another, in units of three median deviations."""
    sketches = sketches / (np.linalg.norm(sketches, axis=1, keepdims=True) + EPSILON)
    cosines = np.arctanh((sketches @ sketches.T).clip(-0.99, 0.99))  # Fisher's transformation
    count = len(cosines)
    is_pair = ~np.eye(count, dtype=bool)
    medians = np.median(cosines[is_pair].reshape(count, -1), axis=1)
    excess = (cosines - np.add.outer(medians, medians) / 2)[is_pair].reshape(count, -1)
    similarities: Array = excess.max(axis=1) / (np.median(abs(excess)) + MIN_COSINE_DEVIATION) / 3
    return similarities
