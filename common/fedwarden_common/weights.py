"""Moves weights between a `torch.nn.Module` and safetensors files."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from fedwarden_common.errors import ModelError, StorageError
from fedwarden_common.layout import Layout, TensorSpec, find_first_difference
from fedwarden_common.models.roles import derive_layout
from fedwarden_common.models.state import (
    ModelState,
    compute_digest,
    get_storage_address,
    get_tensor_type,
    open_state,
)


def get_layout(model: nn.Module) -> Layout:
    """Returns the layout of `model`. Raises `ModelError` for an unsupported tensor."""
    with open_state(model) as state:
        return derive_layout(state)


def check_layout(model: nn.Module, layout: Layout) -> None:
    """Raises `ModelError` unless `model` has the names, dtypes and shapes of `layout`."""
    expected = _index_by_name(layout.tensors)
    with open_state(model, expected) as state:
        if difference := _find_difference(expected, state.tensors):
            raise ModelError(
                f"this model is not the run's model: {difference}. "
                "Use the model that `init` was given."
            )


@contextmanager
def open_checked_state(model: nn.Module, layout: Layout) -> Iterator[ModelState]:
    """Yields the state of `model`, or raises `ModelError` if it no longer matches `layout`."""
    expected = _index_by_name(layout.tensors)
    with open_state(model, expected) as state:
        _check_unchanged(expected, state.tensors)
        yield state


def save_weights(model: nn.Module, specs: Iterable[TensorSpec], path: Path) -> None:
    """Writes the tensors of `model` that `specs` name to `path`.

    Raises `ModelError` if they no longer match `specs`, and `StorageError` if the write fails.
    """
    specs = list(specs)
    expected = _index_by_name(specs)
    tensors: dict[str, Tensor] = {}
    storages = set()
    with open_state(model, expected) as state:
        _check_unchanged(expected, {n: t for n, t in state.tensors.items() if n in expected})
        for spec in specs:
            _check_tied(spec, state.tensors)
            tensor = state.tensors[spec.name].detach().cpu().contiguous()
            # safetensors rejects tensors that share memory.
            address = get_storage_address(tensor)
            tensors[spec.name] = tensor.clone() if address in storages else tensor
            storages.add(address)
    try:
        save_file(tensors, path)
    except SafetensorError as error:
        raise StorageError(f"cannot write {path}: {error}. Free some space.") from error


def load_weights(model: nn.Module, layout: Layout, path: Path) -> None:
    """Copies the tensors in `path` into `model` in place, so ties and optimizers stay attached.

    Raises `ModelError` if `model` no longer matches `layout`, or does not take the values.
    """
    with open_checked_state(model, layout) as state, safe_open(path, framework="pt") as file:
        stored_names = set(file.keys())
        state.write_tensors(
            ((spec.name, *spec.aliases), file.get_tensor(spec.name))
            for spec in layout.tensors
            if spec.name in stored_names
        )


def _index_by_name(specs: Iterable[TensorSpec]) -> dict[str, TensorSpec]:
    return {
        name: spec if name == spec.name else spec.model_copy(update={"name": name})
        for spec in specs
        for name in (spec.name, *spec.aliases)
    }


def _find_difference(
    expected: Mapping[str, TensorSpec], tensors: Mapping[str, Tensor]
) -> str | None:
    return find_first_difference(
        expected.values(), {n: get_tensor_type(t) for n, t in tensors.items()}
    )


def _check_unchanged(expected: Mapping[str, TensorSpec], tensors: Mapping[str, Tensor]) -> None:
    if not (difference := _find_difference(expected, tensors)):
        return
    fix = "Make that change to `copy.deepcopy(model)`, or before `init` for a new run."
    if expected.keys() != tensors.keys():
        cause = "a layer was added, removed, fused, pruned or parametrized"
    elif any(spec.shape != tensors[name].shape for name, spec in expected.items()):
        cause = "a layer was resized or replaced"
    else:
        cause = "it was cast to another dtype"
        fix = "Cast it back, cast a copy, or use `torch.autocast` for mixed precision."
    raise ModelError(f"the model changed during the run ({cause}): {difference}. {fix}")


def _check_tied(spec: TensorSpec, tensors: Mapping[str, Tensor]) -> None:
    tensor = tensors[spec.name]
    for alias in spec.aliases:
        other = tensors[alias]
        if other is not tensor and compute_digest(other) != compute_digest(tensor):
            raise ModelError(
                f"the run's model ties {alias!r} to {spec.name!r}, but they differ in this model, "
                f"so the changes to {alias!r} would be lost. Assign the same parameter to both."
            )
