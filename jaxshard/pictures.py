"""Opening an image of any depth as an upright 8-bit RGB picture."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from jaxshard.paths import local_path

_READ_IT = "Read it with a library for its format, such as tifffile or pydicom, and pass the array."
_UNSIGNED, _SIGNED, _PLANAR = (1,), (2,), 2  # values of TIFF's SampleFormat and PlanarConfiguration
_MISTYPED = {
    ("I", _UNSIGNED): np.uint32,
    ("L", _SIGNED): np.int8,
}  # by Pillow's mode and SampleFormat
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_WIDENED = 257  # the factor by which an 8-bit picture is saved in 16 bits


def as_picture(image: Any, value_range: Any = None) -> Image.Image:
    """A picture as a viewer shows it: turned as its EXIF says, and on white where transparent.

    Args:
        image: A path, a PIL image, or a `[height, width]` or `[height, width, channels]` array.
        value_range: The values that become black and white. By default 0 and 255 for 8-bit data,
            and the least and greatest finite value for any other.
    """
    if isinstance(image, str | os.PathLike):
        try:
            opened = Image.open(local_path(image))
        except UnidentifiedImageError:
            raise UnidentifiedImageError(f"Pillow cannot read {image}. {_READ_IT}") from None
        with opened:
            return as_picture(opened, value_range)
    values, alpha = _of_image(image) if isinstance(image, Image.Image) else _of_array(image)
    picture = Image.fromarray(_eight_bit(values, value_range)).convert("RGB")
    if alpha is None:
        return picture
    picture.putalpha(Image.fromarray(alpha))
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")


def _of_array(image: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """Grey or RGB values, and any 8-bit opacity."""
    array = np.asarray(image)
    if array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)) or not array.size:
        raise ValueError(
            f"The image has shape {array.shape}. Give an array of [height, width] or [height, "
            "width, 3], a PIL image, or a path."
        )
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise ValueError(f"The image is {array.dtype}. Give integers or floats.")
    if array.shape[2:] != (4,):
        return array.squeeze(2) if array.shape[2:] == (1,) else array, None
    colour, alpha = array[..., :3], array[..., 3]
    if array.dtype == np.uint8:
        return colour, alpha
    if alpha.min() == alpha.max():
        return colour, None
    if array.dtype.kind == "f" and ((alpha >= 0) & (alpha <= 1)).all():
        return colour, np.rint(255 * alpha).astype(np.uint8)
    raise ValueError(
        f"The image has four channels of {array.dtype}, and the last may be opacity or data. "
        "Choose three, as in image[..., :3]."
    )


def _of_image(image: Any) -> tuple[np.ndarray, np.ndarray | None]:
    tags = getattr(image, "tag_v2", {})  # of a TIFF
    _check_tiff(image, tags)
    source = getattr(image, "filename", None) or getattr(image, "fp", None)
    if Tag.Orientation in tags and image.tile and image.filename:
        # Pillow scrambles a turned TIFF that it maps by name. This one is not read yet.
        with _reopened(source, image.tell()) as again:
            return _of_image(again)
    upright: Any = ImageOps.exif_transpose(image)
    samples: Any = tags.get(Tag.SampleFormat, _UNSIGNED) if tags else None
    if retyped := _MISTYPED.get((upright.mode, samples)):
        return np.asarray(upright).view(retyped), None
    if upright.mode.startswith(("I", "F")):
        return np.asarray(upright), None
    has_alpha = upright.mode in ("RGBA", "LA", "PA") or "transparency" in upright.info
    colour, alpha = _of_array(upright.convert("RGBA" if has_alpha else "RGB"))
    may_be_deep = image.mode in ("RGB", "RGBA") and image.format in ("PNG", "TIFF", "PPM")
    if may_be_deep and source:
        with contextlib.suppress(FileNotFoundError, UnidentifiedImageError):  # gone by now
            colour = _with_low_bytes(colour, source, image.tell())
    return colour, alpha


def _check_tiff(image: Any, tags: Any) -> None:
    """Refuses what Pillow decodes to noise."""
    compressed = tags.get(Tag.Compression, 1) != 1
    if image.mode in ("I", "F") and compressed and tags.prefix == b"MM":
        raise ValueError(f"Pillow misreads a compressed big-endian TIFF of this type. {_READ_IT}")
    planar = tags.get(Tag.PlanarConfiguration) == _PLANAR and len(image.getbands()) > 1
    if planar and not compressed and max(tags.get(Tag.BitsPerSample, (1,))) > 8:
        raise ValueError(f"Pillow misreads a 16-bit TIFF with a plane for each colour. {_READ_IT}")


@contextlib.contextmanager
def _reopened(source: Any, page: int) -> Iterator[Any]:
    with contextlib.nullcontext(source) if hasattr(source, "read") else open(source, "rb") as file:
        image = Image.open(file)
        image.seek(page)
        yield image


def _with_low_bytes(colour: np.ndarray, source: Any, page: int) -> np.ndarray:
    """Pillow keeps the high byte of 16-bit colour. Told the other byte order, it keeps the low."""

    def decoded(image: Any) -> np.ndarray:
        return np.asarray(ImageOps.exif_transpose(image))[..., :3]

    with _reopened(source, page) as image:
        codec, _, _, arguments = image.tile[0]
        layout = arguments if isinstance(arguments, str) else arguments[0]
        is_deep = ";16" in layout or (codec.startswith("ppm") and arguments[-1] > 255)
        if not is_deep or not np.array_equal(decoded(image), colour):  # or changed in memory
            return colour
        planar = getattr(image, "tag_v2", {}).get(Tag.PlanarConfiguration) == _PLANAR
    if planar or not layout.startswith(("RGB;16", "RGBA;16", "RGBX;16")):
        warnings.warn(f"Pillow keeps only 8 of this image's 16 bits. {_READ_IT}", stacklevel=2)
        return colour
    other = layout[:-1] + _OTHER_BYTE_ORDER[layout[-1]]
    swapped = other if isinstance(arguments, str) else (other, *arguments[1:])
    with _reopened(source, page) as image:
        # Tiles are plain tuples in Pillow 10, and named ones later.
        image.tile = [getattr(t, "_make", tuple)((*t[:3], swapped)) for t in image.tile]
        return colour.astype(np.uint16) << 8 | decoded(image)


def _eight_bit(values: np.ndarray, value_range: Any) -> np.ndarray:
    if value_range is None and values.dtype == np.uint8:
        return values
    if value_range is None and values.dtype.str[1:] == "u2" and not (values % _WIDENED).any():
        return (values // _WIDENED).astype(np.uint8)
    values = values.astype(np.float64)
    low, high = _range_of(values) if value_range is None else _checked_range(value_range)
    values -= low
    values *= 255 / ((high - low) or 1)
    return np.rint(np.nan_to_num(values.clip(0, 255, out=values), copy=False)).astype(np.uint8)


def _range_of(values: np.ndarray) -> tuple[float, float]:
    finite = values[np.isfinite(values)]
    if not finite.size:
        raise ValueError("The image has no finite value. Check how it was read.")
    low, high = float(finite.min()), float(finite.max())
    darkest, brightest = np.quantile(finite, (0.001, 0.999), method="nearest")
    if 0 < brightest - darkest < (high - low) / 32:
        warnings.warn(
            f"The image's values run from {low:g} to {high:g}, but nearly all lie between "
            f"{darkest:g} and {brightest:g}, so it has almost no contrast. Pass "
            f"value_range=({darkest:g}, {brightest:g}), or another range.",
            stacklevel=2,
        )
    return low, high


def _checked_range(value_range: Any) -> tuple[float, float]:
    try:
        low, high = map(float, value_range)
    except (TypeError, ValueError):
        low = high = np.nan
    if not (np.isfinite(high - low) and low < high):
        raise ValueError(
            f"value_range is {value_range!r}. Give the value for black and a greater one for "
            "white, like (0, 4095)."
        )
    return low, high
