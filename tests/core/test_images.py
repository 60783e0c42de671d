"""Images as people have them: deep, float, turned or transparent."""

import functools
import io
import subprocess
import sys

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image
from skimage import data

from jaxshard.core.images.files import open_image
from tests.support import ROOT

COLOUR = np.random.default_rng(0).integers(0, 256, (6, 9, 3), "uint8")
COLOUR[0, :2] = [[0], [255]]
GREY = COLOUR[..., 0]
SCENE = np.add.outer(np.arange(128), np.arange(129))  # from 0 to 255
GDAL_NODATA = 42113


def assert_shows(image, expected, **options):
    expected = np.broadcast_to(np.atleast_3d(expected), (*expected.shape[:2], 3))
    np.testing.assert_array_equal(open_image(image, **options), expected)


def assert_file_shows(path, expected):
    assert_shows(path, expected)
    with Image.open(path) as by_name, Image.open(io.BytesIO(path.read_bytes())) as in_memory:
        for image in (by_name, by_name, in_memory):
            assert_shows(image, expected)
        if in_memory.format in ("PNG", "TIFF"):  # of others Pillow forgets the stream
            in_memory.load()
            assert_shows(in_memory, expected)
    with open(path, "rb") as file, Image.open(file) as read_already:
        read_already.load()
        read_already.filename = path
    assert_shows(read_already, expected)


def colour_png(path, values):
    path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(values)))


def jpeg2000(path, values):
    path.write_bytes(imagecodecs.jpeg2k_encode(values, level=0))


def ppm(path, values):
    path.write_bytes(b"P6 9 6 4095\n" + values.astype(">u2").tobytes())


def plain_ppm(path, values):
    path.write_text("P3 9 6 65535\n" + " # a comment\n".join(map(str, values.ravel())) + "\n")


def planar(path, values, **options):
    tifffile.imwrite(
        path, values.transpose(2, 0, 1), photometric="rgb", planarconfig="separate", **options
    )


def tiff(**options):
    return lambda path, values: tifffile.imwrite(path, values, **options)


def with_pillow(path, values):
    Image.fromarray(values).save(path)


def compressed(path, values):
    tifffile.imwrite(path, values, compression="zlib", rowsperstrip=2)


@pytest.mark.parametrize(
    ("name", "write", "image", "dtype", "step", "black"),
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
        ("12-bit.ppm", ppm, COLOUR, "u2", 16, 7),
        ("plain.ppm", plain_ppm, COLOUR, "u2", 3, 7),
        ("colour.jp2", jpeg2000, COLOUR, "u2", 3, 7),
        ("planar.tif", planar, COLOUR, "u2", 3, 7),
        ("big-endian-float.tif", compressed, GREY, ">f4", 3, -7),
        ("packed.tif", tiff(bitspersample=12), GREY, "u2", 16, 7),
        ("zstd.tif", tiff(compression="zstd", tile=(16, 16)), COLOUR, "u2", 16, 7),
    ],
    ids=lambda value: value if "." in str(value) and isinstance(value, str) else "",
)
def test_deep_images_are_scaled_by_their_range(name, write, image, dtype, step, black, tmp_path):
    values = (image.astype("f8") * step + black).astype(dtype)
    write(tmp_path / name, values)
    assert_file_shows(tmp_path / name, image)
    assert_shows(values, image)
    lower_third = (black, black + 85 * step)
    assert_shows(tmp_path / name, 3 * image.clip(0, 85), value_range=lower_third)


@pytest.mark.parametrize(
    ("write", "dtype"),
    [
        (tiff(photometric="rgb", compression="lzw", predictor=True), "f4"),
        (tiff(photometric="rgb", bigtiff=True), "f8"),
        (tiff(photometric="rgb", compression="lerc"), "i2"),
        (tiff(photometric="minisblack", planarconfig="contig"), "u2"),  # as GDAL writes bands
        (planar, "f2"),
        (functools.partial(planar, bigtiff=True), ">u2"),
    ],
)
def test_tiffs_that_pillow_does_not_open(write, dtype, tmp_path):
    write(tmp_path / "a.tif", (COLOUR * 4.0 + 9).astype(dtype))
    assert_shows(tmp_path / "a.tif", COLOUR)


def test_a_tiff_s_page_and_polarity(tmp_path):
    pages = np.stack([GREY, 255 - GREY]).astype("u2") * 3
    tifffile.imwrite(tmp_path / "a.tif", pages, photometric="miniswhite")
    assert_shows(tmp_path / "a.tif", 255 - GREY)
    with Image.open(tmp_path / "a.tif") as image:
        image.seek(1)
        assert_shows(image, GREY)


@pytest.mark.parametrize(
    "name", ["RGB.jpg", "CMYK.jpg", "P.png", "P.tif", "RGB.ppm", "1.pbm", "RGB.jp2"]
)
def test_ordinary_files_are_what_pillow_gives_a_processor(name, tmp_path):
    path = tmp_path / name
    Image.fromarray(COLOUR // 2).convert(path.stem).save(path)
    with Image.open(path) as image:
        assert_file_shows(path, np.asarray(image.convert("RGB")))


def test_only_deep_files_need_the_decoder(tmp_path, monkeypatch):
    check = "import sys, jaxshard.core.images.files; sys.exit('imagecodecs' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True, cwd=ROOT)
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    for name in ("a.png", "a.tif"):
        with_pillow(tmp_path / name, COLOUR)
        assert_file_shows(tmp_path / name, COLOUR)
        with_pillow(tmp_path / name, GREY.astype("u2"))
        with pytest.raises(ImportError, match="pip install imagecodecs"):
            open_image(tmp_path / name)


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


def test_holes_and_blanks():
    holed, expected = GREY / 7 + 9, GREY.copy()
    holed[1, :3], expected[1, :3] = (np.nan, -np.inf, np.inf), (0, 0, 255)
    assert_shows(holed, expected)
    assert_shows(np.full((2, 2), 3.5), np.zeros((2, 2)))
    assert_shows(GREY > 99, 255 * (GREY > 99))


@pytest.mark.parametrize(
    ("dtype", "marks"),
    [
        ("u2", [(np.s_[3, 3], 65535)]),
        ("u2", [(np.s_[3, 3], 6500), (np.s_[9, 9], 0)]),
        ("u2", [(np.s_[5::16, 5::16], np.arange(64).reshape(8, 8) * 700 + 9000)]),
        ("u2", [(np.s_[:, 40], np.arange(128) + 60000)]),
        ("u2", [(np.s_[1:-1, :100], 0)]),
        ("i2", [(np.s_[10:20], -9999), (np.s_[30:40], -32768), (np.s_[60:70], 32767)]),
        ("f4", [(np.s_[1:70], np.finfo("f4").min), (np.s_[99, 99], 1e30)]),
        ("f8", [(np.s_[1:70], np.finfo("f8").min)]),
    ],
    ids=["hot", "warm and dead", "many", "column", "zeros", "fills", "float32", "float64"],
)
@pytest.mark.filterwarnings("error")
def test_outliers_are_clipped_and_the_scene_keeps_its_levels(dtype, marks):
    values, expected = (SCENE * 4 + 3000).astype(dtype), SCENE.copy()
    for where, value in marks:
        values[where], expected[where] = value, 255 * (np.min(value) > 3000)
    assert_shows(values, expected)
    assert_shows(np.dstack([values] * 3), expected)


def test_what_is_small_or_rare_is_no_outlier():
    sky = np.random.default_rng(0).integers(100, 140, (200, 200))
    sky[50:54, 50:54] = np.linspace(4000, 5200, 16).reshape(4, 4)
    for values in (sky, data.cell().astype("f4"), data.hubble_deep_field()[::4, ::4] / 255):
        whole = open_image(values, (values.min(), values.max()))
        assert_shows(values, np.asarray(whole))
    for classes in ([0, 100, 110], [0, 1, 2, 3, 4, 1000], [-9999, 1, 2, 3]):
        assert len(np.unique(open_image(np.array([classes])))) == len(classes)


@pytest.mark.parametrize(("dtype", "fill"), [("u2", "1300"), ("f4", "1300.1")])
def test_declared_no_data_is_black_however_near_the_scene(dtype, fill, tmp_path):
    values, expected = (SCENE * 4 + 100).astype(dtype), SCENE.copy()
    values[5:9], expected[5:9] = float(fill), 0
    tifffile.imwrite(tmp_path / "a.tif", values, extratags=[(GDAL_NODATA, "s", 0, fill)])
    assert_file_shows(tmp_path / "a.tif", expected)
    assert_shows(np.ma.masked_greater(values, 1200), expected)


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


def test_deep_files_show_white_where_transparent(tmp_path):
    alpha = np.where(np.arange(6)[:, None] == 3, 0, np.full((6, 9), 65535))
    for image in (COLOUR, GREY):
        values, expected = np.dstack([image * 3.0, alpha]).astype("u2"), image.copy()
        expected[3] = 255
        colour_png(tmp_path / "a.png", values)
        assert_file_shows(tmp_path / "a.png", expected)
        kind = "rgb" if image is COLOUR else "minisblack"
        for meaning in ("unassalpha", "assocalpha"):
            values[3] *= meaning == "unassalpha"
            tifffile.imwrite(tmp_path / "a.tif", values, photometric=kind, extrasamples=[meaning])
            assert_shows(tmp_path / "a.tif", expected)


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
        open_image(image, value_range)


def test_what_cannot_be_shown_is_refused(tmp_path):
    path, bands = tmp_path / "a", np.dstack([COLOUR, COLOUR]).astype("u2")
    tifffile.imwrite(path, bands, photometric="minisblack", planarconfig="contig")
    with pytest.raises(ValueError, match="choose the bands"):
        open_image(path)
    for write in (colour_png, ppm, planar):
        write(path, bands[..., :3])
        path.write_bytes(path.read_bytes()[:-60])
        with pytest.raises(OSError, match="damaged|of its 162 values"):
            open_image(path)
    path.write_text("no image")
    with pytest.raises(OSError, match="no known format"):
        open_image(path)
    planar(path, bands[..., :3])
    with Image.open(path) as image:
        image.load()
    path.unlink()
    with pytest.raises(ValueError, match="Pass the path"):
        open_image(image)
