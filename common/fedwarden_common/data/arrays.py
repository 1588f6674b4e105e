"""A source whose examples are one array: IDX files, .npz archives and the built-in datasets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from torch import Tensor

from fedwarden_common.data import image_transforms, labels, scaling
from fedwarden_common.data.array_buffer import iter_slices
from fedwarden_common.data.contract import DataContract, ValueRange, format_shape
from fedwarden_common.data.dataset import Array, BatchDataset, take_inputs
from fedwarden_common.errors import DataError

_CHANNEL_COUNTS = (1, 3, 4)
_SAMPLED_EXAMPLE_COUNT = 1024


@dataclass
class ArraySource:
    """Inputs `x` and targets `y`. `class_names[i]`, if given, names the label i.

    Raises `DataError`, naming `source_name`, unless `x` is numeric and as long as `y`.
    """

    source_name: str
    x: Array
    y: Array
    class_names: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.x.dtype.kind not in "biuf":
            raise DataError(f"The inputs in {self.source_name} are {self.x.dtype}, not numbers.")
        if not (self.x.ndim and self.y.ndim and self.x.size and len(self.x) == len(self.y)):
            raise DataError(
                f"{self.source_name} has inputs of shape {self.x.shape} and targets of shape "
                f"{self.y.shape}. It needs at least one example, and one target for each."
            )
        if self.x.ndim == 1:
            self.x = self.x[:, None]

    def describe(self, given: DataContract) -> DataContract:
        """Returns the contract inferred from the arrays and the operator's options in `given`."""
        if given.task == "causal-lm" or not self.y.size:  # byte tokens may resemble pixels
            given = given.model_copy(update={"images": False})
        view, white_level = self._get_image_view(given.input_shape), self._white_level
        image_range = None
        if view is not None and white_level is not None:
            image_range = (
                0.0,
                1.0 if self._sample.maximum == 1 and white_level == 255 else float(white_level),
            )
        fields = scaling.describe_scaling(self._sample, given, image_range)
        is_image = view is not None and "value_range" in fields
        if self.y.dtype.kind in "US" and not given.classes:
            labels.check_missing_labels(np.unique(self.y).astype(str).tolist(), self.source_name)
        shape = self.x.shape[1:]
        # Normalised images are still channels-first. A non-square matrix is a sequence.
        if view is not None and (is_image or len(shape) != 2 or shape[0] == shape[1] >= 16):
            shape = view.shape[1:]
        contract = labels.describe_targets(self.y, self.class_names, self.source_name, given.task)
        return contract.model_copy(update={"input_shape": shape, "images": is_image, **fields})

    def load(self, contract: DataContract) -> BatchDataset:
        """Returns the dataset under `contract`. Raises `DataError` if the arrays violate it."""
        targets = labels.to_targets(self.y, self.class_names, contract, self.source_name)
        shape, white_level = contract.input_shape, self._white_level
        view = self._get_image_view(shape)
        if contract.format == 1:
            self._check_format_1(contract, is_image_shaped=view is not None)
        is_image = contract.images
        if is_image is None:
            is_image = bool(contract.value_range or (white_level and not contract.input_dtype))
        if view is not None and is_image:
            shape = shape or view.shape[1:]
            if view.shape[1:] != shape:
                image_transforms.check_image_shape(shape, self.source_name)
            if contract.format == 1 and white_level:
                value_range = (0.0, float(white_level))
            else:
                value_range = scaling.select_range(self._sample, contract)
            return BatchDataset(partial(_fetch_images, view, value_range, shape), targets)
        if view is not None and view.shape[1:] == shape:
            return self._create_dataset(view, targets, contract)
        if contract.columns or shape not in (None, self.x.shape[1:]):
            expected = "CSV files" if contract.columns else f"inputs of {format_shape(shape or ())}"
            raise DataError(
                f"The run expects {expected}, but {self.source_name} holds arrays of "
                f"{format_shape(self.x.shape[1:])}. Check that it is the right data."
            )
        return self._create_dataset(self.x, targets, contract)

    def _create_dataset(self, x: Array, targets: Tensor, contract: DataContract) -> BatchDataset:
        convert = scaling.create_converter(self._sample, contract)
        return BatchDataset(partial(take_inputs, x, convert=convert), targets)

    def _check_format_1(self, contract: DataContract, *, is_image_shaped: bool) -> None:
        """Raises `DataError` for images that a contract without a value range cannot scale."""
        if is_image_shaped and contract.images is False and self.x.dtype == np.uint8:
            raise DataError(
                f"{self.source_name} holds raw pixels, but the validation data is scaled "
                "differently. Preprocess both the same way."
            )
        if is_image_shaped and contract.images and self._white_level is None:
            raise DataError(
                f"The run expects pixels from 0 to 1 or 0 to 255, but those in {self.source_name} "
                f"run from {self._range[0]:g} to {self._range[1]:g}. Save them unnormalised."
            )

    @cached_property
    def _sample(self) -> scaling.ValueSample:
        indices = scaling.select_indices(len(self.x), _SAMPLED_EXAMPLE_COUNT)
        sample = scaling.ValueSample((self.x[index] for index in indices), self.source_name)
        sample.minimum, sample.maximum = self._range
        return sample

    def _get_image_view(self, expected_shape: tuple[int, ...] | None) -> Array | None:
        """Returns an NCHW view of `x`, or None if its shape is not that of images."""
        x, shape = self.x, self.x.shape[1:]
        if (
            len(shape) == 1
            and expected_shape
            and expected_shape[:-2] == (1,)
            and math.prod(expected_shape) == shape[0]
        ):
            return x.reshape(-1, *expected_shape)
        if shape == expected_shape and len(shape) != 3:
            return None
        if len(shape) == 2:
            return x[:, None]
        if len(shape) != 3:
            return None
        if shape[0] in _CHANNEL_COUNTS and (
            shape == expected_shape or shape[2] not in _CHANNEL_COUNTS
        ):
            return x
        return x.transpose(0, 3, 1, 2) if shape[2] in _CHANNEL_COUNTS else None

    @cached_property
    def _range(self) -> tuple[float, float]:
        extrema = np.array([(part.min(), part.max()) for part in iter_slices(self.x)], np.float64)
        if not (np.abs(extrema) <= np.finfo(np.float32).max).all():
            raise DataError(
                f"Some inputs in {self.source_name} are NaN or infinite. Fill or remove them."
            )
        return float(extrema.min()), float(extrema.max())

    @cached_property
    def _white_level(self) -> float | None:
        """The value of a white pixel, or None if the values cannot be pixels."""
        if self.x.dtype == np.uint8:
            return 255
        low, high = self._range
        if low < 0 or high > 255:
            return None
        # Values that stay far below 255 are measurements of some other kind.
        return 1 if high <= 1 else 255 if high >= 128 else None


def _fetch_images(
    x: Array, value_range: ValueRange, shape: tuple[int, ...], indices: Array
) -> Tensor:
    return image_transforms.resize_batch(scaling.scale_values(x[indices], value_range), shape)
