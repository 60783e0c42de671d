"""The predictor's pixels, against transformers' processor on the same files."""

import json

import numpy as np
import pytest
import transformers
from skimage import data

from jaxshard.models.sam.preprocessing import Preprocessing

PHOTOGRAPH = data.chelsea()[::10, ::10]  # 30 high, 46 wide
SIZES = {"size": {"longest_edge": 20}, "pad_size": {"height": 20, "width": 20}}
ALONE, NESTING = "preprocessor_config.json", "processor_config.json"


def ours(files, channels=3):
    encoded = {name: json.dumps(content).encode() for name, content in files.items()}
    return Preprocessing.from_files(encoded, 20, channels)


def assert_as_the_processor(files, image, folder, channels=3):
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    expected = transformers.SamImageProcessorPil.from_pretrained(folder)(image, return_tensors="np")
    pixels, original, reshaped = ours(files, channels)(image)
    np.testing.assert_allclose(pixels, expected["pixel_values"][0], rtol=1e-5, atol=1e-6)
    assert original == tuple(expected["original_sizes"][0])
    assert reshaped == tuple(expected["reshaped_input_sizes"][0])


HONOURED = [
    ({}, PHOTOGRAPH),
    ({"do_normalize": False}, PHOTOGRAPH),
    ({"do_normalize": None, "image_mean": None}, PHOTOGRAPH),
    ({"do_rescale": False, "image_mean": [124, 116, 104], "image_std": [58, 57, 57]}, PHOTOGRAPH),
    ({"do_rescale": False}, PHOTOGRAPH / 255),
    ({"rescale_factor": 0.5, "image_mean": 0.5, "image_std": 0.25}, PHOTOGRAPH),
    *(({"resample": number}, PHOTOGRAPH) for number in (0, 1, 3)),
    ({"size": {"longest_edge": 13}}, PHOTOGRAPH.swapaxes(0, 1)),
    ({"do_resize": False, "pad_size": 20}, PHOTOGRAPH[:9, :17]),
    ({"do_pad": False}, PHOTOGRAPH[:, :30]),
    ({"input_data_format": "channels_first"}, PHOTOGRAPH.transpose(2, 0, 1)),
    ({"do_convert_rgb": False, "image_mean": [0.4], "image_std": [0.2]}, PHOTOGRAPH[..., :1]),
]
REFUSED = [
    {"do_center_crop": True},
    {"do_resize": False},
    {"do_pad": False},
    {"size": {"height": 20, "width": 20}},
    {"size": {"longest_edge": 0}},
    {"size": {"longest_edge": "20"}},
    {"pad_size": "20"},
    {"pad_size": {"longest_edge": 20}},
    {"do_normalize": "false"},
    {"resample": "bicubic"},
    {"resample": 9},
    {"rescale_factor": None},
    {"rescale_factor": "1/255"},
    {"image_mean": [0.5, 0.5]},
    {"image_mean": None},
    {"image_std": [1, 0, 1]},
    {"input_data_format": "CHW"},
]


@pytest.mark.parametrize(("settings", "image"), HONOURED, ids=[str([*s]) for s, _ in HONOURED])
def test_settings_are_honoured(settings, image, tmp_path):
    channels = min(image.shape)
    assert_as_the_processor({ALONE: SIZES | settings}, image, tmp_path, channels)


@pytest.mark.parametrize("outer", [{"image_processor": SIZES | {"resample": 0}}, {"resample": 0}])
def test_only_nested_settings_hide_the_other_file(outer, tmp_path):
    files = {ALONE: SIZES | {"do_normalize": False}, NESTING: outer}
    assert_as_the_processor(files, PHOTOGRAPH, tmp_path)


@pytest.mark.parametrize("settings", REFUSED, ids=str)
def test_settings_are_refused_by_name(settings):
    for name, content in ((ALONE, settings), (NESTING, {"image_processor": settings})):
        with pytest.raises(ValueError, match=rf"\b{name} \w+ {next(iter(settings))} "):
            ours({name: content})(PHOTOGRAPH)


def test_no_setting_is_missed():
    listed = {key for settings in (*REFUSED, *(s for s, _ in HONOURED)) for key in settings}
    serve_refused_ones = {"crop_size", "default_to_square"}
    for_labels = {"mask_size", "mask_pad_size"}
    for_the_call = {
        "data_format",
        "device",
        "disable_grouping",
        "image_seq_length",
        "return_tensors",
    }
    known = transformers.SamImageProcessorPil.valid_kwargs.__annotations__
    assert set(known) - listed - serve_refused_ones - for_labels - for_the_call == set()


def test_a_processor_for_another_size_is_fitted_to_the_model():
    stale = {"size": {"longest_edge": 1024}, "pad_size": {"height": 1024, "width": 1024}}
    with pytest.warns(UserWarning, match="pad_size = .* image_size is 20"):
        pixels = ours({ALONE: stale})(PHOTOGRAPH).pixels
    np.testing.assert_array_equal(pixels, ours({})(PHOTOGRAPH).pixels)
