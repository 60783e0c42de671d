"""Decoding image files at their full bit depth.

Pillow reads the headers, and decodes 8-bit images as it does for transformers' processors. It
would cut "deep" images, those of more than 8 bits, or misread them, so imagecodecs decodes those.
Neither library reads a 16-bit PPM's values unchanged, so `_deep_netpbm` does.
"""

import contextlib
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple, cast

import numpy as np
from PIL import Image, ImageOps, TiffImagePlugin, UnidentifiedImageError
from PIL.ExifTags import Base as Tag
from PIL.ImageFile import ImageFile
from PIL.TiffImagePlugin import ImageFileDirectory_v2 as TiffTags

from jaxshard.core.images.levels import to_uint8

_ADVICE = "Read it with a library for its format, such as tifffile or pydicom, and pass the array."
_MAY_BE_DEEP = ("JPEG2000", "PNG", "PPM", "TIFF")
_PNG_DEPTH = 24  # the offset of the bit depth in a PNG file
_GDAL_NODATA = 42113  # a TIFF tag
_ZERO_IS_WHITE, _ZERO_IS_BLACK, _RGB = range(3)  # TIFF's PhotometricInterpretation
_PREMULTIPLIED, _STRAIGHT = 1, 2  # the kinds of alpha in TIFF's ExtraSamples
_PLANAR, _SIGNED = 2, 2  # values of TIFF's PlanarConfiguration and SampleFormat


class Raster(NamedTuple):
    """An image's stored values, and the metadata that says how to display them."""

    values: np.ndarray  # [height, width] or [height, width, 3], masked where there is no data
    alpha: np.ndarray | None = None  # in 8 bits
    orientation: int = 1  # as in EXIF
    zero_is_white: bool = False


def read_file(path: Path) -> Raster:
    """The first image in a file."""
    with open(path, "rb") as file:
        try:
            image = Image.open(file)
        except UnidentifiedImageError:
            # Pillow opens only the kinds of TIFF that it has a mode for.
            if (tags := _first_tags(file)) is None:
                raise UnidentifiedImageError(f"{path} is in no known format. {_ADVICE}") from None
            return _read_tiff(file, tags, 0)
        return _read_deep(image) or _read_with_pillow(image)


def read_opened(image: Image.Image) -> Raster:
    """A PIL image's values. A deep image that has not been edited is read again from its file."""
    if image.format not in _MAY_BE_DEEP:
        return _read_with_pillow(image)
    with _reopened(image) as again:
        if again is None:
            _check_pillow_is_lossless(image)
            return _read_with_pillow(image)
        deep = _read_deep(again)
        is_unread = bool(getattr(image, "tile", None))  # Pillow empties `tile` when it decodes
        if deep and (is_unread or again.tobytes() == image.tobytes()):
            return deep
        # Pillow scrambles a TIFF with an orientation tag if it opened the file by name.
        return _read_with_pillow(again if is_unread and image.format == "TIFF" else image)


@contextlib.contextmanager
def _reopened(image: Image.Image) -> Iterator[ImageFile | None]:
    """The same page of the same file, or None if the file is gone."""
    stream = getattr(image, "fp", None) or getattr(image, "_fp", None)  # `_fp` after decoding
    with contextlib.ExitStack() as stack:
        try:
            # A closed image has a dummy stream that raises for any attribute, so ask its type.
            if stream is None or not hasattr(type(stream), "__enter__") or stream.closed:
                stream = stack.enter_context(open(getattr(image, "filename", ""), "rb"))
            again = Image.open(stream)
            again.seek(image.tell())
        except (OSError, EOFError):
            again = None
        yield again


def _check_pillow_is_lossless(image: Image.Image) -> None:
    """Raises for a deep TIFF whose values Pillow has cut short or byte-swapped."""
    if not isinstance(image, TiffImagePlugin.TiffImageFile) or not _is_deep(tags := image.tag_v2):
        return
    is_swapped = tags.prefix == b"MM" and tags.get(Tag.Compression, 1) != 1
    is_lossless = image.mode == "F" or (image.mode == "I" and _is_signed(tags))
    if not image.mode.startswith("I;16") and (is_swapped or not is_lossless):
        raise ValueError(
            "Pillow cannot hold this TIFF's values, and its file is closed or gone. Pass the path, "
            "or keep the file open."
        )


def _read_with_pillow(image: Image.Image) -> Raster:
    upright = ImageOps.exif_transpose(image)
    if upright.mode.startswith(("I", "F")):
        return Raster(np.asarray(upright))
    if upright.mode in ("RGBA", "LA", "PA") or "transparency" in upright.info:
        values = np.asarray(upright.convert("RGBA"))
        return Raster(values[..., :3], values[..., 3])
    return Raster(np.asarray(upright.convert("RGB")))


def _read_deep(image: ImageFile) -> Raster | None:
    """Decodes an image whose header Pillow has read. Returns None if it is not deep."""
    file = cast(IO[bytes], image.fp)
    values: np.ndarray | None
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return _read_tiff(file, image.tag_v2, image.tell()) if _is_deep(image.tag_v2) else None
    file.seek(_PNG_DEPTH)
    if image.format == "PNG" and file.read(1) == bytes([16]):
        values = _decode(file, "apng", index=image.tell())
    elif image.format == "JPEG2000" and image.mode != "CMYK":
        values = _decode(file, "jpeg2k")
    elif image.format == "PPM":
        values = _deep_netpbm(file, image)
    else:
        return None
    if values is None or values.dtype == np.uint8:
        return None
    bands = np.atleast_3d(values)
    has_alpha = bands.shape[2] in (2, 4)
    alpha = _opacity(bands[..., -1]) if has_alpha else None
    orientation = image.getexif().get(Tag.Orientation, 1) if image.format == "PNG" else 1
    return Raster(_grey_or_rgb(bands[..., :-1] if has_alpha else bands), alpha, orientation)


def _first_tags(file: IO[bytes]) -> TiffTags | None:
    """The tags of a TIFF's first page, or None for any other file."""
    file.seek(0)
    if len(header := file.read(16)) < 16 or header[:4] not in TiffImagePlugin.PREFIXES:
        return None
    is_big = b"+" in header[2:4]  # Pillow knows a BigTIFF only by its little-endian signature
    tags = TiffTags(b"II+\0" + header[4:] if is_big else header[:8], prefix=header[:2])
    file.seek(tags.next)
    tags.load(file)
    return tags


def _is_deep(tags: TiffTags) -> bool:
    is_byte = max(tags.get(Tag.BitsPerSample, (1,))) <= 8 and not _is_signed(tags)
    return not is_byte and tags.get(Tag.PhotometricInterpretation, _ZERO_IS_BLACK) <= _RGB


def _is_signed(tags: TiffTags) -> bool:
    return _SIGNED in tags.get(Tag.SampleFormat, ())


def _read_tiff(file: IO[bytes], tags: TiffTags, page: int) -> Raster:
    photometric = tags.get(Tag.PhotometricInterpretation, _ZERO_IS_BLACK)
    if photometric > _RGB:
        raise ValueError(f"The TIFF is neither grey nor RGB. {_ADVICE}")
    bands = _decode(file, "tiff", index=page)
    if bands.ndim == 3 and tags.get(Tag.PlanarConfiguration) == _PLANAR:
        bands = np.moveaxis(bands, 0, -1)
    bands, alpha = np.atleast_3d(bands), None
    if (kind := tags.get(Tag.ExtraSamples, (0,))[-1]) in (_PREMULTIPLIED, _STRAIGHT):
        bands, alpha = bands[..., :-1], _opacity(bands[..., -1])
    values = _grey_or_rgb(bands[..., :3] if photometric == _RGB else bands)
    if _GDAL_NODATA in tags:
        with np.errstate(over="ignore"):  # the tag may hold more than the type does
            values = np.ma.array(values, mask=values == float(tags[_GDAL_NODATA]))
    if kind == _PREMULTIPLIED and alpha is not None:
        values = (values.T * (255 / np.maximum(alpha.T, 1))).T
    return Raster(values, alpha, tags.get(Tag.Orientation, 1), photometric == _ZERO_IS_WHITE)


def _decode(file: IO[bytes], codec: str, **options: int) -> np.ndarray:
    try:
        import imagecodecs
    except ImportError:
        raise ImportError(
            "Decoding this image needs imagecodecs. Run `pip install imagecodecs`, or pass the "
            "image as an array."
        ) from None
    file.seek(0)
    is_on_disk = isinstance(getattr(file, "raw", None), io.FileIO)
    content = np.memmap(file, mode="r") if is_on_disk else file.read()  # a stack may be huge
    try:
        return getattr(imagecodecs, f"{codec}_decode")(content, **options)
    except (RuntimeError, ValueError, IndexError) as error:
        raise OSError(f"The image is damaged or of a rare kind: {error}. {_ADVICE}") from None


def _deep_netpbm(file: IO[bytes], image: ImageFile) -> np.ndarray | None:
    """A PGM's or PPM's 16-bit values, which follow its header with no encoding."""
    kind, _, start, arguments = image.tile[0]
    greatest = arguments[-1] if isinstance(arguments, tuple) else 255
    if image.mode != "I" and (image.mode != "RGB" or greatest <= 255):
        return None
    count = image.height * image.width * len(image.getbands())
    file.seek(start)
    if kind == "ppm_plain":
        values = np.array(re.sub(rb"#.*", b"", file.read()).split()[:count], np.uint16)
    else:
        values = np.frombuffer(content := file.read(2 * count), ">u2", len(content) // 2)
    if len(values) < count:
        raise OSError(f"The image has {len(values)} of its {count} values. Copy it again.")
    return values.reshape(image.height, image.width, -1)


def _grey_or_rgb(bands: np.ndarray) -> np.ndarray:
    if bands.shape[2:] not in ((1,), (3,)):
        raise ValueError(
            f"The image has shape {bands.shape}, and only one band or three can be shown. Read it "
            "with a library for its format, choose the bands, and pass the array."
        )
    return bands[..., 0] if bands.shape[2] == 1 else bands


def _opacity(alpha: np.ndarray) -> np.ndarray | None:
    """Alpha in 8 bits. Whatever the type, programs write 1, 255, 4095 or 65535 for opaque."""
    if not (greatest := np.nanmax(alpha)) > 0:
        return None
    return to_uint8(alpha, (0, 2 ** int(np.ceil(greatest)).bit_length() - 1))
