"""What a task's targets mean, so that an attack can falsify them."""

from typing import Literal

from torch import Tensor, nn

from fedwarden_common.data.batches import select_rows
from fedwarden_common.errors import ConfigurationError
from fedwarden_common.models.adapter import compute_trial_outputs
from fedwarden_common.tasks import ClassificationTask, Task
from fedwarden_common.tasks.selection import BUILTIN_TASKS
from fedwarden_lab.data.examples import TensorExamples

type TargetKind = Literal["classes", "tokens", "labels", "numbers"]

_KINDS: dict[str, TargetKind] = {
    "classification": "classes",
    "binary": "classes",
    "segmentation": "classes",
    "causal-lm": "tokens",
    "multilabel": "labels",
    "regression": "numbers",
}


class TargetSpace:
    """The targets of `task`, as `model` and a `sample` of the training data show them.

    Attributes:
        kind: None if a custom task gives its targets a meaning of its own.
        size: The number of classes, tokens or labels; 0 for other kinds.
    """

    def __init__(self, task: Task, model: nn.Module, sample: TensorExamples) -> None:
        builtin = BUILTIN_TASKS.get(task.name)
        is_known = builtin and type(task).prepare_targets is builtin.prepare_targets
        self.task, self.kind = task, _KINDS[task.name] if is_known else None
        self.sample = self.prepare_examples(sample)
        outputs = compute_trial_outputs(model, select_rows(sample.x, slice(2)), task.call_model)
        self.size = outputs.shape[-1] if self.kind in ("tokens", "labels") else 0
        if self.kind == "classes":
            logits = self.get_class_logits(outputs, self.sample.y[:2])
            self.size = len(task.contract.classes or ()) or logits.shape[1]

    def require_kind(self) -> TargetKind:
        """Return `kind`. Raises `ConfigurationError` if it is None."""
        if self.kind is None:
            raise ConfigurationError(
                "it must know what the targets mean, and this custom task defines its own. Derive "
                "the task from a built-in one, or choose shuffle-targets or a model poisoning."
            )
        return self.kind

    def prepare_examples(self, examples: TensorExamples) -> TensorExamples:
        """Return `examples` with explicit targets, such as next tokens, if `kind` is known."""
        if self.kind is None:  # unlike the built-in ones, its preparation may not be idempotent
            return examples
        return TensorExamples(examples.x, self.task.prepare_targets(examples.x, examples.y))

    def get_class_logits(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return `outputs` with the classes in dimension 1, given their `targets`."""
        if isinstance(self.task, ClassificationTask):
            return self.task.get_class_logits(outputs, targets)
        return outputs

    def standardize(self, values: Tensor) -> Tensor:
        """Return a regression's `values` in standard deviations from the targets' mean."""
        mean, deviation = self._compute_moments(values)
        return (values - mean) / deviation

    def destandardize(self, scores: Tensor) -> Tensor:
        """Return the values whose `standardize` is `scores`."""
        mean, deviation = self._compute_moments(scores)
        return mean + scores * deviation

    def _compute_moments(self, like: Tensor) -> tuple[Tensor, Tensor]:
        targets = self.sample.y.to(like).reshape(-1, *like.shape[1:])
        return targets.mean(0), targets.std(0).clamp(min=1e-12)
