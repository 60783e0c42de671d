"""Opening one step, and checking it."""

import dataclasses
from typing import Any, Self

from jaxshard.checkpointing.storage import MANIFEST, STATE, CheckpointStorage, is_base
from jaxshard.core.errors import DamagedError
from jaxshard.io.formats import arrays_format, manifests, stores
from jaxshard.io.formats.tensors import Tensor

FORMAT_VERSION = 3
FROZEN_WEIGHTS = "the frozen weights"  # what errors call a base


@dataclasses.dataclass
class StoredStep:
    name: str
    manifest: dict[str, Any]
    tensors: dict[str, Tensor]
    bases: dict[str, str]  # for each tensor that lies in a base, that base's folder

    @classmethod
    def open(cls, shelf: CheckpointStorage, step: int | str, finished: bool = True) -> Self:
        name, store = f"step {step} of {shelf.location}", shelf.store(step, finished)
        with stores.reading(name):
            data = store.read(MANIFEST).result().value
        manifest = manifests.decoded(data, name, FORMAT_VERSION)
        spec_of, version = manifest.get("tensors", {}), manifest["format_version"]
        bases = {key: str(about["base"]) for key, about in spec_of.items() if "base" in about}
        if not ({"tensors", "extra"} <= manifest.keys() and all(map(is_base, bases.values()))):
            raise DamagedError(f"The {manifests.NAME} of {name} is damaged.")
        tensors = arrays_format.read(store / STATE, spec_of, version, name)
        for base in set(bases.values()):
            held = {key: spec_of[key] for key in bases if bases[key] == base}
            where = f"{base}, {FROZEN_WEIGHTS} of {name},"
            tensors |= arrays_format.read(shelf.store(base) / STATE, held, version, where)
        return cls(name, manifest, tensors, bases)

    @property
    def run(self) -> str | None:
        """Steps from before version 3 name no run, and count as one."""
        return self.manifest.get("run")


def damage_in(shelf: CheckpointStorage, step: int) -> str | None:
    """Reads a whole step, and says what is wrong with it."""
    try:
        for tensor in StoredStep.open(shelf, step).tensors.values():
            tensor.read()
    except DamagedError as error:
        return str(error)
    return None
