"""Whitens a layer's update by what training on the validation data would produce.

The update of a weight matrix is a weighted sum of the inputs that it was trained on. Whitening
suppresses the directions of the validation inputs, and most of all those of each class's gradient,
which label skew adds to an update. What remains of an honest update is sampling noise, which has
no dominant direction. Inputs of another kind, such as a backdoor's trigger, leave one.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from scipy.linalg import cholesky, inv

from fedwarden_common.tensors import Array
from fedwarden_server.analysis.sketch import compute_sketch
from fedwarden_server.detection.base import LayerNovelty

if TYPE_CHECKING:
    from torch import Tensor

RIDGE = 0.05  # of the inputs' mean eigenvalue, so that whitening amplifies energy at most 20 times
GRADIENT_WEIGHT = 10  # of the gradients' second moments to the inputs'
MAX_OUTPUTS = 64  # rows of an update; a subset keeps its dominant direction
OUTPUT_RANK = 16  # combinations of those rows that are kept: the ones that change the loss most
TOP_INPUT_COUNT = 3
MIN_ENERGY_RATIO = 0.1  # to the top input's, for an input to count as part of a direction
TINY = 1e-30


def select_outputs[T: (Array, Tensor)](rows: T) -> T:
    """Returns at most MAX_OUTPUTS evenly spaced rows of `rows`, which has one for each output."""
    return rows[:: len(rows) // MAX_OUTPUTS or 1][:MAX_OUTPUTS]


@dataclass(frozen=True)
class LayerWhitening:
    """The whitening of the weight tensor `name`, as a matrix of outputs by inputs."""

    name: str
    is_embedding: bool  # its tensor has a row for each input
    output_projection: Array
    input_scales: Array
    rows: Array  # after `input_scales`, the whitening matrix is I - rows.T @ core @ rows
    core: Array  # in float64, because its condition number is that of the rows, squared

    def select_rows(self, tensor: Array) -> Array:
        """Returns the rows of the selected outputs, from the layer's weight or bias `tensor`."""
        matrix = tensor.reshape(len(tensor), -1)
        return select_outputs(matrix.T if self.is_embedding else matrix)

    def measure_novelty(self, weights: Array, bias: Array | None) -> LayerNovelty:
        """Returns the novelty of an update, given `select_rows` of its `weights` and `bias`."""
        matrix = self.output_projection @ weights
        matrix /= np.linalg.norm(matrix) + TINY
        matrix *= self.input_scales
        matrix = self._whiten(matrix, self.core)
        energies, outputs = np.linalg.eigh((matrix @ matrix.T).astype(float))
        energies, direction = energies.clip(min=TINY), outputs[:, -1].astype(np.float32) @ matrix
        input_energies, offset_share = np.square(direction), None
        if bias is not None:
            # A constant offset of the inputs changes the weights in proportion to the bias.
            dual = self.input_scales * self._whiten(direction, self.core.T)
            response, offset = (weights @ dual).astype(float), bias[:, 0].astype(float)
            squared_norms = (response @ response) * (offset @ offset)
            offset_share = float((response @ offset) ** 2 / (squared_norms + TINY))
        return LayerNovelty(
            name=self.name,
            gain=float(np.log(energies[-1])),
            dominance=float(np.log(energies[-1] / energies.sum())),
            offset_share=offset_share,
            top_inputs=tuple(np.argsort(-input_energies)[:TOP_INPUT_COUNT].tolist()),
            input_count=int((input_energies > MIN_ENERGY_RATIO * input_energies.max()).sum()),
            sketch=compute_sketch(matrix.reshape(-1)),
        )

    def _whiten(self, values: Array, core: Array) -> Array:
        whitened: Array = values - (values @ self.rows.T @ core).astype(np.float32) @ self.rows
        return whitened


def fit_whitening(
    name: str, inputs: Array, output_gradients: Array, weight_gradients: Array
) -> LayerWhitening | None:
    """Returns the whitening of layer `name`, or None if its statistics are zero or not finite.

    Args:
        inputs: Rows of the layer's inputs, or the token IDs of an embedding.
        output_gradients: Rows of the loss's gradient in the selected outputs.
        weight_gradients: Groups of examples x selected outputs x inputs.
    """
    is_embedding, width = inputs.ndim == 1, weight_gradients.shape[-1]
    output_moments = output_gradients.T.astype(float) @ output_gradients
    input_energy = len(inputs) if is_embedding else np.square(inputs, dtype=float).sum()
    if not 0 < input_energy * output_moments.trace() * np.abs(weight_gradients).max() < np.inf:
        return None
    energies, directions = np.linalg.eigh(output_moments / output_moments.trace())
    projection = (directions * np.sqrt(energies.clip(min=0))).T[-OUTPUT_RANK:].astype(np.float32)
    gradients = projection @ (weight_gradients / np.abs(weight_gradients).max())
    gradients /= np.linalg.norm(gradients, axis=(1, 2), keepdims=True) + TINY
    rows = gradients.reshape(-1, width) * (GRADIENT_WEIGHT * width / len(gradients)) ** 0.5
    diagonal = np.full(width, RIDGE)
    if is_embedding:
        diagonal += np.bincount(inputs, minlength=width) * width / input_energy
    else:
        rows = np.vstack([rows, inputs * float(width / input_energy) ** 0.5])
    input_scales = (diagonal**-0.5).astype(np.float32)
    rows *= input_scales
    if len(rows) > width:  # fewer rows with the same moments
        rows = cholesky(_compute_gram(rows.T) + 1e-6 * np.eye(width)).astype(np.float32)
    # Andrews' square root of the inverse of I + rows.T @ rows, whose cost is linear in the width.
    gram = _compute_gram(rows) + np.eye(len(rows))
    core = inv(gram + cholesky(gram))
    return LayerWhitening(name, is_embedding, projection, input_scales, rows, core)


def _compute_gram(rows: Array) -> Array:
    precise_rows = rows.astype(float)
    gram: Array = precise_rows @ precise_rows.T
    return gram
