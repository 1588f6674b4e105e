"""An attack whose model is as good as an honest one, and harmful only in the average."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedwarden_common.errors import ConfigurationError
from fedwarden_common.models.adapter import compute_trial_outputs
from fedwarden_lab.attacks.base import Attack, RoundContext
from fedwarden_lab.training.weights import Weights

_LAYER_TYPES = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


@dataclass(frozen=True)
class _HiddenLayer:
    unit_tensors: list[Tensor]
    """The tensors with one row for each unit: the layer's own, and its normalization's."""
    next_weight: Tensor

    @torch.no_grad()
    def permute_units(self, order: Tensor) -> None:
        for tensor in self.unit_tensors:
            tensor.copy_(tensor[order])
        by_unit = self.next_weight.reshape(len(self.next_weight), len(order), -1)
        self.next_weight.copy_(by_unit[:, order].reshape(self.next_weight.shape))


def _iter_hidden_layers(model: nn.Module) -> Iterator[_HiddenLayer]:
    """Yield each trainable layer whose output may be the input of the next one that is defined."""
    tensors: list[Tensor] = []
    for module in model.modules():
        own: list[Tensor] = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        if not isinstance(module, _LAYER_TYPES):
            tensors += [t for t in own if tensors and t.shape == tensors[0].shape[:1]]
            continue
        if tensors and module.weight.shape[1] % len(tensors[0]) == 0:
            parameters = [t for t in (*tensors, module.weight) if isinstance(t, nn.Parameter)]
            if all(parameter.requires_grad for parameter in parameters):
                yield _HiddenLayer(tensors, module.weight)
        tensors = [t for t in own if t.shape[:1] == module.weight.shape[:1]]


class UnitPermutationAttack(Attack):
    """Its honest model, with the hidden units in a random order that is fixed for the run."""

    def configure(self, argument: str) -> None:
        super().configure(argument)
        self._model, targets = self.context.create_model(), self.context.targets
        inputs, rng = targets.sample.take(slice(8)).x, self.context.rng
        # Initial biases and normalization statistics are uniform, and would hide a wrong guess.
        for tensor in self._model.state_dict().values():
            if isinstance(tensor, Tensor) and tensor.ndim == 1 and tensor.is_floating_point():
                tensor += tensor.new_tensor(rng.uniform(0, 0.1, len(tensor)))
        expected = compute_trial_outputs(self._model, inputs, targets.task.call_model)
        self._permutations = []
        for layer in _iter_hidden_layers(self._model):
            order = torch.from_numpy(rng.permutation(len(layer.unit_tensors[0])))
            layer.permute_units(order)
            outputs = compute_trial_outputs(self._model, inputs, targets.task.call_model)
            layer.permute_units(order.argsort())
            # A residual connection or an attention head ties the units to other layers.
            if (
                len(order) > 1
                and torch.dist(outputs, expected) <= 1e-5 * expected.square().sum().sqrt()
            ):
                self._permutations.append((layer, order))
        if not self._permutations:
            raise ConfigurationError(
                "it needs a linear or convolutional layer that feeds only the next one. Choose "
                "another attack."
            )

    def compute_weights(self, round_context: RoundContext) -> Weights:
        round_context.honest_weights.write(self._model)
        for layer, order in self._permutations:
            layer.permute_units(order)
        return Weights.read(self._model).to(round_context.received.vector.device)
