"""Prints the tables under "Speed" in docs/models-and-data.md. Not a test."""

import gzip
import struct
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

from fedwarden_common.data.builtin import open_builtin
from fedwarden_common.data.contract import DataContract
from fedwarden_common.data.loading import describe, load, to_tensors
from fedwarden_common.evaluation import predict
from fedwarden_common.models.catalogue import BUILTIN_MODELS, build_model
from fedwarden_common.settings import TrainingSettings
from fedwarden_common.training import build_optimizer, train


def measure_cpu_time(function, *arguments):
    start = time.process_time()
    result = function(*arguments)
    return time.process_time() - start, result


def write_sources(directory, scale):
    digits = open_builtin("mnist-sample", "train")
    x, y = np.tile(digits.x[:10_000], (6 * scale, 1, 1)), np.tile(digits.y[:10_000], 6 * scale)
    np.savez(directory / "digits.npz", x=x, y=y)
    yield "npz, 28x28", directory / "digits.npz"
    for name, array in (("images-idx3", x), ("labels-idx1", y)):
        header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        (directory / f"{name}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes(), 1))
    yield "IDX, gzipped", directory
    rows = np.random.default_rng(0).normal(size=(50_000, 19))
    body = "".join(",".join(f"{value:.4f}" for value in row) + ",a\n" for row in rows)
    (directory / "table.csv").write_text(",".join("abcdefghijklmnopqrst") + "\n" + body * scale)
    yield "CSV, 20 columns", directory / "table.csv"
    for index in range(2000 * scale):
        (parent := directory / "photos" / str(y[index])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(x[index]).save(parent / f"{index}.jpg")
    yield "JPEG files, 28x28", directory / "photos"


def measure_model(name, count):
    model, settings, cpu = (
        build_model(name, DataContract()),
        TrainingSettings(),
        torch.device("cpu"),
    )
    x = torch.rand(count, *BUILTIN_MODELS[name].default_shape)
    dataset, optimizer = (
        TensorDataset(x, torch.arange(count) % 10),
        build_optimizer(model, settings),
    )

    def train_baseline():
        for inputs, targets in DataLoader(dataset, settings.batch_size, shuffle=True):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()

    variants = [
        lambda: train(model, dataset, settings, seed=0, device=cpu),
        train_baseline,
        lambda: predict(model, x, cpu),
        torch.no_grad()(lambda: [model(batch) for batch in x.split(256)]),
    ]
    return [
        f"{count / min(measure_cpu_time(variant)[0] for _ in range(2)):,.0f}"
        for variant in variants
    ]


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(
        "| Source | Examples | `describe`, s | `load`, s | Then examples/s |\n" + "| --- " * 5 + "|"
    )
    for scale in (1, 10):
        with tempfile.TemporaryDirectory() as directory:
            for name, path in write_sources(Path(directory), scale):
                describe_seconds, contract = measure_cpu_time(describe, str(path))
                load_seconds, dataset = measure_cpu_time(load, str(path), contract)
                read_seconds, (x, _) = measure_cpu_time(
                    to_tensors, dataset, 20_000 if not dataset.is_lazy else 2000
                )
                print(
                    f"| {name} | {len(dataset):,} | {describe_seconds:.2f} | {load_seconds:.2f} "
                    f"| {len(x) / read_seconds:,.0f} |"
                )
    print(
        "\n| Images/s | `train` | Plain PyTorch | `predict` | Plain PyTorch |\n"
        + "| --- " * 5
        + "|"
    )
    for name, count in [
        ("small-cnn", 8192),
        ("median-cnn", 512),
        ("aadd-cnn", 256),
        ("resnet18", 128),
    ]:
        print(f"| `{name}` | {' | '.join(measure_model(name, count))} |")
