"""The frames of a video, from a file, a folder, a sequence or an iterator, decoded ahead of use."""

import itertools
import os
import queue
import re
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from PIL import Image

from jaxshard.core.images.files import ImageLike
from jaxshard.core.images.video_files import VideoFile
from jaxshard.core.paths import local_path
from jaxshard.core.text import printable

T = TypeVar("T")
FramesLike = str | os.PathLike | Iterable[ImageLike]
_IMAGE_SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpeg", ".jpg"),
    *(".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"),
}


class FrameSource(Protocol):
    """Where frames come from."""

    can_rewind: bool
    expected_length: int | None  # for a progress bar; a file's header may be wrong
    rate: float | None  # frames a second

    def read(self, index: int) -> ImageLike | None:
        """The frame, or None past the end."""

    def count_up_to(self, most: int) -> int:
        """The number of frames, or `most` if there are more, or if that cannot be known."""


class _Listed(FrameSource):
    can_rewind, rate = True, None

    def __init__(self, images: Sequence[ImageLike]) -> None:
        self._images, self.expected_length = images, len(images)

    def read(self, index: int) -> ImageLike | None:
        if index >= len(self._images):
            return None
        return _not_none(self._images[index])

    def count_up_to(self, most: int) -> int:
        return min(len(self._images), most)


class _Streamed(FrameSource):
    can_rewind, expected_length, rate = False, None, None

    def __init__(self, images: Iterable[ImageLike]) -> None:
        self._images, self._passed = iter(images), 0

    def read(self, index: int) -> ImageLike | None:
        """Indices must rise."""
        skipped, self._passed = index - self._passed, index + 1
        return next(map(_not_none, itertools.islice(self._images, skipped, None)), None)

    def count_up_to(self, most: int) -> int:
        return most


def _not_none(image: ImageLike | None) -> ImageLike:
    if image is None:  # as OpenCV gives for a frame that it failed to read
        raise ValueError("It is None, and not an image.")
    return image


def _natural(path: Path) -> tuple[list[str | int], str]:
    """Sorts 2.jpg before 10.jpg."""
    parts = re.split(r"(\d+)", path.stem.casefold())
    return [int(part) if n % 2 else part for n, part in enumerate(parts)], path.name


def _in_order(images: list[Path]) -> list[Path]:
    images = sorted(images, key=_natural)
    for first, second in itertools.pairwise(images):
        if first.stem == second.stem:
            raise ValueError(
                f"{str(first)!r} and {second.name!r} would both be frames. Keep masks and copies "
                "in another folder, or pass a list of the frames' paths."
            )
    return images


def _open(frames: FramesLike) -> FrameSource:
    if isinstance(frames, str | os.PathLike):
        if not (path := local_path(frames)).is_dir():
            return VideoFile(path)
        files = (file for file in path.absolute().iterdir() if not file.name.startswith("."))
        if images := [file for file in files if file.suffix.lower() in _IMAGE_SUFFIXES]:
            return _Listed(_in_order(images))
        raise FileNotFoundError(f"{str(path)!r} has no images. Give the folder of the frames.")
    shape: tuple[int, ...] = getattr(frames, "shape", ())
    is_one_image = isinstance(frames, Image.Image) or len(shape) == 2
    if is_one_image or (len(shape) == 3 and shape[2] in (3, 4)):
        raise ValueError("frames is a single image. Give a list of them, even if it has only one.")
    if isinstance(frames, Mapping | bytes | set):
        raise TypeError(f"frames is a {type(frames).__name__}. Give a list of images, or a path.")
    is_listed = hasattr(frames, "__len__") and hasattr(frames, "__getitem__")
    return _Listed(frames) if is_listed else _Streamed(frames)  # type: ignore[arg-type]


class _Reader:
    """Runs calls in order on a daemon thread. An executor's would keep Python from exiting for as
    long as an iterator waits for its next frame.
    """

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Future, Callable, int] | None] = queue.SimpleQueue()
        threading.Thread(None, _serve, "jaxshard-frames", [self._calls], daemon=True).start()
        weakref.finalize(self, self._calls.put, None)

    def submit(self, function: Callable[[int], T], index: int) -> Future[T]:
        self._calls.put((future := Future[T](), function, index))
        return future


def _serve(calls: queue.SimpleQueue) -> None:
    for future, function, index in iter(calls.get, None):
        try:
            future.set_result(function(index))
        except BaseException as error:
            future.set_exception(error)
        del future, function  # which would keep the frames alive


class Frames(Generic[T]):
    """Numbered frames, each passed through `convert`. A thread reads those that `hold` names."""

    def __init__(self, frames: FramesLike, convert: Callable[[ImageLike], T]) -> None:
        self.source, self._convert = _open(frames), convert
        self._reader = _Reader()
        self._held: dict[int, Future[T | None]] = {}

    @property
    def first_held(self) -> int:
        """An iterator's frames before this one are gone."""
        return min(self._held, default=0)

    def skipped_by(self, index: int) -> int:
        """How many of an iterator's frames would be lost by holding only this one."""
        return 0 if self.source.can_rewind else max(0, index - self.first_held)

    def count_up_to(self, most: int) -> int:
        return self._reader.submit(self.source.count_up_to, most).result()

    def hold(self, indices: Sequence[int]) -> None:
        """Starts to read these frames, and drops the others, but for an iterator's later ones."""
        old = self._held
        if self.source.can_rewind:
            self._held = {n: old[n] for n in indices if n in old and not _has_failed(old[n])}
        elif indices[0] < self.first_held:
            raise ValueError(
                f"Frame {indices[0]} has passed, and an iterator cannot go backwards. Go on from "
                f"frame {self.first_held} or later, or pass a list, a folder or a file."
            )
        else:
            self._held = {n: future for n, future in old.items() if n >= indices[0]}
        for index in indices:
            if index not in self._held:
                self._held[index] = self._reader.submit(self._read, index)

    def has(self, index: int) -> bool:
        """False past the end. It waits for the frame, and raises if that cannot be read."""
        if index not in self._held:
            self.hold([index])
        return self._held[index].result() is not None

    def __getitem__(self, index: int) -> T:
        if not self.has(index):
            raise ValueError(f"The video ends before frame {index}. Frames are counted from 0.")
        return self._held[index].result()  # type: ignore[return-value]

    def if_ready(self, index: int) -> T | None:
        """A frame that has been read by now, with no waiting and no error."""
        future = self._held.get(index)
        return future.result() if future and future.done() and not future.exception() else None

    def _read(self, index: int) -> T | None:
        try:
            image = self.source.read(index)
            return None if image is None else self._convert(image)
        except (ValueError, OSError) as error:
            raise ValueError(printable(f"Frame {index} cannot be read. {error}")) from error


def _has_failed(future: Future) -> bool:
    return future.done() and future.exception() is not None
