"""The validation loss of a combination of updates, and its slopes, for `weight_fit`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from fedwarden_common.data.batches import Batch, select_rows
from fedwarden_common.data.dataset import wrap_batch
from fedwarden_common.models.observers import freeze_observers
from fedwarden_common.tasks import Task
from fedwarden_common.tasks.losses import balance_task, compute_batch_losses
from fedwarden_common.tensors import Array, TensorFile
from fedwarden_common.weights import open_checked_state
from fedwarden_server.aggregation.cohort import Cohort, WeightedUpdate
from fedwarden_server.aggregation.fedavg import aggregate_fedavg
from fedwarden_server.aggregation.model_update import apply_step, read_previous_step
from fedwarden_server.analysis.jobs import FitJob, FitResult
from fedwarden_server.analysis.output_bias import Calibration, find_output_bias, fit_output_bias
from fedwarden_server.analysis.task_model import TaskModel
from fedwarden_server.analysis.weight_fit import MINIBATCH_COUNT, LossEvaluation, fit_step

MAX_EXAMPLES, MIN_EXAMPLES = 512, 2 * MINIBATCH_COUNT
MAX_GRADIENT_ELEMENTS = 1 << 26  # held together, so that the updates are read once for them all
STACK_WIDTH = 1 << 13  # a dozen rows of this width stay in a core's cache

type Chunk = tuple[Tensor, Tensor]  # the outputs and the targets of one forward pass


class StepFitter:
    """Runs fit jobs with `model` on the reserved validation `examples`."""

    def __init__(self, model: TaskModel, examples: Batch) -> None:
        self._model, self._examples, self._bias_name = model, examples, None
        if model.task.name != "custom":
            with freeze_observers(model.module):
                forward = partial(model.compute_outputs, model.sample)
                self._bias_name = find_output_bias(model.parameters, forward)

    def fit(self, job: FitJob, calibrate_local_tensors: Callable[[], None]) -> FitResult:
        """Returns the coefficients for `job`, or a result with only a `failure` message.

        `calibrate_local_tensors` is called when the model holds the first candidate step.
        """
        if not self._model.has_gradients:
            return FitResult(round=job.round, failure="the model's state_dict returns copies")
        # Successive rounds use successive examples, which limits overfitting.
        inputs, targets = self._examples
        budget = self._model.get_example_budget(job.trained_count)
        count = min(max(MIN_EXAMPLES, budget), MAX_EXAMPLES, len(targets))
        rows = (job.round * count + torch.arange(count)) % len(targets)
        inputs, targets = select_rows(inputs, rows), targets[rows]
        task = balance_task(self._model.task, wrap_batch((inputs, targets)))
        batch = inputs, task.prepare_targets(inputs, targets).to(self._model.device)
        updates = [WeightedUpdate(TensorFile(u.path), u.weight, u.clip_scale) for u in job.updates]
        cohort = Cohort(self._model.layout, TensorFile(job.base), updates)
        start, state = TensorFile(job.start), None
        if job.optimizer_state:
            state = TensorFile(job.optimizer_state)
        calibration: Calibration | None = None
        is_calibrated = False
        parameter_count = sum(parameter.numel() for parameter in self._model.parameters.values())

        def evaluate_loss(weights: Array, momentum: float, minibatch_count: int) -> LossEvaluation:
            nonlocal calibration, is_calibrated
            tensors, _ = apply_step(
                start,
                state,
                cohort.reweight(weights.tolist()),
                aggregate_fedavg,
                clip_buffers=job.clip_buffers,
                momentum=momentum,
            )
            self._load_tensors(tensors)
            if not is_calibrated:  # once, so that the slopes are those of one loss function
                calibrate_local_tensors()
                is_calibrated = True
            minibatches = torch.arange(count).tensor_split(minibatch_count)
            with freeze_observers(self._model.module):
                chunks = (self._iter_outputs(batch, rows) for rows in minibatches)
                outputs_by_minibatch: Iterable[Iterable[Chunk]] = chunks
                if self._bias_name:
                    # If all activations fit in memory, one forward pass serves twice.
                    is_kept = count <= self._model.max_gradient_count
                    with torch.set_grad_enabled(is_kept):
                        first_pass = [[*self._iter_outputs(batch, rows)] for rows in minibatches]
                    outputs = torch.cat([o.detach() for part in first_pass for o, _ in part])
                    if not outputs.isfinite().all():
                        return LossEvaluation(np.nan, np.full((1, len(weights) + 1), np.nan), None)
                    calibration = fit_output_bias(task, outputs, batch[1], calibration)
                    outputs_by_minibatch = first_pass if is_kept else chunks
                losses, slopes = [], []
                group_size = max(1, MAX_GRADIENT_ELEMENTS // parameter_count)
                for group in batched(outputs_by_minibatch, group_size, strict=False):
                    loss, gradients = self._compute_gradients(task, group, calibration)
                    losses.append(loss)
                    slopes.append(_compute_slopes(cohort, state, gradients))
            output_bias = calibration.offset if calibration else None
            return LossEvaluation(sum(losses) / count, np.concatenate(slopes), output_bias)

        norms = np.array([update.weight * update.norm for update in job.updates])
        clipped_norm = norms @ [update.clip_scale for update in job.updates]
        clipping_ratio = norms.sum() / clipped_norm if clipped_norm else 1
        vouched = [index for index, update in enumerate(job.updates) if update.is_vouched]
        step = fit_step(
            evaluate_loss, [u.weight for u in updates], clipping_ratio, vouched, budget / count
        )
        if step is None:
            return FitResult(round=job.round, failure="the validation loss is not finite")
        result = FitResult(round=job.round, weights=step.weights.tolist(), momentum=step.momentum)
        if self._bias_name and step.output_bias is not None:
            result.output_bias = {self._bias_name: step.output_bias.tolist()}
        return result

    def _load_tensors(self, tensors: dict[str, Array]) -> None:
        with open_checked_state(self._model.module, self._model.layout) as model_state:
            model_state.write_tensors(
                ((spec.name, *spec.aliases), _to_tensor(tensors.pop(spec.name)))
                for spec in self._model.layout.exchanged_tensors
            )

    def _iter_outputs(self, batch: Batch, minibatch: Tensor) -> Iterator[Chunk]:
        for rows in torch.split(minibatch, self._model.batch_size):
            yield self._model.compute_outputs(select_rows(batch[0], rows)), batch[1][rows]

    def _compute_gradients(
        self, task: Task, minibatches: Sequence[Iterable[Chunk]], calibration: Calibration | None
    ) -> tuple[float, dict[str, Array]]:
        """Returns the sum of the losses of `minibatches`, and the mean gradient of each."""
        parameters, device = list(self._model.parameters.values()), self._model.device
        offsets, scale = calibration or Calibration(np.zeros(()), 1)
        offset, loss_sum = _to_tensor(offsets).float().to(device), 0.0
        gradients = [torch.zeros(len(minibatches), p.numel(), device=device) for p in parameters]
        counts = torch.zeros(len(minibatches), 1, device=device)
        for index, minibatch in enumerate(minibatches):
            for outputs, targets in minibatch:
                loss = compute_batch_losses(task, scale * (outputs + offset), targets).sum()
                loss_sum += loss.item()
                counts[index] += len(targets)
                # Divided, so that a gradient in 16 bits does not overflow.
                parts = torch.autograd.grad(loss / len(targets), parameters, allow_unused=True)
                for total, part in zip(gradients, parts, strict=True):
                    if part is not None:
                        total[index].add_(part.to_dense().reshape(-1), alpha=len(targets))
        arrays = (gradient.div_(counts).numpy(force=True) for gradient in gradients)
        return loss_sum, dict(zip(self._model.parameters, arrays, strict=True))


def _compute_slopes(
    cohort: Cohort, optimizer_state: TensorFile | None, gradients: Mapping[str, Array]
) -> Array:
    """Returns each gradient's inner products with the clipped updates and the previous step."""
    slopes = np.zeros((len(next(iter(gradients.values()))), len(cohort.updates) + 1))
    for window in cohort.iter_windows():
        parts = {block: gradients[block.name][:, block.start : block.stop] for block in window}
        for block, base, rows, update_slice in cohort.iter_mapped_blocks(window):
            slopes[:, update_slice] += _multiply_deltas(parts[block], base, rows)
        for block, part in parts.items():
            if (previous_step := read_previous_step(optimizer_state, block)) is not None:
                slopes[:, -1] += part @ previous_step
    slopes[:, :-1] *= [update.scale for update in cohort.updates]
    return slopes


def _multiply_deltas(gradients: Array, base: Array, rows: Sequence[Array]) -> Array:
    """Returns the inner product of each of `gradients` with each of `rows` minus `base`."""
    products = np.zeros((len(gradients), len(rows)))
    dtype = np.promote_types(base.dtype, np.float32)
    stack = np.empty((len(rows), min(len(base), STACK_WIDTH)), dtype)
    for start in range(0, len(base), STACK_WIDTH):
        columns, deltas = slice(start, start + STACK_WIDTH), stack[:, : len(base) - start]
        for values, delta in zip(rows, deltas, strict=True):
            np.subtract(values[columns], base[columns], out=delta, dtype=dtype)
        products += gradients[:, columns] @ deltas.T
    return products


def _to_tensor(values: Array) -> Tensor:
    is_bfloat16 = values.dtype.name == "bfloat16"  # which torch cannot take from NumPy
    return torch.from_numpy(values.astype(np.float32) if is_bfloat16 else values)
