"""The tracker's bookkeeping, with a stand-in for the model that hashes all that it reads."""

import gc
import itertools
import types
import zlib
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxshard.io.load import abstract_model
from jaxshard.models.sam2_video import Sam2VideoModel, bank, predictor
from jaxshard.models.sam2_video.bank import Bank, Entry
from tests.support import video

FRAMES = [np.full((2, 2, 3), number, "u1") for number in range(30)]
_frames, _objects = st.integers(0, 29), st.integers(0, 2)
ACTIONS = st.one_of(
    st.tuples(st.just("prompt"), _frames, _objects),
    st.tuples(st.just("track"), _frames, st.booleans(), st.integers(1, 30)),
    st.tuples(st.just("track"), _frames, st.booleans(), st.just(30)),
    st.tuples(st.just("remove"), _objects),
    st.tuples(st.just("prompt in the loop"), _frames, st.booleans(), st.integers(0, 8), _objects),
)


def _entry(*read):
    digest = zlib.crc32(repr(read).encode()) % 2**24
    return Entry(digest, digest, np.zeros((16, 16)), digest)


def _track(frame, objects, prompts=None):
    return [
        _entry(
            frame,
            prompts,
            [(age, e.features + 0) for age, e in memories],
            [(age, e.pointer) for age, e in pointers],
        )
        for memories, pointers, _ in objects
    ]


HASHING = types.SimpleNamespace(
    encode=lambda image, _: image[0, 0].tolist(), prompt=_entry, track=_track
)


@pytest.fixture(scope="module")
def model():
    return abstract_model(video.tiny_config(), cls=Sam2VideoModel)


@pytest.fixture(scope="module", autouse=True)
def _no_arrays():
    with mock.patch.multiple(
        predictor, enlarged=lambda *_: FRAMES[0][..., 0], eval_view=lambda m: m
    ):
        yield


def hashing_tracker(model, frames=FRAMES):
    tracker = predictor.Sam2VideoPredictor(model, frames)
    tracker._steps = lambda: HASHING
    return tracker


def play(model, actions):
    tracker, results = hashing_tracker(model), []
    for action, *arguments in actions:
        if action == "prompt":
            results.append(tracker.add_prompt(*arguments, points=(1, arguments[1])))
        elif action == "track":
            start, reverse, count = arguments
            results += itertools.islice(tracker.propagate(start, reverse=reverse), count)
        elif action == "prompt in the loop":
            start, reverse, behind, object_id = arguments
            for result in tracker.propagate(start, reverse=reverse):
                results.append(result)
                if result.frame % 7 == 3:
                    frame = np.clip(result.frame + (behind if reverse else -behind), 0, 29)
                    object_id = (object_id + 1) % 4
                    results.append(tracker.add_prompt(frame, object_id, points=(0, start / 30)))
        elif arguments[0] in tracker.object_ids:
            tracker.remove_object(*arguments)
    return [(r.frame, r.object_ids, r.object_score_logits.tolist()) for r in results]


@settings(max_examples=25)
@given(st.lists(ACTIONS, min_size=8, max_size=14))
def test_any_session_gives_what_it_would_if_nothing_were_dropped(model, actions):
    actions = [("prompt", 12, 0), *actions]
    with mock.patch.object(bank, "SPARE", 1):
        found = play(model, actions)
    with mock.patch.object(Bank, "keep_near"):
        assert found == play(model, actions)


@pytest.mark.parametrize(("kind", "behind", "kept"), [(list, bank.SPARE, 1), (iter, 0, 0)])
def test_corrections_in_the_loop_repeat_no_tracking_and_hold_only_themselves(
    model, kind, behind, kept, monkeypatch
):
    tracker, calls, held = hashing_tracker(model, kind(FRAMES * 10)), [], {}
    monkeypatch.setattr(HASHING, "track", lambda *call: calls.append(len(call[1])) or _track(*call))
    for object_id in (1, 2):
        tracker.add_prompt(0, object_id, (1, 1))
    for result in tracker.propagate():
        if result.frame and not result.frame % 20:
            tracker.add_prompt(result.frame - behind, 1, (1, 1))
        if result.frame in (41, 281):
            gc.collect()
            held[result.frame] = sum(type(each) is Entry for each in gc.get_objects())
    assert held[281] - held[41] == 12 * kept
    assert sum(calls) == 2 * 299 + 14 * (2 if behind else 1)  # a prompt shows the other object too
