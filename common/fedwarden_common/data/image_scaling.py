"""Applies the contract's value range to images that are decoded one at a time."""

from collections.abc import Callable, Sequence
from typing import Any

from fedwarden_common.data import scaling
from fedwarden_common.data.contract import DataContract, ValueRange
from fedwarden_common.data.dataset import Array
from fedwarden_common.data.high_depth import HighDepthImage
from fedwarden_common.data.scaling import BYTE_RANGE, ValueSample

type Decoder = Callable[[int], HighDepthImage | None]
"""Returns the image at an index, or None if it has 8 bits per sample."""


def _sample_images(
    decode: Decoder, indices: Sequence[int], source_name: str
) -> dict[str, ValueSample]:
    """Returns the statistics of the high-depth images at `indices`, by dtype name."""
    samples: dict[str, ValueSample] = {}
    for index in indices:
        if image := decode(index):
            sample = ValueSample([image.values], source_name)
            if samples.setdefault(sample.dtype.name, sample) is not sample:
                samples[sample.dtype.name].merge(sample)
    return samples


def describe_images(
    decode: Decoder, indices: Sequence[int], given: DataContract, source_name: str
) -> dict[str, Any]:
    """Returns the contract's scaling fields for the validation images at `indices`.

    Raises `DataError` if the resulting range does not suit all of them.
    """
    samples = _sample_images(decode, indices, source_name).values()
    ranges = [scaling.infer_range(sample) for sample in samples]
    inferred = max(ranges, key=lambda limits: limits[1] - limits[0], default=BYTE_RANGE)
    value_range = given.value_range or inferred
    fields = {
        "value_range": value_range,
        "value_range_origin": "given" if given.value_range else "data",
        "requires": ("value_range",) if samples or value_range != BYTE_RANGE else (),
    }
    for sample in samples:
        scaling.select_range(sample, given.model_copy(update=fields))
    return fields


class ImageScaler:
    """Converts one source's images under `contract`.

    The range of each dtype is chosen once, from the images at `indices`, so that a dark image stays
    dark. Raises `DataError` if they do not suit the contract's range.
    """

    def __init__(
        self, decode: Decoder, indices: Sequence[int], contract: DataContract, source_name: str
    ) -> None:
        self._contract = contract
        samples = _sample_images(decode, indices, source_name)
        self._ranges: dict[str, ValueRange] = {
            name: scaling.select_range(sample, contract) for name, sample in samples.items()
        }

    def convert_high_depth(self, image: HighDepthImage, shape: tuple[int, ...], name: str) -> Array:
        """Returns `image` as float32 of `shape`. An error calls it `name`."""
        sample = ValueSample([image.values], name)
        value_range = self._ranges.get(sample.dtype.name)
        if value_range is None:
            value_range = scaling.select_range(sample, self._contract)
        elif self._contract.value_range_origin == "data":
            scaling.check_saturation(sample, value_range, is_window=False)
        return image.convert(value_range, shape).numpy()

    def convert_bytes(self, values: Array, name: str) -> Array:
        """Returns the 8-bit image `values` as float32. An error calls it `name`."""
        value_range = scaling.select_byte_range(self._contract, name)
        return scaling.scale_values(values, value_range).numpy()
