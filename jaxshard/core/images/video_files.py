"""Reading a video file's frames in any order, and writing one, with PyAV."""

import bisect
import contextlib
import zlib
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from av import VideoFrame
    from av.container import InputContainer

_REWOUND = 16  # frames that are kept after going back, so that reading backwards seeks seldom
_KEY_FRAME_GAP = 8  # at least, between those that are noted; in some formats every frame is one
_CODECS = dict.fromkeys((".mp4", ".mov", ".mkv", ".avi"), "h264") | {".webm": "libvpx-vp9"}
SUFFIXES = tuple(_CODECS)  # of the files that can be written


def require_pyav() -> ModuleType:
    """Returns the `av` module, or says how to install it."""
    try:
        import av
    except ImportError:
        raise ImportError("A video file needs PyAV. Run: pip install 'jaxshard[video]'") from None
    return av


class _KeyFrame(NamedTuple):
    number: int
    timestamp: int | None = None  # None for the start of the file
    checksum: int = 0  # since timestamps repeat where recordings were joined


class VideoFile:
    """A file's first video stream, as upright 8-bit RGB arrays.

    Frames are numbered by counting them as they are decoded, since timestamps may be uneven. Going
    back seeks to a key frame whose number is known from that count.
    """

    can_rewind = True

    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise FileNotFoundError(f"There is no video or folder {str(path)!r}.")
        self._path = path.absolute()
        self._key_frames: list[_KeyFrame] = [_KeyFrame(0)]
        self._display: np.ndarray | None = None
        self._rewound: dict[int, VideoFrame] = {}
        self._decoded: Iterator[tuple[int, VideoFrame]] = iter(())
        self._next: float = np.inf  # the number that `_decoded` yields next, if it has not failed
        self._end: float = np.inf  # the number of frames, once that is known
        with self._decoding(), _opened(self._path) as container:
            if not container.streams.video:
                raise ValueError(f"{str(path)!r} has no video stream. Give a video file.")
            stream = container.streams.video[0]
            rate = stream.average_rate or stream.guessed_rate
            self.rate, self.expected_length = float(rate) if rate else None, stream.frames or None

    def count_up_to(self, most: int) -> int:
        with contextlib.suppress(ValueError):  # it is raised again when that frame is needed
            self.read(most - 1)
        return int(min(most, self._end))

    def read(self, index: int) -> np.ndarray | None:
        """The frame, or None past the end."""
        with self._decoding():
            if (frame := self._rewound.get(index) or self._decode_up_to(index)) is None:
                return None
            if self._display is None:  # once, since a frame whose side data is read is freed late
                matrix = frame.side_data.get("DISPLAYMATRIX")
                self._display = np.eye(3) if matrix is None else np.frombuffer(bytes(matrix), "i4")
            return _upright(frame.to_ndarray(format="rgb24"), self._display.reshape(3, 3))

    def _decode_up_to(self, index: int) -> "VideoFrame | None":
        if index >= self._end:
            return None
        first = max(0, index - _REWOUND + 1) if index < self._next else index
        place = bisect.bisect(self._key_frames, first, key=lambda key_frame: key_frame.number)
        if not (start := self._key_frames[place - 1]).number <= self._next <= index:
            self._decoded, self._next = _frames_from(self._path, start), start.number
        self._rewound, count, self._next = {}, self._next, np.inf
        for number, frame in self._decoded:
            count = number + 1
            is_new = number >= self._key_frames[-1].number + _KEY_FRAME_GAP
            if is_new and frame.key_frame and frame.pts is not None:
                self._key_frames.append(_KeyFrame(number, frame.pts, _checksum(frame)))
            if number >= first:
                self._rewound[number] = frame
            if number == index:
                self._next = count
                return frame
        self._end = count
        return None

    @contextlib.contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except require_pyav().FFmpegError as error:
            raise ValueError(
                f"{str(self._path)!r} cannot be decoded: {error.strerror}. Check that it is a "
                "whole video file."
            ) from None


def _opened(path: Path) -> "InputContainer":
    return require_pyav().open(str(path), metadata_errors="ignore")  # old files' tags are not UTF-8


def _checksum(frame: "VideoFrame") -> int:
    return zlib.crc32(frame.to_ndarray(format="gray").tobytes())


def _upright(image: np.ndarray, display: np.ndarray) -> np.ndarray:
    """Turns and mirrors by FFmpeg's display matrix, by which a pixel's (x, y, 1) is multiplied."""
    if abs(display[0, 1]) > abs(display[0, 0]):
        image, display = image.swapaxes(0, 1), display[[1, 0]]
    return image[:: -1 if display[1, 1] < 0 else 1, :: -1 if display[0, 0] < 0 else 1]


def _frames_from(path: Path, start: _KeyFrame) -> "Iterator[tuple[int, VideoFrame]]":
    """Numbered frames from a key frame on."""
    number, timestamp, checksum = start
    with _opened(path) as container:
        stream = container.streams.video[0]
        frames = container.decode(stream)
        if timestamp is None:
            yield from enumerate(frames)
            return
        container.seek(timestamp, stream=stream)
        frame = next((f for f in frames if f.pts is None or f.pts >= timestamp), None)
        if frame is not None and (frame.pts, _checksum(frame)) == (timestamp, checksum):
            yield number, frame
            yield from enumerate(frames, number + 1)
            return
    yield from _frames_from(path, _KeyFrame(0))  # in some formats a seek lands too late


def write_video(path: Path, images: Iterable[np.ndarray], rate: float) -> None:
    """Encodes 8-bit RGB frames. An odd height or width grows by a pixel, as players need.

    If `images` fails, the file is a whole video of the frames that it gave.
    """
    av = require_pyav()
    with av.open(str(path.absolute()), "w") as container:
        codec = _CODECS[path.suffix.lower()]
        stream = container.add_stream(codec, Fraction(rate).limit_denominator(1001))
        try:
            for number, image in enumerate(images):
                even = np.pad(image, [(0, n % 2) for n in (*image.shape[:2], 0)], mode="edge")
                if not number:
                    stream.height, stream.width = even.shape[:2]
                container.mux(stream.encode(av.VideoFrame.from_ndarray(even, format="rgb24")))
        finally:
            container.mux(stream.encode())
