"""Runs the model with successive sets of weights."""

from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from fedwarden_common.data.batches import Batch, Inputs
from fedwarden_common.data.contract import DataContract
from fedwarden_common.data.dataset import read_sample, wrap_batch
from fedwarden_common.evaluation import evaluate, predict
from fedwarden_common.files import compute_file_digest
from fedwarden_common.layout import Layout
from fedwarden_common.metrics import Metrics
from fedwarden_common.models.adapter import call_model
from fedwarden_common.models.catalogue import build_model
from fedwarden_common.models.observers import freeze_observers
from fedwarden_common.tasks import Task
from fedwarden_common.tasks.binary import expand_single_logit
from fedwarden_common.tasks.selection import create_task, resolve_task
from fedwarden_common.tensors import Array
from fedwarden_common.training import select_device
from fedwarden_common.weights import check_layout, load_weights, save_weights
from fedwarden_server.analysis.batch_norm_stats import find_first_batch_norm, measure_variances
from fedwarden_server.analysis.jobs import FitJob, FitResult
from fedwarden_server.analysis.layer_inputs import fit_whitenings
from fedwarden_server.analysis.layer_whitening import LayerWhitening
from fedwarden_server.analysis.local_calibration import LocalCalibrator
from fedwarden_server.analysis.step_fitter import StepFitter
from fedwarden_server.analysis.task_model import TaskModel
from fedwarden_server.settings.schema import AnalysisSettings


@dataclass(frozen=True)
class ModelSpec:
    """The information needed to build the model, locally or on a cluster node."""

    model: str
    contract: DataContract
    layout: Layout
    settings: AnalysisSettings
    task: str | None  # the `file.py:Name` of a custom task


class ModelRunner:
    """One model instance, into which each set of weights is loaded in turn."""

    def __init__(self, spec: ModelSpec, root: Path, frozen_path: Path | None) -> None:
        """Build the model of `spec` and load the frozen tensors in `frozen_path`, if any.

        A relative path in `spec.model` is resolved against `root`. Raises `FedwardenError` if the
        model cannot be built or does not match `spec.layout`.
        """
        torch.set_num_threads(spec.settings.threads)
        self._layout, self._contract = spec.layout, spec.contract
        self._device = select_device(spec.settings.device)
        with chdir(root), torch.random.fork_rng(devices=[]):
            self._model = build_model(spec.model, spec.contract)
            self._task = create_task(spec.contract, spec.task)
        check_layout(self._model, spec.layout)
        if frozen_path:
            load_weights(self._model, spec.layout, frozen_path)
        self._model.to(self._device)
        self._task_model: TaskModel | None = None
        self._fitter: StepFitter | None = None
        self._calibrator: LocalCalibrator | None = None

    def enable_calibration(self, examples: Batch) -> None:
        """Fit the local tensors to `examples` for each set of weights from now on."""
        task = self.resolve_task(examples)
        self._calibrator = LocalCalibrator(self._model, self._layout, task, examples)

    def save_local_tensors(self, weights: Path, path: Path) -> None:
        """Write to `path` the local tensors with which the file `weights` is evaluated."""
        self._load_weights(weights)
        save_weights(self._model, self._layout.local_tensors, path)

    def _load_weights(self, path: Path) -> None:
        load_weights(self._model, self._layout, path)
        with _flush_subnormals():
            self._calibrate_local_tensors(path)

    def _calibrate_local_tensors(self, weights: Path | None = None) -> None:
        if self._calibrator:
            with torch.backends.cudnn.flags(enabled=False):  # as in `fit_step`
                self._calibrator.calibrate_tensors(
                    compute_file_digest(weights) if weights else None
                )

    def compute_outputs(self, weights: Sequence[Path], inputs: Inputs) -> Iterator[Array]:
        """Yield the outputs on `inputs` of each of `weights`, a logit for each class if any."""
        call = self._task.call_model if self._task else call_model
        for path in weights:
            self._load_weights(path)
            with _flush_subnormals():
                outputs = predict(self._model, inputs, self._device, call)
            is_classifier = self._contract.classifier_classes is not None
            yield (expand_single_logit(outputs) if is_classifier else outputs).numpy()

    def fit_whitenings(self, weights: Path, examples: Batch) -> list[LayerWhitening]:
        """Return the whitenings of some layers' inputs, for the file `weights` on `examples`."""
        self._load_weights(weights)
        with self._enable_gradients():
            return fit_whitenings(self.get_task_model(examples), examples)

    def evaluate(self, weights: Path, examples: Batch) -> Metrics:
        """Return the task's metrics for the file `weights` on `examples`."""
        task = self.resolve_task(examples)
        self._load_weights(weights)
        with _flush_subnormals():
            return evaluate(self._model, task, wrap_batch(examples), self._device)

    def fit_step(self, job: FitJob, examples: Batch) -> FitResult:
        """Return the step of `job` fitted on `examples`, which must be the same in every call."""
        self._fitter = self._fitter or StepFitter(self.get_task_model(examples), examples)
        with self._enable_gradients():
            return self._fitter.fit(job, self._calibrate_local_tensors)

    @contextmanager
    def _enable_gradients(self) -> Iterator[None]:
        # cuDNN has no backward pass for a recurrent layer in eval mode.
        use_cudnn = not any(isinstance(module, nn.RNNBase) for module in self._model.modules())
        flags = torch.backends.cudnn.flags(use_cudnn, deterministic=True, allow_tf32=False)
        with _flush_subnormals(), flags:
            yield

    def get_task_model(self, examples: Batch) -> TaskModel:
        """Return the model with its task. Only the first call reads `examples`."""
        if self._task_model is None:
            task = self.resolve_task(examples)
            self._task_model = TaskModel(self._model, self._layout, task, examples[0])
        return self._task_model

    def resolve_task(self, examples: Batch) -> Task:
        """Return the run's task, inferred from `examples` if the contract names none."""
        sample = read_sample(wrap_batch(examples))
        self._task = self._task or resolve_task(self._contract, self._model, sample)
        return self._task

    def measure_variances(self, weights: Path, inputs: Inputs) -> Array | None:
        """Return the variances at the first BatchNorm layer for `weights` on `inputs`.

        Returns None without BatchNorm or for integer inputs. The later layers are not run.
        """
        layer = find_first_batch_norm(self._model)
        if layer is None or not (isinstance(inputs, Tensor) and inputs.is_floating_point()):
            return None
        self._load_weights(weights)
        with freeze_observers(self._model):
            return measure_variances(self._model, layer, inputs)


@contextmanager
def _flush_subnormals() -> Iterator[None]:
    """A client could send subnormal weights, which slow a CPU down many times."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
