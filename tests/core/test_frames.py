"""Frames from video files and folders."""

import sys
import threading

import av
import numpy as np
import pytest
from PIL import Image

from jaxshard.core.images.frames import Frames
from jaxshard.core.images.video_files import VideoFile, write_video
from tests.support import wide_but

COUNT = 70


def encode(path, codec="h264", rotation=0, mirror=False, colour=(255, 200, 0), **options):
    """A bar that moves, with short groups of pictures, B-frames and uneven timestamps."""
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, 25, {"g": "9", "bf": "2"}, width=80, height=48)
        container.metadata["title"] = "Cafe"
        if rotation or mirror:
            stream.set_display_rotation(rotation, hflip=mirror)
        for number in range(COUNT):
            image = np.zeros((48, 80, 3), "u1")
            image[:24, number : number + 8] = colour
            frame = av.VideoFrame.from_ndarray(image)
            frame.pts = number + number // 20 * 7
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize(
    ("name", "codec"),
    wide_but(
        [("a.mp4", "h264"), ("a.ts", "h264")],
        [
            *(("a.mp4", "h264"), ("a.ts", "h264"), ("a.mkv", "h264"), ("a.h264", "h264")),
            *(("a.avi", "mpeg4"), ("a.avi", "h264"), ("a.mpg", "mpeg2video")),
            ("a.webm", "libvpx-vp9"),
        ],
    ),
)
def test_a_file_gives_the_same_frames_in_any_order(name, codec, tmp_path):
    with av.open(str(encode(tmp_path / name, codec))) as container:
        expected = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    file, shuffled = VideoFile(tmp_path / name), np.random.default_rng(0).integers(0, COUNT + 5, 40)
    assert len(expected) == COUNT and file.count_up_to(16) == 16
    for index in [*range(COUNT + 1), *range(COUNT, -1, -1), *shuffled.tolist()]:
        np.testing.assert_array_equal(file.read(index), expected[index] if index < COUNT else None)
    assert file.count_up_to(100) == COUNT


def test_joined_recordings_whose_timestamps_repeat_are_read_backwards(tmp_path):
    parts = (encode(tmp_path / "a.ts", "mpeg2video", colour=(level,) * 3) for level in (90, 250))
    (tmp_path / "both.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    file = VideoFile(tmp_path / "both.ts")
    expected = [file.read(number) for number in range(2 * COUNT)]
    for number in range(2 * COUNT - 1, -1, -7):
        np.testing.assert_array_equal(file.read(number), expected[number])


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("turns", [-1, 0, 1, 2])  # anticlockwise
def test_a_phone_s_video_is_turned_upright(turns, mirror, tmp_path):
    stored = VideoFile(encode(tmp_path / "a.mp4", "mpeg4")).read(0)
    frame = VideoFile(encode(tmp_path / "é 100%d.mp4", "mpeg4", 90 * turns, mirror)).read(0)
    np.testing.assert_array_equal(frame, np.rot90(stored, turns)[:, :: -1 if mirror else 1])


def test_a_title_in_latin_1_does_no_harm(tmp_path):
    path = encode(tmp_path / "a.avi", "mpeg4")
    path.write_bytes(path.read_bytes().replace(b"Cafe", "Café".encode("latin-1"), 1))
    assert VideoFile(path).count_up_to(100) == COUNT


def test_the_reading_thread_neither_outlives_its_frames_nor_holds_up_the_exit():
    before = set(threading.enumerate())
    frames = Frames([1, 2], str)
    (thread,) = set(threading.enumerate()) - before
    assert frames[1] == "2" and thread.daemon
    del frames
    thread.join(60)
    assert not thread.is_alive()


def test_what_is_written_reads_back(tmp_path):
    images = [np.full((33, 47, 3), (200, 10 * number, 30), "u1") for number in range(5)]
    write_video(tmp_path / "a.mp4", iter(images), 30000 / 1001)
    file = VideoFile(tmp_path / "a.mp4")
    assert (file.count_up_to(16), round(file.rate, 2)) == (5, 29.97)
    assert np.abs(file.read(4)[:33, :47].astype(int) - images[4]).max() < 8


def test_a_damaged_file_is_named_and_its_earlier_frames_stay_readable(tmp_path):
    content = encode(tmp_path / "a.mp4", movflags="faststart").read_bytes()
    (tmp_path / "cut.mp4").write_bytes(content[: len(content) * 3 // 4])
    frames = Frames(tmp_path / "cut.mp4", np.asarray)
    with pytest.raises(
        ValueError, match=r"Frame \d\d cannot be read. .*cut.mp4' cannot be decoded"
    ):
        all(map(frames.has, range(COUNT)))
    np.testing.assert_array_equal(frames[3], VideoFile(tmp_path / "a.mp4").read(3))
    (tmp_path / "text.mp4").write_text("no video")
    with pytest.raises(ValueError, match="text.mp4' cannot be decoded"):
        Frames(tmp_path / "text.mp4", np.asarray)


def test_a_folder_is_read_in_natural_order(tmp_path):
    with pytest.raises(FileNotFoundError, match="has no images"):
        Frames(tmp_path, str)
    names = ["f1.PNG", "F2.jpg", "f10.png", "f010b.png"]
    for name in (*names, "._f1.png", "notes.txt"):
        (tmp_path / name).touch()
    frames = Frames(str(tmp_path), lambda path: path.name)
    assert [frames[number] for number in range(4)] == names and not frames.has(4)
    (tmp_path / "F2.png").touch()
    with pytest.raises(ValueError, match="'F2.png' would both be frames"):
        Frames(tmp_path, str)


def test_what_is_no_video_is_refused(tmp_path, monkeypatch):
    for image in (np.zeros((9, 9, 3)), Image.new("RGB", (9, 9))):
        with pytest.raises(ValueError, match="a single image"):
            Frames(image, str)
    with pytest.raises(ValueError, match="Frame 1 cannot be read. It is None"):
        Frames(iter([1, None]), str).has(1)
    with pytest.raises(FileNotFoundError, match="no video or folder"):
        Frames(tmp_path / "a.mp4", str)
    (tmp_path / "a.mp4").touch()
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ImportError, match=r"jaxshard\[video\]"):
        Frames(tmp_path / "a.mp4", str)
