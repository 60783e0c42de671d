"""Images as people have them: deep, float, turned or transparent."""

import io
import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image

from jaxshard.pictures import as_picture

COLOUR = np.random.default_rng(0).integers(0, 256, (6, 9, 3), "uint8")
COLOUR[0, :2] = [[0], [255]]
GREY = COLOUR[..., 0]


def assert_shows(image, expected, **options):
    expected = np.broadcast_to(np.atleast_3d(expected), (*expected.shape[:2], 3))
    np.testing.assert_array_equal(as_picture(image, **options), expected)


def assert_file_shows(path, expected):
    assert_shows(path, expected)
    with Image.open(path) as by_name, Image.open(io.BytesIO(path.read_bytes())) as in_memory:
        for image in (by_name, by_name, in_memory):  # the second time it is read already
            assert_shows(image, expected)


def colour_png(path, values):
    """Pillow writes no 16-bit colour."""

    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = b"IHDR" + struct.pack(">IIBBBBB", *values.shape[1::-1], 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (header, b"IDAT" + rows, b"IEND"))))


def with_pillow(path, values):
    Image.fromarray(values).save(path)


def compressed(path, values):
    tifffile.imwrite(path, values, compression="zlib", rowsperstrip=2)


@pytest.mark.parametrize(
    ("name", "write", "picture", "dtype", "step", "black"),
    [
        ("12-bit.png", with_pillow, GREY, "u2", 16, 0),
        ("16-bit.pgm", with_pillow, GREY, "u2", 100, 3000),
        ("hounsfield.tif", tifffile.imwrite, GREY, "i2", 12, -1024),
        ("signed.tif", tifffile.imwrite, GREY, "i1", 1, -128),
        ("32-bit.tif", with_pillow, GREY, "i4", 10**6, -5),
        ("unsigned.tif", compressed, GREY, "u4", 2**24, 0),
        ("float.tif", with_pillow, GREY, "f4", 1e-6, -1e-5),
        ("big-endian.tif", tifffile.imwrite, GREY, ">u2", 16, 0),
        ("colour.png", colour_png, COLOUR, "u2", 16, 7),
        ("colour.tif", tifffile.imwrite, COLOUR, "u2", 16, 7),
        ("compressed.tif", compressed, COLOUR, "u2", 16, 7),
    ],
    ids=lambda value: value if "." in str(value) and isinstance(value, str) else "",
)
def test_deep_images_are_scaled_by_their_range(name, write, picture, dtype, step, black, tmp_path):
    values = (picture.astype("f8") * step + black).astype(dtype)
    write(tmp_path / name, values)
    assert_file_shows(tmp_path / name, picture)
    assert_shows(values, picture)
    lower_third = (black, black + 85 * step)
    assert_shows(tmp_path / name, 3 * picture.clip(0, 85), value_range=lower_third)


def test_a_deep_image_that_was_changed_in_memory_is_not_read_again(tmp_path):
    colour_png(tmp_path / "a.png", COLOUR.astype("u2") * 16)
    with Image.open(tmp_path / "a.png") as image:
        image.paste(Image.fromarray(COLOUR))
    assert_shows(image, COLOUR)
    (tmp_path / "a.png").unlink()
    assert_shows(image, COLOUR)


def test_eight_bits_are_kept_unless_a_range_is_given():
    dim = GREY // 5
    assert_shows(dim, dim)
    assert_shows(dim.astype("u2") * 257, dim)
    assert_shows(dim, dim * 5, value_range=(0, 51))


def test_holes_blanks_and_outliers():
    holed, expected = GREY / 7 + 9, GREY.copy()
    holed[1, :3], expected[1, :3] = (np.nan, -np.inf, np.inf), (0, 0, 255)
    assert_shows(holed, expected)
    assert_shows(np.full((2, 2), 3.5), np.zeros((2, 2)))
    assert_shows(GREY > 99, 255 * (GREY > 99))
    hot = np.tile(GREY, (5, 5)).astype("u2")
    hot[3, 3] = 60000
    with pytest.warns(UserWarning, match=r"value_range=\(0, 255\)"):
        as_picture(hot)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("values", [COLOUR, GREY, GREY.astype("u2") * 16], ids=["rgb", "8", "12"])
def test_exif_turns_a_path_and_an_opened_image_alike(name, values, tmp_path):
    orientation = Image.Exif()
    orientation[0x0112] = 6
    Image.fromarray(np.rot90(values)).save(tmp_path / name, exif=orientation)
    assert_file_shows(tmp_path / name, COLOUR if values.ndim == 3 else GREY)


def test_transparency_shows_white():
    clear = GREY > 99
    values, expected = np.dstack([COLOUR, 255 * ~clear]).astype("u1"), COLOUR.copy()
    expected[clear], expected[0, 0], values[0, 0, 3] = 255, 0, 255
    for image in (values, Image.fromarray(values), values / 255):
        assert_shows(image, expected)


@pytest.mark.parametrize(
    ("image", "value_range", "message"),
    [
        (COLOUR.transpose(2, 0, 1), None, r"shape \(3, 6, 9\)"),
        (GREY[:0], None, r"shape \(0, 9\)"),
        (GREY * 1j, None, "complex128"),
        (GREY * np.nan, None, "no finite value"),
        (np.dstack([COLOUR, GREY]).astype("u2"), None, "Choose three"),
        *((GREY, wrong, "value_range is") for wrong in (4095, (9, 9), (0, np.inf), (0, None))),
    ],
)
def test_bad_images(image, value_range, message):
    with pytest.raises(ValueError, match=message):
        as_picture(image, value_range)


def test_what_pillow_cannot_read_is_not_passed_on(tmp_path):
    planes = COLOUR.transpose(2, 0, 1).astype("u2")
    planar = {"photometric": "rgb", "planarconfig": "separate"}
    for values, options in (
        (GREY.astype("f8"), {}),
        (GREY.astype(">f4"), {"compression": "zlib"}),
        (planes, planar),
    ):
        tifffile.imwrite(tmp_path / "a.tif", values, **options)
        with pytest.raises((OSError, ValueError), match="pass the array"):
            as_picture(tmp_path / "a.tif")
    tifffile.imwrite(tmp_path / "a.tif", planes, compression="zlib", **planar)
    (tmp_path / "a.ppm").write_bytes(b"P6 9 6 65535 " + COLOUR.astype(">u2").tobytes())
    for name in ("a.tif", "a.ppm"):
        with pytest.warns(UserWarning, match="only 8 of this image's 16 bits"):
            as_picture(tmp_path / name)
