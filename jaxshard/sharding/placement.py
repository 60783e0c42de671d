"""Putting batches and state on a mesh, and reading back where they lie."""

from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxshard.core.arrays import as_arrays
from jaxshard.core.trees import is_module, is_traced
from jaxshard.sharding.layout import Layout, MeshLike, Rules, partition, with_auto_axes

T = TypeVar("T")


def shard_batch(
    batch: Mapping[str, Any], mesh: MeshLike, *, local: bool = False, rules: Rules | None = None
) -> dict[str, Any]:
    """Places a mapping of arrays on the mesh, rows split over the data and FSDP axes.

    Rows that do not divide are replicated, so a last short batch can be evaluated. With several
    processes each passes the same global batch, or with `local=True` its own rows, which are
    joined in process order.
    """
    layout = Layout.of(mesh, rules=rules)
    processes = jax.process_count() if local else 1

    def put(array: jax.Array | np.ndarray) -> jax.Array | np.ndarray:
        if not hasattr(array, "shape"):
            return array
        if layout.mesh is None:
            return jnp.asarray(array)
        if array.ndim == 0:
            return _put(array, NamedSharding(layout.mesh, PartitionSpec()))
        split = layout.dividing("batch", len(array) * processes)
        sharding = NamedSharding(layout.mesh, partition(split))
        if processes > 1:
            if _rows_follow_processes(sharding, len(array)):
                return jax.make_array_from_process_local_data(sharding, np.asarray(array))
            array = multihost_utils.process_allgather(np.asarray(array), tiled=True)
        return _put(array, sharding)

    arrays = as_arrays(batch)
    if processes > 1:
        _check_same_shapes(arrays)
    return jax.tree.map(put, arrays, is_leaf=is_module)


def place(tree: T, mesh: MeshLike) -> T:
    """Replicates every array that is not on the mesh yet. Modules and optimizers change in place.

    An optimizer's counters start on one device, which costs a second compilation of the step.
    """
    target = mesh.mesh if isinstance(mesh, Layout) else mesh
    if target is None:
        return tree
    replicated = NamedSharding(with_auto_axes(target), PartitionSpec())

    def put(leaf: T) -> T | jax.Array:
        if isinstance(leaf, nnx.Pytree):
            nnx.update(leaf, jax.tree.map(put, nnx.state(leaf)))
        elif isinstance(leaf, jax.Array | np.ndarray) and _mesh_of(leaf) != replicated.mesh:
            return _put(leaf, replicated)
        return leaf

    return jax.tree.map(put, tree, is_leaf=lambda node: isinstance(node, nnx.Pytree))


def shardings(tree: T) -> T:
    """Replaces each array by its sharding, for `in_shardings` and `out_shardings`.

    Arrays that are not on the mesh of the others are reported as replicated on it.
    """
    leaves = jax.tree.leaves(tree)
    if any(map(is_traced, leaves)):
        raise ValueError("Shardings are not known under jit. Call js.shardings before it.")
    mesh = next(filter(None, map(_mesh_of, leaves)), None)

    def sharding(leaf: jax.Array) -> jax.sharding.Sharding | None:
        if mesh is not None and _mesh_of(leaf) is None:
            return NamedSharding(mesh, PartitionSpec())
        return getattr(leaf, "sharding", None)

    return jax.tree.map(sharding, tree)


def _mesh_of(array: jax.Array | np.ndarray) -> Mesh | AbstractMesh | None:
    return getattr(getattr(array, "sharding", None), "mesh", None)


def _put(array: jax.Array | np.ndarray, sharding: NamedSharding) -> jax.Array:
    if isinstance(array, jax.Array):
        return jax.device_put(array, sharding)
    # device_put would send a host array to every other process, to compare.
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


def _rows_follow_processes(sharding: NamedSharding, local_rows: int) -> bool:
    """Whether every device needs only rows that its own process passes."""
    rows = local_rows * jax.process_count()
    indices: Mapping[jax.Device, tuple[slice, ...]] = sharding.devices_indices_map((rows,))
    for device, (index,) in indices.items():
        start, stop, _ = index.indices(rows)
        if not start // local_rows == (stop - 1) // local_rows == device.process_index:
            return False
    return True


def _check_same_shapes(arrays: dict[str, Any]) -> None:
    extents = [extent for leaf in jax.tree.leaves(arrays) for extent in np.shape(leaf)]
    everyone = multihost_utils.process_allgather(np.array(extents, np.int32))
    if (everyone != everyone[0]).any():
        raise ValueError(
            "With local=True every process must pass arrays of the same shapes, but their sizes "
            f"are {everyone.tolist()}. Pad to a fixed length and number of rows."
        )
