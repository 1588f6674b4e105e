"""Partitions the training data among clients, with label, quantity and feature skew."""

import math

import numpy as np
import torch
from torch.nn import functional

from fedwarden_common.errors import ConfigurationError
from fedwarden_lab.data.examples import TensorExamples, create_rng

MIN_SHARD_SIZE = 8
MAX_BRIGHTNESS_CHANGE = 0.3
MAX_CONTRAST_CHANGE = 0.3
MAX_ROTATION_DEGREES = 15.0
MAX_GAIN_CHANGE = 0.2
MAX_OFFSET = 0.2  # relative to a column's standard deviation


def parse_concentration(split: str) -> float | None:
    """Return ALPHA if `split` is `dirichlet:ALPHA`, None if `iid`; else raise
    `ConfigurationError`."""
    if split == "iid":
        return None
    kind, _, value = split.partition(":")
    try:
        if kind == "dirichlet" and 0 < float(value) < math.inf:
            return float(value)
    except ValueError:
        pass
    raise ConfigurationError(
        f"Unknown split {split!r}. Use iid, or dirichlet:ALPHA with a positive ALPHA such as 0.5."
    )


def partition_rows(
    labels: np.ndarray, client_count: int, split: str, size_ratio: float, seed: int
) -> list[np.ndarray]:
    """Return disjoint indices into `labels` for each of `client_count` clients.

    `split` sets the label distribution, and relative sizes are evenly spaced from 1 to
    `size_ratio`. The result is determined by `seed`. Raises `ConfigurationError` if there are too
    few examples.
    """
    if len(labels) < MIN_SHARD_SIZE * client_count:
        raise ConfigurationError(
            f"{len(labels)} training examples are too few for {client_count} clients, who need "
            f"{MIN_SHARD_SIZE} each. Use fewer clients or more data."
        )
    rng = create_rng(seed, "deal")
    sizes = rng.permutation(np.linspace(1, size_ratio, client_count))

    def split_rows(rows: np.ndarray, weights: np.ndarray) -> list[np.ndarray]:
        ends = np.cumsum(weights / weights.sum())[:-1] * len(rows)
        return np.split(rng.permutation(rows), ends.round().astype(int))

    if (alpha := parse_concentration(split)) is None:
        shards = split_rows(np.arange(len(labels)), sizes)
    else:
        by_class = [
            split_rows(
                np.flatnonzero(labels == label), sizes * rng.dirichlet([alpha] * client_count)
            )
            for label in np.unique(labels)
        ]
        shards = [rng.permutation(np.concatenate(parts)) for parts in zip(*by_class, strict=True)]
    for recipient in range(client_count):
        while len(shards[recipient]) < MIN_SHARD_SIZE:
            donor = max(range(client_count), key=lambda client: len(shards[client]))
            shards[recipient] = np.append(shards[recipient], shards[donor][-1])
            shards[donor] = shards[donor][:-1]
    return shards


def apply_feature_shift(examples: TensorExamples, rng: np.random.Generator) -> TensorExamples:
    """Return `examples` with one random feature shift, drawn from `rng`.

    Images get a brightness, a contrast and a rotation; other inputs get a gain and an offset per
    column. Raises `ConfigurationError` for token IDs.
    """
    if not examples.are_images:
        return _shift_columns(examples, rng)
    brightness, contrast, degrees = rng.uniform(-1, 1, 3) * (
        MAX_BRIGHTNESS_CHANGE,
        MAX_CONTRAST_CHANGE,
        MAX_ROTATION_DEGREES,
    )
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    x = examples.main_input
    rotation = x.new_tensor([[[cos, -sin, 0], [sin, cos, 0]]])
    grid = functional.affine_grid(rotation, [1, *x.shape[1:]], align_corners=False)
    rotated = functional.grid_sample(
        x, grid.expand(len(x), -1, -1, -1), padding_mode="border", align_corners=False
    )
    mean = rotated.mean(dim=(1, 2, 3), keepdim=True)
    shifted = (mean + (rotated - mean) * (1 + contrast)) * (1 + brightness)
    return examples.with_main_input(torch.clamp(shifted, x.min(), x.max()))


def _shift_columns(examples: TensorExamples, rng: np.random.Generator) -> TensorExamples:
    """Apply a random gain and offset to each column."""
    x = examples.main_input
    if not x.is_floating_point():
        raise ConfigurationError("--cameras needs images or numbers, not tokens. Leave it out.")
    gain, offset = x.new_tensor(rng.uniform(-1, 1, (2, *x.shape[1:])))
    return examples.with_main_input(
        x * (1 + MAX_GAIN_CHANGE * gain) + MAX_OFFSET * offset * x.std(dim=0)
    )
