"""Distinguishes gradients from noise by the sign correlation of a matrix's rows.

The gradient of a weight matrix is a sum of outer products, so its rows are correlated. Rows of
independent noise are not, however the noise is scaled.
"""

from typing import NamedTuple

import numpy as np

from fedwarden_common.tensors import Array


class RowCorrelation(NamedTuple):
    """Statistics of the sign agreement between all pairs of rows."""

    excess: float  # squared agreement over its expected value for noise, less 1; 0 for noise
    noise_limit: float  # the highest `excess` that noise of this shape reaches
    collinearity: float  # near 1 if all rows are equal up to scale; near 0 for high rank


def compute_row_correlation(matrix: Array) -> RowCorrelation:
    """Returns the row correlation of `matrix`; `noise_limit` is infinite if no rows overlap."""
    signs = np.sign(matrix).astype(np.float32)
    agreement, overlap = signs @ signs.T, np.abs(signs) @ np.abs(signs).T
    np.fill_diagonal(overlap, 0)
    pairs = overlap > 1
    if not pairs.any():
        return RowCorrelation(0, np.inf, 1)
    squares = np.square(agreement[pairs]).sum()
    return RowCorrelation(
        excess=float(squares / overlap[pairs].sum() - 1),
        noise_limit=0.1 + 8 / float(np.sqrt(pairs.sum())),
        collinearity=float(squares / np.square(overlap[pairs]).sum()),
    )
