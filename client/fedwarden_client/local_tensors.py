"""Stores this client's values of the tensors that are never uploaded."""

from pathlib import Path

import numpy as np
from safetensors import SafetensorError

from fedwarden_client.bindings.base import ModelBinding
from fedwarden_common.errors import StorageError
from fedwarden_common.files import replace_atomically
from fedwarden_common.layout import Layout
from fedwarden_common.log import log
from fedwarden_common.tensors import TensorFile


class LocalTensorStore:
    """Keeps the local tensors of `binding` in the file `path`. Does nothing if there are none."""

    def __init__(self, path: Path, layout: Layout, binding: ModelBinding) -> None:
        self._path, self._specs, self._binding = path, layout.local_tensors, binding

    def initialize_tensors(self) -> None:
        """Stores the model's values, unless an earlier process has stored some."""
        if not self._path.exists():
            self.save_tensors()

    def save_tensors(self) -> None:
        """Stores the model's values. If one is not finite, the model gets the stored ones back."""
        if not self._specs:
            return
        self._path.parent.mkdir(mode=0o700, exist_ok=True)
        try:
            with replace_atomically(self._path) as temporary_path:
                self._binding.save_weights(self._specs, temporary_path)
                file = TensorFile(temporary_path)
                for spec in self._specs if self._path.exists() else ():
                    if not np.isfinite(file.read_tensor(spec.name)).all():
                        raise FloatingPointError(f"the local tensor {spec.name!r} is not finite")
        except FloatingPointError as error:  # no global model would ever repair it
            log("warning", "model.local_diverged", f"{error}. The previous values are restored.")
            self.load_tensors()

    def load_tensors(self) -> None:
        """Copies the stored values into the model. Raises `StorageError` if they are corrupted."""
        if not self._specs:
            return
        try:
            self._binding.load_weights(self._path)
        except SafetensorError as error:
            raise StorageError(
                f"{self._path} is corrupted: {error}. Restore it from a backup, or delete it to "
                "train the local tensors from the start."
            ) from None
