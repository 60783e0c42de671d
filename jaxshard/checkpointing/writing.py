"""Writes one step from a copy of the state in host memory.

Frozen weights go into a *base*: a folder beside the steps, which never changes once it is written,
and which later steps refer to instead of storing those weights again.
"""

import dataclasses
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np

from jaxshard.checkpointing.locks import Lock
from jaxshard.checkpointing.reading import StoredStep
from jaxshard.checkpointing.storage import MANIFEST, STATE, CheckpointStorage, new_base_name
from jaxshard.core.errors import DamagedError
from jaxshard.io.formats import manifests, orbax_arrays, stores
from jaxshard.io.formats.orbax_arrays import LocalShards
from jaxshard.sharding.processes import ProcessGroup

_BUFFER_BYTES = 2**29
_MIN_BASE_FRACTION = 0.1  # of a step's bytes; saving less is not worth depending on a base


@dataclasses.dataclass
class StepWriter:
    """One process's part in writing a step. Every process makes one, and calls `write`."""

    processes: ProcessGroup
    storage: CheckpointStorage
    lock: Lock | None  # only the first process has it
    step: int
    manifest: manifests.Manifest  # all that is known without looking at the values
    shards: dict[str, LocalShards]
    frozen: list[str]  # the tensors that are not expected to change
    earlier_step: int | None  # its bases may hold the frozen tensors already

    def write(self) -> None:
        """Writes the step and reads it back. It stays unfinished, for the caller to publish."""
        self.manifest["non_finite"] = self._union(lambda: _non_finite(self.shards.values()))
        bases = self._reusable_bases()
        new = [name for name in self.shards if name not in bases]
        new_frozen = sorted({*new} & {*self.frozen})
        if self._nbytes(new_frozen) > _MIN_BASE_FRACTION * self._nbytes(new):
            base = self.processes.first(new_base_name)
            self._write_arrays(base, new_frozen)
            self._with_lock(lambda: self.storage.finish(base))
            bases |= dict.fromkeys(new_frozen, base)
        self._write_arrays(self.step, [name for name in new if name not in bases])
        for name, base in bases.items():
            self.manifest["tensors"][name]["base"] = base
        store, data = self.storage.store(self.step, finished=False), manifests.encode(self.manifest)
        self._with_lock(lambda: store.__setitem__(MANIFEST, data))
        self._everywhere(lambda: self._read_back(new))

    def _reusable_bases(self) -> dict[str, str]:
        """Returns the base of each frozen tensor that an earlier base holds, bit for bit.

        Reading the bases finds both a weight that has changed and a base that has been damaged.
        """
        if (earlier := self.earlier_step) is None or not self.frozen:
            return {}
        bases: dict[str, str] = {}

        def changed_here() -> list[str]:
            try:
                stored = StoredStep.open(self.storage, earlier)
            except DamagedError:
                return self.frozen
            bases.update(stored.bases)
            return [name for name in self.frozen if not _is_in_base(self.shards[name], stored)]

        changed = set(self._union(changed_here))
        return {name: bases[name] for name in self.frozen if name not in changed}

    def _write_arrays(self, folder: int | str, names: list[str]) -> None:
        store = self.storage.store(folder, finished=False) / STATE
        shards, process = (self.shards[name] for name in names), jax.process_index()
        self._with_lock(lambda: self.storage.begin(folder))
        self._everywhere(lambda: orbax_arrays.write(store, shards, process, _BUFFER_BYTES))
        self._with_lock(lambda: orbax_arrays.join(store, names, jax.process_count()))

    def _read_back(self, names: list[str]) -> None:
        try:
            stored = StoredStep.open(self.storage, self.step, finished=False)
            for name in names:
                for region in self.shards[name].regions:
                    stored.tensors[name].read_region(region)
        except DamagedError as error:
            raise OSError(
                f"The new step does not read back whole: {error} The earlier steps are kept. "
                "Check the disk, and save again."
            ) from None

    def _with_lock(self, action: Callable[[], None]) -> None:
        """Runs in the first process, unless another run has taken over its lease on a bucket."""

        @stores.writing(self.storage.location)
        def run() -> None:
            assert self.lock is not None
            self.lock.confirm()
            action()

        self.processes.first(run)

    def _everywhere(self, action: Callable[[], None]) -> None:
        self.processes.each(stores.writing(self.storage.location)(action))

    def _union(self, find_names: Callable[[], list[str]]) -> list[str]:
        return sorted(set().union(*self.processes.each(find_names)))

    def _nbytes(self, names: list[str]) -> int:
        return sum(self.shards[name].tensor.nbytes for name in names)


def _non_finite(shards: Iterable[LocalShards]) -> list[str]:
    return [
        name
        for name, tensor, regions in shards
        if jnp.issubdtype(tensor.dtype, jnp.inexact)
        and not all(np.isfinite(tensor.read_region(region)).all() for region in regions)
    ]


def _is_in_base(shards: LocalShards, step: StoredStep) -> bool:
    if shards.name not in step.bases:
        return False
    current, stored = shards.tensor, step.tensors[shards.name]
    bits = f"u{min(current.dtype.itemsize, 8)}"  # as floats, 0.0 equals -0.0 and NaN equals nothing
    try:
        return (current.shape, current.dtype) == (stored.shape, stored.dtype) and all(
            np.array_equal(current.read_region(r).view(bits), stored.read_region(r).view(bits))
            for r in shards.regions
        )
    except DamagedError:
        return False
