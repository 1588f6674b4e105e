from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from fedwarden_common.layout import Layout, TensorRole, TensorSpec
from fedwarden_server.analysis.batch_norm_stats import find_first_batch_norm, measure_variances
from fedwarden_server.analysis.probe_set import select_probe_rows
from fedwarden_server.analysis.sketch import SKETCH_WIDTH
from fedwarden_server.analysis.update_features import FeatureExtractor

SHAPE = (256, 1024)
LAYOUT = Layout(tensors=[TensorSpec(name="w", dtype="F32", shape=SHAPE, role=TensorRole.PARAMETER)])


@pytest.fixture
def extract_features(tmp_path):
    def save_weights(name, values):
        save_file({"w": values.astype(np.float32)}, tmp_path / name)
        return tmp_path / name

    def extract(trajectory, *updates, previous_update=None):
        base, origin = save_weights("base", trajectory), save_weights("origin", 0 * trajectory)
        previous = None if previous_update is None else save_weights("previous", previous_update)
        analysis_updates = [
            SimpleNamespace(
                weights=save_weights(f"update{index}", trajectory + update),
                base=base,
                previous=previous,
                previous_base=origin,
                norm=np.linalg.norm(update),
                previous_norm=1,
            )
            for index, update in enumerate(updates)
        ]
        job = SimpleNamespace(
            base=base,
            verified_model=base,
            initial_model=origin,
            earlier_bases=[origin],
            updates=analysis_updates,
        )
        return list(map(FeatureExtractor(LAYOUT, job).extract_features, analysis_updates))

    return extract


def test_a_sketch_keeps_the_angle_between_updates_of_low_rank(extract_features):
    rng = np.random.default_rng(0)
    first, other = (np.outer(*map(rng.standard_normal, SHAPE)) for _ in range(2))
    second = first + other
    cosine = (first * second).sum() / np.linalg.norm(first) / np.linalg.norm(second)
    first_features, second_features = extract_features(first, first, second)
    assert first_features.sketch.shape == (SKETCH_WIDTH,)
    assert first_features.sketch @ second_features.sketch == pytest.approx(cosine, abs=0.05)
    assert (
        first_features.cosine_to_trajectory,
        second_features.cosine_to_trajectory,
    ) == pytest.approx((1, cosine), abs=1e-3)


@pytest.mark.parametrize("sign", [1, -1])
def test_gradient_descent_responds_against_the_step_whatever_its_optimum(extract_features, sign):
    rng = np.random.default_rng(0)
    optimum, step = 10 * rng.standard_normal(SHAPE), rng.standard_normal(SHAPE)
    curvature = rng.uniform(0, 1, SHAPE)
    previous, current = (sign * curvature * (optimum - model) for model in (0, step))
    (features,) = extract_features(step, current, previous_update=previous)
    assert features.response_cosine == pytest.approx(-sign * 0.75**0.5, abs=0.01)


@pytest.mark.filterwarnings("error")
def test_overflowing_and_zero_updates_have_finite_features(extract_features):
    overflowing, zero = extract_features(np.ones(SHAPE), np.full(SHAPE, -3e38), np.zeros(SHAPE))
    assert (overflowing.cosine_to_trajectory, overflowing.input_energy["w"].sum()) == pytest.approx(
        (-1, 1), abs=1e-3
    )
    assert not (zero.cosine_to_trajectory or zero.sketch.any())


@pytest.mark.parametrize(("affordable_count", "expected_count"), [(10**6, 750), (1, 240)])
def test_probe_set_is_bounded_and_keeps_a_small_class(affordable_count, expected_count):
    labels = np.arange(10_000) % 9
    labels[-20:] = 9
    rows = select_probe_rows(labels, affordable_count)
    assert len(rows) == expected_count
    assert (labels[rows] == 9).sum() == 20


@pytest.mark.parametrize(
    ("counts", "expected_classes"),
    [([500, 90, 2, 1], [0, 1]), ([500, 3], [0, 1]), ([4, 2, 1], [0, 1, 2]), ([9], [0])],
)
def test_probe_set_excludes_rare_classes(counts, expected_classes):
    labels = np.repeat(range(len(counts)), counts)
    assert list(np.unique(labels[select_probe_rows(labels, 750)])) == expected_classes


def test_measure_variances_returns_running_and_measured_variances():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(1, 4, 3), torch.nn.BatchNorm2d(4, momentum=1))
    images = torch.randn(64, 1, 12, 12)
    model(3 * images)
    recorded, measured, noisy, high_contrast = measure_variances(
        model, find_first_batch_norm(model), images
    )
    assert recorded / measured == pytest.approx([9] * 4, rel=0.01)
    assert noisy / measured == pytest.approx([1.16] * 4, rel=0.03)
    assert high_contrast / measured == pytest.approx([1.44] * 4, rel=0.01)
    assert model(images).shape == (64, 4, 10, 10)
    assert find_first_batch_norm(model[0]) is None
