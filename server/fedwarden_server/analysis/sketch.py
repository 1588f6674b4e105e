"""A random projection of a vector to a fixed width, which preserves inner products."""

import numpy as np

from fedwarden_common.tensors import Array

SKETCH_WIDTH = 4093  # prime, so that no weight matrix has rows that align when folded


def compute_sketch(vector: Array) -> Array:
    """Returns the sum of the segments of `vector`, each with a fixed random sign."""
    if len(vector) <= SKETCH_WIDTH:
        return vector.copy()
    count, remainder = divmod(len(vector), SKETCH_WIDTH)
    signs = np.sign(np.random.default_rng(0).standard_normal(count, np.float32))
    sketch: Array = signs @ vector[remainder:].reshape(count, SKETCH_WIDTH)
    sketch[:remainder] += vector[:remainder]
    return sketch
