"""Chooses the updates whose models are run, so that model passes do not grow with the cohort."""

from collections.abc import Sequence

import numpy as np

from fedwarden_common.standing import Standing
from fedwarden_server.detection.base import UpdateMeasurements

SAMPLE_COUNT, OUTLIER_COUNT = 8, 4


def select_updates(
    updates: Sequence[UpdateMeasurements], round_number: int
) -> tuple[set[str], set[str]]:
    """Returns the clients of `updates` whose models to run in `round_number`, and the sample.

    Those are every client that is not trusted, a rotating sample of the trusted ones, and the
    trusted ones with the most unusual features. Each suspect admits one more of the last kind, so
    the number of attackers that are found can double in each round.
    """
    trusted = [update for update in updates if update.standing is Standing.TRUSTED]
    outlier_count = OUTLIER_COUNT + sum(u.standing is Standing.SUSPECT for u in updates)
    clients = {update.client for update in updates}
    if len(trusted) <= SAMPLE_COUNT + outlier_count:
        return clients, clients
    # Seeded by the round, so that a rerun after a crash makes the same choice.
    order = np.random.default_rng(round_number).permutation(len(trusted))
    sample = {trusted[index].client for index in order[:SAMPLE_COUNT]}
    others = [trusted[index] for index in order[SAMPLE_COUNT:]]
    cosines = [
        u.features.cosine_to_trajectory + u.features.cosine_to_others if u.features else 0
        for u in others
    ]
    ranks = np.argsort(np.argsort([cosines, [-u.norm for u in others]], stable=True), stable=True)
    skipped = np.argsort(ranks.min(axis=0), stable=True)[outlier_count:]
    return clients - {others[index].client for index in skipped}, sample
