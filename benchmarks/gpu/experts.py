"""Times our ragged dot at the shapes of published models, beside `jax.lax.ragged_dot`."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.contest import UnavailableError
from jaxshard.kernels.ragged_dot import backends, self_test
from jaxshard.kernels.ragged_dot.tiles import RaggedDotSpec, Tiles
from jaxshard.kernels.requirements import Target

_DTYPE = "bfloat16"


class Product(NamedTuple):
    groups: int
    rows: int  # of all groups
    inputs: int
    outputs: int

    @property
    def flops(self) -> float:
        """The FLOPs of the product and its two gradients. Padding does not count."""
        return 6 * self.rows * self.inputs * self.outputs

    @property
    def tile(self) -> int:
        return backends.tile_rows(self.rows // self.groups)


TIMED = {
    "16 experts, 2,048 x 768": Product(16, 65536, 2048, 768),
    "60 experts, 2,048 x 352": Product(60, 16384, 2048, 352),
    "128 experts, 64 rows in all": Product(128, 64, 2048, 768),
}
SMOKE = {"smoke experts": Product(2, 20, 16, 16)}


def _device_for(name: str, product: Product) -> jax.Device:
    device, spec = jax.devices()[0], RaggedDotSpec(_DTYPE, product.tile)
    if reason := backends.RAGGED_DOT[name].unsupported(Target.of(device), spec):
        raise UnavailableError(reason)
    return device


def timed(product: Product, name: str, repeats: int) -> Callable[[], None]:
    """Returns the work to time. Each row picks a group at random."""
    groups, rows, inputs, outputs = product
    sizes = np.random.default_rng(0).multinomial(rows, [1 / groups] * groups).astype(np.int32)
    step: Callable = _ragged_products
    grouping: jax.Array | Tiles = jnp.asarray(sizes)
    if name != "ragged_dot":
        backend, height = backends.build(name, _device_for(name, product), product.tile)
        owners = np.repeat(np.arange(groups, dtype=np.int32), -(-sizes // height))
        step, rows = functools.partial(self_test.products, backend), len(owners) * height
        grouping = Tiles(jnp.asarray(owners), jnp.int32(len(owners)))
    shapes = (rows, inputs), (rows, outputs), (groups, inputs, outputs)
    arrays = [jax.random.normal(jax.random.key(0), shape, _DTYPE) for shape in shapes]
    step = jax.jit(step)

    def work() -> None:
        for _ in range(repeats):
            result = step(*arrays, grouping)
        jax.block_until_ready(result)

    return work


def _ragged_products(
    rows: jax.Array, cotangent: jax.Array, kernels: jax.Array, sizes: jax.Array
) -> tuple:
    out, pull_back = jax.vjp(lambda a, b: jax.lax.ragged_dot(a, b, sizes), rows, kernels)
    return out, pull_back(cotangent)
