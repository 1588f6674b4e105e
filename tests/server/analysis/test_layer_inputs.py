import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from fedwarden_common.data.contract import DataContract
from fedwarden_common.tasks import RegressionTask
from fedwarden_common.weights import get_layout
from fedwarden_server.analysis.layer_inputs import _view_patches, fit_whitenings
from fedwarden_server.analysis.layer_whitening import GRADIENT_WEIGHT, RIDGE, fit_whitening
from fedwarden_server.analysis.task_model import TaskModel


def fit_first_layer(layer, inputs):
    model = nn.Sequential(layer, nn.Flatten(), nn.Linear(layer(inputs)[0].numel(), 1))
    task_model = TaskModel(model, get_layout(model), RegressionTask(DataContract()), inputs)
    (whitening,) = fit_whitenings(task_model, (inputs, torch.randn(len(inputs), 1)))
    return whitening


def measure_gradient(whitening, layer, outputs):
    gradients = [g.numpy() for g in torch.autograd.grad(outputs.sum(), [*layer.parameters()])]
    weights, *bias = map(whitening.select_rows, gradients)
    return whitening.measure_novelty(weights, bias[0] if bias else None)


@pytest.mark.parametrize(("row_count", "width"), [(200, 10), (20, 60)], ids=["tall", "wide"])
def test_novelty_equals_its_definition(row_count, width):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(row_count, width)) * rng.lognormal(size=width)
    delta, gradient = rng.normal(size=(2, 8, width)) / np.sqrt(8 * width)
    moments = sum(
        weight * matrix.T @ matrix / (matrix**2).mean(axis=1).sum()
        for weight, matrix in [(1, rows), (GRADIENT_WEIGHT, gradient)]
    )
    whitened = delta @ np.linalg.inv(moments + RIDGE * np.eye(width)) @ delta.T
    top_energy = np.linalg.eigvalsh(whitened)[-1]
    novelty = fit_whitening("w", rows, np.eye(8), gradient[None]).measure_novelty(delta, None)
    assert novelty.gain == pytest.approx(np.log(top_energy / (delta**2).sum()), abs=1e-4)
    assert novelty.dominance == pytest.approx(np.log(top_energy / whitened.trace()), abs=1e-4)


@pytest.mark.parametrize("kind", ["convolution", "embedding"])
def test_a_gradient_on_another_kind_of_input_is_novel(kind):
    torch.manual_seed(0)
    if kind == "embedding":
        layer, covered = nn.Embedding(20, 4), torch.arange(40).view(20, 2) % 10
        uncovered = torch.tensor([15])
    else:
        layer, uncovered = nn.Conv2d(2, 4, 3), torch.rand(8, 2, 6, 6)
        covered = uncovered * torch.tensor([1, 0])[:, None, None]
        uncovered = uncovered - covered
    whitening = fit_first_layer(layer, covered)
    low, high = (measure_gradient(whitening, layer, layer(x)).gain for x in (covered, uncovered))
    assert high > low + 2


@pytest.mark.parametrize(("fraction", "is_offset"), [(1, True), (0.3, False)])
def test_offset_share_tells_a_shifted_population_from_a_trigger(fraction, is_offset):
    torch.manual_seed(0)
    layer, inputs = nn.Linear(12, 32), torch.randn(200, 12)
    whitening = fit_first_layer(layer, inputs)
    inputs[: int(200 * fraction), 5] += 30
    novelty = measure_gradient(whitening, layer, layer(inputs) * torch.randn(200, 32))
    assert (novelty.offset_share > 0.95) == is_offset
    assert novelty.top_inputs[0] == 5


def test_patches_are_those_of_the_convolution():
    layer, inputs = nn.Conv2d(2, 4, (3, 2), (2, 1), (1, 2), (2, 1)), torch.randn(3, 2, 9, 7)
    expected = functional.unfold(inputs, (3, 2), (2, 1), (1, 2), (2, 1)).mT
    assert torch.equal(_view_patches(layer, inputs).flatten(3).flatten(1, 2), expected)


@pytest.mark.parametrize(
    ("pattern", "expected_count"), [((9,), 1), ((9, 8), 2), ((9, 4, 4), 3)], ids=str
)
def test_input_count_is_the_number_of_columns_in_a_pattern(pattern, expected_count):
    rng = np.random.default_rng(0)
    rows, gradient = rng.normal(size=(2000, 12)), rng.normal(size=(1, 8, 12))
    rows[:, : len(pattern)] = gradient[..., : len(pattern)] = 0
    delta = np.outer(np.ones(8), np.append(pattern, rng.normal(size=12 - len(pattern))))
    novelty = fit_whitening("w", rows, np.eye(8), gradient).measure_novelty(delta, None)
    assert novelty.input_count == expected_count
