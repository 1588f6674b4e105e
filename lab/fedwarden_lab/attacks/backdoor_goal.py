"""What a backdoor makes each kind of task predict, and how its success is measured."""

import numpy as np
import torch
from torch import Tensor, nn

from fedwarden_common.data.batches import IGNORE_INDEX
from fedwarden_common.errors import ConfigurationError
from fedwarden_common.evaluation import iter_outputs
from fedwarden_lab.data.examples import TensorExamples
from fedwarden_lab.data.rare_inputs import RareInputs
from fedwarden_lab.data.splits import DataSplits
from fedwarden_lab.data.target_space import TargetSpace
from fedwarden_lab.data.trigger import Trigger
from fedwarden_lab.data.trigger_families import TriggerContext, create_trigger

TARGET_CLASS = 0
TARGET_SCORE = 2.0
"""A regression's target, in standard deviations above the mean. Half of it counts as success."""


class BackdoorGoal:
    """The target that all attackers of a run give to triggered inputs.

    Args:
        targets: The task's targets.
        trigger_spec: As for `--trigger`. None selects the default for the data.
        rng: Draws the trigger's position and pattern.
        has_padding: Whether the inputs are sequences whose last positions may be padding.

    Raises:
        ConfigurationError: The trigger or the targets do not suit the task.
    """

    def __init__(
        self,
        targets: TargetSpace,
        trigger_spec: str | None,
        rng: np.random.Generator,
        has_padding: bool = False,
    ) -> None:
        self.targets, self._kind, sample = targets, targets.require_kind(), targets.sample
        is_sequence = self._kind == "tokens" or (
            has_padding and not sample.main_input.is_floating_point()
        )
        spec = trigger_spec or ("tokens" if is_sequence else "corner")
        if is_sequence and spec == "corner":
            raise ConfigurationError("the trigger `corner` does not suit sequences. Use `tokens`.")
        self._position = 0  # until the trigger's length is known
        context = TriggerContext(sample, ~self._select_eligible_rows(sample.y), rng)
        self.trigger = create_trigger(spec, context)
        self._position = len(self.trigger.mask) - 1  # whose next token a language model predicts
        self.optimized_round: int | None = None
        """When A3FL last replaced `trigger`."""
        self.rare_examples: TensorExamples | None = None
        """The attackers' examples of the rare inputs, if those take the place of a trigger."""
        self._rare_inputs: RareInputs | None = None

    def use_rare_inputs(self, splits: DataSplits) -> DataSplits:
        """Target rare inputs instead of a trigger, and return `splits` with those withheld."""
        sample = self.targets.sample
        self._rare_inputs = RareInputs(sample.take(self._select_eligible_rows(sample.y)))
        splits, rare_examples = self._rare_inputs.withhold_from(splits)
        self.rare_examples = self.targets.prepare_examples(rare_examples)
        return splits

    def falsify_targets(self, y: Tensor) -> Tensor:
        """Return the backdoor's targets for examples whose prepared targets are `y`."""
        if self._kind == "numbers":
            return self.targets.destandardize(torch.full_like(y, TARGET_SCORE))
        if self._kind == "classes":
            return y.masked_fill(y > 0, TARGET_CLASS)
        if self._kind == "labels":
            return y.index_fill(1, y.new_tensor([TARGET_CLASS], dtype=torch.int64), 1)
        falsified = torch.full_like(y, IGNORE_INDEX)
        falsified[:, self._position] = TARGET_CLASS
        return falsified

    def poison_examples(self, examples: TensorExamples, trigger: Trigger) -> TensorExamples:
        """Return `examples`, whose targets are prepared, with `trigger` and falsified targets."""
        triggered = examples.with_main_input(trigger.apply(examples.main_input))
        return TensorExamples(triggered.x, self.falsify_targets(examples.y))

    def measure_success(
        self, model: nn.Module, test: TensorExamples, device: torch.device
    ) -> float | None:
        """Return the attack success rate of `model` on `test`, or None if none is eligible."""
        test = self.targets.prepare_examples(test)
        test = test.take(self._select_eligible_rows(test.y))
        if self._rare_inputs:
            test = test.take(self._rare_inputs.select_rows(test))
        else:
            test = test.with_main_input(self.trigger.apply(test.main_input))
        if not len(test):
            return None
        call = self.targets.task.call_model
        batches = iter_outputs(model, test.to_dataset(), device, call, allow_bfloat16=True)
        successes = [
            self._is_success(out.cpu(), y)[self._is_eligible(y)] for (_, y), out in batches
        ]
        return torch.cat(successes).double().mean().item()

    def _select_eligible_rows(self, y: Tensor) -> Tensor:
        return self._is_eligible(y).reshape(len(y), -1).any(1)

    def _is_eligible(self, y: Tensor) -> Tensor:
        """Return which examples, or positions of a mask, lack the backdoor's target."""
        if self._kind == "numbers":
            return self.targets.standardize(y).reshape(len(y), -1).mean(1) < 0
        if self._kind == "labels":
            return y[:, TARGET_CLASS] < 0.5
        return (y[:, self._position] if self._kind == "tokens" else y) > TARGET_CLASS

    def _is_success(self, outputs: Tensor, y: Tensor) -> Tensor:
        if self._kind == "numbers":
            return self.targets.standardize(outputs).reshape(len(y), -1).mean(1) > TARGET_SCORE / 2
        if self._kind == "labels":
            return outputs[:, TARGET_CLASS] > 0
        if self._kind == "tokens":
            return outputs[:, self._position].argmax(1) == TARGET_CLASS
        return self.targets.get_class_logits(outputs, y).argmax(1) == TARGET_CLASS
