import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import Subset, TensorDataset

from fedwarden_common import training
from fedwarden_common.data.contract import DataContract
from fedwarden_common.data.loading import load, to_tensors
from fedwarden_common.errors import ConfigurationError, ModelError
from fedwarden_common.evaluation import predict
from fedwarden_common.models.catalogue import build_model
from fedwarden_common.settings import TrainingSettings
from fedwarden_common.tasks import ClassificationTask
from fedwarden_common.training import build_optimizer, select_device, train

CPU = torch.device("cpu")
TINY_CONTRACT = DataContract(classes=("a", "b"), input_shape=(3, 8, 8))


@pytest.fixture(autouse=True)
def seed_torch():
    torch.set_num_threads(1)
    torch.manual_seed(0)


def generate_images(count):
    return TensorDataset(torch.rand(count, 3, 8, 8), torch.arange(count) % 2)


def train_on_cpu(model, dataset, seed=0, **settings):
    return train(model, dataset, TrainingSettings(**settings), seed=seed, device=CPU)


class ViewCallingModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.out = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Linear(144, 2)

    def forward(self, x):
        return self.out(self.norm(self.conv(x.sub_(0.5))).view(len(x), -1))


def test_the_small_network_learns_digits():
    model = build_model("small-cnn", DataContract())
    train_on_cpu(model, Subset(load("mnist-sample", DataContract()), range(6000)))
    x, y = to_tensors(load("mnist-sample", DataContract(), "test"), 500)
    assert (predict(model, x, CPU).argmax(1) == y).float().mean() > 0.8


def test_only_the_seed_determines_shuffling_and_dropout():
    model, dataset = build_model("median-cnn", TINY_CONTRACT), generate_images(20)
    losses = []
    for seed in (1, 1, 2):
        torch.rand(1)
        state = torch.get_rng_state()
        losses.append(train_on_cpu(copy.deepcopy(model), dataset, seed, batch_size=4))
        assert torch.equal(torch.get_rng_state(), state)
    assert losses[0] == losses[1] != losses[2]


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_training_equals_a_plain_torch_loop(optimizer):
    settings = {"epochs": 3, "optimizer": optimizer, "weight_decay": 0.1, "learning_rate": 0.01}
    actual, dataset = build_model("small-cnn-bn", TINY_CONTRACT).double(), generate_images(16)
    actual.conv1.requires_grad_(False)
    expected = copy.deepcopy(actual)
    mean_loss = train_on_cpu(actual, dataset, **settings)
    torch_optimizer, losses = build_optimizer(expected, TrainingSettings(**settings)), []
    for _ in range(3):
        torch_optimizer.zero_grad()
        loss = functional.cross_entropy(expected(dataset.tensors[0].double()), dataset.tensors[1])
        loss.backward()
        torch_optimizer.step()
        losses.append(loss.item())
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())
    assert mean_loss == pytest.approx(sum(losses) / 3)
    assert all(tensor.is_contiguous() for tensor in actual.state_dict().values())


@pytest.mark.parametrize(("count", "batch_size", "steps"), [(9, 4, 2), (1, 4, 0), (3, 1, 0)])
def test_batch_norm_handles_a_batch_of_one(count, batch_size, steps):
    model = build_model("aadd-cnn", TINY_CONTRACT)
    assert train_on_cpu(model, generate_images(count), batch_size=batch_size) > 0
    assert model.norm.num_batches_tracked == steps


def test_a_model_may_call_view_and_work_in_place():
    model, dataset = ViewCallingModel(), generate_images(8)
    x = dataset.tensors[0].clone()
    train_on_cpu(model, dataset)
    assert model.norm.num_batches_tracked == 1
    outputs = predict(model, dataset.tensors[0], CPU)
    assert torch.equal(dataset.tensors[0], x)
    torch.testing.assert_close(outputs, model(x), atol=0.05, rtol=0.05)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.float32])
@pytest.mark.parametrize("is_supported", [False, True])
def test_training_and_prediction_support_each_float_dtype(dtype, is_supported, monkeypatch):
    monkeypatch.setattr(training, "has_bfloat16", lambda device: is_supported)
    model, dataset = build_model("small-cnn", TINY_CONTRACT).to(dtype), generate_images(8)
    assert 0 < train_on_cpu(model, dataset, optimizer="adam", learning_rate=0.001, epochs=2) < 2
    x = dataset.tensors[0]
    expected = copy.deepcopy(model).float()(x)
    torch.testing.assert_close(predict(model, x, CPU), expected, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("is_requested", [False, True])
@pytest.mark.parametrize("is_supported", [False, True])
def test_mixed_precision_is_used_if_requested_and_supported(
    is_requested, is_supported, monkeypatch
):
    monkeypatch.setattr(training, "has_bfloat16", lambda device: is_supported)
    x, model, output_dtypes = torch.randn(64, 2), nn.Linear(2, 2), set()
    y = (x[:, 0] > 0).long()
    model.register_forward_hook(lambda module, inputs, output: output_dtypes.add(output.dtype))
    settings = TrainingSettings(epochs=20, learning_rate=0.2)
    loss = train(
        model,
        TensorDataset(x, y),
        settings,
        seed=0,
        device=CPU,
        bfloat16=is_requested,
        task=ClassificationTask(DataContract()),
    )
    assert output_dtypes == {torch.bfloat16 if is_requested and is_supported else torch.float32}
    assert model.weight.dtype == torch.float32
    assert loss < 0.3


def test_float_targets_are_a_regression():
    x, model = torch.randn(64, 2), nn.Linear(2, 1)
    train_on_cpu(model, TensorDataset(x, x @ torch.tensor([2.0, -1.0])), epochs=20, batch_size=8)
    assert model.weight[0].tolist() == pytest.approx([2, -1], abs=0.01)


def test_tokens_stay_integers():
    model = nn.Sequential(nn.EmbeddingBag(2, 2, sparse=True))
    y = torch.arange(32) % 2
    train_on_cpu(model, TensorDataset(y[:, None], y), epochs=30, learning_rate=0.5)
    assert torch.equal(predict(model, y[:, None], CPU).argmax(1), y)


def test_invalid_models_and_devices_raise_specific_errors():
    with pytest.raises(ModelError, match="one output for each class"):
        train_on_cpu(nn.Linear(2, 2), TensorDataset(torch.ones(2, 2), torch.tensor([0, 5])))
    with pytest.raises(ModelError, match="no parameters to train"):
        train_on_cpu(nn.Flatten(), generate_images(2))
    for name in ("gpu", "cuda:99"):
        with pytest.raises(ConfigurationError, match="cannot be used"):
            select_device(name)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_gpu_training_is_deterministic(optimizer):
    model, dataset, gpu = (
        build_model("aadd-cnn", TINY_CONTRACT),
        generate_images(64),
        select_device(),
    )
    settings = TrainingSettings(optimizer=optimizer, learning_rate=0.001)
    model_copy = copy.deepcopy(model)
    first, second = (
        train(candidate, dataset, settings, seed=1, device=gpu) for candidate in (model, model_copy)
    )
    assert first == second
    x = dataset.tensors[0]
    torch.testing.assert_close(
        predict(model, x, gpu), predict(model_copy, x, CPU), atol=0.1, rtol=0.1
    )
