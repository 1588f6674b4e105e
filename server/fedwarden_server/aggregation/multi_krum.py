"""Multi-Krum (Blanchard et al., 2017): averages the updates nearest to their neighbours."""

from dataclasses import replace

import numpy as np

from fedwarden_server.aggregation.cohort import Cohort, ParameterDelta
from fedwarden_server.aggregation.fedavg import aggregate_fedavg


def aggregate_multi_krum(cohort: Cohort, tolerate: float) -> ParameterDelta:
    """Returns the FedAvg of `cohort` without the fraction `tolerate` with the worst Krum score."""
    count = len(cohort.updates)
    # The rule is defined for count >= 2f + 3, so a small cohort tolerates fewer.
    attacker_count = max(0, min(int(tolerate * count), (count - 3) // 2))
    gram = np.zeros((count, count))
    for _, updates in cohort.iter_stacked_deltas():
        deltas = updates.astype(np.float64)
        gram += deltas @ deltas.T
    distances = np.diag(gram)[:, None] + np.diag(gram)[None, :] - 2 * gram
    scores = np.sort(distances, axis=1)[:, 1 : count - attacker_count - 1].sum(axis=1)
    best_indices = scores.argsort(stable=True)[: count - attacker_count].tolist()
    selected = [cohort.updates[i] for i in sorted(best_indices)]
    total = sum(update.weight for update in selected)
    return aggregate_fedavg(
        replace(cohort, updates=[replace(u, weight=u.weight / total) for u in selected])
    )
