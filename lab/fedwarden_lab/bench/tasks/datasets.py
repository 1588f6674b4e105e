"""Writes the suite's data files, from public data sets that installed packages hold."""

import warnings
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.datasets import load_digits

from fedwarden_common.data.contract import Split
from fedwarden_common.data.idx import find_image_files, open_idx
from fedwarden_common.errors import DataError
from fedwarden_lab.data.examples import create_rng
from fedwarden_lab.extras import require_package

SYNTHETIC_CLASS_COUNT = 1000
SYNTHETIC_FEATURE_COUNT = 32
_FOOTWEAR_AND_BAG_CLASSES = (5, 7, 8, 9)
_FOREGROUND_THRESHOLD = 0.15


@dataclass(frozen=True)
class DataDirectories:
    """The R library that holds kernlab, mlbench and AER, and the IDX directory of Fashion-MNIST."""

    r_library: Path
    fashion_mnist: Path


def _read_r_table(directories: DataDirectories, package: str, name: str) -> Any:
    """Return the complete rows of table `name` of the R `package`, with ordinals as integers."""
    path = directories.r_library / package / "data" / f"{name}.rda"
    if not path.is_file():
        raise DataError(
            f"There is no file {path}. Install the Debian package r-cran-{package.lower()}, or "
            f"pass the R library that holds {package} as --r-library."
        )
    require_package("rdata", "lab")
    import rdata

    with warnings.catch_warnings(action="ignore"):  # these files declare no text encoding
        table = rdata.read_rda(path)[name].dropna()
    for column in table.select_dtypes("category"):
        if table[column].cat.ordered:
            table[column] = table[column].cat.codes
    return table


def _write_table(path: Path, table: Any, targets: Any) -> None:
    table.assign(target=targets).to_csv(path, index=False)


def _write_arrays(path: Path, train: tuple[Any, Any], test: tuple[Any, Any]) -> None:
    with path.open("wb") as file:
        np.savez(file, x_train=train[0], y_train=train[1], x_test=test[0], y_test=test[1])


def write_income(path: Path, directories: DataDirectories) -> None:
    """Write to `path` whether a household earns $40,000 or more, with its 13 survey answers."""
    table = _read_r_table(directories, "kernlab", "income")
    _write_table(path, table, (table.pop("INCOME") >= 6).astype(int))


def write_insurance(path: Path, directories: DataDirectories) -> None:
    """Write to `path` whether a customer holds a caravan policy (6% do), with 85 attributes."""
    table = _read_r_table(directories, "kernlab", "ticdata")
    _write_table(path, table, (table.pop("CARAVAN") == "insurance").astype(int))


def write_customer_types(path: Path, directories: DataDirectories) -> None:
    """Write to `path` each customer's main type, of ten, with 41 demographic attributes."""
    table = _read_r_table(directories, "kernlab", "ticdata").iloc[:, 1:43]  # without the subtype
    _write_table(path, table, table.pop("MOSHOOFD"))


def write_shuttle(path: Path, directories: DataDirectories) -> None:
    """Write to `path` the first attribute of 8,000 Shuttle rows, with five of the others."""
    table = _read_r_table(directories, "mlbench", "Shuttle")
    table = table.iloc[create_rng("shuttle").permutation(len(table))[:8000]]
    # V2, V4 and V6 have outliers at over 50 standard deviations, which would dominate R squared.
    _write_table(path, table[["V3", "V5", "V7", "V8", "V9"]], table["V1"])


def write_health_insurance(path: Path, directories: DataDirectories) -> None:
    """Write to `path` whether a person has health insurance, with 10 attributes."""
    table = _read_r_table(directories, "AER", "HealthInsurance")
    _write_table(path, table, (table.pop("insurance") == "no").astype(int))


def write_wages(path: Path, directories: DataDirectories) -> None:
    """Write to `path` the log of the weekly wage of 8,000 workers, with 6 attributes."""
    table = _read_r_table(directories, "AER", "CPS1988")
    table = table.iloc[create_rng("wages").permutation(len(table))[:8000]]
    _write_table(path, table, np.log(table.pop("wage")))


def write_health_status(path: Path, directories: DataDirectories) -> None:
    """Write to `path` each patient's self-rated health, of three levels, with 18 attributes."""
    table = _read_r_table(directories, "AER", "NMES1988")
    _write_table(path, table, table.pop("health"))


def _read_statsmodels_table(name: str) -> Any:
    require_package("statsmodels", "lab")
    return import_module(f"statsmodels.datasets.{name}").load_pandas().data


def write_affairs(path: Path, _directories: DataDirectories) -> None:
    """Write to `path` whether each respondent of Fair's survey had an affair, with 8 answers."""
    table = _read_statsmodels_table("fair")
    _write_table(path, table, (table.pop("affairs") > 0).astype(int))


def write_doctor_visits(path: Path, _directories: DataDirectories) -> None:
    """Write to `path` the log of one plus a person's yearly doctor visits, with 9 attributes."""
    table = _read_statsmodels_table("randhie")
    _write_table(path, table, np.log1p(table.pop("mdvis")))


def write_digits(path: Path, _directories: DataDirectories) -> None:
    """Write to `path` the 8x8 images of scikit-learn's digits, as rows of 64 numbers."""
    pixels, labels = load_digits(return_X_y=True)
    train, test = np.split(create_rng("digits").permutation(len(labels)), [700])
    pixels = (pixels / 16).astype(np.float32)
    _write_arrays(path, (pixels[train], labels[train]), (pixels[test], labels[test]))


def _read_fashion(directories: DataDirectories, split: Split, count: int) -> tuple[Any, Any]:
    """Return the first `count` images of `split`, downsized to 14x14, and their classes."""
    if len(find_image_files(directories.fashion_mnist)) < 2:
        raise DataError(
            f"{directories.fashion_mnist} lacks the IDX files of Fashion-MNIST. Install the Debian "
            "package dataset-fashion-mnist, or pass their directory as --fashion-mnist."
        )
    source = open_idx(directories.fashion_mnist, split)
    blocks = np.asarray(source.x[:count]).reshape(-1, 1, 14, 2, 14, 2)
    return blocks.mean((3, 5), np.float32) / 255, np.asarray(source.y[:count], np.int64)


def write_fashion(path: Path, directories: DataDirectories) -> None:
    """Write to `path` downsized Fashion-MNIST images with their classes."""
    train, test = (
        _read_fashion(directories, "train", 4000),
        _read_fashion(directories, "test", 2500),
    )
    _write_arrays(path, train, test)


def write_fashion_masks(path: Path, directories: DataDirectories) -> None:
    """Write to `path` downsized images with masks: background, clothing, or footwear and bags."""

    def read_masks(split: Split, count: int) -> tuple[Any, Any]:
        images, labels = _read_fashion(directories, split, count)
        classes = 1 + np.isin(labels, _FOOTWEAR_AND_BAG_CLASSES)
        return images, (images[:, 0] > _FOREGROUND_THRESHOLD) * classes[:, None, None]

    _write_arrays(path, read_masks("train", 2000), read_masks("test", 1000))


def write_clusters(path: Path, _directories: DataDirectories) -> None:
    """Write to `path` a seeded mixture of SYNTHETIC_CLASS_COUNT Gaussians, one for each class."""
    rng = create_rng("clusters")
    centres = rng.normal(size=(SYNTHETIC_CLASS_COUNT, SYNTHETIC_FEATURE_COUNT))

    def sample_examples(count: int) -> tuple[Any, Any]:
        labels = np.arange(count) % SYNTHETIC_CLASS_COUNT
        return rng.normal(centres[labels], 0.5).astype(np.float32), labels

    _write_arrays(path, sample_examples(6000), sample_examples(2500))
