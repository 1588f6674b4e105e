"""FedProx, AdamW and learning-rate schedules."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from fedwarden_common.settings import TrainingSettings
from fedwarden_common.training import train


@pytest.mark.parametrize("optimizer_name", ["sgd", "adamw"])
def test_fedprox_equals_its_loss_term_and_exempts_local_tensors(optimizer_name):
    torch.manual_seed(0)
    x, y, actual = torch.randn(16, 4).double(), torch.arange(16) % 3, nn.Linear(4, 3).double()
    expected, anchor = copy.deepcopy(actual), actual.weight.detach().clone()
    settings = TrainingSettings(
        epochs=5, optimizer=optimizer_name, learning_rate=0.1, weight_decay=0.2, proximal_mu=2
    )
    options = {"seed": 0, "device": torch.device("cpu"), "local_names": ["bias"]}
    train(actual, TensorDataset(x, y), settings, **options)

    if optimizer_name == "sgd":
        optimizer = torch.optim.SGD(expected.parameters(), 0.1, momentum=0.9, weight_decay=0.2)
    else:
        optimizer = torch.optim.AdamW(expected.parameters(), 0.1, weight_decay=0.2)
    for _ in range(5):
        optimizer.zero_grad()
        proximal_loss = (expected.weight - anchor).square().sum()
        (functional.cross_entropy(expected(x), y) + proximal_loss).backward()
        optimizer.step()
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1, 1, 1, 1]),
        ({"warmup_rounds": 3}, [0.25, 0.5, 0.75, 1]),
        ({"schedule": "linear"}, [1, 0.67, 0.34, 0.01]),
        ({"schedule": "cosine"}, [1, 0.7525, 0.2575, 0.01]),
        ({"schedule": "exponential", "warmup_rounds": 1}, [0.5, 1, 0.1, 0.01]),
        ({"schedule": "cosine"}, [1]),
    ],
)
def test_a_schedule_sets_each_rounds_learning_rate_once(options, expected):
    settings, count = TrainingSettings(learning_rate=1, **options), len(expected)
    scheduled = [settings.apply_schedule(number + 1, count) for number in range(count)]
    assert [entry.learning_rate for entry in scheduled] == pytest.approx(expected)
    assert [entry.apply_schedule(1, count) for entry in scheduled] == scheduled
