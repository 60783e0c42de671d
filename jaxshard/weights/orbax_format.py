"""The folder that `jaxshard convert` writes: an Orbax checkpoint and a versioned manifest."""

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxshard.weights.json_files import json_bytes, read_json
from jaxshard.weights.progress import progress
from jaxshard.weights.tensors import Region, Tensor

MANIFEST, WEIGHTS = "jaxshard.json", "orbax"
FORMAT_VERSION = 1
CHUNK_BYTES = 2**24  # the least that reading a slice reads


def read(folder: Path) -> dict[str, Tensor]:
    manifest = read_json(folder / MANIFEST)
    check_version(manifest, FORMAT_VERSION, folder)
    return described_tensors(folder / WEIGHTS, manifest.get("tensors"))


def check_version(manifest: dict[str, Any], known: int, folder: Path) -> None:
    if (version := manifest.get("format_version")) != known:
        raise ValueError(
            f"{folder} has format version {version!r}, and this jaxshard reads version {known}. "
            "Upgrade jaxshard."
        )


def described_tensors(checkpoint: Path, descriptions: Any) -> dict[str, Tensor]:
    """The arrays of a flat Orbax tree, from each one's shape and type."""
    # Orbax restores whole trees, on all processes at once. Its storage layer can read one slice.
    import tensorstore

    base = {"driver": "file", "path": f"{checkpoint.absolute()}/"}
    context = tensorstore.Context()

    @functools.lru_cache(maxsize=128)
    def opened(name: str) -> Any:
        store = {"driver": "ocdbt", "base": base, "path": name}
        spec = {"driver": "zarr", "kvstore": store, "fill_missing_data_reads": False}
        return tensorstore.open(spec, read=True, context=context).result()

    def read_region(name: str, region: Region) -> np.ndarray:
        try:
            return opened(name)[region].read().result()
        except (ValueError, IndexError) as error:
            raise ValueError(
                f"Cannot read {name!r} from {checkpoint} ({cause_of(error)}). Copy the whole "
                "folder, use an earlier checkpoint, or convert the model again."
            ) from None

    try:
        return {
            name: Tensor(
                tuple(entry["shape"]),
                jnp.dtype(entry["dtype"]),
                functools.partial(read_region, name),
            )
            for name, entry in descriptions.items()
        }
    except (AttributeError, KeyError, TypeError):
        raise ValueError(
            f"The {MANIFEST} of {checkpoint.parent} is damaged. Copy it again."
        ) from None


def cause_of(error: Exception) -> str:
    """The readable part of one of TensorStore's very long messages."""
    system = re.search(r"\[OS error \d+: \w* ?([^]]+)\]", str(error))
    return repr(system[1] if system else str(error).partition(" [")[0][-200:])


def tree_handler(kind: type, handler: Any) -> Any:
    """Orbax's handler of trees, which gives leaves of one more kind to `handler`."""
    import orbax.checkpoint as ocp

    kinds = ocp.type_handlers
    usual = ((np.ndarray, kinds.NumpyHandler()), (jax.Array, kinds.ArrayHandler()))
    registry = kinds.create_type_handler_registry(*usual)
    registry.add(kind, handler, override=True, ignore_warnings=True)
    return ocp.PyTreeCheckpointHandler(type_handler_registry=registry, use_zarr3=False)


def write(folder: Path, tensors: Mapping[str, Tensor]) -> None:
    """Writes a flat Orbax tree of NumPy arrays, with one of them in memory at a time."""
    import orbax.checkpoint as ocp

    class OneAtATime(ocp.type_handlers.NumpyHandler):
        async def serialize(self, values: Sequence[Any], infos: Any, args: Any = None) -> list:
            work = zip(values, infos, args, strict=True)
            for tensor, info, arg in progress(work, (t.nbytes for t in values), "Converting"):
                array = tensor.read()
                try:
                    for pending in await super().serialize([array], [info], [arg]):
                        pending.result()
                except ValueError as error:
                    raise OSError(
                        f"Could not write in {folder.parents[1]}: {cause_of(error)}"
                    ) from None
            return []

    chunked = dict.fromkeys(tensors, ocp.SaveArgs(chunk_byte_size=CHUNK_BYTES))
    with ocp.Checkpointer(tree_handler(Tensor, OneAtATime())) as checkpointer:
        checkpointer.save(folder.absolute() / WEIGHTS, ocp.args.PyTreeSave(dict(tensors), chunked))
    entries = {name: {"shape": t.shape, "dtype": t.dtype.name} for name, t in tensors.items()}
    manifest = {"format_version": FORMAT_VERSION, "tensors": entries}
    (folder / MANIFEST).write_bytes(json_bytes(manifest))
