"""SAM 2.1 tiny at its full size, beside what transformers found."""

import numpy as np
import pytest

import jaxshard as js
from tests.support import ROOT, mesh_of, video

pytestmark = [pytest.mark.wide, pytest.mark.minutes]


@pytest.mark.parametrize("mesh", [None, "data=2,tensor=2"])
def test_every_mask_of_30_frames(mesh, optimised):
    name, (frames, masks) = "facebook/sam2.1-hiera-tiny", video.photographs(30)
    model = js.from_pretrained(name, cls=js.Sam2VideoModel, mesh=mesh_of(mesh))
    results = list(video.back_and_forth(js.Sam2VideoPredictor(model, frames), masks))
    expected = np.load(ROOT / "tests/fixtures/sam2/tracks.npz")
    assert {result.frame for result in results} == set(range(30))
    assert [result.frame for result in results if not result.present[0]] == [13, 14, 15, 16]
    found, true = np.concatenate([result.masks for result in results]), expected["masks"]
    error = (found ^ true).sum((1, 2)) / (found | true).sum((1, 2)).clip(1)
    logits = np.concatenate([result.logits[:, 8::16, 8::16] for result in results])
    print(f"IoU {1 - error.max():.5f}, logits {abs(logits - expected['logits']).max():.4f}")
    assert error.max() <= 0.001
    np.testing.assert_allclose(logits, expected["logits"], atol=0.05)
