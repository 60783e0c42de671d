"""Which run saved each step in a folder, and so which steps and bases may be deleted."""

from typing import NamedTuple

from jaxshard.checkpointing.steps import StoredStep
from jaxshard.checkpointing.storage import MANIFEST, CheckpointStorage, is_base
from jaxshard.core.errors import DamagedError


class Record(NamedTuple):
    """The part of a step's manifest that pruning needs."""

    run: str | None
    non_finite: frozenset[str]  # the tensors with a NaN or an infinity
    bases: frozenset[str]


class History:
    """Reads each step's manifest when it is first needed. Make a new one after another's writes."""

    def __init__(self, shelf: CheckpointStorage) -> None:
        self._shelf = shelf
        self._records: dict[int, Record | None] = {}

    def record(self, step: int) -> Record | None:
        """None if the step's manifest is damaged."""
        if step not in self._records:
            self._records[step] = self._read(step)
        return self._records[step]

    def forget(self, step: int) -> None:
        self._records.pop(step, None)

    def newest(self, steps: list[int]) -> Record | None:
        return next(filter(None, map(self.record, reversed(steps))), None)

    def newest_with_a_base(self) -> int | None:
        if not any(map(is_base, self._shelf.contents())):
            return None
        steps = reversed(self._shelf.survey()[0])
        return next((n for n in steps if (record := self.record(n)) and record.bases), None)

    def diverged(self, step: int) -> list[str]:
        """The tensors that are not finite in this step, and were in an earlier one of its run."""
        record = self.record(step)
        if record is None or not record.non_finite:
            return []
        earlier = (each for n, each in self._of_run(record.run).items() if n < step)
        return sorted({name for each in earlier for name in record.non_finite - each.non_finite})

    def superseded(self, newest: int, keep: int) -> list[int]:
        """The steps of `newest`'s run that `keep` later ones replace, `newest` among them.

        A step replaces another only if it is finite in every tensor in which that one is. Some
        state is infinite by design, such as a mask, so to ask for all tensors would not do.
        """
        if (last := self.record(newest)) is None:
            return []
        run = {step: record.non_finite for step, record in self._of_run(last.run).items()}
        return [
            step
            for step, non_finite in run.items()
            if last.non_finite <= non_finite
            and sum(later > step and run[later] <= non_finite for later in run) >= keep
        ]

    def unused_bases(self) -> set[str]:
        """Those that no step uses, not even one that was set aside or renamed."""
        contents = self._shelf.contents()
        unused = set(filter(is_base, contents))
        steps = {str(step): step for step in self._shelf.survey()[0]} if unused else {}
        for name, held in contents.items():
            if unused and MANIFEST in held:
                record = self.record(steps[name]) if name in steps else self._read(name)
                unused -= record.bases if record else set()
        return unused

    def _of_run(self, run: str | None) -> dict[int, Record]:
        records = {step: self.record(step) for step in self._shelf.survey()[0]}
        return {step: record for step, record in records.items() if record and record.run == run}

    def _read(self, folder: int | str) -> Record | None:
        try:
            stored = StoredStep.open(self._shelf, folder)
        except DamagedError:
            return None
        non_finite = frozenset(stored.manifest.get("non_finite", ()))
        return Record(stored.run, non_finite, frozenset(stored.bases.values()))
