import sys

import numpy as np
import pytest

import jaxshard as js
from tests.support import tiny

pytestmark = pytest.mark.package


def cells(ax):
    boxes = (tuple(patch.get_bbox().bounds) for patch in ax.patches)
    return {text.get_text(): box for text, box in zip(ax.texts, boxes, strict=True)}


def test_shards_shows_rows_split_by_stage_and_columns_by_tensor():
    model = tiny(mesh="data=2,pipeline=2,tensor=2")
    drawn = cells(js.drawing.shards(model, "transformer.h.1.mlp.c_fc.weight"))
    assert drawn == {
        "0, 4": (0, 0, 64, 16),
        "1, 5": (64, 0, 64, 16),
        "2, 6": (0, 16, 64, 16),
        "3, 7": (64, 16, 64, 16),
    }
    assert [*cells(js.drawing.shards(model, "transformer.ln_f.bias")).values()] == [(0, 0, 32, 1)]
    with pytest.raises(ValueError, match="no tensor 'wte'"):
        js.drawing.shards(model, "wte")


def test_a_schedule_has_a_cell_for_each_pass():
    ax = js.drawing.schedule(js.Schedule("1f1b", 2, 3))
    assert sorted(text.get_text() for text in ax.texts) == sorted(
        2 * [d + m for d in "FB" for m in "012"]
    )


def test_masks_colour_their_own_pixels():
    image, mask = np.zeros((4, 6, 3), np.uint8), np.arange(24).reshape(4, 6) < 5
    for masks, expected in ((mask, mask), ([mask, ~mask], True), ([], False)):
        overlay = js.drawing.masks(image, masks, points=(1, 1)).images[1].get_array()
        assert ((overlay[..., 3] > 0) == expected).all()
    with pytest.raises(ValueError, match="boolean masks of the image's size"):
        js.drawing.masks(image, mask.T)


def test_masks_of_several_boxes_lie_on_the_picture_that_the_model_saw():
    image, boxes = np.arange(24).reshape(4, 6) * 100, [(0, 0, 2, 2), (1, 1, 5, 3)]
    ax = js.drawing.masks(image, np.ones((2, 1, 4, 6), bool), box=boxes, value_range=(0, 25500))
    assert (ax.images[0].get_array()[..., 0] == image // 100).all()
    assert [tuple(patch.get_bbox().extents) for patch in ax.patches] == boxes


def test_without_matplotlib_it_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="notebooks extra"):
        js.drawing.schedule(js.Schedule("1f1b", 2, 3))
