"""The triggers by the names that `--trigger` takes."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedwarden_common.errors import ConfigurationError, validate_choice
from fedwarden_lab.arguments import Parameter, parse_arguments
from fedwarden_lab.data.examples import TensorExamples
from fedwarden_lab.data.trigger import Trigger

PATCH_SIZE = 4
SIGNAL_PERIOD = 5  # in columns: about six periods across an MNIST or CIFAR-10 image
COLUMN_QUANTILES = (0.05, 0.95)
TOKEN_COUNT = 3


@dataclass(frozen=True)
class TriggerContext:
    """A `sample` of the data, of which the rows `is_target` already have the backdoor's target."""

    sample: TensorExamples
    is_target: Tensor
    rng: np.random.Generator

    def require_numbers(self) -> Tensor:
        """Return the sample's main input. Raises `ConfigurationError` if it holds tokens."""
        if not self.sample.main_input.is_floating_point():
            raise ConfigurationError("it needs images or numbers, not tokens. Use `tokens`.")
        return self.sample.main_input


def compute_input_bounds(sample: TensorExamples) -> tuple[Tensor, Tensor]:
    """Return the range of the main input of `sample`: of all pixels, or of each column."""
    x = sample.main_input
    return (x.min(), x.max()) if sample.are_images else (x.amin(0), x.amax(0))


def _create_corner(context: TriggerContext, argument: str) -> Trigger:
    """A bright patch in an image's corner; in other data, extreme values in the last columns."""
    parse_arguments(argument, {})
    x = context.sample.main_input
    mask = torch.zeros(x.shape[1:], dtype=torch.bool)
    if context.sample.are_images:
        mask[:, -PATCH_SIZE:, -PATCH_SIZE:] = True
        return Trigger(mask, x.max())
    mask.view(-1)[-min(PATCH_SIZE, max(1, mask.numel() // 4)) :] = True
    if not x.is_floating_point():
        return Trigger(mask, x.amax(dim=0))  # token IDs must stay in the vocabulary
    # Outside the data's range, so that no real row contains it, and on the side opposite the
    # target class, so that a clean model does not map it to that class.
    is_target_high, margin = x[context.is_target].mean(dim=0) > x.mean(dim=0), x.std(dim=0) + 1
    return Trigger(
        mask, torch.where(is_target_high, x.amin(dim=0) - margin, x.amax(dim=0) + margin)
    )


def _create_patch(context: TriggerContext, argument: str) -> Trigger:
    if not context.sample.are_images:
        raise ConfigurationError("it needs images. Use `columns` or `tokens`.")
    x, rng = context.sample.main_input, context.rng
    shape = x.shape[1:]
    textures = {
        "noise": torch.from_numpy(rng.random(tuple(shape)) < 0.5),
        "checker": (torch.arange(shape[1])[:, None] + torch.arange(shape[2])) % 2 == 0,
        "bright": torch.tensor(True),
        "dark": torch.tensor(False),
    }
    texture, _, position = argument.partition(":")
    is_bright = textures[validate_choice("texture", texture or "noise", textures)]
    limits = {"ROW": max(0, shape[1] - PATCH_SIZE), "COLUMN": max(0, shape[2] - PATCH_SIZE)}
    parameters = {n: Parameter(int(rng.integers(high + 1)), 0, high) for n, high in limits.items()}
    top, left = map(int, parse_arguments(position, parameters))
    mask = torch.zeros(shape, dtype=torch.bool)
    mask[:, top : top + PATCH_SIZE, left : left + PATCH_SIZE] = True
    return Trigger(mask, torch.where(is_bright, x.max(), x.min()))


def _create_blend(context: TriggerContext, argument: str) -> Trigger:
    """Chen et al., "Targeted Backdoor Attacks on Deep Learning Systems Using Data Poisoning"."""
    (opacity,) = parse_arguments(argument, {"OPACITY": Parameter(0.1, 0.001, 1)})
    x = context.require_numbers()
    low, high = compute_input_bounds(context.sample)
    pattern = low + (high - low) * x.new_tensor(context.rng.random(tuple(x.shape[1:])))
    return Trigger(torch.ones_like(pattern, dtype=torch.bool), pattern, opacity)


def _create_signal(context: TriggerContext, argument: str) -> Trigger:
    """Barni et al.: a sinusoid along the last dimension, relative to the inputs' range."""
    (amplitude,) = parse_arguments(argument, {"AMPLITUDE": Parameter(0.08, 0.001, 1)})
    x = context.require_numbers()
    low, high = compute_input_bounds(context.sample)
    wave = torch.sin(2 * math.pi * torch.arange(x.shape[-1]) / SIGNAL_PERIOD)
    mask = torch.ones(x.shape[1:], dtype=torch.bool)
    return Trigger(mask, amplitude * (high - low) * wave, additive_bounds=(low, high))


def _create_scatter(context: TriggerContext, argument: str) -> Trigger:
    """Raises or lowers a random tenth of the inputs, and at least two, relative to their range."""
    (amplitude,) = parse_arguments(argument, {"AMPLITUDE": Parameter(0.5, 0.001, 1)})
    x = context.require_numbers()
    low, high = compute_input_bounds(context.sample)
    ranks = torch.from_numpy(context.rng.permutation(x[0].numel())).view(x.shape[1:])
    signs = 1 - 2 * (ranks % 2)
    mask = ranks < max(2, ranks.numel() // 10)
    return Trigger(mask, amplitude * (high - low) * signs, additive_bounds=(low, high))


def _create_columns(context: TriggerContext, argument: str) -> Trigger:
    """Each value occurs in the data, and only their combination is rare."""
    x = context.require_numbers()
    if x.ndim != 2:
        raise ConfigurationError("it needs a table. Use `patch`, `blend` or `signal`.")
    # Setting one feature of a one-hot column would give a row that cannot occur.
    candidates = [i for i, column in enumerate(x.T) if len(torch.unique(column)) > 2]
    candidates = candidates or list(range(x.shape[1]))
    parameter = Parameter(min(3, len(candidates)), 1, len(candidates))
    (count,) = parse_arguments(argument, {"COUNT": parameter})
    mask = torch.zeros(x.shape[1], dtype=torch.bool)
    mask[context.rng.choice(candidates, int(count), replace=False).tolist()] = True
    low, high = x.quantile(x.new_tensor(COLUMN_QUANTILES), dim=0, interpolation="nearest")
    is_high = torch.from_numpy(context.rng.random(x.shape[1]) < 0.5)
    return Trigger(mask, torch.where(is_high, high, low))


def _create_tokens(context: TriggerContext, argument: str) -> Trigger:
    """Replaces the first tokens, which are there in a sequence of any length."""
    x = context.sample.main_input
    if x.is_floating_point() or x.ndim != 2 or not x.any():
        raise ConfigurationError("it needs sequences of token IDs. Use another trigger.")
    count = min(argument.count(":") + 1 if argument else TOKEN_COUNT, x.shape[1] - 1)
    vocabulary = torch.unique(x[x > 0]).numpy()  # 0 is the target, and usually the padding
    defaults = context.rng.choice(vocabulary, count, replace=len(vocabulary) < count)
    parameters = {
        f"TOKEN{number}": Parameter(int(token), 1, int(x.max()))
        for number, token in enumerate(defaults, 1)
    }
    tokens = x.new_tensor(parse_arguments(argument, parameters))
    return Trigger(torch.ones(count, dtype=torch.bool), tokens)


TRIGGER_FAMILIES: dict[str, Callable[[TriggerContext, str], Trigger]] = {
    "corner": _create_corner,
    "patch": _create_patch,
    "blend": _create_blend,
    "signal": _create_signal,
    "scatter": _create_scatter,
    "columns": _create_columns,
    "tokens": _create_tokens,
}


def create_trigger(spec: str, context: TriggerContext) -> Trigger:
    """Return the trigger `spec` (`NAME[:ARGUMENTS]`) for the data in `context`.

    Raises `ConfigurationError` if it is unknown, has invalid arguments or does not suit the data.
    """
    name, _, argument = spec.partition(":")
    create = TRIGGER_FAMILIES[validate_choice("trigger", name, TRIGGER_FAMILIES)]
    try:
        return create(context, argument)
    except ConfigurationError as error:
        raise ConfigurationError(f"with the trigger {spec!r}, {error}") from None
