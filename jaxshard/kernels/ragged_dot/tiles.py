"""Rows that are sorted by group and padded to whole tiles, and what a back end does with them."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxshard.kernels.requirements import Target

Rows: TypeAlias = Float[Array, "rows width"]
Matrices: TypeAlias = Float[Array, "groups inputs outputs"]


class Tiles(NamedTuple):
    """The group of each tile of rows. A group's tiles are adjacent, and the groups are in order."""

    owners: Int[Array, " tiles"]  # from `used` on, they repeat the last group
    used: Int[Array, ""]  # the tiles from here on are empty, and cost no arithmetic

    def boundaries(self, groups: int) -> Int[Array, " groups+1"]:
        """Returns the first used tile of each group, and then the end of the last group."""
        before = self.owners[None] < jnp.arange(groups + 1, dtype=jnp.int32)[:, None]
        return jnp.minimum(before.sum(1, dtype=jnp.int32), self.used)


class Products(Protocol):
    """A back end's kernels. Both accumulate in float32; neither is differentiated or batched."""

    def product(self, rows: Rows, kernels: Matrices, tiles: Tiles, *, transposed: bool) -> Rows:
        """Multiplies each tile by its group's matrix, or its transpose. Unused tiles give zeros."""

    def kernel_gradient(
        self, rows: Rows, cotangent: Rows, tiles: Tiles, *, groups: int
    ) -> Matrices:
        """Returns `rows.T @ cotangent` over each group's used tiles, or zeros if it has none."""


# A back end: given the rows wanted in a tile, it returns its products and the rows that they take.
Build: TypeAlias = Callable[[Target, int], tuple[Products, int]]


class RaggedDotSpec(NamedTuple):
    """What decides a back end's code. The widths are only those of its self-test."""

    dtype: str
    rows: int  # in a tile
    inputs: int = 512  # several of the largest blocks
    outputs: int = 176  # no whole number of blocks
