"""Detects changes to the tensors that the run holds frozen, which no update carries."""

from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn

from fedwarden_common.errors import ModelError
from fedwarden_common.layout import Layout, TensorRole
from fedwarden_common.log import log
from fedwarden_common.models.state import compute_digest
from fedwarden_common.weights import load_weights, open_checked_state

# Relative to a tensor's largest magnitude: 8 float32 ulps, which covers the rounding error of
# merging and unmerging a LoRA adapter.
_ROUNDING_TOLERANCE = 2**-20


class FrozenTensorMonitor:
    """Loads the frozen tensors in `path`, if there are any, into `model`, and tracks them.

    It compares digests, which takes one read of the tensors and no copy of them. `requires_grad`
    and torch's version counter would be cheaper, but both miss a write through `.data`.
    """

    def __init__(self, model: nn.Module, layout: Layout, path: Path | None) -> None:
        self._model, self._layout, self._path = model, layout, path
        self._digests: dict[str, bytes] = {}
        if path:
            load_weights(model, layout, path)
            with open_checked_state(model, layout) as state:
                for spec in layout.filter_by_role(TensorRole.FROZEN):
                    digest = compute_digest(state.tensors[spec.name])
                    self._digests |= dict.fromkeys((spec.name, *spec.aliases), digest)

    def check_model(self) -> None:
        """Raises `ModelError` if the model's structure or a frozen parameter has changed."""
        if names := self._find_changed_parameters():
            raise ModelError(
                f"{_describe_change(names)}, and an update cannot carry that change. Call "
                "`requires_grad_(False)` on frozen layers and leave their values unchanged. To "
                "train a layer in any round, it must be trainable in the model given to `init`; "
                "clients may then freeze it in other rounds."
            )

    def restore_tensors(self) -> None:
        """Reloads the frozen tensors if a frozen parameter has changed, and logs a warning."""
        if self._path and (names := self._find_changed_parameters()):
            load_weights(self._model, self._layout, self._path)
            message = f"{_describe_change(names)}. The run's values are restored."
            log("warning", "model.frozen_changed", message)

    def _find_changed_parameters(self) -> list[str]:
        changed = []
        with open_checked_state(self._model, self._layout) as state:
            for name, digest in list(self._digests.items()):
                if compute_digest(state.tensors[name]) == digest:
                    continue
                expected = self._read_tensor(name)
                if not expected.isfinite().all():
                    self._untrack_buffer(name)
                elif _is_rounding_error(state.tensors[name], expected):
                    state.write_tensors([((name,), expected)])
                else:
                    changed.append(name)
        return changed

    def _read_tensor(self, name: str) -> Tensor:
        spec = next(spec for spec in self._layout.tensors if name in (spec.name, *spec.aliases))
        with safe_open(str(self._path), framework="pt") as file:
            tensor: Tensor = file.get_tensor(spec.name)
        return tensor

    def _untrack_buffer(self, name: str) -> None:
        # The model's own forward pass may update such a buffer, so an error would end the run.
        del self._digests[name]
        message = (
            f"the buffer {name!r} changed on this client and is not federated: the run holds it "
            "frozen because its initial value is not finite. To federate it, give it a finite "
            "initial value before `init`."
        )
        log("warning", "model.frozen_changed", message)


def _describe_change(names: list[str]) -> str:
    others = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return f"this client changed {names[0]!r}{others}, which the run holds frozen"


def _is_rounding_error(actual: Tensor, expected: Tensor) -> bool:
    if not expected.is_floating_point():
        return False
    tolerance = _ROUNDING_TOLERANCE * expected.abs().max().item()
    return torch.allclose(actual.detach().cpu(), expected, rtol=0, atol=tolerance)
