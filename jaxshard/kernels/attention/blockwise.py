"""Flash attention in plain XLA loops, a tile at a time. It runs on any platform."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxshard.core.annotations import Heads
from jaxshard.core.padding import pad_axis, round_up
from jaxshard.core.platforms import Traits, zeros_after
from jaxshard.kernels.attention import sharded
from jaxshard.kernels.attention.factored import FactoredBias, selectors
from jaxshard.kernels.attention.masks import (
    VISIBILITY,
    Masks,
    apply_dropout,
    apply_masks,
    pad_masks,
)
from jaxshard.kernels.attention.ring import Passes
from jaxshard.kernels.attention.spec import Settings
from jaxshard.kernels.attention.tiles import (
    Cotangent,
    Gradients,
    Softmax,
    absorb,
    live_range,
    live_tiles,
    tile_gradient,
    unmasked_range,
    unmasked_tiles,
    unpad,
)
from jaxshard.kernels.pallas import Index

T = TypeVar("T")
Tile = tuple[Index, ...]  # a tile's number along batch, heads, queries and keys
Step = Callable[[Tile, Masks, T], T]
# What an array's last two axes are. "grid rows" is the first factor of a `FactoredBias`.
Kind = Literal["queries", "keys", "transposed keys", "scores", "grid rows"]

_NARROW_GRID = 32  # below this width a CPU's vectors go unfilled, so the bias joins q @ k
_MANY_TILES = 8  # along the keys; from here on, a second loop for unmasked ones repays compiling it
# Wrapping negative indices, of which there are none, would be a third of a train step's program.
_slice = functools.partial(lax.dynamic_slice, allow_negative_indices=False)
_update_slice = functools.partial(lax.dynamic_update_slice, allow_negative_indices=False)


@dataclasses.dataclass(frozen=True)
class _Tiling:
    """Cuts `[batch, heads, length, ...]` arrays into tiles."""

    sizes: tuple[int, int, int, int]  # of a tile of scores
    counts: tuple[int, int, int, int]
    group: int  # query heads for each key head
    grid_width: int  # under a factored bias, tiles hold whole rows of the keys' grid

    @classmethod
    def of(cls, q: jax.Array, k: jax.Array, masks: Masks, traits: Traits) -> "_Tiling":
        side, budget = traits.attention_side, traits.attention_scores
        (batch, queries, heads, _), (_, keys, kv_heads, _) = q.shape, k.shape
        group = heads // kv_heads
        if masks.last_key is not None:
            side = min(side, max(traits.shortest_causal_side, keys // 4))
        query_tiles = -(-queries // side)
        height = -(-queries // query_tiles)
        key_tiles = -(-keys // (side * side // height))
        grid_width = 1 if masks.factors is None else masks.factors.columns.shape[3]
        width = round_up(-(-keys // key_tiles), grid_width)
        key_tiles = -(-keys // width)
        tile_heads = group * _largest_divisor(kv_heads, budget // (group * height * width))
        rows = _largest_divisor(batch, budget // (tile_heads * height * width))
        counts = (batch // rows, heads // tile_heads, query_tiles, key_tiles)
        return cls((rows, tile_heads, height, width), counts, group, grid_width)

    @property
    def lengths(self) -> tuple[int, int]:
        return self.sizes[2] * self.counts[2], self.sizes[3] * self.counts[3]

    def region(self, array: jax.Array, tile: Tile, kind: Kind) -> tuple[list[Index], list[int]]:
        """Returns the start and size of a tile in `array`, for a dynamic slice."""
        numbers, sizes = list(tile), list(self.sizes)
        if kind == "keys":
            numbers[2], sizes[1], sizes[2] = numbers[3], sizes[1] // self.group, sizes[3]
        if kind == "grid rows":
            sizes[3] //= self.grid_width
        elif kind == "transposed keys":
            sizes[1], sizes[2] = sizes[1] // self.group, array.shape[2]
        elif kind != "scores":
            sizes[3] = array.shape[3]
        sizes = [min(size, extent) for size, extent in zip(sizes, array.shape, strict=True)]
        places = zip(numbers, sizes, array.shape, strict=True)
        return [jnp.int32(n * size if size < extent else 0) for n, size, extent in places], sizes

    def take(self, tree: T, tile: Tile, kind: Kind) -> T:
        return jax.tree.map(lambda a: _slice(a, *self.region(a, tile, kind)), tree)

    def put(self, array: jax.Array, tile: Tile, kind: Kind, value: jax.Array) -> jax.Array:
        starts, _ = self.region(array, tile, kind)
        return _update_slice(array, value.astype(array.dtype), starts)

    def add(self, array: jax.Array, tile: Tile, kind: Kind, value: jax.Array) -> jax.Array:
        old = self.take(array, tile, kind)
        shared = tuple(axis for axis, extent in enumerate(old.shape) if extent == 1)
        return self.put(array, tile, kind, old + value.sum(shared, keepdims=True))

    def pad_masks(self, masks: Masks, q: jax.Array, k: jax.Array) -> Masks:
        masks = pad_masks(masks, (q.shape[1], k.shape[1]), self.lengths)
        if masks.factors is None:
            return masks
        rows = pad_axis(masks.factors.rows, 3, self.lengths[1] // self.grid_width)
        return masks._replace(factors=masks.factors._replace(rows=rows))

    def take_masks(self, masks: Masks, tile: Tile) -> Masks:
        return jax.tree.map(lambda mask, kind: self.take(mask, tile, kind), masks, _kinds(masks))

    def loop(self, masks: Masks, visit: Callable[[Tile, Index, Index, T], T], carry: T) -> T:
        """Calls `visit(tile, start, stop, carry)` for each query tile and its live key tiles."""
        live = live_tiles(masks, self.sizes[0] * self.counts[0], self.counts[2:])
        starts, stops = live_range(live.reshape(self.counts[0], -1, *self.counts[2:]).any(1))

        def step(number: jax.Array, carry: T) -> T:
            rest, query = lax.div(number, self.counts[2]), lax.rem(number, self.counts[2])
            row, head = lax.div(rest, self.counts[1]), lax.rem(rest, self.counts[1])
            return visit((row, head, query), starts[row, query], stops[row, query], carry)

        return lax.fori_loop(0, self.counts[0] * self.counts[1] * self.counts[2], step, carry)

    def over_keys(
        self, masks: Masks, query_tile: Tile, live: tuple[Index, Index], step: Step[T], carry: T
    ) -> T:
        """Calls `step(tile, its masks, carry)` for a query tile's live key tiles, in any order."""

        def visit(masks: Masks, key_tile: Index, carry: T) -> T:
            tile = (*query_tile, key_tile)
            return step(tile, self.take_masks(masks, tile), carry)

        if self.counts[3] < _MANY_TILES or not jax.tree.leaves(masks.only(VISIBILITY)):
            return lax.fori_loop(*live, functools.partial(visit, masks), carry)
        unmasked = unmasked_tiles(masks, self.sizes[0] * self.counts[0], self.counts[2:])
        unmasked = unmasked.reshape(self.counts[0], -1, *self.counts[2:]).all(1)
        start, stop = (ends[query_tile[0], query_tile[2]] for ends in unmasked_range(unmasked))
        plain = masks._replace(**dict.fromkeys(VISIBILITY))
        carry = lax.fori_loop(start, stop, functools.partial(visit, plain), carry)

        def masked(number: Index, carry: T) -> T:
            return visit(masks, jnp.where(number < start, number, number + stop - start), carry)

        return lax.fori_loop(live[0], live[1] - (stop - start), masked, carry)

    def grouped(self, tile: jax.Array) -> jax.Array:
        """Reshapes a group's query heads into more queries of one head."""
        rows, heads, height, _ = self.sizes
        return tile.reshape(rows, heads // self.group, self.group * height, -1)

    def matmul(self, equation: str, left: jax.Array, right: jax.Array) -> jax.Array:
        """Multiplies a tile that has the query heads by one that has the key heads."""
        result = jnp.einsum(equation, self.grouped(left), right, preferred_element_type=jnp.float32)
        return result.reshape(*self.sizes[:3], -1)

    def add_over_queries(
        self, total: jax.Array, tile: Tile, transposed: jax.Array, scores: jax.Array
    ) -> jax.Array:
        """Contracts the queries. The left side comes transposed, as a CPU is slow to do that."""
        part = jnp.matmul(transposed, self.grouped(scores), preferred_element_type=jnp.float32)
        return self.add(total, tile, "transposed keys", part)


def _kinds(masks: Masks) -> Masks:
    kinds = jax.tree.map(lambda _: "scores", masks)
    return kinds._replace(factors=masks.factors and FactoredBias._make(("grid rows", "queries")))


def _largest_divisor(number: int, limit: int) -> int:
    return max(d for d in range(1, max(1, min(number, limit)) + 1) if number % d == 0)


def _heads_first(array: jax.Array, length: int, settings: Settings) -> jax.Array:
    array = pad_axis(array, 1, length).swapaxes(1, 2)
    # Cast here, once, or each tile would be cast at every visit.
    return array if settings.traits.has_16_bit_products else array.astype(jnp.float32)


def _restore(array: jax.Array, like: jax.Array) -> jax.Array:
    return array.swapaxes(1, 2)[:, : like.shape[1]].astype(like.dtype)


def _scores(
    tiling: _Tiling, q: jax.Array, k: jax.Array, masks: Masks, settings: Settings
) -> tuple[jax.Array, jax.Array | None]:
    """Returns a tile's masked scores, and the derivative of their transform if they have one."""
    if settings.platform != "cpu" or settings.score_transform:
        scores, slope = tiling.matmul("bhqd,bhkd->bhqk", q, k) * settings.scale, None
        if settings.score_transform:
            scores, slope = jax.jvp(settings.score_transform, (scores,), (jnp.ones_like(scores),))
        return apply_masks(scores, masks), slope
    q = q * settings.scale  # which saves a pass over the scores
    if masks.factors is not None and tiling.grid_width < _NARROW_GRID:
        picks = selectors(jnp.int32(0), k.shape[2], tiling.grid_width, masks.factors)
        one_hot = [jnp.broadcast_to(pick, (*k.shape[:2], *pick.shape)) for pick in picks]
        q = jnp.concatenate([q, *masks.factors.finite(jnp.float32)], 3)
        k, masks = jnp.concatenate([k, *one_hot], 3), masks._replace(factors=None)
    return apply_masks(tiling.matmul("bhqd,bhkd->bhqk", q, k), masks), None


def forward(
    q: Heads, k: Heads, v: Heads, masks: Masks, settings: Settings
) -> tuple[Heads, Softmax]:
    tiling = _Tiling.of(q, k, masks, settings.traits)
    masks = tiling.pad_masks(masks, q, k)
    queries = _heads_first(q, tiling.lengths[0], settings)
    keys_values = tuple(_heads_first(array, tiling.lengths[1], settings) for array in (k, v))

    def visit(query_tile: Tile, first: Index, stop: Index, results: tuple) -> tuple:
        q_tile = tiling.take(results[0], (*query_tile, 0), "queries")

        def step(tile: Tile, tile_masks: Masks, carry: tuple) -> tuple:
            out, softmax = carry
            k_tile, v_tile = tiling.take(keys_values, tile, "keys")
            scores, _ = _scores(tiling, q_tile, k_tile, tile_masks, settings)
            softmax, weights, decay = absorb(softmax, scores)
            weights = apply_dropout(weights, tile_masks, settings.dropout_rate).astype(v_tile.dtype)
            return out * decay + tiling.matmul("bhqk,bhkd->bhqd", weights, v_tile), softmax

        rows = q_tile.shape[:3]
        start = (jnp.zeros((*rows, v.shape[3]), jnp.float32), Softmax.empty((*rows, 1)))
        out, softmax = tiling.over_keys(masks, query_tile, (first, stop), step, start)
        return jax.tree.map(
            lambda whole, part: tiling.put(whole, (*query_tile, 0), "queries", part),
            results,
            (out * softmax.scale, softmax),
        )

    # Each tile of the output replaces its queries, or their first features if it is narrower.
    out, softmax = tiling.loop(masks, visit, (queries, Softmax.empty((*queries.shape[:3], 1))))
    out = out[..., : v.shape[3]]
    return _restore(out, q), jax.tree.map(lambda array: array[:, :, : q.shape[1]], softmax)


def backward(
    q: Heads, k: Heads, v: Heads, masks: Masks, settings: Settings, cotangent: Cotangent
) -> Gradients:
    tiling = _Tiling.of(q, k, masks, settings.traits)
    biases, masks = masks.biases, tiling.pad_masks(masks, q, k)
    queries, d_out = (_heads_first(a, tiling.lengths[0], settings) for a in (q, cotangent.d_out))
    keys, values = (_heads_first(array, tiling.lengths[1], settings) for array in (k, v))
    softmax, delta = cotangent.statistics(tiling.lengths[0])

    def visit(query_tile: Tile, first: Index, stop: Index, grads: tuple) -> tuple:
        q_tile, d_out_tile, softmax_tile, delta_tile = tiling.take(
            (queries, d_out, softmax, delta), (*query_tile, 0), "queries"
        )
        transposed = [tiling.grouped(tile).swapaxes(2, 3) for tile in (q_tile, d_out_tile)]

        def step(key_tile: Index, carry: tuple) -> tuple:
            dq_tile, dk, dv, d_bias = carry
            tile = (*query_tile, key_tile)
            k_tile, v_tile = tiling.take((keys, values), tile, "keys")
            tile_masks = tiling.take_masks(masks, tile)
            d_weights = tiling.matmul("bhqd,bhkd->bhqk", d_out_tile, v_tile)
            scores, slope = _scores(tiling, q_tile, k_tile, tile_masks, settings)
            weights, d_scores = tile_gradient(
                scores, d_weights, softmax_tile, delta_tile, tile_masks, settings.dropout_rate
            )
            d_bias = jax.tree.map(
                lambda total, kind, part: tiling.add(total, tile, kind, part),
                d_bias,
                _kinds(d_bias),
                _bias_gradients(tile_masks, d_scores),
            )
            d_scores = d_scores if slope is None else d_scores * slope
            weights, d_scores = weights.astype(q_tile.dtype), d_scores.astype(q_tile.dtype)
            dq_tile += tiling.matmul("bhqk,bhkd->bhqd", d_scores, k_tile)
            dk = tiling.add_over_queries(dk, tile, transposed[0], d_scores)
            dv = tiling.add_over_queries(dv, tile, transposed[1], weights)
            return dq_tile, dk, dv, d_bias

        dq, *rest = grads
        start = (jnp.zeros(q_tile.shape, jnp.float32), *rest)
        dq_tile, *rest = lax.fori_loop(first, stop, step, start)
        return tiling.put(dq, (*query_tile, 0), "queries", dq_tile), *rest

    shapes = (queries, keys.swapaxes(2, 3), values.swapaxes(2, 3), masks.biases)
    zeros = jax.tree.map(lambda like: zeros_after(delta, like.shape), shapes)
    dq, dk, dv, d_bias = tiling.loop(masks, visit, zeros)
    dk, dv = dk.swapaxes(2, 3), dv.swapaxes(2, 3)
    dq, dk = _restore(dq * settings.scale, q), _restore(dk * settings.scale, k)
    return dq, dk, _restore(dv, v), unpad(d_bias, biases)


def _bias_gradients(masks: Masks, d_scores: jax.Array) -> Masks:
    grads = Masks(bias=None if masks.bias is None else d_scores)
    if masks.factors is None:
        return grads
    on_grid = d_scores.reshape(*masks.factors.rows.shape, -1)
    return grads._replace(factors=FactoredBias(on_grid.sum(-1), on_grid.sum(-2)))


attend = sharded.tiled(Passes(forward, backward))
