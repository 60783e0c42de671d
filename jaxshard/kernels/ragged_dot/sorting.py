"""Sorting tokens into tiles by the groups that they chose, and bringing the results back."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxshard.kernels.pallas import Index
from jaxshard.kernels.ragged_dot.tiles import Tiles


def tiles_for(rows: int, groups: int, tile: int) -> int:
    """Returns the most tiles that `rows` can need, however they are divided among the groups."""
    return (rows + min(groups, rows) * (tile - 1)) // tile


class Sorting(NamedTuple):
    """Maps each token's choices of groups to rows in the tiles, and back. -1 stands for none."""

    rows: Int[Array, "tokens choices"]
    choices: Int[Array, " rows"]  # an index into `rows`, flattened
    tiles: Tiles

    @classmethod
    def of(
        cls, chosen: Int[Array, "tokens choices"], groups: int, tile: int, count: int
    ) -> "Sorting":
        """Sorts into `count` tiles of `tile` rows, which must be enough for all the choices.

        A choice outside `range(groups)` gets no row. A token's choices differ from each other, so a
        cumulative sum can order them, which is cheaper than a sort.
        """
        picks = jax.nn.one_hot(chosen, groups, dtype=bool)
        so_far = jnp.cumsum(picks.any(1), 0, dtype=jnp.int32)
        tiles = -(-so_far[-1] // tile)
        ends = jnp.cumsum(tiles, dtype=jnp.int32)
        places = so_far + (ends - tiles)[None] * tile  # counted from 1
        rows = jnp.where(picks, places[:, None], 0).max(-1) - 1
        index = jnp.arange(chosen.size, dtype=jnp.int32).reshape(chosen.shape)
        none = jnp.full(count * tile, -1, jnp.int32)
        numbers = jnp.minimum(jnp.arange(count), ends[-1] - 1)
        return cls(
            rows,
            none.at[rows].set(index, mode="drop", wrap_negative_indices=False),
            Tiles((ends[None] <= numbers[:, None]).sum(1, dtype=jnp.int32), ends[-1]),
        )

    def part(self, number: Index, count: int) -> "Sorting":
        """Keeps only the `number`th run of `count` tiles."""
        size = count * (len(self.choices) // len(self.tiles.owners))
        rows = self.rows - number * size
        owners = lax.dynamic_slice_in_dim(self.tiles.owners, number * count, count)
        return Sorting(
            jnp.where((rows >= 0) & (rows < size), rows, -1),
            lax.dynamic_slice_in_dim(self.choices, number * size, size),
            Tiles(owners, jnp.clip(self.tiles.used - number * count, 0, count)),
        )

    def spread(self, tokens: Float[Array, "tokens width"]) -> Float[Array, "rows width"]:
        """Copies each token to its rows."""
        return _sum_of(tokens, self.tokens, self.rows)

    def collect(self, rows: Float[Array, "rows width"]) -> Float[Array, "tokens width"]:
        """Sums each token's rows."""
        return _sum_of(rows, self.rows, self.tokens)

    def by_row(self, values: Float[Array, "tokens choices"]) -> Float[Array, "rows 1"]:
        return _sum_of(values.reshape(-1, 1), self.choices[:, None], self.rows.reshape(-1, 1))

    @property
    def tokens(self) -> Int[Array, "rows 1"]:
        return self.choices[:, None] // self.rows.shape[1]


# The gradient is a gather too. Autodiff would scatter, which a GPU adds up in no fixed order.
@jax.custom_vjp
def _sum_of(array: jax.Array, sources: jax.Array, readers: jax.Array) -> jax.Array:
    """Row `i` is the sum of the rows `sources[i]`. `readers[j]` are the rows that read `j`."""
    wide = jnp.promote_types(array.dtype, jnp.float32)

    def take(index: jax.Array) -> jax.Array:
        return jnp.where(index[:, None] < 0, 0, array.at[jnp.maximum(index, 0)].get(mode="clip"))

    taken = (take(index).astype(wide) for index in sources.T)
    return sum(taken, next(taken)).astype(array.dtype)


_sum_of.defvjp(
    lambda array, sources, readers: (_sum_of(array, sources, readers), (readers, sources)),
    lambda saved, cotangent: (_sum_of(cotangent, *saved), None, None),
)
