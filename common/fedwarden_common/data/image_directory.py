"""A directory with one subdirectory of images per class. Only the paths are kept in memory."""

import logging
import os
import struct
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fedwarden_common.data import high_depth, image_transforms, labels
from fedwarden_common.data.contract import DataContract, Split, format_names
from fedwarden_common.data.dataset import Array, BatchDataset, to_inputs
from fedwarden_common.data.image_scaling import ImageScaler, describe_images
from fedwarden_common.data.scaling import select_indices
from fedwarden_common.errors import DataError

log = logging.getLogger(__name__)

MAX_DEFAULT_SIDE = 224
_SAMPLE_COUNT = 64
_RANGE_SAMPLE_COUNT = 256
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff"),
    *(".webp", ".avif", ".ppm", ".pgm", ".pbm"),
)
# Pillow detects the format from content, and would pass PostScript under any name to Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_DECODING_ERRORS = (
    *(OSError, ValueError, SyntaxError, RuntimeError, struct.error),
    Image.DecompressionBombError,
)
_IGNORED_NAMES = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found"}
_SPLIT_NAMES: dict[Split, tuple[str, ...]] = {
    "train": ("train", "training"),
    "test": ("test", "testing", "val", "valid", "validation"),
}


def find_split_directories(directory: Path) -> dict[Split, Path]:
    """Returns the train/ and test/ children of `directory`, unless they are classes themselves."""
    children = {child.name.lower(): child for child in _list_subdirectories(directory)}
    if not children.keys() <= {name for names in _SPLIT_NAMES.values() for name in names} and not (
        "train" in children and children.keys() & set(_SPLIT_NAMES["test"])
    ):
        return {}
    return {
        split: children[name]
        for split, names in _SPLIT_NAMES.items()
        for name in reversed(names)
        if name in children and _list_subdirectories(children[name])
    }


class ImageFiles:
    """The image files at `paths`, which error messages call `source_name`."""

    def __init__(self, paths: Iterable[str], source_name: str) -> None:
        self.source_name = source_name
        # One bytes array: forked workers would copy a list of strings page by page.
        self.paths = np.array([os.fsencode(path) for path in paths])

    def create_fetch(self, contract: DataContract) -> Callable[[Array], Tensor]:
        """Returns the function that decodes the images at given indices under `contract`.

        Raises `DataError` if a sample violates it.
        """
        shape = contract.input_shape or self._infer_shape()
        image_transforms.check_image_shape(shape, self.source_name)
        if contract.images is False or (contract.outputs and not contract.inputs_only):
            raise DataError(
                f"{self.source_name} holds images{'' if contract.inputs_only else ' by class'}, "
                f"but the run expects other data: {contract.format_summary()}."
            )
        if contract.format == 1:
            return partial(_fetch_format_1, self.paths, shape)
        indices = select_indices(len(self.paths), _SAMPLE_COUNT).tolist()
        scaler = ImageScaler(self._decode_image, indices, contract, self.source_name)
        fetch = partial(_fetch_scaled, self.paths, shape, scaler)
        fetch(np.array(indices[:1]))  # 8-bit images that do not suit the range fail here
        return fetch

    def _decode_image(self, index: int) -> high_depth.HighDepthImage | None:
        return _decode_high_depth(self.paths[index])

    def _infer_shape(self) -> tuple[int, int, int]:
        """Returns the modal size, capped at `MAX_DEFAULT_SIDE`, and the largest channel count."""
        shapes = []
        for path in self.paths[:: max(1, len(self.paths) // _SAMPLE_COUNT)]:
            if decoded := _decode_high_depth(path):
                shapes.append(decoded.values.shape)
                continue
            with _open_image(path) as image:
                shapes.append(image_transforms.get_image_shape(image))
        height, width = Counter(shape[1:] for shape in shapes).most_common(1)[0][0]
        if max(height, width) > MAX_DEFAULT_SIDE:
            height = width = MAX_DEFAULT_SIDE
        return max(shape[0] for shape in shapes), height, width


class ImageDirectorySource(ImageFiles):
    """The images in the `split` of `directory`. Raises `DataError` if it has none."""

    def __init__(self, directory: Path, split: Split) -> None:
        splits = find_split_directories(directory)
        self.other_splits = [path for name, path in splits.items() if name != split]
        if splits:
            directory = splits.get(split) or next(iter(splits.values()))
        files_by_class = {
            child.name: list(iter_image_files(child))
            for child in _list_subdirectories(directory.absolute())
        }
        self.empty_classes = [name for name, files in files_by_class.items() if not files]
        self.files = {name: files for name, files in files_by_class.items() if files}
        if not self.files:
            raise DataError(
                f"{directory} holds neither IDX files nor images by class. Use one subdirectory "
                f"per class, as in {directory / 'cat' / '1.jpg'}, or pass a data file."
            )
        super().__init__(chain.from_iterable(self.files.values()), str(directory))

    def describe(self, given: DataContract) -> DataContract:
        """Returns the contract inferred from the images and the operator's options in `given`."""
        if self.empty_classes and not given.classes:
            log.warning(
                "%s: no images in %s, so no such class",
                self.source_name,
                format_names(self.empty_classes),
            )
        # A rare class may have no image in the smaller split.
        others = (
            child for directory in self.other_splits for child in _list_subdirectories(directory)
        )
        names = [child.name for child in others if any(iter_image_files(child))]
        classes = labels.sort_classes([*self.files, *names])
        shape = given.input_shape
        if shape is None or len(shape) == 2:  # height and width leave the channels to the data
            shape = self._infer_shape()
        indices = select_indices(len(self.paths), _RANGE_SAMPLE_COUNT).tolist()
        fields = describe_images(self._decode_image, indices, given, self.source_name)
        return DataContract(
            classes=classes, class_origin="data", input_shape=shape, images=True, **fields
        )

    def load(self, contract: DataContract) -> BatchDataset:
        """Returns the dataset under `contract`. Raises `DataError` if a sample violates it."""
        fetch = self.create_fetch(contract)
        class_indices = labels.get_class_indices(list(self.files), contract, self.source_name)
        counts = [len(files) for files in self.files.values()]
        targets = torch.from_numpy(np.repeat(np.array(class_indices, np.int64), counts))
        return BatchDataset(fetch, targets, is_lazy=True)


def _list_subdirectories(directory: Path) -> list[Path]:
    with os.scandir(directory) as entries:
        return sorted(Path(entry) for entry in entries if _is_visible(entry) and entry.is_dir())


def _is_visible(entry: os.DirEntry[str]) -> bool:
    return not entry.name.startswith(".") and entry.name not in _IGNORED_NAMES


def iter_image_files(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[str]:
    """Yields the path of each image at any depth below `directory`, sorted by name."""
    if (real_path := directory.resolve()) in ancestors:  # a symlink cycle
        return
    with os.scandir(directory) as scanner:
        entries = sorted(filter(_is_visible, scanner), key=lambda entry: entry.name)
    for entry in entries:
        if entry.is_dir():
            yield from iter_image_files(Path(entry), (*ancestors, real_path))
        elif entry.name.lower().endswith(IMAGE_SUFFIXES) and entry.is_file():
            yield entry.path
        elif entry.name.lower().endswith((".heic", ".heif")):
            raise DataError(f"{entry.path} is a HEIC photo. Convert these to JPEG.")


@contextmanager
def _open_image(path: bytes) -> Iterator[Image.Image]:
    with _translate_errors(path), Image.open(path, formats=_FORMATS) as image:
        yield image


@contextmanager
def _translate_errors(path: bytes) -> Iterator[None]:
    try:
        yield
    except _DECODING_ERRORS as error:
        raise DataError(
            f"{os.fsdecode(path)} cannot be read as an image: {error}. Replace or remove it."
        ) from error


def _decode_high_depth(path: bytes) -> high_depth.HighDepthImage | None:
    with _translate_errors(path):
        decoded = high_depth.decode_file(Path(os.fsdecode(path)))
    if decoded or not path.lower().endswith((b".pgm", b".ppm")):
        return decoded
    with _open_image(path) as image:
        return high_depth.convert_pillow_image(image)


def _fetch_scaled(
    paths: Array, shape: tuple[int, ...], scaler: ImageScaler, indices: Array
) -> Tensor:
    batch = np.empty((len(indices), *shape), np.float32)
    for row, path in enumerate(paths[indices]):
        name = os.fsdecode(path)
        if decoded := _decode_high_depth(path):
            batch[row] = scaler.convert_high_depth(decoded, shape, name)
            continue
        with _open_image(path) as image:
            batch[row] = scaler.convert_bytes(image_transforms.convert_to_uint8(image, shape), name)
    return torch.from_numpy(batch)


def _fetch_format_1(paths: Array, shape: tuple[int, ...], indices: Array) -> Tensor:
    batch = np.empty((len(indices), *shape), np.uint8)
    for row, path in enumerate(paths[indices]):
        with _open_image(path) as image:
            batch[row] = image_transforms.convert_to_uint8(image, shape)
    return to_inputs(batch)
