"""The folder that `jaxshard convert` writes: an Orbax checkpoint and a versioned manifest."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxshard.weights.json_files import json_bytes, read_json
from jaxshard.weights.tensors import Region, Tensor, progress

MANIFEST, WEIGHTS = "jaxshard.json", "orbax"
FORMAT_VERSION = 1
_CHUNK_BYTES = 2**24  # the least that reading a slice reads


def read(folder: Path) -> dict[str, Tensor]:
    manifest = read_json(folder / MANIFEST)
    version = manifest.get("format_version")
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{folder} has format version {version!r}, and this jaxshard reads version "
            f"{FORMAT_VERSION}. Upgrade jaxshard."
        )
    try:
        return {
            name: Tensor(
                tuple(entry["shape"]),
                jnp.dtype(entry["dtype"]),
                functools.partial(_read_region, folder / WEIGHTS, name),
            )
            for name, entry in manifest["tensors"].items()
        }
    except (AttributeError, KeyError, TypeError):
        raise ValueError(f"{folder / MANIFEST} is damaged. Convert the model again.") from None


def _read_region(checkpoint: Path, name: str, region: Region) -> np.ndarray:
    # Orbax restores whole trees, on all processes at once. Its storage layer can read one slice.
    import tensorstore

    base = {"driver": "file", "path": f"{checkpoint.absolute()}/"}
    store = {"driver": "ocdbt", "base": base, "path": name}
    spec = {"driver": "zarr", "kvstore": store, "fill_missing_data_reads": False}
    try:
        return tensorstore.open(spec, read=True).result()[region].read().result()
    except ValueError as error:
        cause = str(error).partition(" [")[0]
        raise ValueError(
            f"Cannot read {name!r} from {checkpoint} ({cause!r}). Copy the whole folder, or "
            "convert the model again."
        ) from None


def write(folder: Path, tensors: Mapping[str, Tensor]) -> None:
    """Writes a flat Orbax tree of NumPy arrays, with one of them in memory at a time."""
    import orbax.checkpoint as ocp

    class OneAtATime(ocp.type_handlers.NumpyHandler):
        async def serialize(self, values: Sequence[Any], infos: Any, args: Any = None) -> list:
            work = zip(values, infos, args, strict=True)
            for tensor, info, arg in progress(work, (t.nbytes for t in values), "Converting"):
                for pending in await super().serialize([tensor.read()], [info], [arg]):
                    pending.result()
            return []

    handlers = ((Tensor, OneAtATime()), (jax.Array, ocp.type_handlers.ArrayHandler()))
    registry = ocp.type_handlers.create_type_handler_registry(*handlers)  # it warns without both
    handler = ocp.PyTreeCheckpointHandler(type_handler_registry=registry, use_zarr3=False)
    chunked = dict.fromkeys(tensors, ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES))
    with ocp.Checkpointer(handler) as checkpointer:
        checkpointer.save(folder.absolute() / WEIGHTS, ocp.args.PyTreeSave(dict(tensors), chunked))
    entries = {name: {"shape": t.shape, "dtype": t.dtype.name} for name, t in tensors.items()}
    manifest = {"format_version": FORMAT_VERSION, "tensors": entries}
    (folder / MANIFEST).write_bytes(json_bytes(manifest))
