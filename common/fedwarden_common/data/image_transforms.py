"""Converts images of any size and mode to the contract's shape."""

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn import functional

from fedwarden_common.data.contract import format_shape
from fedwarden_common.data.dataset import Array
from fedwarden_common.errors import DataError

_LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # ITU-R 601, as Pillow uses


def check_image_shape(shape: tuple[int, ...], source_name: str) -> None:
    """Raises `DataError`, naming `source_name`, unless `shape` is CHW with 1 or 3 channels."""
    if len(shape) != 3 or shape[0] not in (1, 3):
        raise DataError(
            f"{source_name} holds images, but the run expects {format_shape(shape)}. Images "
            "need a shape of channels x height x width, with 1 or 3 channels."
        )


def get_image_shape(image: Image.Image) -> tuple[int, int, int]:
    """Returns the CHW shape of `image` after applying its EXIF orientation."""
    width, height = ImageOps.exif_transpose(image).size
    return 1 if Image.getmodebase(image.mode) == "L" and image.mode != "P" else 3, height, width


def convert_to_uint8(image: Image.Image, shape: tuple[int, ...]) -> Array:
    """Returns `image` as opaque CHW uint8 values of `shape`, with its EXIF orientation applied."""
    channels, height, width = shape
    # A large JPEG decodes several times faster at a fraction of its size.
    image.draft(None, (2 * max(height, width),) * 2)
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # `convert` would clip 16 bits to white
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = "L" if channels == 1 else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
    if image.size != (width, height):
        image = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)


def resize_batch(images: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Converts the float batch `images` to the channels and size of `shape`."""
    if images.shape[1:] == shape:
        return images
    if images.shape[1] == 4:
        images = images[:, :3] * images[:, 3:] + (1 - images[:, 3:])
    if images.shape[1] == 3 and shape[0] == 1:
        images = (images * torch.tensor(_LUMA_WEIGHTS).view(3, 1, 1)).sum(1, keepdim=True)
    if images.shape[2:] != shape[1:]:
        images = functional.interpolate(images, shape[1:], mode="bilinear", antialias=True)
    return images.clamp(0, 1).expand(-1, *shape).contiguous()
