"""A call's arrays in the kernels' shapes, and the masks and biases on one tile of scores."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxshard.core.padding import pad_axis, round_up
from jaxshard.kernels.attention.factored import FactoredBias, selectors
from jaxshard.kernels.attention.masks import Masks, Settings, apply_dropout, apply_masks, pad_masks
from jaxshard.kernels.attention.tiles import live_range, live_tiles, unmasked_range, unmasked_tiles
from jaxshard.kernels.mosaic.engine import Engine, Tiles, zeros

LOG2E = math.log2(math.e)
_LENGTH_STEP, DEPTH_STEP = 128, 16  # the largest tile; a product's shortest sum


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Heads:
    """`[batch, length, heads, depth]` with the heads side by side, the form `cp.async` can cut."""

    flat: Any
    depth: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def padded(cls, array: jax.Array) -> "Heads":
        length, depth = round_up(array.shape[1], _LENGTH_STEP), round_up(array.shape[3], DEPTH_STEP)
        return cls(lax.collapse(pad_axis(pad_axis(array, 1, length), 3, depth), 2), depth)

    @classmethod
    def like(cls, array: Any) -> "Heads":
        batch, length, heads, depth = array.shape
        return cls(jax.ShapeDtypeStruct((batch, length, heads * depth), array.dtype), depth)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        batch, length, width = self.flat.shape
        return batch, length, width // self.depth, self.depth

    @property
    def dtype(self) -> Any:
        return self.flat.dtype

    def array(self) -> jax.Array:
        return self.flat.reshape(self.shape)

    def at(self, row: Any, head: Any, first: Any, count: int) -> Any:
        columns = pl.ds(_own(head, self.shape[2]) * self.depth, self.depth)
        return self.flat.at[_own(row, self.shape[0]), pl.ds(first, count), columns]


class Side(NamedTuple):
    """The queries or the keys, as `Heads`.

    A factored bias rides in the scores' product as more features: its factors beside the queries,
    and beside the keys the one-hot vectors that pick from them, which all rows and heads share.
    """

    features: Any
    factors: Any
    partner: Any  # the values beside the keys; the output's gradient beside the queries

    def at(self, row: Any, head: Any, first: Any, count: int) -> "Side":
        return Side(*(part and part.at(row, head, first, count) for part in self))

    def tiles(self, count: int) -> "Side":
        return Side(*(p and jax.ShapeDtypeStruct((count, p.depth), p.dtype) for p in self))


def _own(index: Any, extent: int) -> Any:
    return index if extent > 1 else 0


@dataclasses.dataclass(frozen=True)
class Tiling:
    """Static facts of a launch. A consumer's tile is `height` by `width`."""

    settings: Settings
    engine: Engine
    height: int
    width: int
    group: int
    has_bias: bool  # dense or factored: scores may then be too large to scale last
    keys_down: bool = False  # the tile is transposed

    @property
    def block(self) -> int:
        return self.height * self.engine.consumers

    def own_rows(self, tiles: Tiles, consumer: Any) -> Tiles:
        """A consumer's part of tiles that are a block high."""
        if self.engine.consumers == 1:
            return tiles
        rows = pl.ds(consumer * self.height, self.height)
        return [None if tile is None else tile.at[rows] for tile in tiles]

    def zeros(self, width: int | None = None) -> jax.Array:
        return zeros(self.height, width or self.width)

    @property
    def gain(self) -> float:
        """What is left to multiply `scores` by, which costs nothing inside the exponential."""
        return 1.0 if self.has_bias else self.settings.scale

    def laid_out(self, masks: Masks) -> Masks:
        """Padded masks with a tile's rows on their third axis."""
        return jax.tree.map(lambda t: t.swapaxes(2, 3), masks) if self.keys_down else masks

    def ranges(self, masks: Masks, batch: int, lengths: tuple[int, int]) -> jax.Array:
        """For each row and block: the tiles to visit, then each consumer's that need no mask."""

        def by_block(find: Any, rows: int) -> jax.Array:
            sides = (self.width, rows) if self.keys_down else (rows, self.width)
            found = find(masks, batch, (lengths[0] // sides[0], lengths[1] // sides[1]))
            return found.swapaxes(1, 2) if self.keys_down else found

        start, stop = live_range(by_block(live_tiles, self.block))
        visited = jnp.stack([start, jnp.maximum(stop, start + 1)], -1)  # never none
        clear = jnp.stack(unmasked_range(by_block(unmasked_tiles, self.height)), -1)
        return jnp.concatenate([visited, clear.reshape(*start.shape, -1)], -1)


class Tile(NamedTuple):
    """One consumer's scores at one step."""

    tiling: Tiling
    masks: Masks  # references to the whole arrays
    row: Any
    head: Any
    top: Any  # where its rows begin
    number: Any  # along the width

    def load(self, ref: Any) -> jax.Array:
        """An array that broadcasts against the scores, at the tile's full size."""
        height, width, layout = self.tiling.height, self.tiling.width, plgpu.Layout.WGMMA
        down = pl.ds(self.top, height) if ref.shape[2] > 1 else 0
        across = pl.ds(self.number * width, width) if ref.shape[3] > 1 else 0
        place = (_own(self.row, ref.shape[0]), _own(self.head, ref.shape[1]), down, across)
        kept = [axis for axis in (0, 1) if ref.shape[2 + axis] > 1]
        if not kept:
            return jnp.full((height, width), ref[place])
        layout = layout if len(kept) == 2 else layout.reduce(1 - kept[0])
        value = plgpu.load(ref.at[place], layout=layout, optimized=False)
        return lax.broadcast_in_dim(value, (height, width), kept)

    def scores(self, products: jax.Array, unmasked: Any = None) -> jax.Array:
        """Adds the bias and, unless the tile lies in the range `unmasked`, applies the mask."""
        masks, scores = self.masks, products
        if self.tiling.has_bias:
            bias = jax.tree.map(self.load, masks.biases)
            scores = apply_masks(products * self.tiling.settings.scale, bias)
        # In two parts, as the registers do not hold all the masks at once.
        for names in (("first_key", "last_key", "key_index"), ("query_segment", "key_segment")):
            scores = self._masked(scores, masks.only(names), unmasked)
        return scores

    def _masked(self, scores: jax.Array, mask: Masks, unmasked: Any) -> jax.Array:
        def masked(scores: jax.Array) -> jax.Array:
            return apply_masks(scores, jax.tree.map(self.load, mask))

        if unmasked is None or not jax.tree.leaves(mask):
            return masked(scores)
        on_edge = (self.number < unmasked[0]) | (self.number >= unmasked[1])
        return lax.cond(on_edge, masked, lambda scores: scores, scores)

    def dropout(self) -> Any:
        """A function that drops this tile's weights."""
        hashes = jax.tree.map(self.load, self.masks.only(("query_hash", "key_hash")))
        return lambda weights: apply_dropout(weights, hashes, self.tiling.settings.dropout_rate)


def read_ranges(ref: Any, row: Any, block: Any, consumer: Any = None) -> tuple[Any, Any]:
    """The block's tiles to visit or, for a consumer, those that need no mask."""
    first = 0 if consumer is None else 2 + 2 * consumer
    return ref[row, block, first], ref[row, block, first + 1]


def relative(scores: jax.Array, top: jax.Array) -> jax.Array:
    """`exp(scores - top)`. A fused multiply-add may leave a huge score above its own rounding."""
    return jnp.exp2(jnp.minimum(scores - top, 0.0) * LOG2E)


def along_rows(vector: jax.Array, like: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(vector, like.shape, [0])


def prepared(q: Any, k: Any, v: Any, masks: Masks, scale: float) -> tuple[Side, Side, Masks]:
    """The queries, keys and masks, padded to whole blocks."""
    queries, keys = Side(Heads.padded(q), None, None), Side(Heads.padded(k), None, Heads.padded(v))
    lengths = (queries.features.shape[1], keys.features.shape[1])
    if (factors := masks.factors) is not None:
        scaled = FactoredBias(*(factor.astype(jnp.float32) / scale for factor in factors))
        joined = jnp.concatenate(scaled.finite(q.dtype), 3)
        picks = selectors(jnp.int32(0), k.shape[1], factors.columns.shape[3], factors)
        one_hot = jnp.concatenate(picks, 1)[None, :, None]
        queries = queries._replace(factors=Heads.padded(joined.swapaxes(1, 2)))
        keys = keys._replace(factors=Heads.padded(one_hot.astype(k.dtype)))
    masks = pad_masks(masks._replace(factors=None), (q.shape[1], k.shape[1]), lengths)
    return queries, keys, masks
