"""What a tracker remembers of each object. It is plain bookkeeping on the host."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

from jaxtyping import Array, Float

from jaxshard.core.annotations import Config

SPARE = 10  # a frame this far behind the tracking can be corrected without tracking anything again


class Entry(NamedTuple):
    """One object in one frame. Parts that no frame will read are dropped."""

    pointer: Float[Array, " width"]
    features: Float[Array, "patches channels"] | None = None
    logits: Float[Array, "height width"] | None = None
    object_score: Float[Array, ""] | None = None


class Prompted(NamedTuple):
    """What a prompt made of a frame."""

    frame: int
    entry: Entry
    corrects: bool  # or else it is a conditioning frame


class Reach(NamedTuple):
    """How many frames back a frame reads."""

    memories: int
    pointers: int
    conditioning: int  # the most conditioning frames whose memories it reads, or -1 for all

    @classmethod
    def of(cls, config: Config) -> Self:
        most = getattr(config, "max_cond_frame_num", -1)
        return cls(config.num_maskmem - 1, config.max_object_pointers_in_encoder - 1, most)

    @property
    def ages(self) -> range:
        return range(1, max(self.memories, self.pointers) + 1)


class Recalled(NamedTuple):
    """The entries that one frame reads, each with its age, and the slots to give them.

    The numbers of slots change only when the conditioning frames pass a power of two.
    """

    memories: list[tuple[int, Entry]]
    pointers: list[tuple[int, Entry]]
    slots: tuple[int, int]


def bucket(count: int) -> int:
    """The least power of two that holds `count`."""
    return 1 << (count - 1).bit_length()


@dataclasses.dataclass
class Bank:
    """An object's entries, by frame. A `step` is 1 for tracking forwards, and -1 for backwards.

    A frame that was prompted before it was tracked is a conditioning frame, which every other frame
    reads. One that was prompted afterwards is a correction, which is read like a tracked frame.
    """

    reach: Reach
    conditioning: dict[int, Entry] = dataclasses.field(default_factory=dict)
    corrections: dict[int, Entry] = dataclasses.field(default_factory=dict)
    tracked: dict[int, Entry] = dataclasses.field(default_factory=dict)

    def copy_for(self, frame: int, step: int) -> "Bank":
        """A bank of its own with what a pass from `frame` on reads. It shares the arrays."""
        ages = {frame - step * age: age for age in self.reach.ages}
        tracked = {n: self._readable(e, ages[n]) for n, e in self.tracked.items() if n in ages}
        return Bank(self.reach, {**self.conditioning}, {**self.corrections}, tracked)

    def _readable(self, entry: Entry, age: int) -> Entry:
        return Entry(entry.pointer, entry.features if age <= self.reach.memories else None)

    def prompted(self, frame: int) -> Entry | None:
        return self.conditioning.get(frame) or self.corrections.get(frame)

    def entry(self, frame: int) -> Entry | None:
        return self.prompted(frame) or self.tracked.get(frame)

    def lacks(self, frame: int, step: int) -> list[int]:
        """The frames that `frame` would read, and of which too little is held."""
        held = ((age, self.entry(frame - step * age)) for age in self.reach.ages)
        return [
            frame - step * age
            for age, entry in held
            if entry is None or (entry.features is None and age <= self.reach.memories)
        ]

    def recall(self, frame: int, step: int) -> Recalled:
        """What `frame` reads: the conditioning frames, and the frames just behind it."""
        chosen = self._conditioning_near(frame)
        memories = [(0, self.conditioning[other]) for other in chosen]
        by_age = (((frame - other) * step, entry) for other, entry in self.conditioning.items())
        pointers = [(age, entry) for age, entry in by_age if age >= 0]
        for age in self.reach.ages:
            if (entry := self.entry(other := frame - step * age)) is None:
                continue
            if age <= self.reach.memories and other not in chosen:
                memories.append((age, entry))
            if age <= self.reach.pointers and other not in self.conditioning:
                pointers.append((age, entry))
        slots = bucket(len(chosen)), bucket(len(self.conditioning))
        slots = slots[0] + self.reach.memories, slots[1] + self.reach.pointers
        return Recalled(memories, pointers, slots)

    def _conditioning_near(self, frame: int) -> list[int]:
        """The conditioning frames. Under a limit, the nearest on each side come first."""
        if not 0 < self.reach.conditioning < len(self.conditioning):
            return list(self.conditioning)
        before = max((other for other in self.conditioning if other < frame), default=None)
        after = min((other for other in self.conditioning if other >= frame), default=None)
        ranked = sorted(self.conditioning, key=lambda n: (n not in (before, after), abs(n - frame)))
        return ranked[: self.reach.conditioning]

    def add(self, prompt: Prompted) -> None:
        (self.corrections if prompt.corrects else self.conditioning)[prompt.frame] = prompt.entry

    def keep_near(self, *frames: int) -> None:
        """Keeps what is in reach of these frames, or of the first prompt, where passes start."""
        first, kept = min(self.conditioning), {}
        for other, entry in self.tracked.items():
            age = min(abs(other - first), *(abs(other - frame) - SPARE for frame in frames))
            if age <= self.reach.ages[-1]:
                kept[other] = self._readable(entry, age)
        self.tracked = kept

    def drop_corrections_before(self, frame: int) -> None:
        """Drops those that neither `frame` nor a later one reads."""
        oldest = frame - self.reach.ages[-1]
        self.corrections = {n: entry for n, entry in self.corrections.items() if n >= oldest}


@dataclasses.dataclass
class Pass:
    """Frames that were tracked one after another, the banks before them, and the prompts between.

    That is enough to track them again with the same result, and so to get back dropped entries.
    """

    frames: range
    banks: dict[int, Bank]  # by object id, as are the next two
    joined: dict[int, int] = dataclasses.field(default_factory=dict)  # a latecomer's first frame
    # The prompts that came just before each frame was tracked.
    prompts: dict[int, dict[int, list[Prompted]]] = dataclasses.field(default_factory=dict)

    def continues_at(self, frame: int, step: int) -> bool:
        return (self.frames.stop, self.frames.step) == (frame, step)

    def covers(self, other: "Pass") -> bool:
        return other.frames[0] in self.frames and other.frames[-1] in self.frames

    def frames_of(self, object_id: int) -> range:
        """The frames in which the pass tracked an object."""
        start = self.frames.start if object_id in self.banks else self.frames.stop
        return range(self.joined.get(object_id, start), self.frames.stop, self.frames.step)

    def note(self, object_id: int, prompt: Prompted, reach: Reach) -> None:
        """Records a prompt that the frames from the next on will see."""
        if object_id not in self.banks:
            self.banks[object_id], self.joined[object_id] = Bank(reach), self.frames.stop
        self.prompts.setdefault(object_id, {}).setdefault(self.frames.stop, []).append(prompt)

    def remove(self, object_id: int) -> None:
        for by_object in (self.banks, self.joined, self.prompts):
            by_object.pop(object_id, None)

    def replay(self, object_ids: Iterable[int]) -> Iterator[tuple[int, dict[int, Bank]]]:
        """Yields each frame with copies of these objects' banks, for the caller to advance."""
        banks = {n: self.banks[n].copy_for(self.frames.start, self.frames.step) for n in object_ids}
        for frame in self.frames:
            if present := {n: bank for n, bank in banks.items() if frame in self.frames_of(n)}:
                for n, bank in present.items():
                    for prompt in self.prompts.get(n, {}).get(frame, ()):
                        bank.add(prompt)
                yield frame, present
