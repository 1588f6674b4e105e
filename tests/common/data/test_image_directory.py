import numpy as np
import pytest
import torch
from PIL import Image

from fedwarden_common.data.contract import DataContract
from fedwarden_common.data.loading import describe, has_test_split, load, to_tensors
from fedwarden_common.errors import FedwardenError
from fedwarden_common.models.catalogue import build_model, complete_contract
from fedwarden_common.settings import TrainingSettings
from fedwarden_common.training import _iter_batches, train

CONTRACT = DataContract(classes=("ant", "café", "dog"), input_shape=(3, 8, 8), images=True)


def write_image(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or Image.new("RGB", (8, 8), (100, 100, 100))).save(path, **options)


def test_missing_class_or_other_spelling_shifts_no_label(tmp_path):
    write_image(tmp_path / "DOG" / "1.png")
    write_image(tmp_path / "Cafe\N{COMBINING ACUTE ACCENT}" / "2024" / "1.PNG")
    assert load(str(tmp_path), CONTRACT).targets.tolist() == [1, 2]
    write_image(tmp_path / "dogs" / "1.png")
    with pytest.raises(FedwardenError, match=r"class 'dogs'.*Did you mean 'dog'"):
        load(str(tmp_path), CONTRACT)


@pytest.mark.parametrize("contract", [DataContract(), complete_contract("mlp", DataContract())])
def test_without_class_names_only_numeric_directories_load(tmp_path, contract):
    write_image(tmp_path / "07" / "1.png")
    assert load(str(tmp_path), contract).targets.tolist() == [7]
    write_image(tmp_path / "cat" / "1.png")
    with pytest.raises(FedwardenError, match="--validation or --classes"):
        load(str(tmp_path), contract)


def test_splits_load_and_unrelated_files_are_ignored(tmp_path):
    for name in ("train/10/a.jpg", "train/9/a.jpg", "val/9/a.jpg", "train/.cache/a.jpg"):
        write_image(tmp_path / name)
    for name in ("train/9/._a.jpg", "train/9/Thumbs.db", "train/notes.txt"):
        (tmp_path / name).write_text("stray")
    (tmp_path / "train/9/loop").symlink_to(tmp_path / "train/9")
    contract = describe(str(tmp_path), split="test")
    assert contract.classes == ("9", "10")
    assert has_test_split(str(tmp_path))
    assert [len(load(str(tmp_path), contract, split)) for split in ("train", "test")] == [2, 1]


def test_class_may_be_called_train(tmp_path):
    write_image(tmp_path / "train" / "1.png")
    write_image(tmp_path / "bus" / "1.png", Image.new("L", (8, 8)))
    contract = describe(str(tmp_path))
    assert (contract.classes, contract.input_shape) == (("bus", "train"), (3, 8, 8))


def test_mixed_sizes_and_modes_load_identically(tmp_path):
    grey = Image.new("RGB", (31, 17), (102, 102, 102))
    for mode, suffix in [("L", "bmp"), ("P", "gif"), ("RGBA", "png"), ("CMYK", "jpg")]:
        write_image(tmp_path / "dog" / f"{mode}.{suffix}", grey.convert(mode))
    write_image(
        tmp_path / "dog" / "deep.png", Image.fromarray(np.full((5, 5), 102 * 257, np.uint16))
    )
    write_image(tmp_path / "dog" / "photo.jpg", grey.resize((900, 600)))
    write_image(tmp_path / "dog" / "misnamed.jpg", grey, format="PNG")
    x, _ = to_tensors(load(str(tmp_path), CONTRACT))
    torch.testing.assert_close(x, torch.full((7, 3, 8, 8), 0.4), atol=0.01, rtol=0)


def test_exif_orientation_is_applied(tmp_path):
    upright = Image.fromarray(np.arange(24, dtype=np.uint8).reshape(6, 4))
    exif = Image.Exif()
    exif[0x0112] = 6
    write_image(tmp_path / "a" / "1.png", upright.transpose(Image.Transpose.ROTATE_90), exif=exif)
    x, _ = load(str(tmp_path), describe(str(tmp_path)))[0]
    assert torch.equal(x, torch.arange(24).view(1, 6, 4) / 255)


def test_workers_change_neither_the_result_nor_the_error(tmp_path):
    for index in range(6):
        write_image(
            tmp_path / CONTRACT.classes[index % 3] / f"{index}.png", Image.new("L", (8, 8), index)
        )
    dataset = load(str(tmp_path), CONTRACT)

    def run_training(workers):
        torch.manual_seed(0)
        model, settings = build_model("mlp", CONTRACT), TrainingSettings(batch_size=2)
        return train(model, dataset, settings, seed=1, device=torch.device("cpu"), workers=workers)

    assert run_training(0) == run_training(2)
    ((inputs, _),) = _iter_batches(dataset, 6, torch.Generator(), workers=1)
    assert not inputs.is_shared(), "a container's /dev/shm may be smaller than a batch"
    (tmp_path / "dog" / "2.png").write_text("<html>404</html>")
    with pytest.raises(FedwardenError, match=r"^\S+2\.png cannot be read as an image"):
        run_training(1)
