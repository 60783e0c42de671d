"""Reads saved steps: which are damaged or have diverged, and which steps and bases may go."""

import dataclasses
from typing import NamedTuple, Self

from jaxshard.checkpointing.storage import MANIFEST, STATE, CheckpointStorage, is_base
from jaxshard.core.errors import DamagedError
from jaxshard.core.tensors import Tensor
from jaxshard.io.formats import manifests, orbax_arrays, stores

FORMAT_VERSION = 3
FROZEN_WEIGHTS = "the frozen weights"  # what error messages call a base


@dataclasses.dataclass
class StoredStep:
    """A step's manifest, and its tensors, whose values are read on demand."""

    name: str  # for messages
    manifest: manifests.Manifest
    tensors: dict[str, Tensor]
    bases: dict[str, str]  # for each tensor that is stored in a base, that base's folder

    @classmethod
    def open(cls, storage: CheckpointStorage, step: int | str, finished: bool = True) -> Self:
        name, store = f"step {step} of {storage.location}", storage.store(step, finished)
        with stores.reading(name):
            data = store.read(MANIFEST).result().value
        manifest = manifests.decode(data, name, FORMAT_VERSION)
        infos, version = manifest["tensors"], manifest["format_version"]
        bases = {key: str(info["base"]) for key, info in infos.items() if "base" in info}
        if "extra" not in manifest or not all(map(is_base, bases.values())):
            raise DamagedError(f"The {manifests.NAME} of {name} is damaged.")
        tensors = orbax_arrays.read(store / STATE, infos, version, name)
        for base in set(bases.values()):
            in_base = {key: infos[key] for key in bases if bases[key] == base}
            where = f"{base}, {FROZEN_WEIGHTS} of {name},"
            tensors |= orbax_arrays.read(storage.store(base) / STATE, in_base, version, where)
        return cls(name, manifest, tensors, bases)

    @property
    def run(self) -> str | None:
        """The id of the run that saved it. Steps before version 3 have none, and count as one."""
        return self.manifest.get("run")


def find_damage(storage: CheckpointStorage, step: int) -> str | None:
    """Reads a whole step. Returns what is wrong with it, or None."""
    try:
        for tensor in StoredStep.open(storage, step).tensors.values():
            tensor.read()
    except DamagedError as error:
        return str(error)
    return None


class Record(NamedTuple):
    """The part of a step's manifest that pruning needs."""

    run: str | None
    non_finite: frozenset[str]  # the tensors with a NaN or an infinity
    bases: frozenset[str]


class History:
    """Caches the steps' records, so make a new one if another run may have written since."""

    def __init__(self, storage: CheckpointStorage) -> None:
        self._storage = storage
        self._records: dict[int, Record | None] = {}

    def record(self, step: int) -> Record | None:
        """Returns a step's record, or None if its manifest is damaged."""
        if step not in self._records:
            self._records[step] = self._read(step)
        return self._records[step]

    def forget(self, step: int) -> None:
        self._records.pop(step, None)

    def newest_with_a_base(self) -> int | None:
        if not any(map(is_base, self._storage.contents())):
            return None
        steps = reversed(self._storage.list_steps().complete)
        return next((n for n in steps if (record := self.record(n)) and record.bases), None)

    def diverged(self, step: int) -> list[str]:
        """Returns the tensors that are not finite in this step, but were earlier in its run."""
        record = self.record(step)
        if record is None or not record.non_finite:
            return []
        earlier = (names for n, names in self._non_finite_by_step(record.run).items() if n < step)
        return sorted({name for names in earlier for name in record.non_finite - names})

    def superseded(self, newest: int, keep: int) -> list[int]:
        """Returns the steps of `newest`'s run that `keep` later ones, `newest` included, replace.

        A step replaces another only if it is finite in every tensor in which that one is. Asking
        for all tensors to be finite would not do: some state, such as a mask, is never finite.
        """
        if (last := self.record(newest)) is None:
            return []
        run = self._non_finite_by_step(last.run)
        return [
            step
            for step, non_finite in run.items()
            if last.non_finite <= non_finite
            and sum(later > step and run[later] <= non_finite for later in run) >= keep
        ]

    def unused_bases(self) -> set[str]:
        """Returns the bases that no step uses, not even one that was set aside or renamed."""
        contents = self._storage.contents()
        unused = set(filter(is_base, contents))
        steps = {str(step): step for step in self._storage.list_steps().complete} if unused else {}
        for folder, names in contents.items():
            if unused and MANIFEST in names:
                record = self.record(steps[folder]) if folder in steps else self._read(folder)
                unused -= record.bases if record else set()
        return unused

    def _non_finite_by_step(self, run: str | None) -> dict[int, frozenset[str]]:
        records = {step: self.record(step) for step in self._storage.list_steps().complete}
        return {
            n: record.non_finite for n, record in records.items() if record and record.run == run
        }

    def _read(self, folder: int | str) -> Record | None:
        try:
            stored = StoredStep.open(self._storage, folder)
        except DamagedError:
            return None
        non_finite = frozenset(stored.manifest.get("non_finite", ()))
        return Record(stored.run, non_finite, frozenset(stored.bases.values()))
