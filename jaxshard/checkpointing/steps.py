"""Writing one step, and opening one."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax

from jaxshard.checkpointing.shelves import MANIFEST, STATE, Shelf
from jaxshard.errors import DamagedError
from jaxshard.formats import arrays_format, manifests, stores
from jaxshard.formats.tensors import Tensor
from jaxshard.parallel.processes import Team

_BUFFER_BYTES = 2**29


@dataclasses.dataclass
class StoredStep:
    name: str
    manifest: dict[str, Any]
    tensors: dict[str, Tensor]

    @classmethod
    def open(cls, shelf: Shelf, step: int, finished: bool = True) -> Self:
        name, store = f"step {step} of {shelf.location}", shelf.store(step, finished)
        with stores.reading(name):
            data = store.read(MANIFEST).result().value
        manifest = manifests.decoded(data, name)
        if "extra" not in manifest:
            raise DamagedError(f"The {manifests.NAME} of {name} is damaged.")
        described, version = manifest.get("tensors"), manifest["format_version"]
        return cls(name, manifest, arrays_format.read(store / STATE, described, version, name))


def damage_in(shelf: Shelf, step: int) -> str | None:
    """Reads a whole step, and says what is wrong with it."""
    try:
        for tensor in StoredStep.open(shelf, step).tensors.values():
            tensor.read()
    except DamagedError as error:
        return str(error)
    return None


def write_step(
    team: Team,
    shelf: Shelf,
    lock: Any,
    step: int,
    shares: list[arrays_format.Share],
    manifest: bytes,
) -> None:
    """Leaves the step unfinished, but read back and found whole. Every process calls this.

    The first has the lock. In a bucket it may lose it, and must then leave its successor's step be.
    """
    store = shelf.store(step, finished=False)

    def begin() -> None:
        lock.confirm()
        shelf.begin(step)

    def join() -> None:
        lock.confirm()
        arrays_format.join(store / STATE, (share.name for share in shares), jax.process_count())
        store[MANIFEST] = manifest

    def read_back() -> None:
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

    def attempt(function: Callable[..., None], *arguments: Any) -> Callable[[], None]:
        return stores.writing(shelf.location)(functools.partial(function, *arguments))

    team.first(attempt(begin))
    team.each(
        attempt(arrays_format.write, store / STATE, shares, jax.process_index(), _BUFFER_BYTES)
    )
    team.first(attempt(join))
    team.each(attempt(read_back))
