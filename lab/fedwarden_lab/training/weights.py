"""A model's state as one flat parameter vector plus buffers."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn


def get_trainable_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Return the parameters of `model` that make up `Weights.vector`, in its order."""
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _get_persistent_buffers(model: nn.Module) -> dict[str, Tensor]:
    saved = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in saved}


@dataclass(frozen=True)
class Weights:
    """An immutable snapshot of a model's trainable parameters and persistent buffers."""

    vector: Tensor
    """Each trainable parameter exactly once, so that tied weights stay tied."""
    buffers: dict[str, Tensor]

    @classmethod
    def read(cls, model: nn.Module) -> Weights:
        """Return a copy of the state of `model`."""
        vector = torch.cat(
            [p.detach().reshape(-1).float() for p in get_trainable_parameters(model)]
        )
        return cls(vector, {name: b.clone() for name, b in _get_persistent_buffers(model).items()})

    @torch.no_grad()
    def write(self, model: nn.Module) -> None:
        """Copy these weights into `model`."""
        parameters = get_trainable_parameters(model)
        chunks = torch.split(self.vector, [p.numel() for p in parameters])
        for parameter, chunk in zip(parameters, chunks, strict=True):
            parameter.copy_(chunk.view(parameter.shape))
        for name, buffer in _get_persistent_buffers(model).items():
            buffer.copy_(self.buffers[name])

    def to(self, device: torch.device | str) -> Weights:
        """Return these weights on `device`."""
        return Weights(self.vector.to(device), {n: b.to(device) for n, b in self.buffers.items()})

    def with_vector(self, vector: Tensor) -> Weights:
        """Return weights with the same buffers and the parameters `vector`."""
        return replace(self, vector=vector)

    def interpolate(self, other: Weights, fraction: float) -> Weights:
        """Interpolate linearly to `other` by `fraction`. Integer buffers are unchanged."""
        buffers = {
            name: buffer.lerp(other.buffers[name], fraction)
            if buffer.is_floating_point()
            else buffer
            for name, buffer in self.buffers.items()
        }
        return Weights(self.vector.lerp(other.vector, fraction), buffers)
