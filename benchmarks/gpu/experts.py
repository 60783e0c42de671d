"""Grouped products: the shapes of published mixtures of experts, beside `jax.lax.ragged_dot`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.contest import UnavailableError
from jaxshard.kernels.ragged_dot import backends, routes, self_test
from jaxshard.kernels.ragged_dot.tiles import Tiles

_DTYPE = "bfloat16"


class Product(NamedTuple):
    groups: int
    rows: int  # of all groups
    inputs: int
    outputs: int

    @property
    def flops(self) -> float:
        """Of the product and its two gradients. Padding does not count."""
        return 6 * self.rows * self.inputs * self.outputs

    @property
    def tile(self) -> int:
        return routes.wanted_rows(self.rows // self.groups)


TIMED = {
    "16 experts, 2,048 x 768": Product(16, 65536, 2048, 768),
    "60 experts, 2,048 x 352": Product(60, 16384, 2048, 352),
    "128 experts, 64 rows in all": Product(128, 64, 2048, 768),
}
SMOKE = {"smoke experts": Product(2, 20, 16, 16)}


def _device_for(name: str) -> Any:
    device = jax.devices()[0]
    if obstacle := backends.obstacle(name, device, _DTYPE):
        raise UnavailableError(obstacle)
    return device


def timed(product: Product, name: str, repeats: int) -> Callable[[], None]:
    """Each row picks a group at random."""
    groups, rows, inputs, outputs = product
    sizes = np.random.default_rng(0).multinomial(rows, [1 / groups] * groups).astype(np.int32)
    step: Any = _ragged_products
    grouping: Any = jnp.asarray(sizes)
    if name != "ragged_dot":
        backend, height = routes.route(name, _device_for(name), product.tile)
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


def _ragged_products(rows: Any, cotangent: Any, kernels: Any, sizes: Any) -> Any:
    out, pull_back = jax.vjp(lambda a, b: jax.lax.ragged_dot(a, b, sizes), rows, kernels)
    return out, pull_back(cotangent)
