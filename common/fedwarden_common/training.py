"""The built-in training loop."""

import pickle
import sys
from collections.abc import Callable, Collection, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.data import DataLoader, Dataset

from fedwarden_common.data.batches import Batch
from fedwarden_common.data.contract import DataContract
from fedwarden_common.data.dataset import get_length, is_lazy, read_batch, read_sample
from fedwarden_common.errors import ConfigurationError, DataError, FedwardenError, ModelError
from fedwarden_common.models.adapter import ModelAdapter
from fedwarden_common.models.state import open_state
from fedwarden_common.settings import TrainingSettings
from fedwarden_common.tasks.base import Task
from fedwarden_common.tasks.losses import balance_task, compute_batch_losses
from fedwarden_common.tasks.selection import resolve_task


def select_device(name: str = "auto") -> torch.device:
    """Returns the device `name`; "auto" is CUDA if it is available, or else the CPU.

    Raises `ConfigurationError` if the device cannot be used.
    """
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
        torch.ones(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ConfigurationError(
            f"The device {name!r} cannot be used here. Choose auto, cpu, or a GPU that this "
            "machine and its build of torch support, such as cuda or cuda:1."
        ) from error
    return device


def build_optimizer(model: nn.Module, settings: TrainingSettings) -> torch.optim.Optimizer:
    """Returns the optimizer of `settings` for the trainable parameters of `model`.

    Move `model` to its device first. Raises `ModelError` if it has no trainable parameter.
    """
    parameters = _list_trainable_parameters(model)
    options: dict[str, Any] = {"lr": settings.learning_rate, "weight_decay": settings.weight_decay}
    if settings.optimizer == "sgd":
        return torch.optim.SGD(parameters, momentum=settings.momentum, **options)
    fused = all(p.dtype == torch.float32 and p.device.type in ("cpu", "cuda") for p in parameters)
    # The default epsilon underflows in float16, so every weight with zero gradient would be NaN.
    has_float16 = any(parameter.dtype == torch.float16 for parameter in parameters)
    optimizer_class = torch.optim.AdamW if settings.optimizer == "adamw" else torch.optim.Adam
    return optimizer_class(parameters, eps=1e-4 if has_float16 else 1e-8, fused=fused, **options)


class ProximalTerm:
    """FedProx (Li et al., 2020): `mu` / 2 times the squared distance from the present weights.

    The parameters of `model` that `local_names` lists have no global value, and are exempt.
    """

    def __init__(self, model: nn.Module, mu: float, local_names: Collection[str] = ()) -> None:
        self._mu, self._anchors = mu, list[tuple[nn.Parameter, Tensor]]()
        if not mu:
            return
        with open_state(model, local_names) as state:
            exempt = {id(state.tensors[name]) for name in local_names}
        parameters = _list_trainable_parameters(model)
        self._anchors = [(p, p.detach().clone()) for p in parameters if id(p) not in exempt]

    @torch.no_grad()
    def add_gradients(self) -> None:
        """Adds the term's gradient to that of each parameter."""
        for parameter, anchor in self._anchors:
            gradient = (parameter - anchor).mul_(self._mu)
            parameter.grad = gradient if parameter.grad is None else gradient.add_(parameter.grad)


def _list_trainable_parameters(model: nn.Module) -> list[nn.Parameter]:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise ModelError("The model has no parameters to train. Unfreeze at least one layer.")
    return parameters


class _SgdOptimizer:
    """Equivalent to `torch.optim.SGD`, whose constructor imports torch's compiler.

    That import costs each client a second and over 100 MB.
    """

    def __init__(self, model: nn.Module, settings: TrainingSettings) -> None:
        self.settings = settings
        self.parameters = _list_trainable_parameters(model)
        self.momentum_buffers = [torch.zeros_like(parameter) for parameter in self.parameters]

    @torch.no_grad()
    def step(self) -> None:
        settings = self.settings
        entries = [
            (parameter, gradient, buffer)
            for parameter, buffer in zip(self.parameters, self.momentum_buffers, strict=True)
            if (gradient := parameter.grad) is not None
        ]
        if not entries:
            return
        parameters, gradients, buffers = zip(*entries, strict=True)
        torch._foreach_mul_(buffers, settings.momentum)
        torch._foreach_add_(buffers, gradients)
        if settings.weight_decay:
            torch._foreach_add_(buffers, parameters, alpha=settings.weight_decay)
        torch._foreach_sub_(parameters, buffers, alpha=settings.learning_rate)


def _create_gradient_reset(model: nn.Module) -> Callable[[], None]:
    """Returns `model.zero_grad`, or an equivalent that does not traverse the modules each time."""
    if type(model).zero_grad is not nn.Module.zero_grad:  # Opacus clears per-sample gradients too
        return partial(model.zero_grad, set_to_none=True)
    parameters = _list_trainable_parameters(model)

    def clear_gradients() -> None:
        for parameter in parameters:
            parameter.grad = None

    return clear_gradients


def train(
    model: nn.Module,
    dataset: Dataset[Any],
    settings: TrainingSettings,
    *,
    seed: int,
    device: torch.device,
    workers: int = 0,
    task: Task | None = None,
    bfloat16: bool = False,
    local_names: Collection[str] = (),
) -> float:
    """Trains `model` in place for one round, leaves it on `device`, and returns the mean loss.

    Args:
        dataset: The local examples.
        settings: The epochs, batch size, optimizer and FedProx term, after `apply_schedule`.
        seed: Determines shuffling and dropout. The caller's random state is preserved.
        workers: The number of processes that prefetch batches of a lazy dataset.
        task: Defines the loss. None infers it from the first examples.
        bfloat16: Enables mixed precision if the hardware supports it.
        local_names: The names of the local tensors, which the FedProx term leaves out.

    Raises:
        DataError: `dataset` is empty or cannot be read.
        ModelError: `model` has no trainable parameter, or its outputs do not match the targets.
    """
    example_count = get_length(dataset)
    if not example_count:
        raise DataError("There are no examples to train on. Check the data.")
    task = task or resolve_task(DataContract(), model.to(device), read_sample(dataset))
    task = balance_task(task, dataset)
    model.to(device).train()
    if min(example_count, settings.batch_size) == 1:
        for module in model.modules():
            if isinstance(module, _BatchNorm):
                module.eval()  # one example has no variance
    optimizer = (_SgdOptimizer if settings.optimizer == "sgd" else build_optimizer)(model, settings)
    proximal_term = ProximalTerm(model, settings.proximal_mu, local_names)
    clear_gradients = _create_gradient_reset(model)
    adapter = ModelAdapter(model, task.call_model)
    use_bfloat16 = bfloat16 and adapter.dtype == torch.float32 and has_bfloat16(device)
    loss_sum = torch.zeros((), device=device)
    seed %= 1 << 64
    generator = torch.Generator().manual_seed(seed)
    cuda_devices = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(cuda_devices), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        if cuda_devices:
            torch.backends.cudnn.deterministic = True
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        adapter.select_memory_format(read_sample(dataset, 2)[0])
        for _ in range(settings.epochs):
            for x, y in _iter_batches(dataset, settings.batch_size, generator, workers):
                clear_gradients()
                with torch.autocast(device.type, torch.bfloat16, enabled=use_bfloat16):
                    output = adapter(x)
                batch_loss = compute_batch_losses(task, output, task.prepare_targets(x, y)).mean()
                batch_loss.backward()  # type: ignore[no-untyped-call]
                proximal_term.add_gradients()
                optimizer.step()
                loss_sum.add_(batch_loss.detach(), alpha=len(y))
    model.zero_grad(set_to_none=True)  # frees the gradients between rounds
    return loss_sum.item() / (example_count * settings.epochs)


def _iter_batches(
    dataset: Dataset[Any], batch_size: int, generator: torch.Generator, workers: int
) -> Iterator[Batch]:
    batches = list(
        torch.split(torch.randperm(get_length(dataset), generator=generator), batch_size)
    )
    if len(batches) > 1 and len(batches[-1]) == 1 < batch_size:
        batches[-2:] = [torch.cat(batches[-2:])]  # BatchNorm cannot train on one example
    seed = int(torch.randint(1 << 62, (), generator=generator))
    if not (workers and is_lazy(dataset)):
        yield from map(partial(read_batch, dataset), batches)
        return
    loader: DataLoader[Tensor] = DataLoader(
        batches,  # type: ignore[arg-type]
        batch_size=None,
        collate_fn=partial(_read_in_worker, dataset),
        num_workers=workers,
        # Other start methods pickle the dataset, which fails for a class in the user's own file.
        multiprocessing_context="fork" if sys.platform == "linux" else None,
        generator=torch.Generator().manual_seed(seed),
    )
    for result in loader:
        if isinstance(result, FedwardenError):
            raise result
        yield pickle.loads(result)


def _read_in_worker(dataset: Dataset[Any], indices: Tensor) -> bytes | FedwardenError:
    try:
        # Bytes go through a pipe. Tensors would go through /dev/shm, which has 64 MB in Docker,
        # and the loader waits forever for a batch that did not fit.
        return pickle.dumps(read_batch(dataset, indices))
    except FedwardenError as error:
        return error  # raised here, it would reach the user wrapped in a traceback


@cache
def has_bfloat16(device: torch.device) -> bool:
    """Returns whether `device` has native bfloat16. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())
