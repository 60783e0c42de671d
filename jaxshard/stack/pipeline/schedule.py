"""Pipeline schedules as tables: which stage works on which microbatch at each tick."""

import dataclasses
from typing import NamedTuple

import numpy as np

SCHEDULES = ("gpipe", "1f1b", "interleaved")


class Work(NamedTuple):
    """One direction of a schedule, as `[ticks, stages]` tables. `microbatch` is -1 when idle."""

    microbatch: np.ndarray
    chunk: np.ndarray


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The order of a pipelined step. Stages move in lock step, and execute these very tables.

    In one tick a stage runs a forward pass, a backward pass, or one of each. `print` draws it.
    """

    name: str
    stages: int
    microbatches: int
    chunks: int = 1

    def __post_init__(self) -> None:
        if self.name not in SCHEDULES:
            raise ValueError(f"Unknown schedule {self.name!r}. Choose from {', '.join(SCHEDULES)}.")
        if min(self.stages, self.microbatches, self.chunks) < 1:
            raise ValueError(f"{self!r}: stages, microbatches and chunks must be at least 1.")
        if self.name == "interleaved" and self.chunks == 1 and self.stages > 1:
            raise ValueError(
                "The interleaved schedule needs several chunks of layers a stage, and there is 1. "
                "Load the model with pipeline_chunks=2, or use schedule='1f1b'."
            )

    @property
    def span(self) -> int:
        """Ticks from the first forward pass to the last; the backward passes take as many."""
        groups, place = divmod(self.microbatches - 1, self.stages)
        return (groups + 1) * self.stages * self.chunks + place

    @property
    def backward_start(self) -> int:
        return self.span if self.name == "gpipe" else self.stages * self.chunks - 1

    @property
    def ticks(self) -> int:
        return self.backward_start + self.span

    @property
    def forward(self) -> Work:
        """The table of forward passes."""
        return self._work(np.arange(self.stages))

    @property
    def backward(self) -> Work:
        """The table of backward passes."""
        microbatch, chunk = self._work(self.backward_start + np.arange(self.stages)[::-1])
        return Work(microbatch, self.chunks - 1 - chunk)

    def _work(self, delays: np.ndarray) -> Work:
        # Microbatches go round in groups of `stages`: a group's first member leaves the last stage
        # just as its last member leaves the first, and so starts the next chunk without a gap.
        unit = np.arange(self.ticks, dtype=np.int32)[:, None] - delays.astype(np.int32)
        lap, place = np.divmod(unit, self.stages)
        group, chunk = np.divmod(lap, self.chunks)
        microbatch = group * self.stages + place
        return Work(np.where((unit >= 0) & (microbatch < self.microbatches), microbatch, -1), chunk)

    @property
    def waits(self) -> np.ndarray:
        """`[ticks, stages]`: how many ticks ago each backward pass had its forward pass."""
        forward, backward = self.forward, self.backward
        started = np.zeros((self.stages, self.microbatches, self.chunks), np.int32)
        tick, stage = np.nonzero(forward.microbatch >= 0)
        started[stage, forward.microbatch[tick, stage], forward.chunk[tick, stage]] = tick
        then = started[np.arange(self.stages), backward.microbatch, backward.chunk]
        now = np.arange(self.ticks, dtype=np.int32)[:, None]
        return np.where(backward.microbatch >= 0, now - then, 0)

    @property
    def idle_share(self) -> float:
        """The share of all passes that the stages execute with no microbatch to work on."""
        return float(np.mean(self._passes()[1] < 0))

    def _passes(self) -> tuple[list[str], np.ndarray, np.ndarray]:
        """Direction, microbatches and chunks of the passes that run, in order."""
        tables = (("F", self.forward), ("B", self.backward))
        passes = [
            (direction, work.microbatch[tick], work.chunk[tick])
            for tick in range(self.ticks)
            for direction, work in tables
            if (work.microbatch[tick] >= 0).any()
        ]
        directions, microbatches, chunks = zip(*passes, strict=True)
        return list(directions), np.array(microbatches), np.array(chunks)

    @property
    def timeline(self) -> list[list[str]]:
        """Each stage's passes: `F3` and `B3` are microbatch 3's, `F3.1` chunk 1's, "" is idle."""
        directions, microbatches, chunks = self._passes()

        def cell(column: int, stage: int) -> str:
            if microbatches[column, stage] < 0:
                return ""
            chunk = f".{chunks[column, stage]}" if self.chunks > 1 else ""
            return f"{directions[column]}{microbatches[column, stage]}{chunk}"

        return [[cell(c, stage) for c in range(len(directions))] for stage in range(self.stages)]

    def __str__(self) -> str:
        rows = self.timeline
        width = max(len(text) for row in rows for text in row)
        return "\n".join(
            f"stage {stage}: {' '.join((text or '.').ljust(width) for text in row)}".rstrip()
            for stage, row in enumerate(rows)
        )


def layer_slots(num_layers: int, stages: int, chunks: int) -> tuple[int, ...]:
    """The layer in each slot of a stacked weight, or -1 where a slot only evens out the stages.

    Slots are ordered by stage, then chunk, so an even split hands each stage its own layers.
    """
    runs = np.array_split(np.arange(num_layers), stages * chunks)
    slots = np.full((chunks * stages, len(runs[0])), -1)
    for row, run in zip(slots, runs, strict=True):
        row[: len(run)] = run
    return tuple(slots.reshape(chunks, stages, -1).swapaxes(0, 1).ravel().tolist())
