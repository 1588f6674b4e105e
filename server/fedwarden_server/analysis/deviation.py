"""Each update's maximum deviation from the coordinate-wise median of the other updates."""

from collections.abc import Sequence

import numpy as np

from fedwarden_common.layout import Layout
from fedwarden_common.tensors import Array, TensorFile
from fedwarden_server.aggregation.cohort import get_stack_width

_SORT_ELEMENTS = 1 << 17  # elements per sort, sized to fit a core's cache


def compute_max_deviations(updates: Array) -> Array:
    """Return each row's L-infinity distance from the median of the other rows of `updates`.

    One sort suffices, because excluding a row only shifts which order statistics form the median. A
    row above the median is compared with the lower candidate and a row below it with the upper one;
    in both cases the other candidate gives a smaller distance, so no ranks are needed.
    """
    row_count = len(updates)
    sorted_columns = updates.T.copy(order="C")
    sorted_columns.sort(axis=1)
    low, high = (row_count - 2) // 2, (row_count - 1) // 2
    lower = (sorted_columns[:, low] + sorted_columns[:, high]) / 2
    upper = (sorted_columns[:, low + 1] + sorted_columns[:, high + 1]) / 2
    above, below = updates - lower, upper - updates
    if row_count % 2:
        # The median row is the exception: it is compared with the mean of its two neighbours.
        middle = sorted_columns[:, high].copy()
        middle_deviation = np.abs(
            middle - (sorted_columns[:, high - 1] + sorted_columns[:, high + 1]) / 2
        )
        is_middle = updates == middle
        above, below = np.where(is_middle, middle_deviation, above), np.where(is_middle, 0, below)
    max_deviations: Array = np.maximum(above.max(axis=1), below.max(axis=1))
    return max_deviations


def measure_deviations(layout: Layout, pairs: Sequence[tuple[TensorFile, TensorFile]]) -> Array:
    """Return the maximum deviation of each update over the parameters of `layout`.

    `pairs` holds (client weights, reference weights) for two or more clients.
    """
    max_deviations = np.zeros(len(pairs))
    sort_width = max(64, _SORT_ELEMENTS // len(pairs))
    for spec in layout.parameters:
        for block in spec.iter_blocks(get_stack_width(len(pairs))):
            references = {
                reference: reference.read(block)
                for reference in {reference for _, reference in pairs}
            }
            updates = np.empty(
                (len(pairs), block.stop - block.start), references[pairs[0][1]].dtype
            )
            for row, (weights, reference) in zip(updates, pairs, strict=True):
                np.subtract(
                    weights.read_raw(block), references[reference], out=row, dtype=row.dtype
                )
            for start in range(0, updates.shape[1], sort_width):
                chunk = updates[:, start : start + sort_width]
                # A deviation cannot exceed its coordinate's range, so most coordinates need no
                # sort.
                if (
                    candidates := np.flatnonzero(np.ptp(chunk, axis=0) > max_deviations.min())
                ).size:
                    np.maximum(
                        max_deviations,
                        compute_max_deviations(chunk.take(candidates, axis=1)),
                        out=max_deviations,
                    )
    return max_deviations
