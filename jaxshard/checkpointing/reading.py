"""Opens one saved step, and checks it for damage."""

import dataclasses
from typing import Self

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
