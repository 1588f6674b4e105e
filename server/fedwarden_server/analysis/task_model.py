"""A model with its task, and the cost of an example, which sets how many a measurement uses."""

from functools import partial

import torch
from torch import Tensor, nn

from fedwarden_common.data.batches import Inputs, select_rows
from fedwarden_common.evaluation import choose_batch_size
from fedwarden_common.layout import Layout
from fedwarden_common.models.adapter import ModelAdapter
from fedwarden_common.models.observers import freeze_observers
from fedwarden_common.tasks import Task
from fedwarden_common.tasks.losses import promote_outputs
from fedwarden_common.weights import open_checked_state

# Of one forward pass over a measurement's examples: about 0.05 s on one core. It is the same on
# every device, so that decisions do not depend on the hardware.
MAX_MULTIPLY_ADDS = 10**9
MAX_OUTPUT_ELEMENTS = 1 << 22  # of that pass, which are in memory together
MAX_ACTIVATIONS = 1 << 25  # outputs of layers, kept for a backward pass: a few hundred MiB in all
# A costly model may use one example for this many that a client trains on. The fit's nine passes,
# which the next round waits for, then take about a quarter of that client's work.
TRAINED_EXAMPLES_PER_EXAMPLE = 32


class TaskModel:
    """`model`, which has `layout`, as `task` calls it. The first row of `inputs` sets the cost."""

    def __init__(self, model: nn.Module, layout: Layout, task: Task, inputs: Inputs) -> None:
        self.module, self.layout, self.task = model.eval(), layout, task
        self._adapter = ModelAdapter(model, task.call_model)
        self.device, self.sample = self._adapter.device, select_rows(inputs, slice(1))
        with open_checked_state(model, layout) as state:
            self.parameters = {spec.name: state.tensors[spec.name] for spec in layout.parameters}
        counts: list[tuple[int, int]] = []
        with torch.no_grad(), freeze_observers(model):
            self._adapter.select_memory_format(self.sample)
            with nn.modules.module.register_module_forward_hook(partial(_count_layer, counts)):
                outputs = self.compute_outputs(self.sample)
        self.max_output_count = MAX_OUTPUT_ELEMENTS // outputs.numel()
        multiply_adds, activation_count = map(sum, zip((1, 1), *counts, strict=True))
        self.affordable_count = min(MAX_MULTIPLY_ADDS // multiply_adds, self.max_output_count)
        self.max_gradient_count = MAX_ACTIVATIONS // activation_count
        # A quarter, because a backward pass keeps every activation.
        self.batch_size = max(1, choose_batch_size(self._adapter, self.sample, outputs) // 4)

    @property
    def has_gradients(self) -> bool:
        """False if the model's `state_dict` returns copies of its parameters."""
        return all(parameter.requires_grad for parameter in self.parameters.values())

    def get_example_budget(self, trained_count: int) -> int:
        """Returns the examples for one pass, if the median client trains on `trained_count`."""
        return max(self.affordable_count, trained_count // TRAINED_EXAMPLES_PER_EXAMPLE)

    def compute_outputs(self, inputs: Inputs) -> Tensor:
        """Returns the outputs for the batch `inputs`, in at least float32."""
        return promote_outputs(self._adapter(inputs))


def _count_layer(
    counts: list[tuple[int, int]], layer: nn.Module, _: object, output: object
) -> None:
    """Appends the multiply-adds and the outputs of `layer`, if it has a matrix or a kernel."""
    weights = [p for p in layer.parameters(recurse=False) if p.ndim > 1]
    output = output[0] if isinstance(output, tuple) else output
    if weights and isinstance(output, Tensor) and not isinstance(layer, nn.Embedding):
        counts.append((output.numel() * sum(w[0].numel() for w in weights), output.numel()))
