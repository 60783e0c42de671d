"""The folder that `jaxshard convert` writes: an Orbax checkpoint and a manifest."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jaxshard.core.errors import DamagedError
from jaxshard.io.formats import arrays_format, manifests, stores
from jaxshard.io.formats.progress import progress
from jaxshard.io.formats.tensors import Tensor

MANIFEST, WEIGHTS = manifests.NAME, "orbax"
_BUFFER_BYTES = 2**26


def read(folder: Path) -> dict[str, Tensor]:
    def tensors() -> dict[str, Tensor]:
        manifest = manifests.decoded((folder / MANIFEST).read_bytes(), folder)
        store, version = stores.open_store(folder / WEIGHTS), manifest["format_version"]
        return arrays_format.read(store, manifest.get("tensors"), version, folder)

    return {
        name: dataclasses.replace(t, read_region=functools.partial(_with_cure, t.read_region))
        for name, t in _with_cure(tensors).items()
    }


def _with_cure(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except DamagedError as error:
        raise DamagedError(f"{error} Copy the whole folder, or convert the model again.") from None


def write(folder: Path, tensors: Mapping[str, Tensor]) -> None:
    """Writes the tensors, with one of them in memory at a time."""
    (folder / WEIGHTS).mkdir()
    store = stores.open_store(folder / WEIGHTS)
    shares = [arrays_format.Share(name, t, [t.whole]) for name, t in tensors.items()]
    sizes = (tensor.nbytes for tensor in tensors.values())
    arrays_format.write(store, progress(shares, sizes, "Converting"), 0, _BUFFER_BYTES)
    arrays_format.join(store, tensors, 1)
    (folder / MANIFEST).write_bytes(manifests.encoded(tensors=arrays_format.spec_of(tensors)))
