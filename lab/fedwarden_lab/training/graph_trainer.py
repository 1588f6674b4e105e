"""GPU training for networks so small that kernel launches cost more than the computation.

Each step is captured once as a CUDA graph and replayed, and each trainer has its own stream, so
that several clients train concurrently. Dropout then draws from one generator in a nondeterministic
order: runs agree in distribution, not bit for bit.
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedwarden_common.settings import TrainingSettings
from fedwarden_common.tasks import BinaryTask, ClassificationTask, Task
from fedwarden_common.training import build_optimizer, has_bfloat16
from fedwarden_lab.data.examples import TensorExamples
from fedwarden_lab.training.trainer import Trainer
from fedwarden_lab.training.weights import Weights


@dataclass(frozen=True)
class _CapturedStep:
    graph: torch.cuda.CUDAGraph
    x: Tensor
    y: Tensor


class GraphTrainer(Trainer):
    """A trainer for built-in models only: a graph cannot follow data-dependent control flow."""

    def __init__(self, model: nn.Module, task: Task, device: torch.device, bfloat16: bool) -> None:
        super().__init__(model, task, device, bfloat16)
        # Other losses read the targets on the host, or depend on a client's class frequencies.
        is_classifier = type(task) in (BinaryTask, ClassificationTask)
        self._is_capturable = is_classifier and not task.contract.balance_classes
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._memory_pool = torch.cuda.graph_pool_handle()
        self._optimizers: dict[TrainingSettings, torch.optim.Optimizer] = {}
        self._steps: dict[object, _CapturedStep] = {}

    def use_stream(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._stream)

    def fit(
        self,
        start: Weights,
        examples: TensorExamples,
        settings: TrainingSettings,
        seed: int,
        task: Task | None = None,
    ) -> Weights:
        """Like `Trainer.fit`, but must be called inside `use_stream`."""
        is_capturable = self._is_capturable and not (task or settings.proximal_mu)
        if not is_capturable or min(len(examples), settings.batch_size) == 1:
            return super().fit(start, examples, settings, seed, task)
        full_batch_count, remainder = divmod(len(examples), settings.batch_size)
        sizes = [settings.batch_size] * full_batch_count + [remainder] * (remainder > 1)
        sizes[-1] += remainder == 1  # BatchNorm cannot train on one example
        step_settings = settings.model_copy(update={"epochs": 1})
        steps = {
            size: self._get_captured_step(examples, size, step_settings) for size in set(sizes)
        }

        generator = torch.Generator().manual_seed(seed)
        orders = [
            torch.randperm(len(examples), generator=generator) for _ in range(settings.epochs)
        ]
        batches = torch.split(torch.cat(orders).to(self.device), sizes * settings.epochs)
        start.write(self.model)
        for state in self._optimizers[step_settings].state.values():
            for tensor in state.values():
                if tensor is not None:
                    tensor.zero_()
        for rows in batches:
            step = steps[rows.shape[0]]
            torch.index_select(examples.main_input, 0, rows, out=step.x)
            torch.index_select(examples.y, 0, rows, out=step.y)
            step.graph.replay()
        return Weights.read(self.model)

    def _get_captured_step(
        self, examples: TensorExamples, size: int, step_settings: TrainingSettings
    ) -> _CapturedStep:
        key = (step_settings, size)
        if key not in self._steps:
            if step_settings not in self._optimizers:
                self._optimizers[step_settings] = build_optimizer(self.model, step_settings)
                self._optimizers[step_settings].param_groups[0]["capturable"] = True
            step = _CapturedStep(
                torch.cuda.CUDAGraph(),
                examples.main_input[:size].clone(),
                examples.y[:size].clone(),
            )
            # Run once before capture, to allocate the optimizer state and library workspaces.
            self._run_step(step, self._optimizers[step_settings])
            step.graph.capture_begin(self._memory_pool)
            self._run_step(step, self._optimizers[step_settings])
            step.graph.capture_end()
            self._steps[key] = step
        return self._steps[key]

    def _run_step(self, step: _CapturedStep, optimizer: torch.optim.Optimizer) -> None:
        x = step.x.to(memory_format=torch.channels_last) if step.x.ndim == 4 else step.x
        use_bfloat16 = self.bfloat16 and has_bfloat16(self.device)
        with torch.autocast("cuda", torch.bfloat16, enabled=use_bfloat16, cache_enabled=False):
            output = self.model.train()(x.float()).float()
        self.task.compute_losses(output, step.y).mean().backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        optimizer.zero_grad()
