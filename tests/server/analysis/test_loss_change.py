import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from fedwarden_server.analysis.loss_change import LossComparison


def compute_losses(outputs, targets):
    return cross_entropy(outputs, targets, reduction="none").reshape(len(outputs), -1).mean(1)


@pytest.fixture(params=[(), (3, 3)], ids=["classes", "masks"])
def logits_and_comparison(request):
    rng = np.random.default_rng(0)
    targets = rng.integers(4, size=(300, *request.param))
    signal = np.moveaxis(np.eye(4)[targets], -1, 1)
    logits = (2 * signal + 2**0.5 * rng.normal(size=signal.shape)).astype(np.float32)
    return logits, LossComparison(compute_losses, torch.from_numpy(targets), logits)


def test_a_class_prior_and_a_confidence_change_no_loss(logits_and_comparison):
    logits, comparison = logits_and_comparison
    skewed = 1.5 * logits
    skewed[:, 0] += 4
    change = comparison.measure(skewed)
    assert abs(change.mean) < 0.005
    assert change.offset_effect > 0.5
    assert change.constant_loss == pytest.approx(np.log(4), abs=0.02)


def test_the_slope_and_the_offset_are_relative_to_the_base_outputs(logits_and_comparison):
    logits, comparison = logits_and_comparison
    mean = logits.mean(tuple({*range(logits.ndim)} - {1}), keepdims=True)
    change = comparison.measure(mean + 0.6 * (logits - mean) + 2 * (logits - mean).std())
    assert (change.slope, change.relative_offset) == pytest.approx((0.6, 2), abs=1e-3)
    assert change.best_slope == pytest.approx(1, abs=0.2)


def test_permuted_classes_raise_the_loss_above_a_constant_prediction(logits_and_comparison):
    logits, comparison = logits_and_comparison
    change = comparison.measure(np.roll(logits, 1, axis=1))
    assert change.base_loss + change.mean > change.constant_loss
    assert change.mean > 5 * change.standard_error
    assert change.offset_effect < 0.05


def test_a_loss_that_is_not_finite_gives_no_change():
    outputs = np.ones((20, 1), np.float32)
    comparison = LossComparison(lambda o, _: o[:, 0].exp(), torch.zeros(20), outputs)
    assert comparison.is_finite
    assert comparison.measure(1e9 * np.arange(20, dtype=np.float32)[:, None]) is None
