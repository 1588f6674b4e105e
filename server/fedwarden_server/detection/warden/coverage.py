"""Finds clients whose inputs the validation data does not cover, such as another scanner's.

The validation loss cannot judge such a client, so it is no ground for a ban. A backdoor's trigger
looks the same, which is why the client's flags still count and the operator is told.
"""

import numpy as np

from fedwarden_common.tensors import Array
from fedwarden_server.detection.warden.backdoor import MAX_OFFSET_SHARE
from fedwarden_server.detection.warden.cohort import EPSILON, CohortStatistics
from fedwarden_server.detection.warden.harm import compute_reversions

MIN_NOVELTY, CLEAR_NOVELTY, LASTING_NOVELTY = 0.8, 1.2, 2  # in logs over the peers' median
MAX_REVERSION = 1.25  # just under the least score that can lead to a ban
MIN_NORM_RATIO = 1.5  # a client whose inputs the model already handles needs no report
REPORT_COUNT = 3  # consecutive updates that start a report, and that end one


def find_novel_updates(
    cohort: CohortStatistics, has_pattern: Array, is_flagged: Array
) -> tuple[Array, Array]:
    """Returns which updates may have inputs that the validation data lacks, and which clearly do.

    Novel inputs show less once a client's loss is high. So a client with very novel inputs, or in
    `has_pattern` (the backdoor test's flags), counts until REPORT_COUNT of its updates in a row are
    neither novel nor in `is_flagged`.
    """
    values = np.array(
        [
            [np.log(f.input_mean_shift + EPSILON), *(novelty.gain for novelty in f.novelties)]
            for f in cohort.features
        ]
    )
    values -= np.median(values[cohort.peers], axis=0)
    # An offset of all inputs can lie along directions that the validation data has.
    shares = np.array([(f.novelties and f.novelties[0].offset_share) or 0 for f in cohort.features])
    values[shares > MAX_OFFSET_SHARE] *= 2
    # Wrong labels on examples that the model knows can look novel, but reverse the trajectory.
    values[has_pattern, 0] = np.inf
    values[(compute_reversions(cohort) > MAX_REVERSION) | cohort.is_unrelated] = 0
    input_novelties = values[:, :2].max(axis=1)  # deeper layers vary more among honest clients
    is_novel, is_clear = values.max(axis=1) > MIN_NOVELTY, input_novelties > CLEAR_NOVELTY
    remaining_counts = dict(cohort.state.get("novel clients", {}))
    for index, update in enumerate(cohort.updates):
        count = remaining_counts.pop(update.client, 0)
        is_renewed = count and (is_novel[index] or is_flagged[index])
        count = (
            REPORT_COUNT if is_renewed or input_novelties[index] > LASTING_NOVELTY else count - 1
        )
        if count > 0:
            remaining_counts[update.client], is_clear[index] = count, True
    cohort.state["novel clients"] = remaining_counts
    return is_novel | is_clear, is_clear


def list_uncovered_clients(cohort: CohortStatistics, is_novel: Array) -> list[str]:
    """Returns the sorted names of the clients to report, given `is_novel`. Call it once a round."""
    counts = dict(cohort.state.get("uncovered", {}))
    count_ratios = cohort.sample_counts / np.median(cohort.sample_counts[cohort.peers])
    usual_norms = np.median(cohort.norms[cohort.peers]) * count_ratios.clip(min=1)
    has_large_norm = cohort.norms > MIN_NORM_RATIO * usual_norms
    # Noise for differential privacy also has energy in every direction that validation lacks.
    is_uncovered = is_novel & has_large_norm & ~cohort.is_noisy
    for update, is_current in zip(cohort.updates, is_uncovered, strict=True):
        # A positive count leads up to a report, and a negative one counts down to its end.
        count = counts.pop(update.client, 0)
        if is_current:
            counts[update.client] = count + 1 if 0 <= count < REPORT_COUNT - 1 else -REPORT_COUNT
        elif count < -1:
            counts[update.client] = count + 1
    cohort.state["uncovered"] = counts
    return sorted(client for client, count in counts.items() if count < 0)


def format_alarm(client: str) -> str:
    """Returns the alarm that names `client` as not covered."""
    return (
        f"{client} trains on inputs that the validation data does not cover: another population, "
        "or a backdoor's trigger. Its updates may be excluded or weighted down. If you trust the "
        f"site, `fedwarden vouch {client}` gives them their full weight"
    )
