"""The mapping from stored values to model inputs: inferred at `init`, checked at each client."""

import logging
import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedwarden_common.data.contract import DataContract, ValueRange, format_range
from fedwarden_common.data.dataset import Array, to_inputs
from fedwarden_common.errors import DataError

log = logging.getLogger(__name__)

type Converter = Callable[[Array], Tensor]

UNIT_RANGE = (0.0, 1.0)
BYTE_RANGE = (0.0, 255.0)
_DEPTH_RANGES = [(0.0, 2.0**bit_count - 1) for bit_count in (8, 10, 12, 14, 16)]
# 12-bit values reach 1/16 of a 16-bit range. Validation data reaches at least 1/4 of its own.
_MIN_PEAK = 1 / 8
_MIN_CONTRAST = 1 / 50
_OUTLIER_MARGIN = 1 / 4
_MAX_OUTLIER_FRACTION = 0.02
# A stated range may be a window, which clips on purpose, such as bone in a CT of soft tissue.
_MAX_SATURATED_FRACTION = 0.75
_VALUES_PER_EXAMPLE = 4096
# Fewer images to predict on may all be dark or flat by chance.
_MIN_CONTRAST_EXAMPLE_COUNT = 10


class ValueSample:
    """Statistics of a non-empty sequence of `examples`, in bounded memory for each.

    Raises `DataError`, naming `source_name`, if a value is not finite.
    """

    def __init__(self, examples: Iterable[Array], source_name: str) -> None:
        self.source_name = source_name
        minima, maxima, values = [], [], []
        for example in examples:
            self.dtype, self.shape = example.dtype, example.shape
            minima.append(float(example.min()))
            maxima.append(float(example.max()))
            # An odd stride avoids sampling one column of a power-of-two width.
            values.append(example.flat[:: example.size // _VALUES_PER_EXAMPLE | 1])
        if not np.isfinite([minima, maxima]).all():
            raise DataError(
                f"Some inputs in {source_name} are NaN or infinite. Fill or remove them."
            )
        self.minimum, self.maximum = min(minima), max(maxima)
        self.maxima = maxima
        self.values = np.concatenate(values)

    @property
    def median_maximum(self) -> float:
        """The median over examples of each one's largest value."""
        return float(np.median(self.maxima))

    def merge(self, other: ValueSample) -> None:
        """Adds the examples of `other`, which has the same dtype."""
        self.minimum = min(self.minimum, other.minimum)
        self.maximum = max(self.maximum, other.maximum)
        self.maxima += other.maxima
        self.values = np.concatenate([self.values, other.values])

    def resembles_byte_images(self) -> bool:
        """Whether these are 8-bit pixels in a layout such as a volume or a flattened square."""
        if self.dtype != np.uint8 or self.maximum < 128:
            return False
        if len(self.shape) > 1:
            return len(self.shape) > 2 or min(self.shape) >= 8
        size = math.prod(self.shape)
        is_square = any(math.isqrt(size // count) ** 2 * count == size for count in (1, 3))
        return is_square and size >= 14 * 14 and self.maximum == 255  # UTF-8 has no byte 255


def select_indices(length: int, count: int) -> Array:
    """Returns up to `count` evenly spaced indices below `length`."""
    return np.linspace(0, length - 1, min(count, length), dtype=np.int64)


def infer_range(sample: ValueSample) -> ValueRange:
    """Returns the range of the bit depth that `sample` fills, or else its observed range."""
    low, high = sample.minimum, sample.maximum
    if low >= -0.01 and 0.25 < high <= 1.01:  # resizing can overshoot
        return UNIT_RANGE
    if sample.dtype == np.uint8 or low == high == 0:
        return BYTE_RANGE
    if 0 <= low <= high / 2 and 64 <= high <= _DEPTH_RANGES[-1][1]:
        return next(depth for depth in _DEPTH_RANGES if high <= depth[1])
    return (low, high) if low < high else (min(low, 0), max(high, 0))


def describe_scaling(
    sample: ValueSample, given: DataContract, image_range: ValueRange | None
) -> dict[str, Any]:
    """Returns the contract's scaling fields for the validation arrays in `sample`.

    `given` holds the operator's options. `image_range` is the inferred range if the arrays are
    images, else None.
    """
    value_range = given.value_range
    if image_range and sample.dtype != np.uint8 and not _fills_range(sample, image_range):
        image_range = None  # measurements that merely lie within a range of pixels
    if value_range is None and given.images is not False:
        value_range = image_range or (BYTE_RANGE if sample.resembles_byte_images() else None)
    # Format 1 divides uint8 by 255 always, and other types only if they are images.
    if sample.dtype == np.uint8:
        is_compatible = value_range == BYTE_RANGE
    else:
        is_compatible = value_range in (None, image_range)
    fields: dict[str, Any] = {"requires": () if is_compatible else ("value_range",)}
    if value_range:
        origin = "given" if given.value_range else "data"
        return fields | {"value_range": value_range, "value_range_origin": origin}
    return fields | {
        "input_dtype": "int64" if sample.dtype.kind in "iu" else "float32",
        "input_bounds": (0 - _round_bound(-sample.minimum), _round_bound(sample.maximum)),
    }


def _fills_range(sample: ValueSample, value_range: ValueRange) -> bool:
    try:
        select_range(sample, DataContract(value_range=value_range))
    except DataError:
        return False
    return True


def _round_bound(value: float) -> float:
    """Rounds up to a power of two, so that the contract reveals no example's value."""
    return 2.0 ** math.ceil(math.log2(value)) if value > 0 else 0.0


def select_range(sample: ValueSample, contract: DataContract) -> ValueRange:
    """Returns the stored values of `sample` that map to 0 and 1 under `contract`.

    That is the contract's range, unless both are unambiguous full scales of different depths.
    Raises `DataError` if the inputs would be almost black or saturated.
    """
    expected = contract.value_range or BYTE_RANGE
    if sample.dtype == np.uint8:
        if expected == UNIT_RANGE and sample.maximum <= 1:  # indicators or masks
            return expected
        return select_byte_range(contract, sample.source_name)
    is_small = contract.inputs_only and len(sample.maxima) < _MIN_CONTRAST_EXAMPLE_COUNT
    if expected in (UNIT_RANGE, *_DEPTH_RANGES):
        actual = infer_range(sample)
        is_dark_unit_range = is_small and 0 <= sample.minimum <= sample.maximum <= 1
        if (actual == UNIT_RANGE or is_dark_unit_range) and sample.dtype.kind in "fb":
            return UNIT_RANGE
        is_full_scale = actual in (BYTE_RANGE, _DEPTH_RANGES[-1]) and sample.maximum > actual[1] / 2
        if expected in (UNIT_RANGE, BYTE_RANGE) and is_full_scale:
            expected = actual
    low, high = expected
    is_stated = contract.value_range_origin == "given"
    check_saturation(sample, expected, is_window=is_stated)
    peak = sample.maximum if is_stated else sample.median_maximum
    if peak < low + _MIN_PEAK * (high - low) and sample.minimum < sample.maximum:
        error = _create_range_error(sample, expected, "almost black")
    elif 0 < sample.maximum - sample.minimum < _MIN_CONTRAST * (high - low):
        error = _create_range_error(sample, expected, "almost constant")
    else:
        return expected
    if not is_small:
        raise error
    log.warning("%s", error)
    return expected


def select_byte_range(contract: DataContract, source_name: str) -> ValueRange:
    """Returns the 8-bit values that map to 0 and 1 under `contract`.

    Raises `DataError` if its range is in physical units, which 8 bits do not preserve.
    """
    expected = contract.value_range or BYTE_RANGE
    if expected in (UNIT_RANGE, *_DEPTH_RANGES):
        return BYTE_RANGE
    if contract.value_range_origin == "given" and 0 <= expected[0] < expected[1] <= 255:
        return expected
    raise DataError(
        f"The run's value range is {format_range(expected)}, but {source_name} has 8-bit values "
        "on an unknown scale. Export the images at their original depth."
    )


def check_saturation(sample: ValueSample, value_range: ValueRange, *, is_window: bool) -> None:
    """Raises `DataError` if clipping `sample` to `value_range` would lose its content."""
    (low, high), values = value_range, sample.values
    if is_window:
        is_saturated = (values > high).sum() > _MAX_SATURATED_FRACTION * (values > low).sum()
    else:
        margin = _OUTLIER_MARGIN * (high - low)
        outliers = (values < low - margin) | (values > high + margin)
        is_saturated = outliers.mean() > _MAX_OUTLIER_FRACTION
    if is_saturated:
        raise _create_range_error(sample, value_range, "saturated")


def _create_range_error(sample: ValueSample, expected: ValueRange, effect: str) -> DataError:
    return DataError(
        f"The run's value range is {format_range(expected)}, but the {sample.dtype.name} values "
        f"in {sample.source_name} run from {format_range((sample.minimum, sample.maximum))} "
        f"(median maximum {sample.median_maximum:g}) and would load as {effect}. Save them "
        "unnormalised on that scale, or state the range with "
        "`init --value-range LOW:HIGH`."
    )


def scale_values(values: Array, value_range: ValueRange) -> Tensor:
    """Maps `value_range` linearly to [0, 1] and clips, as float32."""
    low, high = value_range
    scaled = torch.from_numpy(values.astype(np.float32, order="C"))
    return scaled.sub_(low).div_(high - low).clamp_(0, 1)


def create_converter(sample: ValueSample, contract: DataContract) -> Converter:
    """Returns the function that turns arrays like `sample` into inputs under `contract`.

    Raises `DataError` if `sample` is on another scale than the validation data.
    """
    if contract.format == 1:
        return to_inputs
    if contract.value_range or contract.images:
        return partial(scale_values, value_range=select_range(sample, contract))
    bounds = contract.input_bounds
    if sample.resembles_byte_images() and bounds in (None, UNIT_RANGE):
        return partial(scale_values, value_range=BYTE_RANGE)
    if sample.dtype == np.uint8 and bounds and bounds[1] <= 16 and sample.maximum >= 128:
        raise DataError(
            f"{sample.source_name} holds raw pixels or other bytes up to {sample.maximum:g}, but "
            f"the validation data lies within {format_range(bounds)}. Scale both alike."
        )
    dtype = contract.input_dtype or ("int64" if sample.dtype.kind in "iu" else "float32")
    converter = partial(_cast_values, dtype=dtype, source_name=sample.source_name)
    converter(sample.values)  # fails before the first round
    return converter


def _cast_values(values: Array, dtype: str, source_name: str) -> Tensor:
    if dtype == "int64" and values.dtype.kind == "f" and (values != np.round(values)).any():
        raise DataError(
            f"The run's inputs are integers, but {source_name} holds fractions. Save the "
            "original integers, or run `init` with validation data saved as floats."
        )
    return torch.from_numpy(values.astype(dtype, order="C"))
