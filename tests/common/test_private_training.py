import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import TensorDataset

from fedwarden_common.data.contract import DataContract
from fedwarden_common.errors import ModelError
from fedwarden_common.privacy import PrivacySettings
from fedwarden_common.private_training import check_privacy_support, train_privately
from fedwarden_common.settings import TrainingSettings
from fedwarden_common.tasks import ClassificationTask

TASK = ClassificationTask(DataContract(classes=("a", "b", "c"), task="classification"))


def compute_delta(x, *, noise=0, batch_size=100, model=None, **options):
    torch.manual_seed(0)
    start = model or nn.Linear(x.shape[1], 3)
    trained, dataset = copy.deepcopy(start), TensorDataset(x, torch.arange(len(x)) % 3)
    settings = TrainingSettings(batch_size=batch_size, learning_rate=1, momentum=0)
    privacy = PrivacySettings(noise_multiplier=noise, max_grad_norm=0.5)
    train_privately(trained, dataset, settings, privacy, TASK, **options)
    torch.testing.assert_close(list(trained.buffers()), list(start.buffers()))
    return parameters_to_vector(trained.parameters()) - parameters_to_vector(start.parameters())


@pytest.mark.parametrize("value", [5, -1e6, 3e38, float("inf"), float("nan")])
def test_one_example_moves_the_update_by_at_most_the_sensitivity(value):
    x = torch.randn(10, 50, generator=torch.Generator().manual_seed(0))
    neighbour = torch.cat([x[:-1], torch.full((1, 50), value)])
    assert 0 < (compute_delta(x) - compute_delta(neighbour)).norm() <= 2 * 0.5 / 10 + 1e-6


def test_no_seed_reproduces_the_noise():
    x = torch.zeros(10, 4000)
    first, second = (compute_delta(x, noise=2) for _ in range(2))
    assert (first - second).std().item() == pytest.approx(2**0.5 * 2 * 0.5 / 10, rel=0.06)


def test_an_empty_batch_gets_noise():
    generator = np.random.default_rng(0)

    def read_random_bytes(count):  # the 4 sampling draws are maximal, so they select no example
        return b"\xff" * count if count == 4 * 8 else generator.bytes(count)

    options = {"noise": 2, "batch_size": 1, "read_random_bytes": read_random_bytes}
    delta = compute_delta(torch.zeros(4, 4000), **options)
    assert delta.std().item() == pytest.approx(4**0.5 * 2 * 0.5, rel=0.05)


def test_a_buffer_records_nothing_of_the_data():
    observer = torch.ao.quantization.MinMaxObserver()
    assert compute_delta(torch.ones(6, 4), model=nn.Sequential(observer, nn.Linear(4, 3))).any()


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (nn.BatchNorm1d(2, affine=False), "BatchNorm"),
        (nn.Embedding(2, 2, max_norm=1), "max_norm"),
        (nn.Linear(2, 2).bfloat16(), "16-bit"),
    ],
)
def test_a_model_that_would_leak_is_refused(layer, cause):
    with pytest.raises(ModelError, match=cause):
        check_privacy_support(nn.Sequential(layer, nn.Linear(2, 2)))
