"""The `ModelBinding` of a dict of NumPy arrays. It needs no torch."""

from collections.abc import MutableMapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from fedwarden_common.errors import ModelError
from fedwarden_common.layout import Block, Layout, TensorRole, TensorSpec
from fedwarden_common.tensors import Array, TensorFile, get_numpy_dtype, write_tensors


class ArrayBinding:
    """Binds `arrays` to `layout`. Raises `ModelError` if their names or shapes differ.

    An empty dict is filled by the first load. Values may have any numeric dtype, because
    scikit-learn promotes to float64: they are cast to the run's dtype when they are saved.
    """

    def __init__(self, arrays: MutableMapping[str, Any], layout: Layout) -> None:
        self._arrays, self._layout = arrays, layout
        self._specs = {name: spec for spec in layout.tensors for name in (spec.name, *spec.aliases)}
        self._frozen_path: Path | None = None
        if arrays:
            self._check_structure()

    def load_weights(self, path: Path) -> None:
        file = TensorFile(path)
        for name, spec in self._specs.items():
            if spec.name in file.tensor_types:
                self._write_array(name, file.read_tensor(spec.name))

    def save_weights(self, specs: Sequence[TensorSpec], path: Path) -> None:
        write_tensors({s.name: self._read_array(s) for s in specs}, path)

    def load_frozen_tensors(self, path: Path) -> None:
        self._frozen_path = path
        self.load_weights(path)

    def check_model(self) -> None:
        self._check_structure()
        if not self._frozen_path:
            return
        file = TensorFile(self._frozen_path)
        for spec in self._layout.filter_by_role(TensorRole.FROZEN):
            (expected,) = file.map_blocks([Block(spec.name, 0, spec.size)])
            # A buffer that starts with infinities may change in a forward pass, and stays local.
            if (self._read_array(spec).ravel() != expected).any() and np.isfinite(expected).all():
                raise ModelError(
                    f"this client changed {spec.name!r}, which the run holds frozen, and an update "
                    "cannot carry that change. Leave it unchanged, or make it trainable in the "
                    "model given to `init`."
                )

    def restore_frozen_tensors(self) -> None:
        if self._frozen_path:
            self.load_weights(self._frozen_path)

    def add_bias(self, name: str, offsets: Sequence[float]) -> None:
        bias = np.asarray(self._arrays[name])
        self._write_array(name, (bias.astype(np.float64) + np.array(offsets)).astype(bias.dtype))

    def enter_evaluation_mode(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _check_structure(self) -> None:
        if unknown := [name for name in self._arrays if name not in self._specs]:
            first_names = ", ".join(map(repr, list(self._specs)[:8]))
            raise ModelError(
                f"the array {unknown[0]!r} is not part of the run's model, whose tensor names "
                f"start with {first_names}. Use the names of the model that `init` was given."
            )
        for name, spec in self._specs.items():
            if name not in self._arrays:
                raise ModelError(f"the array {name!r} of the run's model is missing. Add it.")
            if (shape := tuple(np.shape(self._arrays[name]))) != spec.shape:
                raise ModelError(
                    f"the array {name!r} has shape {shape}, but the run's model has {spec.shape}. "
                    "Use the model that `init` was given."
                )

    def _write_array(self, name: str, values: Array) -> None:
        target = self._arrays.get(name)
        if (
            isinstance(target, np.ndarray)
            and target.flags.writeable
            and target.shape == values.shape
            and np.can_cast(values.dtype, target.dtype)
        ):
            np.copyto(target, values)
        else:  # such as an immutable JAX array, or a dtype that would lose precision
            self._arrays[name] = values

    def _read_array(self, spec: TensorSpec) -> Array:
        values = self._cast_array(spec.name, spec)
        for alias in spec.aliases:
            if self._cast_array(alias, spec).tobytes() != values.tobytes():
                raise ModelError(
                    f"the run's model ties {alias!r} to {spec.name!r}, but their values differ, so "
                    f"the changes to {alias!r} would be lost. Tie them in this model too."
                )
        return values

    def _cast_array(self, name: str, spec: TensorSpec) -> Array:
        values, dtype = np.asarray(self._arrays[name]), get_numpy_dtype(spec.dtype)
        if np.can_cast(values.dtype, np.float64, "same_kind"):
            # safetensors writes an array's memory as it is, so the order must be row-major.
            cast_values = values.astype(dtype, order="C", copy=False)
            if dtype.kind not in "iub" or np.array_equal(cast_values, values):
                return cast_values
        raise ModelError(
            f"the array {name!r} holds {values.dtype} values that the run's dtype, {dtype}, cannot "
            "represent. Use the dtypes of the model that `init` was given."
        )
