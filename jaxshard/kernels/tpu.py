"""What the two TPU back ends share: the sides of their blocks, and how a kernel is called."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from jaxshard.core.padding import round_up

T = TypeVar("T")
_LANES = 128  # of a vector register


def block_side(size: int, most: int) -> int:
    """Returns the shortest side, in whole lanes, of the fewest blocks that cover `size` entries."""
    blocks = -(-size // most)
    return round_up(-(-size // blocks), _LANES)


def launch(kernel: Callable[..., T], dtype: jnp.dtype, *arrays: PyTree) -> T:
    """Calls a kernel that multiplies values of `dtype`, in the ways that Mosaic accepts.

    It has two precisions, and "highest" only for float32: bfloat16 products are exact without it.
    It also refuses a mesh outside `shard_map`, so there every device gets the whole arrays.
    """
    meshes = (jax.typeof(array).sharding.mesh for array in jax.tree.leaves(arrays))
    if (mesh := next((mesh for mesh in meshes if mesh.auto_axes), None)) is not None:
        kernel = _replicated(kernel, mesh)
    asked = jax.config.values["jax_default_matmul_precision"]
    is_exact = dtype == jnp.float32 and asked not in (None, "default", "bfloat16")
    with jax.default_matmul_precision("highest" if is_exact else "default"):
        return kernel(*arrays)


def _replicated(kernel: Callable[..., T], mesh: jax.sharding.AbstractMesh) -> Callable[..., T]:
    axes, whole = set(mesh.auto_axes), jax.P()
    return jax.shard_map(
        kernel, mesh=mesh, in_specs=whole, out_specs=whole, axis_names=axes, check_vma=False
    )
