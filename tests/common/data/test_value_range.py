import json
import struct
from functools import cache

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageOps
from typer import Typer
from typer.testing import CliRunner

from fedwarden_common.data.contract import DataContract, decode_contract
from fedwarden_common.data.loading import describe, has_test_split, load, to_tensors
from fedwarden_common.errors import FedwardenError
from fedwarden_server.cli.init import init
from fedwarden_server.storage.directory import RunDirectory

ENCODINGS = {
    "8-bit": ("png", lambda x: (x * 255).round().astype("u1")),
    "12-bit": ("png", lambda x: (x * 4095).round().astype("u2")),
    "16-bit": ("png", lambda x: (x * 65535).round().astype("u2")),
    "12-bit-rgb": ("png", lambda x: np.dstack([x * 4095] * 3).round().astype("u2")),
    "16-bit-tiff": ("tif", lambda x: (x * 65535).round().astype(">u2")),
    "signed": ("tif", lambda x: (x * 3000 - 1000).round().astype("i2")),
    "float": ("tif", lambda x: x.astype("f4")),
    "float-rgb": ("tif", lambda x: np.dstack([x] * 3).astype("f8")),
}
INDICATORS = np.random.default_rng(0).integers(2, size=(20, 10))
TOKENS = np.random.default_rng(0).integers(256, size=(20, 10))
LABELS = np.arange(20) % 2


@cache
def load_digits():
    return to_tensors(load("mnist-sample", DataContract(), "test"), 8)[0][:, 0].numpy()


def write_images(directory, encoding, images=None):
    suffix, encode = ENCODINGS[encoding]
    (directory / encoding / "a").mkdir(parents=True)
    for index, image in enumerate(load_digits() if images is None else images):
        path, values = directory / encoding / "a" / f"{index}.{suffix}", encode(image)
        if suffix == "png":
            path.write_bytes(imagecodecs.png_encode(values))
        else:
            photometric = "rgb" if values.ndim == 3 else "minisblack"
            tifffile.imwrite(path, values, photometric=photometric, compression="lzw")
    return str(directory / encoding)


def write_arrays(path, x, source="npz"):
    path.mkdir()
    np.savez(path / "data.npz", x=x, y=LABELS)
    if source == "npz":
        return str(path / "data.npz")
    if source == "idx":
        for name, array in (("images-idx2", x), ("labels-idx1", LABELS.astype("u1"))):
            code = {"u1": 8, "i4": 12, "f4": 13}[array.dtype.str[1:]]
            header = struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape)
            content = array.astype(array.dtype.newbyteorder(">")).tobytes()
            (path / f"{name}-ubyte").write_bytes(header + content)
        return str(path)
    (path / f"{path.name}.py").write_text(
        f"import numpy\ndef build():\n    data = numpy.load({str(path / 'data.npz')!r})\n"
        "    return list(zip(data['x'], data['y']))\n"
    )
    return f"{path / path.name}.py:build"


def read_inputs(spec, contract):
    return to_tensors(load(spec, decode_contract(contract.model_dump_json())))[0]


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 17, 20)])
@pytest.mark.parametrize("encoding", list(ENCODINGS)[1:])
def test_digits_load_identically_at_every_depth(tmp_path, encoding, shape):
    specs = [write_images(tmp_path, name) for name in ("8-bit", encoding)]
    expected, actual = (read_inputs(spec, describe(spec, input_shape=shape)) for spec in specs)
    torch.testing.assert_close(actual, expected, atol=1.5 / 255, rtol=0)


@pytest.mark.parametrize("encoding", ["16-bit", "12-bit-rgb", "signed", "float-rgb"])
def test_resizing_keeps_more_than_256_levels(tmp_path, encoding):
    spec = write_images(tmp_path, encoding, [np.linspace(0, 1, 4096).reshape(64, 64)])
    assert len(read_inputs(spec, describe(spec, input_shape=(32, 32))).unique()) == 1024


@pytest.mark.parametrize(
    ("validation", "client", "message"),
    [
        ("12-bit", "8-bit", None),
        ("12-bit", "float", None),
        ("8-bit", "16-bit", None),
        ("float", "8-bit", None),
        ("8-bit", "12-bit", "saturated"),
        ("12-bit", "16-bit", "saturated"),
        ("16-bit", "12-bit-rgb", "almost black"),
        ("float", "signed", "saturated"),
        ("signed", "8-bit", "unknown scale"),
        ("signed", "float", "almost constant"),
    ],
)
def test_another_depth_is_converted_or_rejected(tmp_path, validation, client, message):
    contract, spec = describe(write_images(tmp_path, validation)), write_images(tmp_path, client)
    if message:
        with pytest.raises(FedwardenError, match=message):
            load(spec, contract)
    else:
        np.testing.assert_allclose(read_inputs(spec, contract)[:, 0], load_digits(), atol=1e-4)


def test_stated_range_is_a_window(tmp_path):
    ramp = np.linspace(0, 1, 3001).reshape(1, -1)
    spec = write_images(tmp_path, "signed", [ramp])
    contract = describe(spec, value_range=(-200, 800), input_shape=ramp.shape)
    expected = (np.arange(-1000, 2001) + 200).clip(0, 1000) / 1000
    np.testing.assert_allclose(read_inputs(spec, contract).flatten(), expected, atol=1e-6)
    with pytest.raises(FedwardenError, match="almost black"):
        describe(write_images(tmp_path, "12-bit"), value_range=(0, 65535))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_high_depth_images_follow_their_orientation_tag(tmp_path, orientation):
    (tmp_path / "a").mkdir()
    exif = Image.Exif()
    exif[0x0112] = orientation
    values = np.arange(12, dtype="u2").reshape(3, 4) * 300
    Image.fromarray(values).save(tmp_path / "a" / "1.png", exif=exif)
    with Image.open(tmp_path / "a" / "1.png") as image:
        expected = np.asarray(ImageOps.exif_transpose(image)) / 4095
    actual = read_inputs(str(tmp_path), describe(str(tmp_path)))[0, 0]
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_pillow_images_from_a_dataset_keep_their_depth(tmp_path):
    directory = write_images(tmp_path, "12-bit")
    (tmp_path / "images.py").write_text(
        "from pathlib import Path\nfrom PIL import Image\ndef build():\n"
        f"    return [(Image.open(p), 0) for p in sorted(Path({directory!r}).glob('*/*'))]\n"
    )
    spec = f"{tmp_path / 'images.py'}:build"
    np.testing.assert_allclose(read_inputs(spec, describe(spec))[:, 0], load_digits(), atol=2e-4)


@pytest.mark.parametrize("source", ["npz", "idx", "dataset"])
@pytest.mark.parametrize(
    ("values", "validation_dtype", "client_dtype", "expected_dtype"),
    [
        (INDICATORS, "f4", "u1", torch.float32),
        (INDICATORS.reshape(20, 1, 5, 2), "f4", "u1", torch.float32),
        (INDICATORS, "u1", "f4", torch.int64),
        (TOKENS, "i4", "u1", torch.int64),
        (TOKENS, "u1", "i4", torch.int64),
    ],
)
def test_features_and_tokens_stay_unscaled(
    tmp_path, source, values, validation_dtype, client_dtype, expected_dtype
):
    validation = write_arrays(tmp_path / "validation", values.astype(validation_dtype), source)
    client = write_arrays(tmp_path / "client", values.astype(client_dtype), source)
    for spec in (validation, client):
        inputs = read_inputs(spec, describe(validation))
        assert (inputs.dtype, inputs.tolist()) == (expected_dtype, values.tolist())


@pytest.mark.parametrize("source", ["npz", "dataset"])
@pytest.mark.parametrize("shape", [(1, 16, 16), (256,), (4, 2, 4, 8)])
def test_pixels_are_scaled_whatever_their_dtype(tmp_path, source, shape):
    pixels = np.tile(np.arange(256), 20).reshape(20, *shape)
    arrays = {"u1": pixels.astype("u1"), "i4": pixels.astype("i4"), "f4": pixels / 255}
    specs = {name: write_arrays(tmp_path / name, x, source) for name, x in arrays.items()}
    for validation, client in [("u1", "u1"), ("u1", "i4"), ("u1", "f4"), ("f4", "u1")]:
        inputs = read_inputs(specs[client], describe(specs[validation]))
        np.testing.assert_allclose(inputs, pixels / 255, atol=1e-6)


@pytest.mark.parametrize("source", ["npz", "dataset"])
def test_small_measurements_are_not_dark_images(tmp_path, source):
    values = TOKENS.reshape(20, 1, 5, 2) / 10_000
    spec = write_arrays(tmp_path / "data", values, source)
    np.testing.assert_array_equal(read_inputs(spec, describe(spec)), values.astype("f4"))


def test_fractions_are_not_truncated_to_integers(tmp_path):
    contract = describe(write_arrays(tmp_path / "validation", TOKENS))
    with pytest.raises(FedwardenError, match="fractions"):
        load(write_arrays(tmp_path / "client", TOKENS / 2), contract)


def test_format_1_contract_keeps_its_tensors(tmp_path):
    images = decode_contract('{"classes": ["a"], "input_shape": [1, 28, 28], "images": true}')
    expected = (ENCODINGS["12-bit"][1](load_digits()) >> 8).astype("f4") / 255
    actual = read_inputs(write_images(tmp_path, "12-bit"), images)[:, 0]
    np.testing.assert_array_equal(actual, expected)
    arrays = decode_contract('{"classes": ["0", "1"], "input_shape": [10], "images": false}')
    actual = read_inputs(write_arrays(tmp_path / "bytes", TOKENS.astype("u1")), arrays)
    np.testing.assert_array_equal(actual, TOKENS.astype("f4") / 255)


def test_a_contract_requires_value_range_only_where_a_format_1_reader_would_misread(tmp_path):
    assert describe(write_images(tmp_path, "8-bit")).requires == ()
    for spec in (
        write_images(tmp_path, "12-bit"),
        write_arrays(tmp_path / "u", TOKENS.astype("u1")),
    ):
        assert describe(spec).requires == ("value_range",)
    with pytest.raises(FedwardenError, match="needs 'audio'"):
        decode_contract(json.dumps({"requires": ["audio"]}))


def test_medmnist_key_names_are_recognized(tmp_path):
    arrays = {}
    for split, count in (("train", 6), ("val", 2), ("test", 4)):
        arrays[f"{split}_images"] = np.full((count, 28, 28, 3), 51, "u1")
        arrays[f"{split}_labels"] = LABELS[:count, None].astype("u1")
    spec = str(tmp_path / "pathmnist.npz")
    np.savez(spec, **arrays)
    contract = describe(spec)
    assert has_test_split(spec)
    assert [len(load(spec, contract, split)) for split in ("train", "test")] == [6, 4]
    torch.testing.assert_close(read_inputs(spec, contract), torch.full((6, 3, 28, 28), 0.2))


@pytest.mark.parametrize(
    ("options", "expected"),
    [([], "unscaled int64 values"), (["--value-range", "0:250"], "values 0 to 250 scaled")],
)
def test_init_records_the_scaling(tmp_path, options, expected):
    spec = write_arrays(tmp_path / "data", TOKENS.astype("u1"))
    app = Typer()
    app.command()(init)
    arguments = ["--model", "mlp", "--validation", spec, "--detector", "none", *options]
    result = CliRunner().invoke(app, [*arguments, "-d", str(tmp_path / "run")])
    assert expected in result.output, result.exception
    inputs = read_inputs(spec, RunDirectory(tmp_path / "run").manifest.contract)
    np.testing.assert_allclose(inputs, (TOKENS / 250).clip(0, 1) if options else TOKENS, atol=1e-6)
