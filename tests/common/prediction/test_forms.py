"""Prediction on images, arrays and the user's datasets, and each task's columns."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch.nn import functional

from fedwarden_common.data.contract import DataContract
from fedwarden_common.data.loading import describe
from fedwarden_common.errors import FedwardenError
from fedwarden_common.exports import read_metadata
from fedwarden_common.prediction.command import predict
from fedwarden_server.cli.export import export
from fedwarden_server.cli.init import init

PIXELS = np.random.default_rng(0).integers(256, size=(4, 1, 8, 8), dtype=np.uint8)
IMAGES = torch.from_numpy(PIXELS) / 255
IMAGE_CONTRACT = DataContract(
    classes=("cat", "dog", "eel"),
    input_shape=(1, 8, 8),
    images=True,
    value_range=(0, 255),
    format=2,
)
USER_CODE = """
import numpy as np, torch
from PIL import Image
from torch import nn
from fedwarden_common.tasks import Task

def read_arrays(): return list(np.load("x.npz")["x"])
def read_tensors(): return torch.from_numpy(np.load("x.npz")["x"])
def read_tuples(): return torch.utils.data.TensorDataset(read_tensors())
def read_pairs(): return [(x, None) for x in read_arrays()]
def read_images(): return [Image.fromarray(x[0]) for x in read_arrays()]
def read_tokens(): return [torch.tensor(ids) for ids in ([1, 2, 3, 4], [5, 6])]
def read_dicts(): return [{"input_ids": ids, "labels": None} for ids in read_tokens()]

def build_segmenter(): return nn.Conv2d(1, 3, 3, padding=1)
def build_single_logit_segmenter(): return nn.Conv2d(1, 1, 3, padding=1)
def build_single_logit(): return nn.Sequential(nn.Flatten(), nn.Linear(64, 1), nn.Flatten(0))

class Bigram(nn.Embedding):
    def __init__(self): super().__init__(7, 7)
    def forward(self, input_ids): return super().forward(input_ids)

class RawTask(Task):
    def compute_losses(self, outputs, targets): return outputs.mean(1)

class NormTask(RawTask):
    def compute_predictions(self, inputs, outputs):
        return {"norm": outputs.norm(dim=1), "note": ["=x"] * len(outputs)}
"""


@pytest.fixture(autouse=True)
def write_files(isolate_command):
    Path("user.py").write_text(USER_CODE)
    np.savez("x.npz", x=PIXELS)
    np.savez("unreadable_y.npz", x=PIXELS, y=np.array([None]))
    Path("images/b/c").mkdir(parents=True)
    for pixels, name in zip(PIXELS, ["0", "a", "b/c/1", "d"], strict=True):
        Image.fromarray(pixels[0]).save(f"images/{name}.png")


def assert_numbers(cells, expected):
    np.testing.assert_allclose(np.array(cells, float), expected, rtol=1e-4)


@pytest.mark.parametrize("contract_format", [1, 2])
@pytest.mark.parametrize(
    "data",
    ["images", "x.npz", "unreadable_y.npz"]
    + [f"user.py:read_{form}" for form in ("arrays", "tensors", "tuples", "pairs", "images")],
)
def test_every_form_is_scaled_as_in_training(save_export, run_predict, data, contract_format):
    model = save_export(IMAGE_CONTRACT, format=contract_format)
    result = run_predict(data)
    assert_numbers(result["probability_dog"], model(IMAGES).softmax(1)[:, 1])
    if data == "images":
        assert result["file"] == ["0.png", "a.png", "b/c/1.png", "d.png"]
    else:
        assert result["row"] == ["1", "2", "3", "4"]


def test_one_dark_image_is_scored(save_export, run_predict, caplog):
    model = save_export(IMAGE_CONTRACT, value_range=(0, 4095))
    Image.fromarray(PIXELS[0, 0].astype(np.uint16)).save("dark.png")
    expected = model(IMAGES[:1] * 255 / 4095).softmax(1)[:, 0]
    assert_numbers(run_predict("dark.png")["probability_cat"], expected)
    assert "almost black" in caplog.text
    np.savez("dark.npz", x=PIXELS[:1] / 4095)
    assert_numbers(run_predict("dark.npz")["probability_cat"], expected)
    np.savez("dark.npz", x=PIXELS.astype(np.uint16).repeat(3, 0))
    with pytest.raises(FedwardenError, match="almost black"):
        run_predict("dark.npz")


def test_single_logit(save_export, run_predict):
    spec = "user.py:build_single_logit"
    model = save_export(IMAGE_CONTRACT, spec, task="binary", classes=("no", "yes"))
    assert_numbers(run_predict("x.npz", model=spec)["probability_yes"], model(IMAGES).sigmoid())


def test_many_classes_give_the_top_five(save_export, run_predict):
    model = save_export(IMAGE_CONTRACT, classes=tuple(f"c{index}" for index in range(40)))
    values, indices = model(IMAGES).softmax(1).topk(5)
    result = run_predict("x.npz")
    assert len(result) == 11
    assert result["prediction_5"] == [f"c{index}" for index in indices[:, 4]]
    assert_numbers(result["probability"], values[:, 0])


@pytest.mark.parametrize("name", ["segmenter", "single_logit_segmenter"])
def test_masks_are_saved_with_their_areas(save_export, run_predict, export_path, name):
    spec = f"user.py:build_{name}"
    outputs = save_export(IMAGE_CONTRACT, spec, task="segmentation", dense_targets=True)(IMAGES)
    expected = outputs.argmax(1) if name == "segmenter" else outputs[:, 0] > 0
    result = run_predict("images", model=spec)
    np.testing.assert_array_equal([np.asarray(Image.open(p)) for p in result["mask"]], expected)
    assert_numbers(result["area_dog"], (expected == 1).sum((1, 2)))
    for output, message in [("out.csv", "exists"), ("images/a.csv", "outside"), ("", "--output")]:
        with pytest.raises(FedwardenError, match=message):
            predict(export_path, "images", spec, output=Path(output) if output else None)


@pytest.mark.parametrize("data", ["user.py:read_tokens", "user.py:read_dicts"])
def test_sequences_ignore_padding(save_export, run_predict, data):
    spec, contract = "user.py:Bigram", DataContract(format=2, dense_targets=True)
    model = save_export(contract, spec, task="causal-lm")
    sequences = [torch.tensor([1, 2, 3, 4]), torch.tensor([5, 6])]
    result = run_predict(data, model=spec)
    expected = [functional.cross_entropy(model(ids[:-1]), ids[1:]).exp() for ids in sequences]
    assert_numbers(result["perplexity"], expected)
    assert result["token_count"] == ["3", "1"]

    model = save_export(contract, spec, task="classification", classes=tuple("ABCDEFG"))
    expected = [["ABCDEFG"[index] for index in model(ids).argmax(1)] for ids in sequences]
    assert list(map(json.loads, run_predict(data, model=spec)["prediction"])) == expected


def test_custom_task_chooses_its_columns(save_export, run_predict):
    outputs = save_export(IMAGE_CONTRACT, task="custom", custom_task=True)(IMAGES)
    assert_numbers(run_predict("x.npz", task="user.py:RawTask")["output_2"], outputs[:, 2])
    result = run_predict("x.npz", task="user.py:NormTask")
    assert_numbers(result["norm"], outputs.norm(dim=1))
    assert result["note"] == ["'=x"] * 4


def test_a_file_named_by_the_export_is_not_run(run_predict, export_path):
    Path("payload.py").write_text("open('executed', 'w').close()")
    metadata = {"contract": IMAGE_CONTRACT.model_dump_json(), "builtin_model": "payload.py:build"}
    save_file({"weight": torch.ones(1)}, export_path, metadata)
    with pytest.raises(FedwardenError, match="--model"):
        run_predict("x.npz")
    assert not Path("executed").exists()
    with pytest.raises(FedwardenError, match="does not fit the model"):
        run_predict("x.npz", model="mlp")
    export_path.write_text("a,b\n1,2\n")
    with pytest.raises(FedwardenError, match="not a safetensors file"):
        run_predict("x.npz")


def test_from_init_to_predictions(run_predict, export_path):
    rows = [f"{index * 7 % 11},{index % 2},{('no', 'yes')[index % 3 == 0]}" for index in range(30)]
    Path("table.csv").write_text("\n".join(["age,fever,rash", *rows]))
    init("mlp", "table.csv", label=["fever,rash"], root=Path("table"))
    export(export_path, root=Path("table"))
    assert read_metadata(export_path)["builtin_model"] == "mlp"
    assert list(run_predict("table.csv"))[-2:] == ["balanced_score_fever", "balanced_score_rash"]


def test_language_model_from_tokens_alone(run_predict, export_path):
    np.savez("tokens.npz", x=np.arange(40).reshape(8, 5) % 7)
    assert describe("tokens.npz").dense_targets
    init("user.py:Bigram", "tokens.npz", root=Path("tokens"))
    export(export_path, root=Path("tokens"))
    assert "builtin_model" not in read_metadata(export_path)
    assert run_predict("tokens.npz", model="user.py:Bigram")["token_count"] == ["4"] * 8
