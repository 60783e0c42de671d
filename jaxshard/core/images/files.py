"""Opening a file, a PIL image or an array of any bit depth as an 8-bit RGB image."""

import os

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageOps
from PIL.ExifTags import Base as Tag

from jaxshard.core.images.decoding import Raster, read_file, read_opened
from jaxshard.core.images.levels import ValueRange, to_uint8
from jaxshard.core.paths import local_path

ImageLike = str | os.PathLike | Image.Image | ArrayLike


def open_image(image: ImageLike, value_range: ValueRange | None = None) -> Image.Image:
    """The image in 8-bit RGB, rotated as its EXIF says, and on white where it is transparent.

    Args:
        image: A path, a PIL image, or a `[height, width]` or `[height, width, channels]` array.
        value_range: The values that become black and white. By default 0 and 255 for 8-bit data,
            and for any other the least and the greatest, leaving out hot pixels and no-data.
    """
    if isinstance(image, str | os.PathLike):
        raster = read_file(local_path(image))
    else:
        raster = read_opened(image) if isinstance(image, Image.Image) else _read_array(image)
    rgb = Image.fromarray(to_uint8(raster.values, value_range)).convert("RGB")
    if raster.zero_is_white and value_range is None:
        rgb = ImageOps.invert(rgb)
    if raster.alpha is not None:
        rgb.putalpha(Image.fromarray(raster.alpha))
        white = Image.new("RGBA", rgb.size, "white")
        rgb = Image.alpha_composite(white, rgb).convert("RGB")
    rgb.getexif()[Tag.Orientation] = raster.orientation
    ImageOps.exif_transpose(rgb, in_place=True)
    return rgb


def _read_array(image: ArrayLike) -> Raster:
    array = image if isinstance(image, np.ma.MaskedArray) else np.asarray(image)
    if array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)) or not array.size:
        raise ValueError(
            f"The image has shape {array.shape}. Give an array of [height, width] or [height, "
            "width, 3], a PIL image, or a path."
        )
    if array.shape[2:] != (4,):
        return Raster(array.squeeze(2) if array.shape[2:] == (1,) else array)
    colour, alpha = array[..., :3], np.asarray(array[..., 3])
    if array.dtype == np.uint8:
        return Raster(colour, alpha)
    if alpha.min() == alpha.max():
        return Raster(colour)
    if array.dtype.kind == "f" and ((alpha >= 0) & (alpha <= 1)).all():
        return Raster(colour, to_uint8(alpha, (0, 1)))
    raise ValueError(
        f"The image has four channels of {array.dtype}, and the last may be opacity or data. "
        "Choose three, as in image[..., :3]."
    )
