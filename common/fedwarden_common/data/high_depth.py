"""Images with more than 8 bits per sample, decoded and resized without quantization.

Pillow reduces 16-bit colour to 8 bits and opens few floating-point layouts, so imagecodecs decodes
such PNG files and tifffile such TIFF files.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from fedwarden_common.data import image_transforms
from fedwarden_common.data.contract import ValueRange
from fedwarden_common.data.dataset import Array
from fedwarden_common.data.scaling import scale_values

_PNG_SIGNATURE = b"\x89PNG"
_PNG_DEPTH_OFFSET = 24
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_ORIENTATION_TAG = 0x0112


@dataclass
class HighDepthImage:
    """Stored values as channels x height x width, and opacity in [0, 1] if the file has it."""

    values: Array
    alpha: Array | None = None
    is_inverted: bool = False
    """TIFF's WhiteIsZero."""

    def convert(self, value_range: ValueRange, shape: tuple[int, ...]) -> Tensor:
        """Returns the image with `value_range` mapped to [0, 1], on white, resized to `shape`."""
        image = scale_values(self.values, value_range)
        if self.is_inverted:
            image = 1 - image
        if self.alpha is not None:
            alpha = torch.from_numpy(self.alpha.astype(np.float32, order="C"))
            image = image * alpha + (1 - alpha)
        return image_transforms.resize_batch(image[None], shape)[0]


def convert_pillow_image(image: Image.Image) -> HighDepthImage | None:
    """Returns the upright values of `image`, or None if its mode has 8 bits per sample."""
    if not image.mode.startswith(("I", "F")):
        return None
    return HighDepthImage(np.asarray(ImageOps.exif_transpose(image))[None])


def decode_file(path: Path) -> HighDepthImage | None:
    """Decodes a high-depth PNG or TIFF file; returns None for any other file.

    Raises `OSError`, `ValueError` or `RuntimeError` if the file is corrupted or unsupported.
    """
    with path.open("rb") as file:
        header = file.read(_PNG_DEPTH_OFFSET + 1)
    if header.startswith(_TIFF_SIGNATURES):
        return _decode_tiff(path)
    if not (header.startswith(_PNG_SIGNATURE) and header[_PNG_DEPTH_OFFSET:] == b"\x10"):
        return None
    import imagecodecs

    with Image.open(path, formats=["PNG"]) as image:  # also enforces Pillow's size limit
        orientation = image.getexif().get(_ORIENTATION_TAG, 1)
    values = np.atleast_3d(imagecodecs.png_decode(path.read_bytes())).transpose(2, 0, 1)
    return _create_image(values, orientation, has_alpha=len(values) in (2, 4))


def _decode_tiff(path: Path) -> HighDepthImage | None:
    import tifffile

    with tifffile.TiffFile(path) as file:
        if not file.pages:
            raise ValueError("it has no pages")
        page = file.pages.first
        if page.dtype in (np.uint8, np.bool_):
            return None
        if page.size > 2 * (Image.MAX_IMAGE_PIXELS or page.size):
            raise ValueError(f"its {page.size:,} samples exceed the limit")
        has_alpha = tuple(page.extrasamples) == (tifffile.EXTRASAMPLE.UNASSALPHA,)
        if page.photometric > tifffile.PHOTOMETRIC.RGB or page.imagedepth > 1:
            raise ValueError("it is neither a grayscale nor an RGB image")
        values = page.asarray(squeeze=False)  # planes x depth x height x width x samples
        values = values[:, 0].transpose(0, 3, 1, 2).reshape(-1, *values.shape[2:4])
        image = _create_image(values, page.tags.valueof(_ORIENTATION_TAG, 1), has_alpha=has_alpha)
        image.is_inverted = page.photometric == tifffile.PHOTOMETRIC.MINISWHITE
        return image


def _create_image(values: Array, orientation: int, *, has_alpha: bool) -> HighDepthImage:
    if values.dtype.kind not in "iuf" or len(values) - has_alpha not in (1, 3):
        raise ValueError(f"it has {len(values)} channels of {values.dtype}, not gray or RGB")
    # EXIF orientations 5 to 8 are transposed. The rest of each is a flip of one or both axes.
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(1, 2)
    if orientation in (3, 4, 7, 8):
        values = values[:, ::-1]
    if orientation in (2, 3, 6, 7):
        values = values[:, :, ::-1]
    if not has_alpha:
        return HighDepthImage(values)
    opaque = 1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max
    return HighDepthImage(values[:-1], values[-1:] / opaque)
