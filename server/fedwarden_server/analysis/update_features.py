"""Reduces each update to features whose size is independent of the model's."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from fedwarden_common.layout import Block, Layout, TensorSpec
from fedwarden_common.tensors import Array, TensorFile, split_into_windows
from fedwarden_server.analysis.jobs import AnalysisJob, AnalysisUpdate
from fedwarden_server.analysis.layer_whitening import LayerWhitening
from fedwarden_server.analysis.sketch import compute_sketch
from fedwarden_server.detection.base import LayerNovelty, UpdateFeatures

SUBMATRIX_ROWS, SUBMATRIX_COLUMNS = 64, 128
PROFILED_LAYERS, MIN_LAYER_INPUTS, MAX_INPUT_BINS = 4, 8, 4096
MIN_NORM = 1e-37  # its reciprocal is finite in float32
MIN_SQUARED_NORM = 1e-3  # of a sum of unit vectors; a smaller one is rounding error


class FeatureExtractor:
    """Extracts features from the updates of `job`, given the model's `layout`.

    `whitenings` give the novelties, and are None in a run without validation data. Memory use is
    at most six copies of the parameters, regardless of the number of updates.
    """

    def __init__(
        self, layout: Layout, job: AnalysisJob, whitenings: Sequence[LayerWhitening] | None = None
    ) -> None:
        self._specs = layout.parameters
        ends = np.cumsum([spec.size for spec in self._specs], dtype=int)
        self._slices = {
            spec.name: slice(end - spec.size, end)
            for spec, end in zip(self._specs, ends, strict=True)
        }
        self.parameter_count = sum(spec.size for spec in self._specs)

        matrices = [spec for spec in self._specs if len(spec.shape) > 1 and spec.size]
        self._largest_matrix = max(matrices, key=lambda spec: spec.size, default=None)
        # The output layer is excluded: its input energy depends on the client's class distribution.
        hidden = [spec for spec in matrices[:-1] or matrices if spec.shape[1] >= MIN_LAYER_INPUTS]
        widest = sorted(hidden[1:], key=lambda spec: -spec.shape[1])
        self._profiled_layers = [*hidden[:1], *widest][:PROFILED_LAYERS] * (whitenings is None)
        self._whitenings = whitenings or ()
        self._shapes = {spec.name: spec.shape for spec in self._specs}
        means = (spec for spec in layout.exchanged_tensors if spec.name.endswith("running_mean"))
        self._first_running_mean = next(means, None) if whitenings else None

        self._trajectory = _normalize(self._compute_delta(job.initial_model, job.verified_model))
        self._bases = [*job.earlier_bases, job.base]
        # Reused, because page faults would cost more than the arithmetic.
        self._direction_sum, self._delta, self._previous = np.zeros(
            (3, len(self._trajectory)), "f4"
        )
        for update in job.updates:
            delta = self._compute_delta(update.base, update.weights, self._delta)
            self._direction_sum += _normalize(delta)
        self._squared_sum_norm = float(self._direction_sum @ self._direction_sum)
        self._compute_step = lru_cache(maxsize=1)(
            lambda start, end: _normalize(self._compute_delta(start, end))
        )
        self._read_largest_matrix = lru_cache(maxsize=1)(
            lambda path: self._read_tensor(TensorFile(path), self._largest_matrix)
        )

    def compute_recent_steps(self) -> Array:
        """Return the submatrix of each recent delta of the global model, oldest first."""
        submatrices = [self._sample_submatrix(self._read_largest_matrix(p)) for p in self._bases]
        return np.diff(np.array(submatrices, np.float64), axis=0)

    def extract_features(self, update: AnalysisUpdate) -> UpdateFeatures:
        """Return the features of `update` after normalization to unit L2 norm."""
        delta = self._compute_delta(update.base, update.weights, self._delta)
        previous, response_cosine, previous_scale = self._previous, 0.0, 0.0
        if update.previous and update.previous_base:
            self._compute_delta(update.previous_base, update.previous, previous)
            # A larger previous update must not set the novelty of this one.
            previous_scale = min(1, update.norm / (update.previous_norm or 1))
        novelties = tuple(
            self._measure_novelty(layer, delta, previous, previous_scale)
            for layer in self._whitenings
        )
        if update.previous and update.previous_base:
            with np.errstate(over="ignore", invalid="ignore"):
                change = _normalize(np.subtract(delta, previous, out=previous))
            response_cosine = float(change @ self._compute_step(update.previous_base, update.base))
        _normalize(delta)
        largest = (
            delta[self._slices[self._largest_matrix.name]] if self._largest_matrix else delta[:0]
        )
        # The other updates' sum is `_direction_sum - delta`, and `delta` has norm 1, or 0.
        own, total = float(update.norm > 0), float(delta @ self._direction_sum)
        squared_others_norm = self._squared_sum_norm - 2 * total + own
        return UpdateFeatures(
            sketch=compute_sketch(delta),
            submatrix=self._sample_submatrix(largest),
            cosine_to_trajectory=float(delta @ self._trajectory),
            input_energy={
                spec.name: self._compute_input_energy(delta, spec) for spec in self._profiled_layers
            },
            cosine_to_others=(total - own) / max(MIN_SQUARED_NORM, squared_others_norm) ** 0.5,
            response_cosine=response_cosine,
            novelties=novelties,
            input_mean_shift=self._measure_input_mean_shift(update),
            erased_fraction=self._measure_erased_fraction(update, largest),
        )

    def _measure_erased_fraction(self, update: AnalysisUpdate, largest: Array) -> float:
        """`largest` is the largest matrix of `update`, after the update's normalization."""
        base = self._read_largest_matrix(update.base)
        removed = -update.norm * float(largest @ base)
        # An update that is far longer than the base can remove it by chance.
        energy = max(float(base @ base), update.norm**2 * float(largest @ largest) / 2)
        return removed / energy if 0 < energy < np.inf else 0

    def _measure_novelty(
        self, layer: LayerWhitening, delta: Array, previous: Array, previous_scale: float
    ) -> LayerNovelty:
        """The sum of two updates has the same trigger as each, and less minibatch noise."""

        def sum_updates(name: str) -> Array:
            current, earlier = (
                layer.select_rows(vector[self._slices[name]].reshape(self._shapes[name]))
                for vector in (delta, previous)
            )
            with np.errstate(over="ignore", invalid="ignore"):
                return _normalize(current + previous_scale * earlier)

        bias_name = layer.name.removesuffix("weight") + "bias"
        has_bias = layer is self._whitenings[0] and bias_name in self._slices
        bias = sum_updates(bias_name) if has_bias else None
        return layer.measure_novelty(sum_updates(layer.name), bias)

    def _measure_input_mean_shift(self, update: AnalysisUpdate) -> float:
        files = map(TensorFile, (update.base, update.weights))
        before, after = (self._read_tensor(file, self._first_running_mean) for file in files)
        return float(np.linalg.norm(after.astype(float) - before))

    def _compute_delta(self, start: Path, end: Path, out: Array | None = None) -> Array:
        """Return `end - start` as one parameter vector, in `out` if that is given."""
        files = TensorFile(start), TensorFile(end)
        vector = np.zeros(self.parameter_count, np.float32) if out is None else out
        with np.errstate(over="ignore"):
            for window in split_into_windows(self._specs):
                before, after = (file.map_blocks(window) for file in files)
                for block, old, new in zip(window, before, after, strict=True):
                    view = vector[self._slices[block.name]][block.start : block.stop]
                    np.subtract(new, old, out=view, dtype=np.promote_types(old.dtype, np.float32))
        return vector

    @staticmethod
    def _read_tensor(file: TensorFile, spec: TensorSpec | None) -> Array:
        return file.read(Block(spec.name, 0, spec.size)) if spec else np.zeros(0, np.float32)

    def _sample_submatrix(self, values: Array) -> Array:
        if not self._largest_matrix:
            return np.zeros((0, 0), np.float32)
        matrix = values.reshape(self._largest_matrix.shape[0], -1)
        row_indices, column_indices = map(
            _sample_indices, matrix.shape, (SUBMATRIX_ROWS, SUBMATRIX_COLUMNS), strict=True
        )
        submatrix: Array = matrix[np.ix_(row_indices, column_indices)]
        return submatrix

    def _compute_input_energy(self, delta: Array, spec: TensorSpec) -> Array:
        weights = delta[self._slices[spec.name]].reshape(spec.shape[0], -1)
        energy = np.einsum("ij,ij->j", weights, weights).reshape(spec.shape[1], -1).sum(axis=1)
        binned: Array = np.add.reduceat(energy, _sample_indices(len(energy), MAX_INPUT_BINS))
        return binned


def _sample_indices(count: int, max_count: int) -> Array:
    """Return at most `max_count` evenly spaced indices in `range(count)`."""
    return np.linspace(0, count, min(count, max_count), endpoint=False).astype(int)


def _normalize(vector: Array) -> Array:
    """Normalize `vector` in place. Client-supplied values may overflow when squared."""
    with np.errstate(over="ignore"):
        norm = np.linalg.norm(vector)
    if not np.isfinite(norm):
        np.nan_to_num(vector, copy=False)
        vector /= np.abs(vector).max()
        norm = np.linalg.norm(vector)
    if norm:
        vector *= 1 / max(float(norm), MIN_NORM)
    return vector
