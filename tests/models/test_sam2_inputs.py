"""SAM 2's preprocessing, against what transformers' processor gave, and its input checks."""

import json
import zlib

import numpy as np
import pytest
from skimage import data

from jaxshard.core.images.pixels import resize_bytes
from jaxshard.io.load import abstract_model
from jaxshard.models.sam import post_process_masks, prepare_inputs
from jaxshard.models.sam.preprocessing import Stretching
from tests.support import ROOT, config_for
from tests.support.vision import pixels

RECORDED = np.load(ROOT / "tests/fixtures/sam2/processor.npz")
IMAGE, SETTINGS = RECORDED["image"], json.loads(RECORDED["settings"].item())


@pytest.fixture(scope="module")
def model():
    return abstract_model(config_for("Sam2Model"))


def stretching(settings):
    return Stretching.from_files({"preprocessor_config.json": json.dumps(settings).encode()}, 64)


@pytest.mark.parametrize("name", ["astronaut", "chelsea", "coffee", "retina"])
def test_photographs_are_resized_to_the_same_bytes(name):
    resized = resize_bytes(getattr(data, name)(), (1024, 1024), "linear")
    assert zlib.crc32(resized.transpose(2, 0, 1).tobytes()) == RECORDED[name]


@pytest.mark.parametrize("number", range(len(SETTINGS)))
def test_settings_are_honoured(number):
    found = stretching(SETTINGS[number])(IMAGE).pixels[:, ::3, ::3]
    np.testing.assert_allclose(found, RECORDED["pixels"][number], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "settings",
    [
        {"do_pad": True},
        {"do_resize": False},
        {"resample": 4},
        {"size": {"longest_edge": 64}},
        {"size": {"height": 64, "width": 32}},
        {"size": 64, "default_to_square": False},
        {"target_size": 32},
    ],
    ids=str,
)
def test_settings_are_refused_by_name(settings):
    with pytest.raises(ValueError, match=rf"\.json \w+ {next(iter(settings))} "):
        stretching(settings)(IMAGE)


def test_a_processor_for_another_size_is_fitted_to_the_model():
    with pytest.warns(UserWarning, match="size = 1024, but the model's image_size is 64"):
        found = stretching({"size": 1024, "target_size": 1024})(IMAGE).pixels
    np.testing.assert_array_equal(found, stretching({})(IMAGE).pixels)


def test_prompts_and_masks_are_the_processor_s(model):
    prompts = {"points": [[(9, 40), (100, 3)]], "boxes": [(5, 6, 90, 44)]}
    inputs = prepare_inputs(model, IMAGE, **prompts, true_masks=[IMAGE[..., 0] > 150])
    for name in ("input_points", "input_boxes"):
        np.testing.assert_allclose(inputs[name], RECORDED[name], rtol=1e-6)
    np.testing.assert_array_equal(inputs["labels"][:, 0], RECORDED["labels"])
    sizes = inputs["original_sizes"], inputs.get("reshaped_input_sizes")
    (masks,) = post_process_masks(RECORDED["logits"], *sizes)
    np.testing.assert_array_equal(masks, RECORDED["masks"])
    with pytest.raises(ValueError, match=r"has shape \(16, 16\), but the image is \(50, 113\)"):
        prepare_inputs(model, IMAGE, **prompts, true_masks=inputs["labels"][0])
    with pytest.raises(ValueError, match="an entry for every prompt"):
        prepare_inputs(model, IMAGE, **prompts, true_masks=IMAGE[..., 0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"pixel_values": pixels(1, 32)}, r"\[batch, 3, 64, 64\].* image_size="),
        ({"pixel_values": None, "image_embeddings": np.ones((1, 32, 4, 4))}, "three arrays"),
        ({"input_points": np.ones((1, 1, 2)), "input_labels": [[4]]}, r"top left.* holds \[4\]"),
        ({"input_masks": np.ones((2, 1, 5, 5))}, r"\[1, 1, 16, 16\]"),
    ],
)
def test_bad_shapes(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        model(**{"pixel_values": pixels(1, 64)} | arguments)


def test_a_binary_mask_of_any_size_becomes_logits(model):
    mask = np.broadcast_to(np.arange(113) < 56, (50, 113))
    inputs = prepare_inputs(model, IMAGE, mask=mask)
    for given in (inputs["input_masks"], mask[None]):
        logits = model.prepare(**inputs | {"input_masks": given}).prompts.masks[0, ..., 0]
        np.testing.assert_allclose(logits[:, [0, 6, 9, 15]], [[10, 10, -10, -10]] * 16, rtol=1e-5)


def test_an_image_size_must_suit_the_windows():
    with pytest.raises(ValueError, match="image_size=48 .* multiple of 32"):
        abstract_model(config_for("Sam2Model"), image_size=48)
