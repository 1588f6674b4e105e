"""Built-in datasets, selected by name."""

import os
import sys
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
from filelock import FileLock

from fedwarden_common.data.arrays import ArraySource
from fedwarden_common.data.contract import Split
from fedwarden_common.data.idx import open_idx
from fedwarden_common.errors import ConfigurationError, DataError

_TORCHVISION_CLASSES = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "cifar10": "CIFAR10"}
NAMES = ("mnist-sample", *_TORCHVISION_CLASSES)


def get_cache_directory() -> Path:
    """Returns the directory for downloads: `$FEDWARDEN_CACHE`, or else the user's cache."""
    if configured_path := os.environ.get("FEDWARDEN_CACHE"):
        return Path(configured_path)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fedwarden"


def open_builtin(name: str, split: Split) -> ArraySource:
    """Opens the `split` of the dataset `name`. Raises `DataError` if it cannot be downloaded."""
    if name == "mnist-sample":
        source = open_idx(Path(__file__).with_name("mnist_sample"), split)
        return ArraySource(name, source.x, source.y)
    try:
        from torchvision import datasets
    except ImportError as error:
        raise ConfigurationError(
            f"Fetching {name} needs torchvision: pip install 'fedwarden[lab]'. "
            "Or use mnist-sample, which is included."
        ) from error
    directory = get_cache_directory()
    directory.mkdir(parents=True, exist_ok=True)
    try:
        # Clients on one machine share the cache, and stdout is reserved for --json.
        with FileLock(directory / f"{name}.lock"), redirect_stdout(sys.stderr):
            dataset = getattr(datasets, _TORCHVISION_CLASSES[name])(
                directory, split == "train", download=True
            )
    except (OSError, RuntimeError) as error:
        raise DataError(
            f"Cannot download {name} into {directory}: {' '.join(str(error).split()):.200}. "
            "Copy that directory from a machine with network access, or pass the data's path."
        ) from error
    class_names = None if name == "mnist" else dataset.classes
    return ArraySource(name, np.asarray(dataset.data), np.asarray(dataset.targets), class_names)
