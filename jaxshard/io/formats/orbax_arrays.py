"""Reads and writes a flat dict of arrays as an Orbax checkpoint, a slice at a time.

Orbax's own code describes the tree, and its reader opens the result. The arrays go through
TensorStore directly, because Orbax's writer stores no checksums, loses its files under a path with
brackets, and cannot reach S3. Reading does not import Orbax, which would slow every model's load.
"""

import functools
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxshard.core.errors import DamagedError
from jaxshard.core.tensors import Region, Tensor
from jaxshard.io.formats import stores
from jaxshard.io.formats.json_files import json_bytes
from jaxshard.io.formats.manifests import TensorInfo

if TYPE_CHECKING:
    from tensorstore import Context, KvStore, TensorStore

_CHUNK_BYTES = 2**24  # reading any slice of a chunk reads all of it
# No compression: it saves float32 weights 8% of their size, and makes reading 40% slower.
_CODECS = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]
# This keeps Zarr's metadata inside the database's one node, and so under that node's checksum.
_INLINE = {"max_inline_value_bytes": 1024, "max_decoded_node_bytes": 10**8}
_WRITE_OPTIONS = {
    "config": {**_INLINE, "manifest_kind": "single"},
    "assume_config": True,
    "target_data_file_size": 2**28,
}


class LocalShards(NamedTuple):
    """The regions of a tensor that one process writes. All processes' regions tile it evenly."""

    name: str
    tensor: Tensor
    regions: Sequence[Region]


def spec_of(tensors: Mapping[str, Tensor]) -> dict[str, TensorInfo]:
    """Returns each tensor's shape and type, as a manifest lists them."""
    return {name: {"shape": list(t.shape), "dtype": t.dtype.name} for name, t in tensors.items()}


def read(
    store: "KvStore", infos: Mapping[str, TensorInfo], version: int, where: stores.Location
) -> dict[str, Tensor]:
    """Opens the tensors that a manifest lists. A read checks each chunk that it touches."""
    import tensorstore

    @functools.cache
    def database() -> "KvStore":
        return _open_database(store, {"cache_pool": {"total_bytes_limit": 10**8}})

    @functools.lru_cache(maxsize=128)
    def open_array(name: str) -> "TensorStore":
        spec = {"driver": "zarr" if version == 1 else "zarr3", "fill_missing_data_reads": False}
        return tensorstore.open(spec, kvstore=database() / f"{name}/", read=True).result()

    def read_region(name: str, region: Region) -> np.ndarray:
        with stores.reading(what := f"{name!r} in {where}"):
            array = open_array(name)
            if (array.shape, array.dtype.numpy_dtype) == (tensors[name].shape, tensors[name].dtype):
                return array[region].read().result()
        raise DamagedError(f"{what} is damaged (its shape or type is not the listed one).")

    try:
        tensors = {
            name: Tensor(
                tuple(info["shape"]), jnp.dtype(info["dtype"]), functools.partial(read_region, name)
            )
            for name, info in infos.items()
        }
    except (KeyError, TypeError):
        raise DamagedError(f"The list of tensors in {where} is damaged.") from None
    return tensors


def write(store: "KvStore", shards: Iterable[LocalShards], process: int, buffer_bytes: int) -> None:
    """Writes one process's shards, about `buffer_bytes` at a time. `join` then publishes them."""
    import tensorstore

    database = _open_database(_process_store(store, process), _WRITE_OPTIONS)
    batch, buffered = tensorstore.Transaction(), 0
    for name, tensor, regions in shards:
        for region in regions:
            values = tensor.read() if region == tensor.whole else tensor.read_region(region)
            target = (database / f"{name}/").with_transaction(batch)
            array = tensorstore.open(
                _zarr_spec(tensor, values.shape), kvstore=target, open=True, assume_metadata=True
            ).result()
            if not any(part.start for part in region):
                # `create=True` would fail when a commit succeeds and the client retries it.
                target["zarr.json"] = json.dumps(array.spec().to_json()["metadata"])
            array[region].write(values, can_reference_source_data_indefinitely=True).result()
            if (buffered := buffered + values.nbytes) > buffer_bytes:
                batch.commit_sync()
                batch, buffered = tensorstore.Transaction(), 0
            del values
    batch.commit_sync()


def join(store: "KvStore", names: Iterable[str], processes: int) -> None:
    """Makes one Orbax checkpoint of what the processes wrote, without copying any array.

    Orbax's `merge_ocdbt_per_process_files` finds nothing to merge under a path with brackets.
    """
    import orbax.checkpoint as ocp
    import tensorstore
    from orbax.checkpoint._src.metadata.tree import InternalTreeMetadata

    context, transaction = tensorstore.Context(), tensorstore.Transaction(atomic=True)
    merged = _open_database(store, _WRITE_OPTIONS, context).with_transaction(transaction)
    parts = [_open_database(_process_store(store, n), {}, context) for n in range(processes)]
    for copy in [part.experimental_copy_range_to(merged) for part in parts]:
        copy.result()
    transaction.commit_sync()
    leaf = functools.partial(
        ocp.type_handlers.ParamInfo, parent_dir=Path(store.path), ts_context=context
    )
    tree = {name: leaf(name=name, value_typestr="np.ndarray") for name in names}
    if tree:  # Orbax cannot describe an empty one
        metadata = InternalTreeMetadata.build(tree, use_ocdbt=True, use_zarr3=True)
        store[ocp.path.format_utils.PYTREE_METADATA_FILE] = json_bytes(metadata.to_json())
    store[ocp.path.atomicity.COMMIT_SUCCESS_FILE] = b""


def _open_database(
    store: "KvStore", options: Mapping[str, Any], context: "Context | None" = None
) -> "KvStore":
    """Opens the OCDBT database, which packs many small keys into a few files of `store`."""
    import tensorstore

    spec = {"driver": "ocdbt", "base": store.spec().to_json(), **options}
    return tensorstore.KvStore.open(spec, context=context).result()


def _process_store(store: "KvStore", process: int) -> "KvStore":
    return store / f"ocdbt.process_{process}/"


def _zarr_spec(tensor: Tensor, shard_shape: tuple[int, ...]) -> dict[str, Any]:
    grid = {"name": "regular", "configuration": {"chunk_shape": _chunk_shape(tensor, shard_shape)}}
    metadata = {"shape": tensor.shape, "data_type": tensor.dtype.name, "chunk_grid": grid}
    metadata |= {"codecs": _CODECS}
    # Chunks of zeros are stored too, so that a missing chunk always means damage.
    return {"driver": "zarr3", "metadata": metadata, "store_data_equal_to_fill_value": True}


def _chunk_shape(tensor: Tensor, shard_shape: tuple[int, ...]) -> list[int]:
    """Cuts a shard into chunks. No chunk spans two shards, as two processes cannot write one.

    Orbax's `choose_chunk_shape` only cuts evenly, so it makes a chunk of each row of a table whose
    length is prime.
    """
    chunk = [max(extent, 1) for extent in shard_shape]

    def pieces(axis: int) -> int:
        if shard_shape[axis] == tensor.shape[axis]:
            return 2
        return next(factor for factor in range(2, chunk[axis] + 1) if chunk[axis] % factor == 0)

    while math.prod(chunk) * tensor.dtype.itemsize > _CHUNK_BYTES:
        axes = (axis for axis, extent in enumerate(chunk) if extent > 1)
        axis = max(axes, key=lambda axis: chunk[axis] / pieces(axis) ** 2)
        chunk[axis] = -(-chunk[axis] // pieces(axis))
    return chunk
