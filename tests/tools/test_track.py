"""`jaxshard track`."""

import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import jaxshard as js
from jaxshard.cli import main
from jaxshard.core.images.video_files import VideoFile, write_video
from jaxshard.tools.cli.track import parse_prompts
from tests.support import video


def test_prompts_are_gathered_by_object_and_frame():
    given = {"point": ["4,5", "7@3:1,2.5"], "background": ["7@3:6,6"], "box": ["2:-1,0,9,9"]}
    assert parse_prompts(given) == {
        (0, 8): {"points": [[4, 5]], "labels": [1]},
        (3, 7): {"points": [[1, 2.5], [6, 6]], "labels": [1, 0]},
        (0, 2): {"box": [-1, 0, 9, 9]},
    }
    for message, wrong in {
        "Say what to track": {"box": None},
        "Write it like X,Y": {"point": ["1,2,3"]},
        "Write it like LEFT": {"box": [""]},
        "Say which object": {"background": ["1,2"]},
        "has --box twice": {"box": ["1:0,0,2,2", "1@0:0,0,3,3"]},
    }.items():
        with pytest.raises(ValueError, match=message):
            parse_prompts(wrong)


@pytest.mark.parametrize(
    ("name", "inside", "outside"),
    [
        ("labels.png", 1, 0),
        ("lossy.jpg", 255, 0),
        ("opaque.png", (200, 0, 0, 255), (0, 0, 0, 255)),
        ("layer.png", (0, 0, 0, 100), (0, 0, 0, 0)),
    ],
)
def test_a_mask_is_what_is_painted(name, inside, outside, tmp_path):
    mask = np.hypot(*np.ogrid[-15:25, -30:26]) < 11
    Image.fromarray(np.array([outside, inside], "u1")[mask.astype(int)]).save(tmp_path / name)
    (prompt,) = parse_prompts({"mask": [str(tmp_path / name)]}).values()
    np.testing.assert_array_equal(prompt["mask"], mask)


@pytest.mark.oracle
def test_it_writes_the_predictor_s_masks_or_a_video_and_replaces_nothing_else(tmp_path, capsys):
    def track(out, *more, status="0"):
        prompts = "--point", "9,9", "--box", "3@2:20,4,50,30", "--model", folder
        with pytest.raises(SystemExit, match=status):
            main(["track", str(clip), str(tmp_path / out), *prompts, *more])
        return capsys.readouterr().err

    folder, clip = video.checkpoint()[1], tmp_path / "clip.mp4"
    write_video(clip, video.noise(6), 12)
    tracker = js.Sam2VideoPredictor(js.from_pretrained(folder, cls=js.Sam2VideoModel), clip)
    tracker.add_prompt(0, 4, (9, 9))
    tracker.add_prompt(2, 3, box=(20, 4, 50, 30))
    track("masks")
    track("shown.mp4")
    shown = VideoFile(tmp_path / "shown.mp4")
    assert (shown.count_up_to(16), shown.rate) == (6, 12)
    for result in tracker.propagate():
        for object_id, mask in zip(result.object_ids, result.masks, strict=True):
            written = Image.open(tmp_path / f"masks/{object_id}/{result.frame:05}.png")
            np.testing.assert_array_equal(written, mask)
    first = next(tracker.propagate())
    change = np.abs(shown.read(0).astype(int) - first.image).mean(-1)
    assert change[first.masks.any(0)].mean() > 1.5 * change[~first.masks.any(0)].mean()
    assert "pass --overwrite" in track("masks", status="1")
    assert "would replace the video" in track("clip.mp4", "--overwrite", status="1")
    (tmp_path / "masks/notes.txt").touch()
    assert "other things" in track("masks", "--overwrite", status="1")
    assert "must be a folder for masks" in track("shown.m4v", status="1")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["clip.mp4", "masks", "shown.mp4"]


@pytest.mark.oracle
def test_a_run_that_fails_keeps_its_frames_and_the_earlier_result(tmp_path, capsys):
    def track(out, object_id, status="0"):
        options = "--point", f"{object_id}:9,9", "--model", video.checkpoint()[1], "--overwrite"
        with pytest.raises(SystemExit, match=status):
            main(["track", str(frames), str(tmp_path / out), *options])
        return re.findall("The first 3 frames are kept in (.*)", capsys.readouterr().err)

    def held(folder):
        return {str(path.relative_to(folder)) for path in Path(folder).glob("[0-9]/*")}

    for folder in (frames := tmp_path / "frames", masks := tmp_path / "masks"):
        folder.mkdir()
    for number, frame in enumerate(video.noise(3)):
        Image.fromarray(frame).save(frames / f"{number}.png")
    (masks / ".DS_Store").touch()
    inode = masks.stat().st_ino
    track("masks", 1)
    track("masks", 2)
    expected = {f"2/0000{number}.png" for number in range(3)}
    assert held(masks) == expected and masks.stat().st_ino == inode
    assert sorted(path.name for path in masks.iterdir()) == [".DS_Store", "2"]
    (frames / "3.png").write_text("no image")
    (draft,) = track("masks", 5, status="1")
    assert held(masks) == expected and held(draft) == {"5" + name[1:] for name in expected}
    (draft,) = track("shown.mp4", 5, status="1")
    assert VideoFile(Path(draft)).count_up_to(9) == 3 and not (tmp_path / "shown.mp4").exists()
