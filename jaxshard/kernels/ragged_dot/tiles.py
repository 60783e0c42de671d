"""Rows sorted by group and padded to whole tiles, and what a back end does with them."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import jax


class Tiles(NamedTuple):
    """Whose each tile of rows is. A group's tiles lie together, and groups follow in order."""

    owners: jax.Array
    """`[tiles]` int32: the group of each tile. Past `used` they repeat the last group."""
    used: jax.Array
    """A scalar int32. Tiles from here on hold nothing, and cost no arithmetic."""


class Backend(Protocol):
    """The two products. Both add in float32, and neither is differentiated or batched."""

    def product(
        self, rows: jax.Array, kernels: jax.Array, tiles: Tiles, *, transposed: bool
    ) -> jax.Array:
        """`[rows, outputs]`: each tile times its owner's kernel, and zeros in unused tiles.

        `kernels` is `[groups, inputs, outputs]`, or `[groups, outputs, inputs]` if `transposed`.
        """
        ...

    def kernel_gradient(
        self, rows: jax.Array, cotangent: jax.Array, tiles: Tiles, *, groups: int
    ) -> jax.Array:
        """`[groups, inputs, outputs]`: `rows.T @ cotangent` over a group's used tiles, or zeros."""
        ...
