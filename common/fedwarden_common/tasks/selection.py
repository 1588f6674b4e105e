"""Creates a run's task, and checks that the model and the data suit it."""

import torch
from torch import Tensor, nn

from fedwarden_common import user_code
from fedwarden_common.data.batches import Batch
from fedwarden_common.data.contract import DataContract, format_shape, normalize_name
from fedwarden_common.data.dataset import read_sample, wrap_batch
from fedwarden_common.data.labels import create_numeric_classes
from fedwarden_common.errors import ConfigurationError, ModelError, validate_choice
from fedwarden_common.models.adapter import CallModel, call_model, compute_trial_outputs
from fedwarden_common.tasks.base import Task
from fedwarden_common.tasks.binary import BinaryTask
from fedwarden_common.tasks.causal_lm import CausalLanguageModelTask
from fedwarden_common.tasks.classification import ClassificationTask, is_imbalanced
from fedwarden_common.tasks.losses import compute_batch_losses
from fedwarden_common.tasks.multilabel import MultilabelTask
from fedwarden_common.tasks.regression import RegressionTask
from fedwarden_common.tasks.segmentation import SegmentationTask
from fedwarden_common.tasks.task_inference import infer_task_name

BUILTIN_TASKS: dict[str, type[Task]] = {
    task_class.name: task_class
    for task_class in (
        ClassificationTask,
        BinaryTask,
        MultilabelTask,
        RegressionTask,
        SegmentationTask,
        CausalLanguageModelTask,
    )
}
_POSITIVE_NAMES = ("1", "true", "yes", "y", "positive", "pos")


def load_task_class(spec: str) -> type[Task]:
    """Returns the task class that `spec` names: a built-in name, or `file.py:Name`.

    Raises `ConfigurationError` if there is no such concrete subclass of `Task`.
    """
    if not user_code.is_function_spec(spec):
        return BUILTIN_TASKS[validate_choice("task", spec, BUILTIN_TASKS)]
    task_class = user_code.load_callable(spec)
    if not (isinstance(task_class, type) and issubclass(task_class, Task)):
        raise ConfigurationError(f"{spec} is not a subclass of fedwarden_common.tasks.Task.")
    if task_class.__abstractmethods__:
        raise ConfigurationError(f"{spec} must define {', '.join(task_class.__abstractmethods__)}.")
    return task_class


def create_task(contract: DataContract, spec: str | None = None) -> Task | None:
    """Returns the task that `contract` records, or None if it leaves the task to be inferred.

    `spec` is the local `file.py:Name` of a custom task. Raises `ConfigurationError` if the run has
    a custom task and `spec` is None, or if `spec` is another task than the run's.
    """
    if spec is None:
        if contract.custom_task:
            raise ConfigurationError(
                "this run has a custom task, and the coordinator never sends code. Get the task's "
                "file from the operator, and pass --task file.py:Name."
            )
        return BUILTIN_TASKS[contract.task](contract) if contract.task else None
    task_class = load_task_class(spec)
    is_builtin = task_class in BUILTIN_TASKS.values()
    if contract.task not in (None, task_class.name) or (contract.custom_task and is_builtin):
        kind = f"a custom task (kind {contract.task})" if contract.custom_task else contract.task
        raise ConfigurationError(f"the run's task is {kind}, not {spec}. Use the operator's task.")
    return task_class(contract)


def resolve_task(
    contract: DataContract, model: nn.Module, batch: Batch, task: Task | None = None
) -> Task:
    """Returns `task`, or else the task of `contract`, or else the one that `batch` implies.

    Raises `ModelError` unless `model` accepts `batch` and its outputs give the task a loss.
    """
    task = task or create_task(contract)
    call: CallModel = task.call_model if task else call_model
    outputs = compute_trial_outputs(model, batch[0], call)
    task = task or BUILTIN_TASKS[infer_task_name(contract, batch, outputs)](contract)
    _check_output_shape(task, outputs)
    with torch.no_grad():
        compute_batch_losses(task, outputs, task.prepare_targets(*batch))
    return task


def configure_task(
    contract: DataContract,
    model: nn.Module,
    validation: Batch | None,
    task: Task | None = None,
    *,
    balance_classes: bool | None = None,
) -> Task | None:
    """Returns the task of a new run, whose `contract` attribute is the one to record.

    Args:
        contract: What the data says about itself.
        validation: All validation examples, or None if the run has none.
        task: The operator's choice. None infers it, and may return None without `validation`.
        balance_classes: None enables it for binary, multi-label and imbalanced data.

    Raises:
        ModelError: The model does not suit the data, or the task is ambiguous.
        ConfigurationError: `balance_classes` is set for a task without classes.
    """
    sample = read_sample(wrap_batch(validation)) if validation else None
    if sample:
        task = resolve_task(contract, model, sample, task)
    elif task is None and contract.has_class_targets:
        task = (BinaryTask if len(contract.classes or ()) == 2 else ClassificationTask)(contract)
    if task is None:
        if balance_classes:
            raise ConfigurationError("--balance-classes needs --validation, --classes or --task.")
        return None
    targets = validation[1] if validation else None
    is_custom = type(task) not in BUILTIN_TASKS.values()
    fields: dict[str, object] = {"task": task.name, "custom_task": is_custom}
    can_balance = task.name in ("binary", "multilabel") or (
        task.name == "classification" and not contract.dense_targets
    )
    if balance_classes and not can_balance:
        raise ConfigurationError(f"--balance-classes does not apply to this {task.name} task.")
    if balance_classes is None and can_balance:
        is_skewed = targets is not None and is_imbalanced(targets)
        balance_classes = task.name != "classification" or is_skewed
    fields["balance_classes"] = bool(balance_classes)
    if task.name == "binary":
        fields["positive_class"] = _choose_positive_class(contract, targets)

    is_unreadable_by_format_1 = contract.dense_targets or is_custom
    if sample:
        outputs = compute_trial_outputs(model, sample[0], task.call_model)
        is_unreadable_by_format_1 |= task.name == "binary" and outputs[0].numel() == 1
        if contract.dense_targets and task.name != "multilabel" and contract.class_origin == "data":
            fields["classes"] = _name_position_classes(task, outputs, sample)
    if is_unreadable_by_format_1:
        fields["requires"] = (*contract.requires, "tasks")
    return type(task)(contract.model_copy(update=fields))


def _choose_positive_class(contract: DataContract, targets: Tensor | None) -> int:
    names = [normalize_name(name) for name in contract.classes or ()]
    if contract.class_origin == "given" or targets is None:
        return 1
    named = (index for index, name in enumerate(names) if name in _POSITIVE_NAMES)
    return next(named, int(targets.double().mean() <= 0.5))  # otherwise the rarer class


def _name_position_classes(task: Task, outputs: Tensor, sample: Batch) -> tuple[str, ...] | None:
    if not isinstance(task, ClassificationTask):
        return None
    logits = task.get_class_logits(outputs, task.prepare_targets(*sample))
    return create_numeric_classes(logits.shape[1])


def _check_output_shape(task: Task, outputs: Tensor) -> None:
    contract, shape = task.contract, tuple(outputs.shape[1:])
    class_count = len(contract.classes or ())
    if task.name == "binary":
        if class_count not in (0, 2):
            raise ModelError(f"The task is binary, but the data has {class_count} classes.")
        if shape in ((), (1,)):
            return
    expects_logits = task.name in ("classification", "binary") and contract.has_class_targets
    if expects_logits and (len(shape) != 1 or shape[0] < class_count):
        raise ModelError(
            f"The data has {class_count} classes, but the model's output is "
            f"{format_shape(shape)}. Give its last layer one output for each class or, if the "
            "targets are quantities, use `init --task regression`."
        )
    if task.name == "multilabel" and class_count and shape != (class_count,):
        raise ModelError(
            f"The data has {class_count} labels, but the model's output is {format_shape(shape)}. "
            "Give its last layer one output for each label."
        )
    if task.name == "regression" and contract.outputs not in (None, outputs[0].numel()):
        raise ModelError(
            f"Each target is {contract.outputs} number(s), but the model's output is "
            f"{format_shape(shape)}. Resize its last layer or, if the targets are classes, "
            "list them with --classes or name the task with `init --task`."
        )
