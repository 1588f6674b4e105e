"""Calls any model with inputs in the dtype and memory format that it needs."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor, nn

from fedwarden_common.data.batches import Inputs, count_rows, list_tensors, map_tensors
from fedwarden_common.data.contract import format_shape
from fedwarden_common.errors import FedwardenError, ModelError
from fedwarden_common.models.observers import freeze_observers

type CallModel = Callable[[nn.Module, Inputs], Tensor]


def call_model(model: nn.Module, inputs: Inputs) -> Tensor:
    """Returns the logits of `model`. A tuple or dict of `inputs` is unpacked into its arguments.

    A model with a single parameter receives the tuple or dict itself. Raises `ModelError` if the
    result is not a tensor, a tuple that starts with one, or an output with `logits` or `out`.
    """
    if isinstance(inputs, Tensor):
        output = model(inputs)
    else:
        parameters = inspect.signature(model.forward).parameters
        is_variadic = any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters.values())
        if isinstance(inputs, tuple):
            output = model(*inputs) if is_variadic or len(parameters) > 1 else model(inputs)
        else:
            inputs = _apply_padding_token(model, inputs)
            accepted = {k: v for k, v in inputs.items() if is_variadic or k in parameters}
            output = model(**accepted) if accepted else model(inputs)
    if isinstance(output, Mapping):
        output = output.get("logits", output.get("out", output))
    output = getattr(output, "logits", output)
    if isinstance(output, tuple | list):
        output = output[0]
    if not isinstance(output, Tensor):
        raise ModelError(
            f"The model returned {type(output).__name__}. It must return a tensor of logits, or "
            "the task must override `call_model`."
        )
    return output


def _apply_padding_token(model: nn.Module, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    # Hugging Face's decoder classifiers find a text's last token by this ID, not by the mask.
    token_id = getattr(getattr(model, "config", None), "pad_token_id", None)
    token_ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
    if token_ids is None or mask is None or mask.shape != token_ids.shape:
        return inputs
    if not isinstance(token_id, int) or token_id < 0:  # some checkpoints store -1 for none
        return inputs
    return inputs | {"input_ids": token_ids.masked_fill(mask == 0, token_id)}


@contextmanager
def preserve_training_modes(model: nn.Module) -> Iterator[None]:
    """Restores the train or eval mode of each submodule of `model` on exit."""
    modes = {module: module.training for module in model.modules()}
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def compute_trial_outputs(model: nn.Module, inputs: Inputs, call: CallModel = call_model) -> Tensor:
    """Returns the outputs of `call` for `inputs` in eval mode, and leaves `model` as it was.

    Raises `ModelError` if the model rejects `inputs`, or does not return a row for each example.
    """
    shapes = " and ".join(format_shape(tuple(x.shape[1:])) for x in list_tensors(inputs))
    if isinstance(inputs, dict):
        shapes += f" ({', '.join(inputs)})"
    try:
        with torch.no_grad(), preserve_training_modes(model), freeze_observers(model):
            outputs = ModelAdapter(model.eval(), call)(inputs)
    except FedwardenError:
        raise
    except Exception as error:
        raise ModelError(
            f"The model cannot take inputs of {shapes}: {error}. "
            "Check that the model matches the data."
        ) from error
    if outputs.shape[:1] != (count_rows(inputs),):
        raise ModelError(
            f"For {count_rows(inputs)} inputs of {shapes} the model returns "
            f"{format_shape(tuple(outputs.shape))}. It must give one row for each: check its "
            "reshapes."
        )
    return outputs


class ModelAdapter:
    """Moves and casts a batch for `model`, and returns the result of `call` on it.

    Only inputs change memory format. Convolutions follow them, and the weights stay contiguous.
    """

    def __init__(self, model: nn.Module, call: CallModel = call_model) -> None:
        self.model, self._call = model, call
        tensors = chain(model.parameters(), model.buffers())
        first_tensor = next(
            (tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0)
        )
        self.dtype, self.device = first_tensor.dtype, first_tensor.device
        modules = list(model.modules())
        self.has_embedding = any(
            isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in modules
        )
        self.has_convolution = any(isinstance(module, nn.Conv2d) for module in modules)
        self.channels_last = False

    def __call__(self, x: Inputs) -> Tensor:
        """Returns the outputs for the batch `x`."""
        # Always copy, because a model may modify its input in place.
        if not isinstance(x, Tensor):
            return self._call(self.model, map_tensors(self._copy_to_device, x))
        dtype = self.dtype if x.is_floating_point() or not self.has_embedding else torch.int64
        memory_format = torch.channels_last if self.channels_last else torch.contiguous_format
        x = x.to(self.device, dtype, copy=True, memory_format=memory_format)
        return self._call(self.model, x)

    def _copy_to_device(self, x: Tensor) -> Tensor:
        return x.to(self.device, self.dtype if x.is_floating_point() else x.dtype, copy=True)

    def select_memory_format(self, x: Inputs) -> None:
        """Selects channels-last if the model accepts `x` in it; one that calls `.view` does not."""
        if not (self.has_convolution and isinstance(x, Tensor) and x.ndim == 4):
            return
        buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
        self.channels_last = True
        with torch.no_grad():
            try:
                with freeze_observers(self.model):
                    self(x.expand(2, -1, -1, -1) if len(x) == 1 else x[:2])
            except RuntimeError:
                self.channels_last = False
            for buffer, saved in buffers:
                buffer.copy_(saved)
