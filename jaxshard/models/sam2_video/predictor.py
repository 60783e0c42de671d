"""Following objects through a video of any length, in the frames' own pixel coordinates."""

import itertools
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxshard.core.images.files import ImageLike
from jaxshard.core.images.frames import Frames, FramesLike
from jaxshard.core.images.levels import ValueRange
from jaxshard.core.progress import ProgressBar
from jaxshard.core.trees import eval_view
from jaxshard.models.sam2_video.bank import Bank, Entry, Pass, Prompted, Reach
from jaxshard.models.sam2_video.model import Levels, Sam2VideoModel
from jaxshard.models.sam2_video.prompts import fitted_clicks, fitted_mask
from jaxshard.models.sam2_video.steps import Steps, enlarged

_AHEAD = 2  # frames that are decoded before they are needed
_MOST_SKIPPED = 64  # an iterator's frames that are held when a prompt is ahead of the tracking


class FrameMasks(NamedTuple):
    """Where the objects are in one frame. The arrays have a row for each of `object_ids`."""

    frame: int
    object_ids: list[int]  # in the order in which they were added
    masks: np.ndarray  # [objects, height, width], boolean
    logits: np.ndarray  # at low resolution; all -1024 for an object that is absent
    present: np.ndarray  # [objects], false for one that is hidden or has left
    object_score_logits: np.ndarray  # [objects], above zero where it is present
    image: np.ndarray  # the frame itself, [height, width, 3] in 8 bits


class _Frame(NamedTuple):
    image: np.ndarray
    factor: float  # rescales its values


class Sam2VideoPredictor:
    """Tracks prompted objects with a `Sam2VideoModel` in eval mode, in memory that does not grow.

    Args:
        frames: A video file, a folder of images, or a sequence or an iterator of what
            `SamPredictor` takes. They are numbered from 0, and must all have one size.
        value_range: The values that become black and white, as for `SamPredictor`. Give one for
            frames of more than 8 bits, or each is scaled by its own range.
    """

    def __init__(
        self, model: Sam2VideoModel, frames: FramesLike, *, value_range: ValueRange | None = None
    ) -> None:
        if not isinstance(model, Sam2VideoModel):
            raise TypeError(
                f"Sam2VideoPredictor needs a Sam2VideoModel, not a {type(model).__name__}. Load "
                "one with js.from_pretrained(name, cls=js.Sam2VideoModel)."
            )
        self.model, (channels, self._side, _) = eval_view(model), model.image_shape
        if channels != 3:
            raise ValueError(f"The model has num_channels = {channels}, but frames are RGB.")
        settings = model.preprocessing.from_files(model.origin.files, self._side, video=True)

        def opened(image: ImageLike) -> _Frame:
            pil, factor = settings.opened(image, value_range)
            return _Frame(np.asarray(pil), factor)

        self._settings, self._frames = settings, Frames(frames, opened)
        self.frame_size: tuple[int, int] = self._frames[0].image.shape[:2]
        settings.reshaped(*self.frame_size)  # refuses a size that the settings do not allow
        self._reach = Reach.of(model.config)
        self._span = max(1, self._frames.count_up_to(self._reach.pointers + 1) - 1)
        self._banks: dict[int, Bank] = {}
        self._passes: list[Pass] = []
        self._encoded: dict[int, Levels] = {}  # the present frame, and perhaps the next
        self._weights: list[weakref.ref[jax.Array]] = []  # with which they were encoded
        self._shown: tuple[int, dict[int, Entry]] = (-1, {})  # the last result's frame and entries

    @property
    def object_ids(self) -> list[int]:
        """The objects, in the order in which they were added."""
        return list(self._banks)

    @property
    def frame_rate(self) -> float | None:
        """Frames a second, if the frames are those of a video file."""
        return self._frames.source.rate

    def add_prompt(
        self,
        frame: int,
        object_id: int,
        points: ArrayLike | None = None,
        labels: ArrayLike | None = None,
        box: ArrayLike | None = None,
        *,
        mask: ArrayLike | None = None,
    ) -> FrameMasks:
        """Adds an object or corrects one, and returns all the objects' masks in that frame.

        It replaces any earlier prompt for this object in this frame.

        Args:
            points: One (x, y) or a list of them, in the frame's pixels.
            labels: For each point 1 (foreground, the default) or 0 (background).
            box: (left, top, right, bottom).
            mask: A binary mask of the frame's size, in place of points and a box.
        """
        frame = _number(frame, "frame")
        if mask is None:
            clicks = fitted_clicks(points, labels, box, self.frame_size, self._side)
        elif points is None and labels is None and box is None:
            mask = fitted_mask(mask, self.frame_size, self._side)
        else:
            raise ValueError("A mask is taken as the answer, so give it without points or a box.")
        if self._banks and (ahead := self._frames.skipped_by(frame)) > _MOST_SKIPPED:
            raise ValueError(
                f"Frame {frame} is {ahead} ahead of the tracking, and an iterator's frames cannot "
                "be read again. Add this prompt when propagate gets there, or pass a list, a "
                "folder or a file."
            )
        self._hold_frames_up_to(frame)
        steps, picture = self._steps(), self._read(frame)
        last = next((each for each in reversed(self._passes) if frame in each.frames), None)
        step, bank = last.frames.step if last else 1, self._banks.get(object_id, Bank(self._reach))
        was_tracked = last is not None and frame in last.frames_of(object_id)
        corrects = was_tracked and frame not in bank.conditioning
        shown = self._shown[1] if self._shown[0] == frame else {}
        others = {n: b for n, b in self._banks.items() if n != object_id and n not in shown}
        readers = {n: b for n, b in others.items() if not b.prompted(frame)}
        self._restore(steps, readers | ({object_id: bank} if corrects else {}), frame, step)
        levels = self._levels(steps, frame, picture)
        if mask is not None:
            entry = steps.adopt(levels, np.asarray(mask))
        elif corrects:
            (entry,) = steps.track(levels, [bank.recall(frame, step)], clicks)
        else:
            entry = steps.prompt(levels, clicks)
        found = shown | self._find(steps, others, frame, step, picture) | {object_id: entry}
        bank.add(prompt := Prompted(frame, entry, corrects))
        self._banks[object_id] = bank
        for each in self._passes[-1:]:
            each.note(object_id, prompt, self._reach)
        return self._show(frame, found, picture)()

    def remove_object(self, object_id: int) -> None:
        """Forgets an object and its prompts. The others are tracked as if it had never been."""
        if object_id not in self._banks:
            raise ValueError(f"There is no object {object_id!r}. There are {self.object_ids}.")
        self._shown[1].pop(object_id, None)
        del self._banks[object_id]
        for each in self._passes:
            each.remove(object_id)

    def propagate(
        self, start: int | None = None, *, reverse: bool = False, progress: bool = True
    ) -> Iterator[FrameMasks]:
        """Yields each frame's masks. Objects may be added, corrected and removed in between.

        Args:
            start: The first frame; by default the earliest that has a prompt.
            reverse: Goes from there back to frame 0, and not on to the end.
            progress: Shows a bar, in a terminal or a notebook.
        """
        if start is None and not self._banks:
            raise ValueError("There is nothing to track yet. Call add_prompt first.")
        start = self._first_prompt() if start is None else _number(start, "start")
        if reverse and not self._frames.source.can_rewind:
            raise ValueError(
                "An iterator's frames cannot be tracked backwards. Pass a list, a folder or a file."
            )
        self._hold_frames_up_to(start)
        self._read(start)  # so that a start that cannot be read fails here
        return self._propagate(start, -1 if reverse else 1, progress)

    def _propagate(self, start: int, step: int, progress: bool) -> Iterator[FrameMasks]:
        steps, length = self._steps(), self._frames.source.expected_length
        total = start + 1 if step < 0 else length and length - start
        numbers = range(start, -1, -1) if step < 0 else itertools.count(start)
        with ProgressBar(total=total, desc="Tracking", unit="frame", disable=not progress) as bar:
            for frame in numbers:
                if (picture := self._next(frame, step)) is None:
                    return
                self._restore(steps, self._banks, frame, step, progress)
                before = self._pass_for(frame, step)
                found = self._advance(steps, self._banks, frame, step, picture)
                self._record(before, frame)
                fetch = self._show(frame, found, picture)
                self._encode_ahead(steps, frame, frame + step)
                result = fetch()
                bar.update()
                yield result

    def _encode_ahead(self, steps: Steps, frame: int, following: int) -> None:
        """Has the device encode the next frame while the caller looks at this one."""
        self._encoded = {n: x for n, x in self._encoded.items() if n in (frame, following)}
        # Whether it is ready is a matter of timing, on which several processes would not agree.
        may = self._banks and jax.process_count() == 1
        picture = self._frames.if_ready(following) if may else None
        if picture and picture.image.shape[:2] == self.frame_size:
            self._encoded[following] = self._encoded.get(following) or steps.encode(*picture)

    def _steps(self) -> Steps:
        """Made for each call, so that it has the weights that the model has by then."""
        steps = Steps(self.model, self._settings, self._span)
        if not all(map(operator.is_, steps.weights, (old() for old in self._weights))):
            self._encoded = {}
        self._weights = [weakref.ref(array) for array in steps.weights]
        return steps

    def _first_prompt(self) -> int:
        return min(min(bank.conditioning) for bank in self._banks.values())

    def _hold_frames_up_to(self, frame: int) -> None:
        """Holds a frame, and the few of an iterator's that come before it and may yet be wanted."""
        skipped = self._frames.skipped_by(frame)
        self._frames.hold(range(frame - skipped if skipped <= _MOST_SKIPPED else frame, frame + 1))

    def _next(self, frame: int, step: int) -> _Frame | None:
        """A frame, or None past the end. The decoding of those that follow it starts."""
        self._frames.hold(range(frame, max(-1, frame + step * (_AHEAD + 1)), step))
        return self._read(frame) if self._frames.has(frame) else None

    def _read(self, frame: int) -> _Frame:
        picture = self._frames[frame]
        if (size := picture.image.shape[:2]) != self.frame_size:
            raise ValueError(
                f"Frame {frame} has the size {size}, but the first has {self.frame_size}. Resize "
                "it, or go on from the next with propagate(start=...)."
            )
        return picture

    def _levels(self, steps: Steps, frame: int, picture: _Frame) -> Levels:
        self._encoded = {frame: self._encoded.get(frame) or steps.encode(*picture)}
        return self._encoded[frame]

    def _find(
        self, steps: Steps, banks: dict[int, Bank], frame: int, step: int, picture: _Frame
    ) -> dict[int, Entry]:
        """The objects' entries for a frame. One that was prompted there keeps that answer."""
        found = {n: entry for n, bank in banks.items() if (entry := bank.prompted(frame))}
        if rest := [n for n in banks if n not in found]:
            recalled = [banks[n].recall(frame, step) for n in rest]
            entries = steps.track(self._levels(steps, frame, picture), recalled)
            found |= dict(zip(rest, entries, strict=True))
        return found

    def _advance(
        self, steps: Steps, banks: dict[int, Bank], frame: int, step: int, picture: _Frame
    ) -> dict[int, Entry]:
        """`_find`, after which the banks remember this frame, and forget what is out of reach."""
        found = self._find(steps, banks, frame, step, picture)
        for n, bank in banks.items():
            if not bank.prompted(frame):
                bank.tracked[frame] = found[n]
            bank.keep_near(frame)
        return found

    def _pass_for(self, frame: int, step: int) -> Pass:
        """The pass that this frame continues, or else a new one, which is not recorded yet."""
        if self._passes and self._passes[-1].continues_at(frame, step):
            return self._passes[-1]
        banks = {n: bank.copy_for(frame, step) for n, bank in self._banks.items()}
        return Pass(range(frame, frame, step), banks)

    def _record(self, current: Pass, frame: int) -> None:
        """Adds a frame to its pass, and drops the passes that will never be needed again."""
        current.frames = range(
            current.frames.start, frame + current.frames.step, current.frames.step
        )
        if self._frames.source.can_rewind:
            self._passes = [each for each in self._passes if not current.covers(each)] + [current]
        else:  # no frame comes again, so it is enough to know that this one was tracked
            self._passes = [Pass(range(frame, frame + 1), dict(self._banks))]
            for bank in self._banks.values():
                bank.drop_corrections_before(frame)

    def _restore(
        self, steps: Steps, banks: dict[int, Bank], frame: int, step: int, progress: bool = True
    ) -> None:
        """Tracks again whatever `frame` reads that was once tracked, and has been dropped since."""
        lacking = {(n, other) for n, bank in banks.items() for other in bank.lacks(frame, step)}
        for old in reversed(self._passes) if lacking else ():
            if not (wanted := {(n, other) for n, other in lacking if other in old.frames_of(n)}):
                continue
            lacking -= wanted
            object_ids = [n for n in banks if n in dict(wanted)]
            for n in object_ids:
                banks[n].keep_near(frame, self._passes[-1].frames[-1])
            with ProgressBar(desc="Tracking again", unit="frame", disable=not progress) as bar:
                for other, again in old.replay(object_ids):
                    self._next(other, old.frames.step)
                    found = self._advance(steps, again, other, old.frames.step, self._read(other))
                    for n in (n for n in again if (n, other) in wanted):
                        banks[n].tracked[other] = found[n]
                        wanted.remove((n, other))
                    jax.block_until_ready(found)  # or the queue of work would hold every frame
                    bar.update()
                    if not wanted:
                        break

    def _show(
        self, frame: int, found: dict[int, Entry], picture: _Frame
    ) -> Callable[[], FrameMasks]:
        """Starts the device on a frame's result. The function that this returns waits for it."""
        self._shown, ids = (frame, found), self.object_ids
        logits, scores = [found[n].logits for n in ids], [found[n].object_score for n in ids]
        pending = [enlarged(each, self.frame_size) for each in logits], logits, scores

        def fetch() -> FrameMasks:
            masks, logits, scores = jax.device_get(pending)
            masks = np.array(masks, bool).reshape(-1, *self.frame_size)
            logits = np.array(logits, np.float32).reshape(-1, *self.model.mask_size)
            scores = np.array(scores, np.float32)
            return FrameMasks(frame, ids, masks, logits, scores > 0, scores, picture.image)

        return fetch


def _number(frame: int, name: str) -> int:
    if not isinstance(frame, int | np.integer) or frame < 0:
        raise ValueError(f"{name}={frame!r}: give a frame's number, counted from 0.")
    return int(frame)
