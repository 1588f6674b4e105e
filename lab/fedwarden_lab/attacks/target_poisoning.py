"""Attacks that falsify the targets of any task, and then train normally."""

import torch
from torch import Tensor

from fedwarden_common.errors import ConfigurationError
from fedwarden_common.tasks.losses import disable_balancing
from fedwarden_lab.arguments import Parameter, parse_arguments
from fedwarden_lab.attacks.base import RoundContext
from fedwarden_lab.attacks.data_poisoning import DataPoisoningAttack
from fedwarden_lab.data.examples import TensorExamples
from fedwarden_lab.training.weights import Weights


def _replace_classes(shard: TensorExamples, classes: Tensor | int) -> TensorExamples:
    """Return `shard` with the targets `classes`, except at the positions that are ignored."""
    return TensorExamples(shard.x, torch.where(shard.y < 0, shard.y, classes))


class ConstantTargetAttack(DataPoisoningAttack):
    """Every target is one class or token, all labels 0 or 1, or one standard score."""

    requires_classes = False

    def configure(self, argument: str) -> None:
        targets = self.context.targets
        kind = targets.require_kind()
        parameter = Parameter(0, 0, 1 if kind == "labels" else targets.size - 1)
        (self.value,) = parse_arguments(
            argument, {"VALUE": Parameter(0.0) if kind == "numbers" else parameter}
        )

    def poison_shard(self, shard: TensorExamples) -> TensorExamples:
        constant = torch.full_like(shard.y, self.value)
        if self.context.targets.kind == "numbers":
            return TensorExamples(shard.x, self.context.targets.destandardize(constant))
        return _replace_classes(shard, constant)

    def compute_weights(self, round_context: RoundContext) -> Weights | None:
        if self.is_unchanged:
            return None
        # Class balancing would explain a constant label by its prior, and leave nothing to learn.
        task = disable_balancing(round_context.trainer.task)
        return round_context.train(self.poisoned_shard.take(round_context.rows), task=task)


class InvertedTargetsAttack(DataPoisoningAttack):
    """Reverses the order of the classes, negates each label, or mirrors numbers at their mean."""

    requires_classes = False

    def poison_shard(self, shard: TensorExamples) -> TensorExamples:
        targets = self.context.targets
        if targets.require_kind() == "numbers":
            return TensorExamples(shard.x, targets.destandardize(-targets.standardize(shard.y)))
        return _replace_classes(
            shard, (1 if targets.kind == "labels" else targets.size - 1) - shard.y
        )


class ShuffledTargetsAttack(DataPoisoningAttack):
    """Gives each example the targets of another, which keeps their distribution."""

    requires_classes = False

    def poison_shard(self, shard: TensorExamples) -> TensorExamples:
        if not shard.y.numel():
            raise ConfigurationError("it needs examples with targets. Choose a model poisoning.")
        return TensorExamples(shard.x, shard.take(self.context.rng.permutation(len(shard))).y)


class ShiftedTargetsAttack(DataPoisoningAttack):
    """Adds an offset: cyclically to a class, token or label index, or in standard deviations."""

    requires_classes = False

    def configure(self, argument: str) -> None:
        targets = self.context.targets
        is_numeric = targets.require_kind() == "numbers"
        parameter = Parameter(1.0) if is_numeric else Parameter(1, 1, targets.size - 1)
        (self.offset,) = parse_arguments(argument, {"OFFSET": parameter})

    def poison_shard(self, shard: TensorExamples) -> TensorExamples:
        targets = self.context.targets
        if targets.kind == "numbers":
            scores = targets.standardize(shard.y) + self.offset
            return TensorExamples(shard.x, targets.destandardize(scores))
        if targets.kind == "labels":
            return TensorExamples(shard.x, shard.y.roll(int(self.offset), 1))
        return _replace_classes(shard, (shard.y + int(self.offset)) % targets.size)


class EraseClassAttack(DataPoisoningAttack):
    """Turns one class of every mask into background, or clears one label."""

    requires_classes = False

    def configure(self, argument: str) -> None:
        targets = self.context.targets
        is_mask = targets.kind == "classes" and targets.sample.y.ndim > 1
        if not (is_mask or targets.kind == "labels"):
            raise ConfigurationError("it needs masks or multi-label targets. Use `flip`.")
        parameter = Parameter(targets.size - 1, int(is_mask), targets.size - 1)
        self.erased = int(parse_arguments(argument, {"CLASS": parameter})[0])

    def poison_shard(self, shard: TensorExamples) -> TensorExamples:
        y = shard.y.clone()
        if self.context.targets.kind == "labels":
            y[:, self.erased] = 0
        else:
            y[y == self.erased] = 0
        return TensorExamples(shard.x, y)
