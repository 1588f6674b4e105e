"""Reads and writes a model's `state_dict` under the tensor names of the plain model."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor, nn
from xxhash import xxh3_128

from fedwarden_common.errors import ModelError
from fedwarden_common.layout import TensorType
from fedwarden_common.models.observers import encode_observers
from fedwarden_common.models.wrappers import list_wrapper_chain, remove_wrappers
from fedwarden_common.tensors import DTYPE_NAMES, WINDOW_WIDTH

_DTYPE_NAMES = {
    getattr(torch, torch_name): stored_name for stored_name, torch_name in DTYPE_NAMES.items()
}


def get_tensor_type(tensor: Tensor) -> TensorType:
    """Returns the dtype and shape of `tensor`."""
    return TensorType(_DTYPE_NAMES[tensor.dtype], tuple(tensor.shape))


def get_storage_address(tensor: Tensor) -> int:
    """Returns a value that `tensor` shares with its views."""
    return tensor.untyped_storage().data_ptr()


def compute_digest(tensor: Tensor) -> bytes:
    """Hashes the elements of `tensor`. From an accelerator, it copies one window at a time."""
    digest = xxh3_128()
    for window in torch.split(tensor.detach().reshape(-1), WINDOW_WIDTH) if tensor.numel() else ():
        digest.update(window.cpu().contiguous()[:, None].view(torch.uint8).numpy().data)
    return digest.digest()


def read_state(module: nn.Module) -> dict[str, Tensor]:
    """Returns the `state_dict` of `module`, or raises `ModelError` for an unsupported entry."""
    state: dict[str, Tensor] = module.state_dict(keep_vars=True)
    for name, value in state.items():
        if reason := _describe_unsupported_value(value):
            raise ModelError(f"the model's {name!r} {reason}")
    return state


def _describe_unsupported_value(value: object) -> str | None:
    if not isinstance(value, Tensor) or value.dtype not in _DTYPE_NAMES:
        return (
            "cannot be federated: its state may hold only tensors of "
            f"{', '.join(DTYPE_NAMES.values())}. Convert or quantize a copy of the model."
        )
    if nn.parameter.is_lazy(value):
        return "is lazy. Run one batch through it first."
    if value.is_meta:
        return (
            "is on the meta device, so it has no values. Build the model on a real device, or "
            "call `model.to_empty(device=...)` and initialize it."
        )
    if value.layout != torch.strided or value.is_nested:
        return (
            f"is a sparse or nested tensor ({value.layout}), and only dense tensors can be "
            "federated. Store it with `.to_dense()` or, if it is a constant, register it as a "
            "buffer with `persistent=False`."
        )
    return None


class ModelState:
    """The `state_dict` of `module` as `tensors`. Valid only inside the block of `open_state`."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.tensors = read_state(module)

    def list_registered_tensors(self) -> list[Tensor]:
        """Returns the module's dense parameters and buffers, which no hook has processed."""
        tensors = chain(self.module.parameters(), self.module.buffers())
        return [t for t in tensors if t.layout == torch.strided and not nn.parameter.is_lazy(t)]

    def write_tensors(self, entries: Iterable[tuple[tuple[str, ...], Tensor]]) -> None:
        """Copies values into the module in place, so that ties and optimizers stay attached.

        `entries` pairs all names of a tensor with its new value. Raises `ModelError` if the
        module does not hold those values afterwards.
        """
        registered = self.list_registered_tensors()
        storages = set(map(get_storage_address, registered))
        name_counts = Counter(tensor.data_ptr() for tensor in self.tensors.values())
        copies: dict[str, Tensor] = {}
        unverified: dict[str, Tensor] = {}
        # Only inference mode may update the tensors that were created in it.
        inference = any(tensor.is_inference() for tensor in registered)
        with torch.inference_mode(inference), torch.no_grad():
            for names, value in entries:
                for name in names:
                    target = self.tensors[name]
                    if get_storage_address(target) not in storages:
                        copies[name] = unverified[name] = value.to(target.dtype)
                        continue
                    _copy_tensor(name, target, value)
                    if name_counts[target.data_ptr()] > len(names):  # tied only in this model
                        unverified[name] = value.to(target.dtype)
            if copies:
                self._load_copies(copies)
        if unverified:
            self.tensors = read_state(self.module)
        for name, value in unverified.items():
            if _is_close(self.tensors[name], value):
                continue
            raise ModelError(
                f"the weights of {name!r} did not load: `state_dict` returns a copy of it, which "
                "`load_state_dict` does not restore. Remove the `state_dict` hook, or add its "
                "inverse with `register_load_state_dict_pre_hook`."
                if name in copies
                else f"the weights of {name!r} did not load: this model ties it to another "
                "tensor, and the given weights do not. Tie the same tensors in both."
            )

    def _load_copies(self, copies: Mapping[str, Tensor]) -> None:
        # Load hooks may need every entry, and the version metadata of `state_dict`.
        state = self.module.state_dict()
        state.update({name: value.clone() for name, value in copies.items()})
        try:
            self.module.load_state_dict(state, strict=False)
        except Exception as error:  # the model's own hooks may raise any type
            raise ModelError(
                f"the model's `load_state_dict` rejects the format of its `state_dict`: {error}. "
                "Remove the `state_dict` hook, or add its inverse with "
                "`register_load_state_dict_pre_hook`."
            ) from error


def _copy_tensor(name: str, target: Tensor, value: Tensor) -> None:
    try:
        target.copy_(value)
    except RuntimeError as error:
        raise ModelError(
            f"the weights of {name!r} cannot be loaded in place: {error} "
            "Give the tensor its own memory with `.clone()`."
        ) from error


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    # A hook and its inverse may each round once.
    tolerance = 2 * torch.finfo(actual.dtype).eps if actual.is_floating_point() else 0
    return actual.shape == expected.shape and torch.allclose(
        actual.detach().cpu(), expected, rtol=tolerance, atol=0, equal_nan=True
    )


@contextmanager
def open_state(model: nn.Module, names: Collection[str] = ()) -> Iterator[ModelState]:
    """Yields the state of `model` without wrapper prefixes, with its observers encoded.

    If `names` include the prefixes of this model's wrappers, as a format-1 manifest or a user's
    checkpoint may, the state keeps them. Raises `ModelError` for an unsupported tensor.
    """
    required_names = frozenset(names)
    with encode_observers(model):
        with remove_wrappers(model) as plain:
            state = ModelState(plain)
            if required_names <= state.tensors.keys():
                yield state
                return
        prefixed = map(ModelState, list_wrapper_chain(model))
        if match := next((s for s in prefixed if required_names <= s.tensors.keys()), None):
            yield match
            return
        with remove_wrappers(model):
            yield state
