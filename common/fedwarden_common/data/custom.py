"""A dataset returned by the user's `file.py:function`, which does its own preprocessing."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, Subset, TensorDataset

from fedwarden_common import user_code
from fedwarden_common.data import high_depth, image_transforms, labels, scaling
from fedwarden_common.data.batches import Batch, Collate, collate_items
from fedwarden_common.data.collated import CollatedSource, needs_collation
from fedwarden_common.data.contract import DataContract, format_shape
from fedwarden_common.data.dataset import (
    Array,
    BatchDataset,
    get_length,
    is_lazy,
    read_batch,
    to_inputs,
)
from fedwarden_common.data.image_scaling import ImageScaler, describe_images
from fedwarden_common.errors import DataError

type _Converter = Callable[[Sequence[Any]], Tensor]
"""Converts the raw inputs of some items to a batch."""


def open_custom_source(spec: str, collate: Collate | None) -> CustomSource | CollatedSource:
    """Returns the source for the dataset of the function `spec`. `collate` overrides batching."""
    dataset = build_dataset(spec)
    if collate or needs_collation(read_item(dataset, 0, spec)):
        return CollatedSource(dataset, spec, collate or collate_items)
    return CustomSource(dataset, spec)


def build_dataset(spec: str) -> Any:
    """Calls `spec`. Raises `DataError` unless it returns a non-empty, map-style dataset."""
    dataset: Any = user_code.call_function(spec, DataError)
    is_indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not is_indexable or isinstance(dataset, IterableDataset):
        raise DataError(
            f"{spec} returned {type(dataset).__name__}. It must return a torch Dataset that "
            "has a length and gives (input, target) by index."
        )
    if not len(dataset):
        raise DataError(f"{spec} returned an empty dataset.")
    return dataset


class CustomSource:
    """The (input, target) pairs of `dataset`, which the function `spec` returned."""

    def __init__(self, dataset: Dataset[Any], spec: str) -> None:
        self.source_name, self.dataset = spec, dataset
        self.sample_indices = scaling.select_indices(get_length(dataset), 16)
        self.first_input, target = _get_item(dataset, 0, spec)[:2]
        self.class_names: Sequence[str] | None = None
        if _to_array(target).size == 1:
            self.y, self.class_names = _collect_targets(dataset, spec)
        else:  # targets such as masks may not fit in memory, so only a sample is read
            self.y = _stack_targets(
                [_get_item(dataset, int(index), spec)[1] for index in self.sample_indices], spec
            )

    def describe(self, given: DataContract) -> DataContract:
        """Returns the contract inferred from the dataset and the operator's options in `given`."""
        contract = labels.describe_targets(self.y, self.class_names, self.source_name, given.task)
        if self.y.dtype.kind == "U" and not given.classes:
            labels.check_missing_labels(np.unique(self.y).tolist(), self.source_name)
        shape, is_image = self._get_input_shape(), None
        if isinstance(self.first_input, Image.Image):
            is_image = True
            fields = describe_images(
                self._decode_image, self.sample_indices.tolist(), given, self.source_name
            )
        else:
            sample, image_range = self._sample_values(), None
            is_image_shaped = len(shape) == 3 and shape[0] in (1, 3)
            if is_image_shaped and sample.dtype == np.uint8:
                image_range = scaling.infer_range(sample)
            elif is_image_shaped and _is_in_unit_range(
                torch.tensor([sample.minimum, sample.maximum])
            ):
                image_range = scaling.UNIT_RANGE
            fields = scaling.describe_scaling(sample, given, image_range)
            is_image = "value_range" in fields if is_image_shaped else None
        return contract.model_copy(update={"input_shape": shape, "images": is_image, **fields})

    def load(self, contract: DataContract) -> BatchDataset:
        """Returns the dataset under `contract`. Raises `DataError` if a sample violates it."""
        targets = labels.to_targets(self.y, self.class_names, contract, self.source_name)
        shape = contract.input_shape or self._get_input_shape()
        if isinstance(self.first_input, Image.Image):
            image_transforms.check_image_shape(shape, self.source_name)
        convert = self._create_converter(contract, shape)
        sample = convert(self.read_raw(self.sample_indices)[0])
        if contract.images and not _is_in_unit_range(sample):
            raise DataError(
                f"The run expects pixels from 0 to 1, but those from {self.source_name} run from "
                f"{sample.min():g} to {sample.max():g}. Normalise inside the model instead."
            )
        return _CustomDataset(self, contract, convert, targets)

    def read_raw(self, indices: Array) -> tuple[Any, Array]:
        """Returns the unconverted inputs at `indices`, as an array or a list, and their targets."""
        if not is_lazy(self.dataset):
            x, y = map(_to_array, read_batch(self.dataset, torch.as_tensor(indices)))
            return x, y
        items = [_get_item(self.dataset, index, self.source_name) for index in indices.tolist()]
        return [item[0] for item in items], _stack_targets(
            [item[1] for item in items], self.source_name
        )

    def _create_converter(self, contract: DataContract, shape: tuple[int, ...]) -> _Converter:
        if contract.format == 1:
            return partial(self._convert_arrays, to_inputs, shape)
        if not isinstance(self.first_input, Image.Image):
            convert = scaling.create_converter(self._sample_values(), contract)
            return partial(self._convert_arrays, convert, shape)
        if contract.images is False:
            raise DataError(
                f"{self.source_name} gives images, but the run expects other data: "
                f"{contract.format_summary()}."
            )
        scaler = ImageScaler(
            self._decode_image, self.sample_indices.tolist(), contract, self.source_name
        )
        return partial(self._convert_images, scaler, shape)

    def _convert_arrays(
        self, convert: scaling.Converter, shape: tuple[int, ...], inputs: Any
    ) -> Tensor:
        if isinstance(inputs, np.ndarray):
            self._check_shapes({inputs.shape[1:]}, shape)
            return convert(inputs)
        arrays = [
            image_transforms.convert_to_uint8(x.copy(), shape)
            if isinstance(x, Image.Image)
            else _to_array(x)
            for x in inputs
        ]
        self._check_shapes({x.shape for x in arrays}, shape)
        return convert(np.stack(arrays))

    def _convert_images(
        self, scaler: ImageScaler, shape: tuple[int, ...], images: Sequence[Image.Image]
    ) -> Tensor:
        arrays = [
            scaler.convert_high_depth(decoded, shape, self.source_name)
            if (decoded := high_depth.convert_pillow_image(image))
            else scaler.convert_bytes(
                image_transforms.convert_to_uint8(image.copy(), shape), self.source_name
            )
            for image in images
        ]
        return torch.from_numpy(np.stack(arrays))

    def _decode_image(self, index: int) -> high_depth.HighDepthImage | None:
        return high_depth.convert_pillow_image(_get_item(self.dataset, index, self.source_name)[0])

    def _sample_values(self) -> scaling.ValueSample:
        return scaling.ValueSample(
            map(_to_array, self.read_raw(self.sample_indices)[0]), self.source_name
        )

    def _check_shapes(self, actual_shapes: set[tuple[int, ...]], shape: tuple[int, ...]) -> None:
        if mismatches := actual_shapes - {shape}:
            raise DataError(
                f"The run expects inputs of {format_shape(shape)}, but {self.source_name} gives "
                f"{format_shape(mismatches.pop())}. Resize or reshape them in that function."
            )

    def _get_input_shape(self) -> tuple[int, ...]:
        if isinstance(self.first_input, Image.Image):
            return image_transforms.get_image_shape(self.first_input)
        return tuple(np.shape(self.first_input))


class _CustomDataset(BatchDataset):
    """Reads each input with its target, because an augmentation may change both."""

    def __init__(
        self, source: CustomSource, contract: DataContract, convert: _Converter, targets: Tensor
    ) -> None:
        self.source, self.contract, self.convert = source, contract, convert
        self.is_lazy = is_lazy(source.dataset)
        count = get_length(source.dataset)
        self.targets = targets if len(targets) == count else torch.empty(count, 0)

    def read_batch(self, indices: Tensor) -> Batch:
        source = self.source
        inputs, y = source.read_raw(indices.numpy())
        x = self.convert(inputs)
        if self.is_lazy or not self.targets.numel():
            return x, labels.to_targets(y, source.class_names, self.contract, source.source_name)
        return x, self.targets[indices]


def _is_in_unit_range(x: Tensor) -> bool:
    return bool(x.min() >= -0.01 and x.max() <= 1.01)  # resizing can overshoot


def read_item(dataset: Dataset[Any], index: int, source_name: str) -> Any:
    """Returns `dataset[index]`. Raises `DataError`, naming `source_name`, if that fails."""
    try:
        return dataset[index]
    except Exception as error:
        raise DataError(
            f"Example {index} of {source_name} failed: {type(error).__name__}: {error}"
        ) from error


def _get_item(dataset: Dataset[Any], index: int, source_name: str) -> Sequence[Any]:
    item = read_item(dataset, index, source_name)
    input_types = (Tensor, np.ndarray, Image.Image, list)
    if not (isinstance(item, tuple | list) and len(item) >= 2 and isinstance(item[0], input_types)):
        raise DataError(
            f"Example {index} of {source_name} is not a pair of a tensor, array or image and "
            "its target, nor a dict of arrays. For other items, override `Task.collate`."
        )
    return item


def _collect_targets(dataset: Dataset[Any], source_name: str) -> tuple[Array, Sequence[str] | None]:
    """Returns all targets, and the dataset's `classes` if it has them, as torchvision's do."""
    if type(dataset) is Subset:
        y, class_names = _collect_targets(dataset.dataset, source_name)
        return y[np.asarray(dataset.indices)], class_names
    if type(dataset) is TensorDataset:
        return _to_array(dataset.tensors[1]), None
    class_names = getattr(dataset, "classes", None)
    has_names = isinstance(class_names, list | tuple) and all(
        isinstance(name, str) for name in class_names
    )
    is_transformed = getattr(dataset, "target_transform", None) is not None
    # Only torchvision's `targets` attribute has a known meaning.
    module_name = getattr(dataset.__getitem__, "__module__", None) or ""
    if (
        module_name.startswith("torchvision.")
        and hasattr(dataset, "targets")
        and not is_transformed
    ):
        y = _to_array(dataset.targets)
    else:
        y = _stack_targets(
            [_get_item(dataset, index, source_name)[1] for index in range(get_length(dataset))],
            source_name,
        )
    return y, class_names if has_names and not is_transformed else None


def _stack_targets(targets: list[Any], source_name: str) -> Array:
    arrays = [_to_array(target) for target in targets]
    if len({array.shape for array in arrays}) > 1:
        raise DataError(f"The targets of {source_name} differ in shape. Pad them to one.")
    return np.stack(arrays)


def _to_array(values: Any) -> Array:
    if isinstance(values, Tensor):
        return (values.float() if values.is_floating_point() else values).numpy(force=True)
    return np.asarray(values)
