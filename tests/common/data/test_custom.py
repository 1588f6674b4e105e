import pytest
import torch
from PIL import Image

from fedwarden_common.data.contract import DataContract
from fedwarden_common.data.loading import describe, load, to_tensors
from fedwarden_common.errors import FedwardenError
from fedwarden_common.models.catalogue import build_model
from fedwarden_common.settings import TrainingSettings
from fedwarden_common.training import train


@pytest.fixture
def write_factory(tmp_path):
    def write(expression):
        (tmp_path / "data.py").write_text(
            f"import torch\nfrom torch.utils.data import *\ndef build():\n    return {expression}\n"
        )
        return f"{tmp_path / 'data.py'}:build"

    return write


@pytest.mark.parametrize(
    "expression",
    [
        "TensorDataset(torch.eye(3).double() * -2, torch.tensor([2, 0, 1]))",
        "[(row.numpy() * -2, label) for row, label in zip(torch.eye(3), [2, 0, 1])]",
    ],
)
def test_inputs_are_not_rescaled(write_factory, expression):
    spec = write_factory(expression)
    contract = describe(spec)
    assert (contract.classes, contract.input_shape) == (("0", "1", "2"), (3,))
    x, y = to_tensors(load(spec, contract))
    assert (x.diag().tolist(), y.tolist()) == ([-2, -2, -2], [2, 0, 1])


def test_torchvision_labels_are_remapped_to_the_contract(write_factory, tmp_path):
    for name in ("ant", "dog"):
        (tmp_path / "photos" / name).mkdir(parents=True)
        Image.new("RGB", (9, 9)).save(tmp_path / "photos" / name / "1.png")
    expression = f"__import__('torchvision').datasets.ImageFolder({str(tmp_path / 'photos')!r})"
    contract = DataContract(classes=("ant", "cat", "dog"), input_shape=(1, 4, 4), images=True)
    x, y = to_tensors(load(write_factory(f"Subset({expression}, [1, 0])"), contract))
    assert (x.shape, y.tolist()) == ((2, 1, 4, 4), [2, 0])


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("1 / 0", "at line 4: ZeroDivisionError"),
        ("DataLoader([1])", "returned DataLoader"),
        ("[]", "empty"),
        ("[{'x': 1}]", "have no targets"),
        ("['text']", "not a pair"),
        ("[(torch.zeros(1, 5, 5), 0)]", "inputs of 1x4x4, but .* gives 1x5x5"),
        ("[(-torch.ones(1, 4, 4), 0)]", "pixels from 0 to 1"),
        ("[(torch.ones(1, 4, 4), 2)]", "numbered 0 to 1"),
    ],
)
def test_invalid_dataset_is_rejected_with_its_cause(write_factory, expression, message):
    contract = DataContract(classes=("a", "b"), input_shape=(1, 4, 4), images=True)
    with pytest.raises(FedwardenError, match=message):
        load(write_factory(expression), contract)


@pytest.mark.parametrize("target", ["x[0]", "x"])
def test_augmentation_may_change_the_target_with_the_input(tmp_path, target):
    (tmp_path / "data.py").write_text(
        "import torch\nclass Noise:\n    def __len__(self): return 40\n"
        f"    def __getitem__(self, index): return (x := torch.rand(2)), {target}\n"
    )
    spec = f"{tmp_path / 'data.py'}:Noise"
    x, y = to_tensors(load(spec, describe(spec)), 30)
    assert len(y) == 30
    assert x[:, 0].tolist() == y.view(30, -1)[:, 0].tolist()


def test_workers_read_a_dataset_class_defined_in_the_user_file(write_factory):
    item = "lambda _, index: (torch.eye(4)[index], index % 2)"
    spec = write_factory(f"type('Own', (), {{'__len__': lambda _: 4, '__getitem__': {item}}})()")
    contract = describe(spec)

    def run_training(workers):
        torch.manual_seed(0)
        model, settings = build_model("mlp", contract), TrainingSettings(batch_size=2)
        dataset = load(spec, contract)
        return train(model, dataset, settings, seed=1, device=torch.device("cpu"), workers=workers)

    assert run_training(0) == run_training(2)
