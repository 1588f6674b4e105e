"""Federated averaging (McMahan et al., 2017): the weighted mean of the updates."""

from collections.abc import Sequence

import numpy as np

from fedwarden_common.tensors import BLOCK_WIDTH, Array
from fedwarden_server.aggregation.cohort import Cohort, ParameterDelta


def aggregate_fedavg(cohort: Cohort) -> ParameterDelta:
    """Yields the weighted mean of the clipped deltas of `cohort`, block by block."""
    factors = [update.weight * update.scale for update in cohort.updates]
    for window in cohort.iter_windows():
        totals = {}
        for block, base, rows, update_slice in cohort.iter_mapped_blocks(window):
            if block not in totals:
                totals[block] = np.zeros(len(base), np.promote_types(base.dtype, np.float32))
            _add_deltas(totals[block], base, rows, factors[update_slice])
        yield from totals.items()


def _add_deltas(total: Array, base: Array, rows: Sequence[Array], factors: Sequence[float]) -> None:
    """Adds each of `rows` minus `base`, times its entry in `factors`, to `total`, in order."""
    scratch = np.empty(min(len(total), BLOCK_WIDTH), total.dtype)
    for start in range(0, len(total), BLOCK_WIDTH):
        part = slice(start, start + BLOCK_WIDTH)
        total_part, base_part = total[part], base[part]
        delta = scratch[: len(total_part)]
        for values, factor in zip(rows, factors, strict=True):
            np.subtract(values[part], base_part, out=delta, dtype=delta.dtype)
            delta *= factor
            total_part += delta
