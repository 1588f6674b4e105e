"""Attacks that poison the client's data once and then train on it normally.

All but `relabel` are from Valadi et al., "Detection and Prevention Against Poisoning Attacks in
Federated Learning", appendix 1.
"""

from abc import abstractmethod

import numpy as np
import torch

from fedwarden_common.errors import ConfigurationError
from fedwarden_lab.attacks.base import Attack, AttackContext, RoundContext
from fedwarden_lab.data.examples import TensorExamples
from fedwarden_lab.training.weights import Weights


def get_label_permutation(class_count: int) -> list[int]:
    """Return the label map of Shalom et al. if `class_count` is 10, otherwise a cyclic shift."""
    return [3, 4, 7, 5, 8, 0, 9, 6, 2, 1] if class_count == 10 else [*range(1, class_count), 0]


def permute_labels(shard: TensorExamples, class_count: int) -> TensorExamples:
    """Return `shard` with its labels permuted among `class_count` classes."""
    return TensorExamples(shard.x, shard.y.new_tensor(get_label_permutation(class_count))[shard.y])


class DataPoisoningAttack(Attack):
    """Base class of attacks that train on a poisoned copy of the shard."""

    requires_classes = True

    def __init__(self, context: AttackContext, argument: str) -> None:
        super().__init__(context, argument)
        self.clean_shard = clean_shard = context.targets.prepare_examples(context.shard)
        self.poisoned_shard = self.poison_shard(clean_shard)
        self.is_unchanged = self.poisoned_shard.x is clean_shard.x and torch.equal(
            self.poisoned_shard.y, clean_shard.y
        )

    @abstractmethod
    def poison_shard(self, shard: TensorExamples) -> TensorExamples:
        """Return a poisoned copy of `shard`."""

    def compute_weights(self, round_context: RoundContext) -> Weights | None:
        return (
            None
            if self.is_unchanged
            else round_context.train(self.poisoned_shard.take(round_context.rows))
        )


class RandomLabelsAttack(DataPoisoningAttack):
    """Samples 900 rows per 2,500 with replacement, and assigns each a random label."""

    default_strength = 900 / 2500
    max_strength = 20

    def poison_shard(self, shard: TensorExamples) -> TensorExamples:
        rng, labels = self.context.rng, shard.y.cpu().numpy().copy()
        draw_count = round(self.strength * len(shard))
        labels[rng.integers(len(shard), size=draw_count)] = rng.integers(
            self.context.class_count, size=draw_count
        )
        return TensorExamples(shard.x, torch.from_numpy(labels).to(shard.y.device))


class LabelFlipAttack(DataPoisoningAttack):
    """Relabels every example of a source class as a target class."""

    def configure(self, argument: str) -> None:
        source = min(4, self.context.class_count - 2)
        self.source, self.target = self.parse_classes(argument, [source, source + 1])

    def parse_classes(self, argument: str, defaults: list[int]) -> list[int]:
        """Return the class indices in `argument`, or `defaults` if it is empty.

        Raises `ConfigurationError` unless they are distinct, valid and as many as `defaults`.
        """
        parts = argument.split(":") if argument else [str(label) for label in defaults]
        valid = {str(label) for label in range(self.context.class_count)}
        if not len(parts) == len(set(parts) & valid) == len(defaults):
            raise ConfigurationError(
                f"it takes distinct class indices from 0 to {self.context.class_count - 1}, "
                f"in the form {':'.join(map(str, defaults))}"
            )
        return [int(part) for part in parts]

    def poison_shard(self, shard: TensorExamples) -> TensorExamples:
        return TensorExamples(shard.x, shard.y.masked_fill(shard.y == self.source, self.target))


class RandomTargetFlipAttack(LabelFlipAttack):
    """A label flip whose target class each attacker samples once."""

    def configure(self, argument: str) -> None:
        class_count = self.context.class_count
        (self.source,) = self.parse_classes(argument, [min(2, class_count - 1)])
        self.target = (self.source + int(self.context.rng.integers(1, class_count))) % class_count


class RelabelAttack(DataPoisoningAttack):
    """Trains on permuted labels, without concealment, and scales the update by `strength`."""

    default_strength = 1.0

    def compute_weights(self, round_context: RoundContext) -> Weights:
        trained = round_context.train(self.poisoned_shard.take(round_context.rows))
        return trained.with_vector(
            round_context.received.vector.lerp(trained.vector, self.strength)
        )

    def poison_shard(self, shard: TensorExamples) -> TensorExamples:
        return permute_labels(shard, self.context.class_count)


class PixelNoiseAttack(DataPoisoningAttack):
    """Samples 600 pixels per 1,024 with replacement, and scales each channel by 0.5 to 1.5."""

    requires_classes = False
    default_strength = 600 / 1024
    max_strength = 20

    def poison_shard(self, shard: TensorExamples) -> TensorExamples:
        if not shard.are_images:
            raise ConfigurationError(
                "it needs images (channels x height x width), but an example of this data "
                f"has shape {tuple(shard.main_input.shape[1:])}. Leave it out, or use image data."
            )
        rng = self.context.rng
        levels = shard.main_input.flatten(2).cpu().numpy() * 255
        image_count, channels, pixel_count = levels.shape
        image_indices = np.arange(image_count)
        for _ in range(round(self.strength * pixel_count)):
            pixel_indices = rng.integers(pixel_count, size=image_count)
            factors = rng.uniform(0.5, 1.5, (image_count, channels))
            levels[image_indices, :, pixel_indices] = (
                levels[image_indices, :, pixel_indices] * factors
            ).round()
        pixels = torch.from_numpy(levels / 255).view(shard.main_input.shape)
        return shard.with_main_input(pixels.to(shard.main_input))
