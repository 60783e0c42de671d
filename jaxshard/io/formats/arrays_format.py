"""A flat tree of arrays in Orbax's layout, read and written a slice at a time by TensorStore.

Orbax's own writer stores no checksums, loses its files under a path with brackets, and cannot
reach S3. Its reader opens what is written here.
"""

import functools
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxshard.core.errors import DamagedError
from jaxshard.io.formats import stores
from jaxshard.io.formats.json_files import json_bytes
from jaxshard.io.formats.tensors import Region, Tensor

_CHUNK_BYTES = 2**24  # the least that reading a slice reads
# No compression: it saves float32 weights 8% of their size, and makes reading 40% slower.
_CODECS = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]
# Zarr's metadata lies inside the tree's one node, and so under the node's own checksum.
_TREE = {"max_inline_value_bytes": 1024, "max_decoded_node_bytes": 10**8, "manifest_kind": "single"}
_FILE_BYTES = 2**28


class Share(NamedTuple):
    """What one process writes of a tensor. Over all processes, the regions tile it evenly."""

    name: str
    tensor: Tensor
    regions: Sequence[Region]


def spec_of(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    return {name: {"shape": t.shape, "dtype": t.dtype.name} for name, t in tensors.items()}


def read(store: Any, descriptions: Any, version: int, where: Any) -> dict[str, Tensor]:
    """The tensors that a manifest describes. Reading one checks each chunk that it touches."""
    import tensorstore

    @functools.cache
    def tree() -> Any:
        return _tree(store, cache_pool={"total_bytes_limit": 10**8})

    @functools.lru_cache(maxsize=128)
    def opened(name: str) -> Any:
        spec = {"driver": "zarr" if version == 1 else "zarr3", "fill_missing_data_reads": False}
        return tensorstore.open(spec, kvstore=tree() / f"{name}/", read=True).result()

    def read_region(name: str, region: Region) -> np.ndarray:
        with stores.reading(what := f"{name!r} in {where}"):
            array = opened(name)
            if (array.shape, array.dtype.numpy_dtype) == (tensors[name].shape, tensors[name].dtype):
                return array[region].read().result()
        raise DamagedError(f"{what} is damaged (its shape or type is not the listed one).")

    try:
        tensors = {
            name: Tensor(
                tuple(entry["shape"]),
                jnp.dtype(entry["dtype"]),
                functools.partial(read_region, name),
            )
            for name, entry in descriptions.items()
        }
    except (AttributeError, KeyError, TypeError):
        raise DamagedError(f"The list of tensors in {where} is damaged.") from None
    return tensors


def write(store: Any, shares: Iterable[Share], process: int, buffer_bytes: int) -> None:
    """Writes one process's shares, about `buffer_bytes` at a time. `join` then publishes them."""
    import tensorstore

    tree = _tree(store / _folder_of(process), **_writable())
    batch, buffered = tensorstore.Transaction(), 0
    for name, tensor, regions in shares:
        for region in regions:
            values = tensor.read() if region == tensor.whole else tensor.read_region(region)
            place = (tree / f"{name}/").with_transaction(batch)
            array = tensorstore.open(
                _spec(tensor, values.shape), kvstore=place, open=True, assume_metadata=True
            ).result()
            if not any(part.start for part in region):
                # Not by `create=True`: if a commit succeeds and is retried, that finds it taken.
                place["zarr.json"] = json.dumps(array.spec().to_json()["metadata"])
            array[region].write(values, can_reference_source_data_indefinitely=True).result()
            if (buffered := buffered + values.nbytes) > buffer_bytes:
                batch.commit_sync()
                batch, buffered = tensorstore.Transaction(), 0
            del values
    batch.commit_sync()


def join(store: Any, names: Iterable[str], processes: int) -> None:
    """Makes one tree of what the processes wrote. No array is copied."""
    import tensorstore

    context, whole = tensorstore.Context(), tensorstore.Transaction(atomic=True)
    tree = _tree(store, context, **_writable()).with_transaction(whole)
    parts = [_tree(store / _folder_of(process), context) for process in range(processes)]
    for copied in [part.experimental_copy_range_to(tree) for part in parts]:
        copied.result()
    whole.commit_sync()
    leaves = {
        str((name,)): {
            "key_metadata": [{"key": name, "key_type": 2}],
            "value_metadata": {"value_type": "np.ndarray", "skip_deserialize": False},
        }
        for name in names
    }
    flags = ("use_ocdbt", "use_zarr3", "store_array_data_equal_to_fill_value")
    store["_METADATA"] = json_bytes({"tree_metadata": leaves, **dict.fromkeys(flags, True)})
    store["commit_success.txt"] = b""  # without which Orbax takes it for unfinished


def _tree(store: Any, context: Any = None, **options: Any) -> Any:
    import tensorstore

    spec = {"driver": "ocdbt", "base": store.spec().to_json(), **options}
    return tensorstore.KvStore.open(spec, context=context).result()


def _writable() -> dict[str, Any]:
    return {"config": _TREE, "assume_config": True, "target_data_file_size": _FILE_BYTES}


def _folder_of(process: int) -> str:
    return f"ocdbt.process_{process}/"


def _spec(tensor: Tensor, tile: tuple[int, ...]) -> dict[str, Any]:
    grid = {"name": "regular", "configuration": {"chunk_shape": _chunk_shape(tensor, tile)}}
    metadata = {"shape": tensor.shape, "data_type": tensor.dtype.name, "chunk_grid": grid}
    metadata |= {"codecs": _CODECS}
    # With every chunk stored, a missing one shows.
    return {"driver": "zarr3", "metadata": metadata, "store_data_equal_to_fill_value": True}


def _chunk_shape(tensor: Tensor, tile: tuple[int, ...]) -> list[int]:
    """No chunk lies in two tiles, since two processes cannot both write one."""
    chunk = [max(extent, 1) for extent in tile]

    def parts(axis: int) -> int:
        if tile[axis] == tensor.shape[axis]:
            return 2
        return next(factor for factor in range(2, chunk[axis] + 1) if chunk[axis] % factor == 0)

    while math.prod(chunk) * tensor.dtype.itemsize > _CHUNK_BYTES:
        axes = (axis for axis, extent in enumerate(chunk) if extent > 1)
        axis = max(axes, key=lambda axis: chunk[axis] / parts(axis) ** 2)
        chunk[axis] = -(-chunk[axis] // parts(axis))
    return chunk
