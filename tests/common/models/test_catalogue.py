import pytest
import torch
from torch import nn

from fedwarden_common.data.contract import DataContract
from fedwarden_common.errors import ModelError
from fedwarden_common.models.catalogue import (
    BUILTIN_MODELS,
    build_model,
    complete_contract,
)
from fedwarden_common.tasks.selection import resolve_task


@pytest.mark.parametrize(
    ("name", "count"), [("small-cnn", 106_122), ("aadd-cnn", 551_722), ("median-cnn", 1_199_882)]
)
def test_parameter_counts(name, count):
    assert sum(p.numel() for p in build_model(name, DataContract()).parameters()) == count


@pytest.mark.parametrize("name", BUILTIN_MODELS)
def test_built_in_models_adapt_to_the_contract(name):
    contract = DataContract(classes=("a", "b", "c"), input_shape=(3, 13, 22))
    assert complete_contract(name, contract) == contract
    assert build_model(name, contract)(torch.rand(2, 3, 13, 22)).shape == (2, 3)


def test_a_regression_is_given_no_classes():
    contract = complete_contract("mlp", DataContract(input_shape=(5,), outputs=2))
    assert contract.classes is None
    assert build_model("mlp", contract)(torch.rand(4, 5)).shape == (4, 2)


def test_resnet_matches_torchvision():
    expected = pytest.importorskip("torchvision").models.resnet18(num_classes=10)
    actual = build_model("resnet18", DataContract())
    actual.load_state_dict(expected.state_dict())
    x = torch.rand(3, 3, 40, 40)
    torch.testing.assert_close(actual(x), expected(x))


def test_the_users_file_may_import_sibling_modules_and_use_lazy_layers(tmp_path):
    (tmp_path / "sibling_of_model.py").write_text("WIDTH = 3")
    (tmp_path / "random.py").write_text(
        "import torch, sibling_of_model\n"
        "def build(): return torch.nn.LazyLinear(sibling_of_model.WIDTH)\n"
        "def wrong(): return 1\n"
    )
    contract = DataContract(input_shape=(5,))
    assert build_model(f"{tmp_path}/random.py:build", contract).weight.shape == (3, 5)
    for spec, message in [
        (f"{tmp_path}/random.py:biuld", "Did you mean 'build'"),
        (f"{tmp_path}/random.py:wrong", "returned int"),
        (f"{tmp_path}/random.py", "Name the function"),
        (f"{tmp_path}/absent.py:build", "no file"),
        ("smallcnn", "Did you mean 'small-cnn'"),
        ("small-cnn", "Use mlp"),
    ]:
        with pytest.raises(ModelError, match=message):
            build_model(spec, contract)


@pytest.mark.parametrize(
    ("model", "message"),
    [(nn.Linear(5, 3), "cannot take inputs of 4"), (nn.Linear(4, 2), "3 classes.*output is 2")],
)
def test_an_incompatible_model_raises(model, message):
    with pytest.raises(ModelError, match=message):
        batch = torch.zeros(2, 4), torch.arange(2)
        resolve_task(DataContract(classes=("a", "b", "c")), model, batch)


def test_the_compatibility_check_leaves_the_model_unchanged():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout().eval())
    resolve_task(DataContract(), model, (torch.ones(2, 4), torch.arange(2)))
    assert (model[0].training, model[1].training, model[0].num_batches_tracked) == (True, False, 0)
