"""`Sam2VideoPredictor` beside transformers' tracker, and what it holds, compiles and refuses."""

import gc
import itertools

import jax
import numpy as np
import pytest
import transformers
from flax import nnx
from PIL import Image

import jaxshard as js
from jaxshard.core.images.video_files import write_video
from jaxshard.models.sam2_video import bank, steps
from tests.support import SHARDED, assert_close, compilations, mesh_of, shard_shapes, video, wide

pytestmark = pytest.mark.oracle

FRAMES = video.noise(14)
MASK = np.hypot(*np.ogrid[-15:25, -30:26]) < 11
CLICK, BOX = {"points": [(9, 9)]}, {"box": (20, 4, 50, 30), "points": [(30, 8)], "labels": [0]}


def load(mesh=None, **overrides):
    theirs, folder = video.checkpoint(**overrides)
    return theirs, js.from_pretrained(folder, cls=js.Sam2VideoModel, mesh=mesh_of(mesh))


@pytest.fixture(scope="module")
def pair():
    return load()


class Both:
    """Does everything with both trackers, and compares their results and what they remember.

    A few elements of each memory round the other way to bfloat16, which later frames would amplify
    until a real fault could hide behind it. So once checked, our memory replaces transformers'.
    """

    def __init__(self, theirs, model, frames=FRAMES):
        self.theirs = video.PyTorchTracker(theirs, frames)
        self.ours = js.Sam2VideoPredictor(model, frames)

    def compare(self, found, expected, object_ids):
        import torch

        np.testing.assert_array_equal(found.present, expected.max((1, 2)) > -1024)
        assert_close(list(found.logits), list(expected))
        for object_id in object_ids:
            ours, theirs = self.ours._shown[1][object_id], self.theirs.held(object_id, found.frame)
            score = theirs["object_score_logits"].item()
            np.testing.assert_allclose(ours.object_score, score, atol=1e-4)
            assert_close(ours.pointer, theirs["object_pointer"].ravel().numpy())
            memory = torch.tensor(np.asarray(ours.features, np.float32))[:, None].bfloat16()
            torch.testing.assert_close(memory, theirs["maskmem_features"], rtol=2**-7, atol=1e-3)
            assert (memory == theirs["maskmem_features"]).float().mean() > 0.97
            theirs["maskmem_features"] = memory

    def add_prompt(self, frame, object_id, reverse=False, **prompt):
        found = self.ours.add_prompt(frame, object_id, **prompt)
        expected = self.theirs.add_prompt(frame, object_id, reverse=reverse, **prompt)
        self.compare(found, expected, [object_id])
        return found

    def propagate(self, start=None, reverse=False, count=None):
        runs = (each.propagate(start, reverse=reverse) for each in (self.ours, self.theirs))
        results = []
        for found, expected in itertools.islice(zip(*runs, strict=True), count):
            self.compare(found, expected, found.object_ids)
            results.append(found)
        return results


def three_objects(both):
    for object_id, prompt in ((7, CLICK), (2, BOX), (5, {"mask": MASK})):
        both.add_prompt(0, object_id, **prompt)
    results = both.propagate()
    assert [(r.frame, r.object_ids) for r in results] == [(n, [7, 2, 5]) for n in range(14)]
    return results


def test_points_a_box_and_a_mask_through_frames_in_which_objects_hide(pair):
    import torch

    results = three_objects(Both(*pair))
    present = np.array([result.present for result in results], int)
    assert {-1, 1} <= set(np.diff(present, axis=0).flat)
    for result, frame in zip(results, FRAMES, strict=True):
        logits = torch.tensor(result.logits)[None]
        expected = torch.nn.functional.interpolate(logits, (40, 56), mode="bilinear")[0] > 0
        assert (result.masks != expected.numpy()).sum() <= 1 and (result.image == frame).all()


@pytest.mark.wide
@pytest.mark.parametrize("mesh", [SHARDED, "data=2,pipeline=2,tensor=2", "fsdp=2,context=2"])
def test_on_a_mesh(mesh):
    both = Both(*load(mesh))
    three_objects(both)
    both.add_prompt(9, 7, **CLICK)
    both.propagate(8, reverse=True)


@pytest.mark.wide
def test_each_device_attends_for_its_own_objects_and_queries(monkeypatch):
    from jaxshard.kernels.attention import blockwise

    seen, tiling = set(), blockwise._Tiling.of
    monkeypatch.setattr(
        blockwise._Tiling,
        "of",
        lambda q, k, *a: seen.add((q.shape, k.shape[1])) or tiling(q, k, *a),
    )
    jax.clear_caches()
    _, model = load("data=2,tensor=2")
    assert shard_shapes(model.memory_attention.stack[0].mlp.up.kernel[...]) == {(video.WIDTH, 4)}
    tracker = js.Sam2VideoPredictor(model, FRAMES[:2])
    for object_id in (1, 2):
        tracker.add_prompt(0, object_id, **CLICK)
    list(tracker.propagate())
    assert ((1, 16 // 2, 1, video.WIDTH), 3 * 16 + 5 * 2) in seen


@pytest.mark.wide
def test_in_batches_as_on_a_gpu_each_bucket_compiles_once(pair, monkeypatch):
    traits = steps.traits(pair[1].layout)._replace(slow_to_allocate=False)
    monkeypatch.setattr(steps, "traits", lambda _: traits)
    both = Both(*pair)
    three_objects(both)
    with compilations() as compiled:
        both.add_prompt(0, 1, points=[(3, 4), (40, 30)])
        both.propagate()
    assert not compiled


def test_corrections_and_going_backwards_read_frames_that_were_dropped(pair, monkeypatch):
    monkeypatch.setattr(bank, "SPARE", 0)
    both = Both(*pair)
    both.add_prompt(3, 1, **BOX)
    both.propagate()
    both.propagate(reverse=True)
    both.add_prompt(10, 1, points=[(30, 20)])
    corrected = both.add_prompt(10, 1, points=[(30, 20), (5, 5)], labels=[1, 0])
    both.propagate(11)
    both.propagate(8, reverse=True, count=3)
    both.add_prompt(7, 1, reverse=True, mask=MASK)
    both.propagate(6, reverse=True)
    # transformers would track over the correction.
    np.testing.assert_array_equal(next(both.ours.propagate(10)).logits, corrected.logits)


@pytest.mark.parametrize(
    "overrides",
    [
        wide({}),
        wide({"max_cond_frame_num": 2, "memory_attention_num_attention_heads": 2}),
        wide(
            {
                "enable_occlusion_spatial_embedding": False,
                "enable_temporal_pos_encoding_for_object_pointers": False,
                "multimask_output_for_tracking": False,
                "memory_attention_downsample_rate": 2,
                "max_object_pointers_in_encoder": 16,  # more than there are frames
                "num_maskmem": 7,
            }
        ),
    ],
)
def test_several_conditioning_frames(overrides):
    both = Both(*load(**overrides))
    for frame, prompt in ((4, CLICK), (9, {"mask": MASK}), (2, BOX)):
        both.add_prompt(frame, 1, **prompt)
    both.propagate(0)
    both.propagate(9, reverse=True)


def test_objects_come_and_go_during_one_pass_over_an_iterator(pair):
    def alone(frame, **prompt):
        tracker = js.Sam2VideoPredictor(pair[1], FRAMES)
        tracker.add_prompt(frame, 0, **prompt)
        return {result.frame: result.logits[0] for result in tracker.propagate()}

    expected, taken = {1: alone(1, **CLICK), 2: alone(5, **BOX)}, []
    tracker = js.Sam2VideoPredictor(pair[1], (taken.append(0) or frame for frame in FRAMES))
    with compilations() as compiled:
        tracker.add_prompt(1, 1, **CLICK)
        for result in tracker.propagate():
            assert len(taken) <= result.frame + 3
            if result.frame == 5:
                result = tracker.add_prompt(5, 2, **BOX)
            assert result.object_ids == [1] * (result.frame <= 9) + [2] * (result.frame >= 5)
            for object_id, logits in zip(result.object_ids, result.logits, strict=True):
                np.testing.assert_array_equal(logits, expected[object_id][result.frame])
            if result.frame == 9:
                tracker.remove_object(1)
    assert result.frame == 13 and not compiled


@pytest.mark.parametrize(("kind", "length"), [(list, 125), wide(iter, 3000), wide("file", 500)])
def test_memory_does_not_grow(pair, kind, length, tmp_path):
    frames, path = [FRAMES[n % 14] for n in range(length)], tmp_path / "clip.mp4"
    if kind == "file":
        write_video(path, frames, 25)
    tracker = js.Sam2VideoPredictor(pair[1], path if kind == "file" else kind(frames))
    tracker.add_prompt(0, 1, **CLICK)
    held = []
    for result in tracker.propagate():
        if result.frame in (20, length - 5):
            tracker._encoded.pop(result.frame + 1, None)  # there only if it was decoded in time
            gc.collect()
            held.append((sum(array.nbytes for array in jax.live_arrays()), len(gc.get_objects())))
    assert held[1][0] == held[0][0] and held[1][1] - held[0][1] < 90


def test_what_is_refused_leaves_the_tracker_as_it_was(pair, tmp_path):
    def run(frames):
        tracker = js.Sam2VideoPredictor(pair[1], frames)
        with pytest.raises(ValueError, match="nothing to track"):
            tracker.propagate()
        with pytest.raises(ValueError, match="Frame 4 cannot be"):
            tracker.add_prompt(4, 1, **CLICK)
        tracker.add_prompt(0, 1, **CLICK)
        with pytest.raises(ValueError, match="ends before frame 20"):
            tracker.propagate(20)
        for message, prompt in {
            r"point \(57, 3\) lies outside the frame, which is 56 wide": {"points": (57, 3)},
            "centre of the box .* lies outside": {"box": (50, 0, 500, 9)},
            r"Give one \(left, top": {"box": (9, 9, 3, 3)},
            "Give each point 1": {"points": (3, 3), "labels": [2]},
            r"Give one of the frame's, \(40, 56\)": {"mask": MASK.T},
            "without points or a box": {"mask": MASK, **CLICK},
            "Give points, a box or a mask": {},
            "counted from 0": {"frame": -1, **CLICK},
            "ends before frame 20": {"frame": 20, **CLICK},
        }.items():
            with pytest.raises(ValueError, match=message):
                tracker.add_prompt(**{"frame": 1, "object_id": 2} | prompt)
        with pytest.raises(ValueError, match=r"no object 2. There are \[1\]"):
            tracker.remove_object(2)
        results = []
        for start, message in ((0, r"Frame 2 has the size \(8, 56\)"), (3, "Frame 4 cannot be")):
            with pytest.raises(ValueError, match=message):
                results += tracker.propagate(start)
        results += tracker.propagate(5)
        assert [result.frame for result in results] == [0, 1, 3, 5]
        return tracker, results[-1].logits

    (tmp_path / "4.png").write_text("no image")
    frames = [*FRAMES[:2], FRAMES[2][:8], FRAMES[3], tmp_path / "4.png", FRAMES[5]]
    for number in (0, 1, 2, 3, 5):
        Image.fromarray(frames[number]).save(tmp_path / f"{number}.png")
    tracker, logits = run(iter(frames))
    np.testing.assert_array_equal(logits, run(tmp_path)[1])
    for back in (tracker.propagate, lambda: tracker.add_prompt(3, 1, **CLICK)):
        with pytest.raises(ValueError, match="an iterator cannot go backwards"):
            back()
    with pytest.raises(ValueError, match="cannot be tracked backwards"):
        tracker.propagate(reverse=True)
    with pytest.raises(ValueError, match="ahead of the tracking"):
        tracker.add_prompt(500, 1, **CLICK)


def test_a_prompt_sees_the_weights_that_the_model_has_by_then():
    def logits(tracker):
        return tracker.add_prompt(0, 1, **CLICK).logits

    _, model = load()
    before = logits(tracker := js.Sam2VideoPredictor(model, FRAMES))
    weights = nnx.state(model.vision_encoder, nnx.Param)
    nnx.update(
        model.vision_encoder,
        jax.tree.map(lambda x: jax.device_put(0.9 * np.asarray(x), x.sharding), weights),
    )
    assert (before != logits(tracker)).any()
    np.testing.assert_array_equal(logits(tracker), logits(js.Sam2VideoPredictor(model, FRAMES)))


def test_the_checkpoint_loads_as_the_image_model_unless_asked():
    model = js.from_pretrained(video.checkpoint()[1])
    assert type(model) is js.Sam2Model
    with pytest.raises(TypeError, match=r"cls=js\.Sam2VideoModel"):
        js.Sam2VideoPredictor(model, FRAMES)


@pytest.mark.wide
def test_real_weights_at_a_quarter_of_the_size(optimised, tmp_path):
    """The cat passes behind the wall. An export opens in transformers, and tracks alike."""
    name = "facebook/sam2.1-hiera-tiny"
    model = js.from_pretrained(name, cls=js.Sam2VideoModel, image_size=256)
    js.save_pretrained(model, tmp_path)
    frames, masks = video.photographs(9)
    both = Both(transformers.Sam2VideoModel.from_pretrained(tmp_path), model, frames)
    both.add_prompt(0, 1, box=(170, 0, 410, 230))
    both.add_prompt(0, 2, mask=masks[0])
    results = both.propagate()
    assert not results[4].masks[1].any()
    found, true = results[-1].masks[1], masks[-1]
    assert (found & true).sum() / (found | true).sum() > 0.9
