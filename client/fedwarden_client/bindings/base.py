"""The operations that the round loop needs from a model, whatever its framework."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from fedwarden_common.layout import TensorSpec


class ModelBinding(Protocol):
    """A user's model, bound to a run's layout. Each method raises `ModelError` on a mismatch."""

    def load_weights(self, path: Path) -> None:
        """Copies the tensors in `path` into the model."""

    def save_weights(self, specs: Sequence[TensorSpec], path: Path) -> None:
        """Writes the model's tensors that `specs` name to `path`."""

    def load_frozen_tensors(self, path: Path) -> None:
        """Copies the run's frozen tensors in `path` into the model, and tracks their values."""

    def check_model(self) -> None:
        """Verifies that the model's structure and frozen tensors are unchanged."""

    def restore_frozen_tensors(self) -> None:
        """Reloads the frozen tensors if the user has changed them."""

    def add_bias(self, name: str, offsets: Sequence[float]) -> None:
        """Adds `offsets` to the tensor `name`."""

    def enter_evaluation_mode(self) -> AbstractContextManager[None]:
        """Returns the context in which the user's `evaluate` function runs."""
