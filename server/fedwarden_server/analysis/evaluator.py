"""Runs stored weights on the validation set or the probe set."""

from collections.abc import Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy

from fedwarden_common.data.batches import Batch, Inputs, select_rows, unflatten_inputs
from fedwarden_common.errors import ConfigurationError
from fedwarden_common.tasks.losses import compute_batch_losses
from fedwarden_common.tensors import Array
from fedwarden_server.analysis.inference import ModelRunner, ModelSpec
from fedwarden_server.analysis.jobs import EvaluationJob, EvaluationResult, FitJob, FitResult
from fedwarden_server.analysis.layer_whitening import LayerWhitening
from fedwarden_server.analysis.loss_change import LossComparison
from fedwarden_server.analysis.probe_set import select_probe_rows
from fedwarden_server.analysis.task_model import TaskModel
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.integrity import verify_file

MAX_EXAMPLES = 512  # for the loss changes and for the whitenings
# For a model with large outputs, and for a costly one.
MIN_EXAMPLES, MIN_LOSS_EXAMPLES = 8, 64


class Evaluator:
    """Holds the validation set and the model of the run in `directory`."""

    def __init__(self, directory: RunDirectory) -> None:
        manifest, settings = directory.manifest, directory.settings
        spec = ModelSpec(
            settings.run.model,
            manifest.contract,
            manifest.layout,
            settings.analysis,
            settings.run.task,
        )
        frozen_path = None
        if manifest.frozen:
            frozen_path = verify_file(directory.get_model_path(manifest.frozen), manifest.frozen)
        if manifest.layout.local_tensors and settings.analysis.cluster:
            raise ConfigurationError(
                "analysis.cluster does not support run.local_tensors. Remove analysis.cluster."
            )
        runner_class = _import_ray_runner() if settings.analysis.cluster else ModelRunner
        self._runner = runner_class(spec, directory.root, frozen_path)
        validation = load_file(verify_file(directory.validation_file, manifest.validation))
        self._inputs, self._targets = unflatten_inputs(validation), validation["y"]
        self._fit_count = manifest.fit_examples
        self.labels: Array = self._targets.numpy()
        if manifest.layout.local_tensors:
            self._runner.enable_calibration(self._select(slice(self._fit_count)))

    def select_probe_examples(self, trained_count: int) -> Batch:
        """Return a classifier's probe set, given the median client's `trained_count`."""
        rows = select_probe_rows(self.labels, self._task_model.get_example_budget(trained_count))
        return self._select(torch.from_numpy(rows))

    def select_loss_examples(self, trained_count: int) -> Batch:
        """Return the examples for the loss changes of a model that is not a classifier."""
        model = self._task_model
        count = max(MIN_LOSS_EXAMPLES, model.get_example_budget(trained_count))
        count = _limit_count(min(count, model.max_output_count))
        # The last ones, because the global model is biased toward the first, which the fit uses.
        return self._select(slice(max(self._fit_count, len(self._targets) - count), None))

    @property
    def _task_model(self) -> TaskModel:
        return self._runner.get_task_model((self._inputs, self._targets))

    @property
    def is_tabular(self) -> bool:
        """Whether each input is a row of numbers."""
        inputs = self._inputs
        return isinstance(inputs, torch.Tensor) and inputs.ndim == 2 and inputs.is_floating_point()

    def compute_outputs(
        self, weights: Sequence[Path], *, inputs: Inputs | None = None
    ) -> Iterator[Array]:
        """Yield the outputs of each file in `weights` on `inputs`, or the validation set."""
        return self._runner.compute_outputs(weights, self._inputs if inputs is None else inputs)

    def compare_losses(self, examples: Batch, base_outputs: Array) -> LossComparison:
        """Return a comparison with `base_outputs`, which are those on `examples`."""
        task = self._task_model.task
        return LossComparison(
            partial(compute_batch_losses, task),
            task.prepare_targets(*examples),
            base_outputs,
            class_dimension=-1 if task.name == "causal-lm" else 1,
        )

    def compare_probe_losses(self, labels: Array, base_logits: Array) -> LossComparison:
        """Return a comparison with a classifier's `base_logits` for the probe `labels`."""
        compute_losses = partial(cross_entropy, reduction="none")
        return LossComparison(compute_losses, torch.from_numpy(labels), base_logits)

    def fit_whitenings(self, weights: Path, trained_count: int) -> list[LayerWhitening]:
        """Return the whitenings of some layers' inputs, for the model in the file `weights`."""
        count = _limit_count(self._task_model.get_example_budget(trained_count))
        return self._runner.fit_whitenings(weights, self._select(slice(-count, None)))

    def measure_variances(self, weights: Path) -> Array | None:
        """Return the BatchNorm variances of `weights` on the validation set, or None."""
        return self._runner.measure_variances(weights, self._inputs)

    def evaluate(self, job: EvaluationJob) -> EvaluationResult:
        """Return the task's metrics for `job.model` on the examples that the fit never uses."""
        metrics = self._runner.evaluate(job.model, self._select(slice(self._fit_count, None)))
        return EvaluationResult(round=job.round, metrics=metrics)

    def fit_step(self, job: FitJob) -> FitResult:
        """Return the coefficients of `job`, fitted on the examples that are reserved for that."""
        return self._runner.fit_step(job, self._select(slice(self._fit_count)))

    def save_local_tensors(self, weights: Path, path: Path) -> None:
        """Write to `path` the local tensors with which the file `weights` is evaluated."""
        self._runner.save_local_tensors(weights, path)

    def _select(self, rows: slice | torch.Tensor) -> Batch:
        return select_rows(self._inputs, rows), self._targets[rows]


def _limit_count(example_count: int) -> int:
    return min(max(MIN_EXAMPLES, example_count), MAX_EXAMPLES)


def _import_ray_runner() -> type[ModelRunner]:
    if find_spec("ray") is None:
        raise ConfigurationError("analysis.cluster needs Ray. Install the `cluster` extra.")
    from fedwarden_server.analysis.ray_inference import RayModelRunner

    return RayModelRunner
