"""Writing one step from a copy of the state in host memory."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxshard.checkpointing import bases
from jaxshard.checkpointing.steps import FORMAT_VERSION, StoredStep
from jaxshard.checkpointing.storage import MANIFEST, STATE, CheckpointStorage, new_base_name
from jaxshard.core.errors import DamagedError
from jaxshard.io.formats import arrays_format, manifests, stores
from jaxshard.io.formats.arrays_format import Share
from jaxshard.sharding.processes import ProcessGroup

_BUFFER_BYTES = 2**29


@dataclasses.dataclass
class Snapshot:
    """What one process is to write of a step."""

    step: int
    manifest: dict[str, Any]  # all that is known without looking at the values
    shares: dict[str, Share]
    frozen: list[str]  # the tensors that are not expected to change
    earlier: int | None  # a step whose bases may hold them already


def write_step(team: ProcessGroup, shelf: CheckpointStorage, lock: Any, snapshot: Snapshot) -> None:
    """Leaves the step unfinished, but read back and found whole. Every process calls this.

    The first has the lock. In a bucket it may lose it, and must then leave its successor's step be.
    """

    def attempt(function: Callable[..., None], *arguments: Any) -> Callable[[], None]:
        return stores.writing(shelf.location)(functools.partial(function, *arguments))

    def as_the_writer(function: Callable[..., None], *arguments: Any) -> None:
        def locked() -> None:
            lock.confirm()
            function(*arguments)

        team.first(attempt(locked))

    def write_arrays(folder: int | str, names: list[str]) -> None:
        store, chosen = shelf.store(folder, finished=False) / STATE, (shares[n] for n in names)
        as_the_writer(shelf.begin, folder)
        team.each(attempt(arrays_format.write, store, chosen, jax.process_index(), _BUFFER_BYTES))
        as_the_writer(arrays_format.join, store, names, jax.process_count())

    def write_manifest() -> None:
        content: dict[str, Any] = snapshot.manifest | {"non_finite": non_finite}
        for name, base in places.items():
            content["tensors"][name]["base"] = base
        shelf.store(step, finished=False)[MANIFEST] = manifests.encoded(FORMAT_VERSION, **content)

    step, shares, frozen = snapshot.step, snapshot.shares, snapshot.frozen
    non_finite = sorted(set().union(*team.each(lambda: _non_finite(shares.values()))))
    places = bases.already_stored(team, shelf, snapshot.earlier, shares, frozen)
    new = [name for name in shares if name not in places]
    if for_base := bases.worth_a_base(shares, new, frozen):
        base = team.first(new_base_name)
        write_arrays(base, for_base)
        as_the_writer(shelf.finish, base)
        places |= dict.fromkeys(for_base, base)
    write_arrays(step, [name for name in new if name not in places])
    as_the_writer(write_manifest)
    team.each(attempt(_read_back, shelf, step, (shares[name] for name in new)))


def _non_finite(shares: Iterable[Share]) -> list[str]:
    return [
        name
        for name, tensor, regions in shares
        if jnp.issubdtype(tensor.dtype, jnp.inexact)
        and not all(np.isfinite(tensor.read_region(region)).all() for region in regions)
    ]


def _read_back(shelf: CheckpointStorage, step: int, shares: Iterable[Share]) -> None:
    try:
        stored = StoredStep.open(shelf, step, finished=False).tensors
        for name, _, regions in shares:
            for region in regions:
                stored[name].read_region(region)
    except DamagedError as error:
        raise OSError(
            f"The new step does not read back whole: {error} The earlier steps are kept. "
            "Check the disk, and save again."
        ) from None
