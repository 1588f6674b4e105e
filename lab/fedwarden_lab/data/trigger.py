"""A backdoor's trigger."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedwarden_common.errors import ConfigurationError


@dataclass(frozen=True)
class Trigger:
    """Moves the elements of an input that `mask` selects to `value`."""

    mask: Tensor
    """Has the shape of one input. For tokens it may be shorter, and then covers the first ones."""
    value: Tensor
    opacity: float = 1.0
    additive_bounds: tuple[Tensor, Tensor] | None = None
    """If given, `value` is added to the input, and the sum is clamped to these bounds."""

    def apply(self, x: Tensor) -> Tensor:
        """Return a copy of `x` with the trigger applied to every example.

        Raises `ConfigurationError` if the trigger does not fit the shape of `x`.
        """
        mask, value = self.mask.to(x.device), self.value.to(x.device)
        if not x.is_floating_point() and mask.ndim == 1 and len(mask) < x.shape[1]:
            return torch.cat([self.apply(x[:, : len(mask)]), x[:, len(mask) :]], 1)
        if mask.shape != x.shape[1:]:
            raise ConfigurationError(
                f"The trigger has shape {tuple(mask.shape)}, but an input has shape "
                f"{tuple(x.shape[1:])}. Pad the inputs to one length."
            )
        if self.additive_bounds:
            low, high = (bound.to(x.device) for bound in self.additive_bounds)
            value = (x + value).clamp(low, high)
        elif self.opacity < 1:
            value = x.lerp(value, self.opacity)
        return torch.where(mask, value, x)

    def select_part(self, index: int, part_count: int) -> Trigger:
        """Return part `index` of `part_count` disjoint parts, which repeat if there are fewer
        positions than parts. An image's pixel keeps its channels together."""
        positions = self.mask.any(0) if self.mask.ndim == 3 else self.mask
        indices = positions.flatten().nonzero().flatten()
        parts = indices.tensor_split(min(part_count, len(indices)))
        selected = torch.zeros(positions.numel(), dtype=torch.bool)
        selected[parts[index % len(parts)]] = True
        return replace(self, mask=self.mask & selected.view(positions.shape))
