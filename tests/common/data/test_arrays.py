import gzip
import struct
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

from fedwarden_common.data import array_buffer, builtin
from fedwarden_common.data.contract import DataContract
from fedwarden_common.data.loading import describe, has_test_split, load, to_tensors
from fedwarden_common.errors import FedwardenError

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 3, 8, 6), dtype=np.uint8)
LABELS = np.arange(12, dtype=np.uint8) % 3


def write_idx(directory, prefix, x, y, suffix=""):
    directory.mkdir(parents=True, exist_ok=True)
    for name, array in (("images-idx3", x), ("labels-idx1", y)):
        raw = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()
        path = directory / f"{prefix}-{name}-ubyte{suffix}"
        path.write_bytes(gzip.compress(raw) if suffix else raw)


@pytest.fixture
def write_npz(tmp_path):
    def save(name="data", **arrays):
        np.savez_compressed(tmp_path / name, **arrays)
        return str(tmp_path / f"{name}.npz")

    return save


def test_contract_does_not_import_torch():
    code = "import sys, fedwarden_common.data.contract; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_mnist_sample_is_small_credited_and_its_splits_are_disjoint():
    files = list(Path(builtin.__file__).with_name("mnist_sample").iterdir())
    assert sum(file.stat().st_size for file in files) <= 3_000_000
    assert "CREDIT.md" in {file.name for file in files}
    contract = describe("mnist-sample")
    assert (contract.classes, contract.input_shape) == (tuple("0123456789"), (1, 28, 28))
    train, test = (to_tensors(load("mnist-sample", contract, s))[0] for s in ("train", "test"))
    assert (len(train), len(test), train.min(), train.max()) == (13_900, 4_000, 0, 1)
    assert not {x.tobytes() for x in train.numpy()} & {x.tobytes() for x in test.numpy()}


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx_directory_loads(tmp_path, suffix):
    write_idx(tmp_path, "train", PIXELS[:, 0], LABELS, suffix)
    assert not has_test_split(str(tmp_path))
    write_idx(tmp_path, "t10k", PIXELS[:5, 1], LABELS[:5], suffix)
    (tmp_path / "._train-images-idx3-ubyte").write_text("left by macOS")
    assert has_test_split(str(tmp_path))
    x, y = to_tensors(load(str(tmp_path), describe(str(tmp_path)), "test"))
    assert torch.equal(x, torch.tensor(PIXELS[:5, 1:2]) / 255)
    assert y.tolist() == [0, 1, 2, 0, 1]
    truncated_path = tmp_path / f"train-images-idx3-ubyte{suffix}"
    truncated_path.write_bytes(truncated_path.read_bytes()[:-20])
    with pytest.raises(FedwardenError, match="not a valid IDX file"):
        describe(str(tmp_path))


def test_download_is_read_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDWARDEN_CACHE", str(tmp_path))
    for prefix in ("train", "t10k"):
        write_idx(tmp_path / "FashionMNIST" / "raw", prefix, PIXELS[:, 0], LABELS)
    contract = describe("fashion-mnist")
    assert contract.classes[1] == "Trouser"
    assert to_tensors(load("fashion-mnist", contract))[1].tolist() == LABELS.tolist()
    monkeypatch.setitem(sys.modules, "torchvision", None)
    with pytest.raises(FedwardenError, match=r"fedwarden\[lab\]"):
        describe("cifar10")


@pytest.mark.parametrize(
    "x",
    [
        PIXELS,
        PIXELS.transpose(0, 2, 3, 1),
        PIXELS / 255,
        PIXELS.astype(">f4"),
        np.asfortranarray(PIXELS.astype(np.int64)),
    ],
)
@pytest.mark.parametrize("y", [LABELS, LABELS[:, None], LABELS * 1.0, np.eye(3)[LABELS]])
def test_array_layouts_load_identically(write_npz, x, y):
    spec = write_npz(X=x, y=y)
    contract = describe(spec)
    assert (contract.classes, contract.input_shape) == (("0", "1", "2"), (3, 8, 6))
    inputs, targets = to_tensors(load(spec, contract))
    torch.testing.assert_close(inputs, torch.tensor(PIXELS) / 255)
    assert torch.equal(targets, torch.tensor(LABELS).long())


def test_images_are_converted_to_the_contract_shape(write_npz):
    red = np.zeros((2, 9, 9, 3), np.uint8)
    red[..., 0] = 255
    spec = write_npz(x=red, y=[0, 1])
    x, _ = to_tensors(load(spec, DataContract(input_shape=(1, 5, 5), images=True)))
    torch.testing.assert_close(x, torch.full((2, 1, 5, 5), 0.299))
    assert describe(spec, input_shape=(4, 4)).input_shape == (3, 4, 4)


def test_non_image_values_are_not_scaled(write_npz):
    x, y = np.random.default_rng(0).normal(size=(2, 12, 7, 2))
    spec = write_npz(x=x, y=y[:, 0])
    contract = describe(spec)
    assert (contract.classes, contract.outputs, contract.input_shape) == (None, 2, (7, 2))
    assert torch.equal(to_tensors(load(spec, contract))[0], torch.tensor(x).float())


def test_named_labels_follow_the_contract(write_npz):
    spec = write_npz(x=PIXELS[:2], y=["Dog", "ant"])
    assert load(spec, DataContract(classes=("ant", "cat", "dog"))).targets.tolist() == [2, 0]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": PIXELS, "y": LABELS}, "named x and y"),
        ({"x": PIXELS, "y": LABELS[:5]}, "one target for each"),
        ({"x": PIXELS, "y": LABELS.astype(object)}, "Python objects"),
        ({"x": PIXELS, "y": LABELS + 1}, "class '3'"),
        ({"x": PIXELS, "y": LABELS / 2}, "not class labels"),
        ({"x": PIXELS / 128 - 1, "y": LABELS}, "unnormalised"),
        ({"x": PIXELS * np.nan, "y": LABELS}, "NaN"),
        ({"x": np.ones((12, 5)), "y": LABELS}, "inputs of 3x8x6"),
    ],
)
def test_mismatch_is_rejected_before_training(write_npz, arrays, message):
    contract = describe(write_npz("validation", x=PIXELS, y=LABELS))
    with pytest.raises(FedwardenError, match=message):
        load(write_npz(**arrays), contract)


def test_raw_pixels_are_rejected_if_validation_data_is_normalised(write_npz):
    contract = describe(write_npz("validation", x=PIXELS / 128 - 1, y=LABELS))
    with pytest.raises(FedwardenError, match="raw pixels"):
        load(write_npz(x=PIXELS, y=LABELS), contract)


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        ("mnist-smaple", {}, "Did you mean 'mnist-sample'"),
        ("mnist-sample", {"classes": ["a", "A"]}, "listed 2 times"),
        ("mnist-sample", {"classes": ["a", "b"]}, "numbered 0 to 1"),
        ("mnist-sample", {"label": "digit"}, "Only a CSV"),
        ("mnist-sample", {"input_shape": (0, 2, 2)}, "input_shape"),
    ],
)
def test_invalid_arguments_are_rejected(spec, options, message):
    with pytest.raises(FedwardenError, match=message):
        describe(spec, **options)


def test_large_arrays_are_memory_mapped(write_npz, monkeypatch):
    monkeypatch.setattr(array_buffer, "MEMORY_LIMIT", 1 << 18)
    monkeypatch.setattr(array_buffer, "BLOCK_SIZE", 1 << 16)
    x = np.arange(200, dtype=np.uint8).repeat(200 * 200).reshape(200, 200, 200)
    spec = write_npz(x=x, y=np.arange(200) % 2)
    tracemalloc.start()
    dataset = load(spec, DataContract())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 4
    Path(spec).unlink()
    assert torch.equal(dataset[199][0], torch.full((1, 200, 200), 199) / 255)


def test_sample_is_stratified_and_includes_the_rarest_class():
    y = torch.tensor([0] * 700 + [1] * 299 + [2])
    dataset = TensorDataset(torch.arange(1000), y)
    x, sampled = to_tensors(dataset, 101, seed=1)
    assert sampled.bincount().tolist() == [70, 30, 1]
    assert torch.equal(y[x], sampled)
    assert torch.equal(to_tensors(dataset, 101, seed=1)[0], x)
    assert not torch.equal(to_tensors(dataset, 101, seed=2)[0], x)


def test_dataset_supports_subset_and_data_loader(write_npz):
    dataset = Subset(load(write_npz(x=PIXELS, y=LABELS), DataContract()), [7, 2, 3])
    x, y = next(iter(DataLoader(dataset, batch_size=3)))
    assert y.tolist() == [1, 2, 0]
    assert torch.equal(x, to_tensors(dataset)[0])
    assert len(list(dataset.dataset)) == 12
