"""The fit on a quadratic loss whose minibatches have different minima."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedwarden_server.analysis.weight_fit import LossEvaluation, fit_step

TARGET = np.array([1.0, 0, 0])


class QuadraticLoss:
    def __init__(self, updates, previous_step=(0, 0, 0), noise=0.1, scale=1.0):
        self.directions, self.scale = np.array([*updates, previous_step], float), scale
        offsets = noise * np.random.default_rng(0).normal(size=(16, 3))
        self.minima, self.call_count = TARGET + offsets - offsets.mean(0), 0

    def __call__(self, weights, momentum, minibatch_count):
        self.call_count += 1
        errors = np.append(weights, momentum) @ self.directions - self.minima
        slopes = (errors @ self.directions.T).reshape(minibatch_count, -1, len(self.directions))
        loss = np.square(errors).sum(1).mean() / 2
        return LossEvaluation(self.scale * loss, self.scale * slopes.mean(1), None)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_a_harmful_update_gets_no_weight_at_any_scale_of_the_loss(scale):
    loss = QuadraticLoss([(0.1, 0, 0)] * 3 + [(-0.2, 0, 0)] * 2, scale=scale)
    step = fit_step(loss, [0.2] * 5, clipping_ratio=1)
    assert step.weights == pytest.approx([1.2] * 3 + [0] * 2)


def test_the_step_stays_at_fedavg_without_evidence():
    loss = QuadraticLoss([(0.1, 0, 0), (-0.1, 0.1, 0), (0, 0, 0.1)], (0.1, 0, 0), noise=30)
    step = fit_step(loss, [0.5, 0.3, 0.2], clipping_ratio=1)
    assert (step.weights.tolist(), step.momentum) == ([0.5, 0.3, 0.2], 0)


def test_an_update_that_validation_does_not_see_keeps_its_share():
    step = fit_step(QuadraticLoss([(0.01, 0, 0), (0, 0, 0)]), [0.5, 0.5], clipping_ratio=1)
    assert step.weights[1] >= 0.5


@settings(max_examples=30)
@given(st.integers(0, 999), st.sampled_from([1, 3, 200]), st.sampled_from([1, 2, 1e9]))
def test_the_fit_is_bounded_and_never_worse_than_fedavg(seed, count, clipping_ratio):
    generator = np.random.default_rng(seed)
    loss = QuadraticLoss(generator.normal(size=(count, 3)) / 30, generator.normal(size=3))
    nominal = generator.dirichlet([1] * count)
    step = fit_step(loss, nominal, clipping_ratio)
    assert loss.call_count <= 9
    limits = 3 * np.maximum(nominal, 1 / count) * 2 * min(clipping_ratio, 8)
    assert ((step.weights >= 0) & (step.weights <= limits * (1 + 1e-9))).all()
    assert 0 <= step.momentum <= 0.9
    assert loss(step.weights, step.momentum, 1).loss <= loss(nominal, 0, 1).loss


def test_a_far_lower_loss_is_chosen_although_the_slopes_at_fedavg_are_noisy():
    def evaluate_loss(weights, momentum, minibatch_count):
        growth = np.exp(10 * weights[0])
        noise = 3 * np.resize([1, -1], minibatch_count) if minibatch_count > 1 else np.zeros(1)
        return LossEvaluation(growth, np.outer(1 + noise, [10 * growth, 0, 0]), None)

    step = fit_step(evaluate_loss, [0.5, 0.5], clipping_ratio=1)
    assert evaluate_loss(step.weights, 0, 1).loss < 2


@pytest.mark.parametrize(("size", "expected_total"), [(0.01, 0.5), (1, 0)])
def test_only_a_large_harm_stops_training(size, expected_total):
    step = fit_step(QuadraticLoss([(-size, 0, 0)] * 2), [0.5, 0.5], clipping_ratio=1)
    assert step.weights.sum() == pytest.approx(expected_total, abs=0.15)


@pytest.mark.parametrize("has_harm", [False, True])
def test_a_costly_model_gets_few_evaluations_unless_an_update_is_harmful(has_harm):
    updates = [(0.1, 0.3, 0), (0.2, 0, 0.4), (0.3, -0.1, 0), (-0.2 if has_harm else 0.2, 0, -0.2)]
    loss = QuadraticLoss(updates, (0.3, 0.1, 0))
    fit_step(loss, [0.25] * 4, clipping_ratio=1, budget_fraction=0.1)
    assert (loss.call_count > 4) == has_harm


def test_a_loss_that_is_not_finite_gives_no_step():
    assert fit_step(QuadraticLoss([(np.nan, 0, 0)]), [1], clipping_ratio=1) is None
