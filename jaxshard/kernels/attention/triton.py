"""Flash attention as Pallas Triton kernels, for NVIDIA GPUs from Ampere on.

Lengths and head sizes are padded before the call, so no load or store can leave its array. No
kernel uses atomics, so gradients repeat bit for bit.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pl_triton

from jaxshard.core.padding import pad_axis, round_up
from jaxshard.kernels.attention.factored import selectors
from jaxshard.kernels.attention.masks import Masks, Settings, apply_dropout, apply_masks, pad_masks
from jaxshard.kernels.attention.tiles import (
    BiasTiles,
    Softmax,
    absorb,
    group_parts,
    in_parts,
    live_range,
    live_tiles,
    pad_statistics,
    sum_parts,
    tile_gradient,
    unpad,
)
from jaxshard.kernels.gpu_info import GpuInfo
from jaxshard.kernels.mosaic.arithmetic import divide, dot

_SMALLEST_SIDE = 16  # of a tensor-core product
_STAGES = 2


def _side(size: int) -> int:
    return max(_SMALLEST_SIDE, pl.next_power_of_2(size))


def _shared_bytes(
    q: Any, masks: Masks, card: GpuInfo, backwards: bool, tile: tuple[int, int]
) -> int:
    """An upper bound, fitted to what Triton asks for: it stages every operand of a step."""
    (height, width), depth = tile, _side(q.shape[3])
    entries = ((1 + backwards) * height + 2 * width) * depth + height * width
    size = entries * q.dtype.itemsize + 32 * (height + width)  # the last for masks and statistics
    for factor in masks.factors or ():
        size += (height + width) * _side(factor.shape[3]) * factor.dtype.itemsize
    if masks.bias is not None:
        size += 4 * height * width
    # On an H100 or B200 it keeps two copies of the tiles that pass by.
    return int(size * (1.6 if 9 <= card.capability[0] <= 11 else 1.15))


def _tile(q: Any, masks: Masks, settings: Settings, backwards: bool) -> tuple[int, int]:
    """The largest that the registers hold, halved until it fits in shared memory too."""
    row_bytes, card = _side(q.shape[3]) * q.dtype.itemsize, settings.card
    if row_bytes <= 256:
        height, width = (64, 64) if backwards else (128, 64)
    else:
        height, width = (32, 32) if backwards else (64, 32)
    if row_bytes > 512:
        height, width = height // 2, width // 2
    while _shared_bytes(q, masks, card, backwards, (height, width)) > card.shared_memory:
        if height == _SMALLEST_SIDE:
            break
        height, width = (height // 2, width) if height > width else (height, width // 2)
    return height, width


def obstacle(q: Any, masks: Masks, settings: Settings) -> str | None:
    smallest = (_SMALLEST_SIDE, _SMALLEST_SIDE)
    return settings.card.shortfall(_shared_bytes(q, masks, settings.card, True, smallest))


@dataclasses.dataclass(frozen=True)
class _Kernel:
    """A launch's static sizes, and the tile arithmetic that its kernels share.

    Every kernel gets whole arrays and finds its tile from its program ids.
    """

    settings: Settings
    height: int  # queries in a tile
    width: int  # keys in a tile
    depth: int  # the padded head size
    lengths: tuple[int, int]
    group: int
    warps: int
    grid_width: int  # of a factored bias

    @classmethod
    def of(cls, q: Any, k: Any, masks: Masks, settings: Settings, backwards: bool) -> "_Kernel":
        depth, (height, width) = _side(q.shape[3]), _tile(q, masks, settings, backwards)
        height, width = (
            min(side, _side(length)) for side, length in ((height, q.shape[1]), (width, k.shape[1]))
        )
        lengths = (round_up(q.shape[1], height), round_up(k.shape[1], width))
        warps = 8 if depth >= 128 or height == 128 else 4
        grid_width = 0 if masks.factors is None else masks.factors.columns.shape[3]
        group = q.shape[2] // k.shape[2]
        return cls(settings, height, width, depth, lengths, group, warps, grid_width)

    @property
    def counts(self) -> tuple[int, int]:
        return self.lengths[0] // self.height, self.lengths[1] // self.width

    def with_short_steps(self, biases: Masks) -> tuple["_Kernel", "_Kernel"]:
        """For looping over keys and over queries, by 32 where 64 would spill registers."""
        step = 32 if self.depth >= 128 or jax.tree.leaves(biases) else 64
        return (
            dataclasses.replace(self, width=min(self.width, step)),
            dataclasses.replace(self, height=min(self.height, step)),
        )

    def pad(self, array: jax.Array, side: int) -> jax.Array:
        return pad_axis(pad_axis(array, 1, self.lengths[side]), 3, self.depth)

    def pad_masks(self, masks: Masks, q: jax.Array, k: jax.Array) -> Masks:
        masks = pad_masks(masks, (q.shape[1], k.shape[1]), self.lengths)
        finite = masks.factors and masks.factors.finite(masks.factors.rows.dtype)
        widened = jax.tree.map(lambda f: pad_axis(f, 3, _side(f.shape[3])), finite)
        return masks._replace(factors=widened)

    def queries(self, tile: Any) -> Any:
        return pl.ds(tile * self.height, self.height)

    def keys(self, tile: Any) -> Any:
        return pl.ds(tile * self.width, self.width)

    def load(self, refs: Any, row: Any, head: Any, query_tile: Any, key_tile: Any) -> Any:
        """A tile of arrays that broadcast against the scores."""
        place = (row, head, self.queries(query_tile), self.keys(key_tile))
        shared = (0, 0, slice(None), slice(None))

        def read(ref: Any) -> jax.Array:
            choices = zip(place, shared, ref.shape, strict=True)
            return ref[tuple(only if extent == 1 else own for own, only, extent in choices)]

        return jax.tree.map(read, refs)

    def load_masks(self, refs: Masks, row: Any, head: Any, query_tile: Any, key_tile: Any) -> Masks:
        """A tile of the masks, a factored bias multiplied out."""
        masks = self.load(refs._replace(factors=None), row, head, query_tile, key_tile)
        if refs.factors is None:
            return masks
        rows, columns = (
            dot(ref[row, head, self.queries(query_tile), :], picks.T)
            for ref, picks in zip(refs.factors, self.selectors(refs.factors, key_tile), strict=True)
        )
        return masks._replace(
            bias=rows + columns if masks.bias is None else rows + columns + masks.bias
        )

    def selectors(self, factors: Any, key_tile: Any) -> Any:
        picks = selectors(key_tile * self.width, self.width, self.grid_width, factors)
        return jax.tree.map(lambda one_hot, ref: one_hot.astype(ref.dtype), picks, factors)

    def scores(self, q: jax.Array, k: jax.Array, masks: Masks) -> jax.Array:
        return apply_masks(dot(q, k.T) * self.settings.scale, masks)

    def gradient(self, inputs: Any, row: Any, head: Any, query_tile: Any, key_tile: Any) -> Any:
        """A tile's weights and score gradient, and the q, k and d_out that they multiply."""
        q_ref, k_ref, v_ref, d_out_ref, term_refs, *statistics = inputs
        q, d_out = (ref[row, self.queries(query_tile), head, :] for ref in (q_ref, d_out_ref))
        kv_head, _ = divide(head, self.group)
        k, v = (ref[row, self.keys(key_tile), kv_head, :] for ref in (k_ref, v_ref))
        masks = self.load_masks(term_refs, row, head, query_tile, key_tile)
        softmax, delta = self.load(statistics, row, head, query_tile, key_tile)
        weights, d_scores = tile_gradient(
            self.scores(q, k, masks),
            dot(d_out, v.T),
            softmax,
            delta,
            masks,
            self.settings.dropout_rate,
            on_gpu=True,
        )
        return weights, d_scores, q, k, d_out

    def bias_tiles(self, q: Any, bias: Any) -> BiasTiles:
        return BiasTiles(bias.shape, (q.shape[0], q.shape[2], *self.counts))

    def launch(self, body: Callable[..., None], grid: Any, results: Any, *inputs: Any) -> Any:
        return pl.pallas_call(
            functools.partial(body, self),
            out_shape=jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), results),
            grid=grid,
            compiler_params=pl_triton.CompilerParams(num_warps=self.warps, num_stages=_STAGES),
            interpret=self.settings.interpret,
            name=f"flash{body.__name__}",
        )(*inputs)


def _place(tiles: int) -> tuple[Any, Any, Any]:
    """Row, head and tile of this program. Only the first grid axis may exceed 65,535."""
    row, tile = divide(pl.program_id(0), tiles)
    return row, pl.program_id(1), tile


def _forward(kernel: _Kernel, inputs: Any, ranges: Any, out_ref: Any, softmax_refs: Any) -> None:
    q_ref, k_ref, v_ref, term_refs = inputs
    row, head, tile = _place(kernel.counts[0])
    q = q_ref[row, kernel.queries(tile), head, :]
    kv_head, _ = divide(head, kernel.group)

    def step(key_tile: Any, carry: Any) -> Any:
        out, softmax = carry
        k, v = (ref[row, kernel.keys(key_tile), kv_head, :] for ref in (k_ref, v_ref))
        masks = kernel.load_masks(term_refs, row, head, tile, key_tile)
        softmax, weights, decay = absorb(softmax, kernel.scores(q, k, masks), on_gpu=True)
        weights = apply_dropout(weights, masks, kernel.settings.dropout_rate)
        return out * decay + dot(weights, v), softmax

    start = (jnp.zeros(q.shape, jnp.float32), Softmax.empty((kernel.height, 1)))
    out, softmax = lax.fori_loop(ranges[0][row, tile], ranges[1][row, tile], step, start)
    out_ref[row, kernel.queries(tile), head, :] = (out * softmax.scale).astype(out_ref.dtype)
    for ref, value in zip(softmax_refs, softmax, strict=True):
        ref[row, head, kernel.queries(tile), :] = value


def _query_gradient(
    kernel: _Kernel, inputs: Any, ranges: Any, dq_ref: Any, factor_refs: Any
) -> None:
    """The gradients of what each query has for itself: q, and the factors of its bias."""
    row, head, tile = _place(kernel.counts[0])

    def step(key_tile: Any, grads: Any) -> Any:
        _, d_scores, _, k, _ = kernel.gradient(inputs, row, head, tile, key_tile)
        picks = factor_refs and kernel.selectors(factor_refs, key_tile)
        return jax.tree.map(lambda grad, right: grad + dot(d_scores, right), grads, (k, picks))

    def zeros(ref: Any) -> jax.Array:
        return jnp.zeros((kernel.height, ref.shape[3]), jnp.float32)

    start = jax.tree.map(zeros, (dq_ref, factor_refs))
    dq, d_factors = lax.fori_loop(ranges[0][row, tile], ranges[1][row, tile], step, start)
    dq_ref[row, kernel.queries(tile), head, :] = (dq * kernel.settings.scale).astype(dq_ref.dtype)
    for ref, grad in zip(factor_refs or (), d_factors or (), strict=True):
        ref[row, head, kernel.queries(tile), :] = grad.astype(ref.dtype)


def _key_gradient(kernel: _Kernel, inputs: Any, ranges: Any, dk_ref: Any, dv_ref: Any) -> None:
    """The share of one of the parts into which a key head's query heads are split."""
    (row, part, tile), heads = _place(kernel.counts[1]), inputs[0].shape[2] // dk_ref.shape[2]

    def for_head(head: Any, grads: Any) -> Any:
        def step(query_tile: Any, grads: Any) -> Any:
            weights, d_scores, q, _, d_out = kernel.gradient(inputs, row, head, query_tile, tile)
            weights, d_scores = weights.astype(q.dtype), d_scores.astype(q.dtype)
            return grads[0] + dot(d_scores.T, q), grads[1] + dot(weights.T, d_out)

        return lax.fori_loop(ranges[0][row, tile], ranges[1][row, tile], step, grads)

    zeros = jnp.zeros((kernel.width, kernel.depth), jnp.float32)
    dk, dv = lax.fori_loop(part * heads, (part + 1) * heads, for_head, (zeros, zeros))
    dk_ref[row, kernel.keys(tile), part, :] = (dk * kernel.settings.scale).astype(dk_ref.dtype)
    dv_ref[row, kernel.keys(tile), part, :] = dv.astype(dv_ref.dtype)


def _bias_gradient(kernel: _Kernel, inputs: Any, d_bias_ref: Any) -> None:
    """One tile of a dense bias's gradient, summed over the rows and heads that share it."""
    tiles = kernel.bias_tiles(inputs[0], inputs[4].bias)
    row, head, tile = _place(tiles.own[2] * tiles.own[3])
    query_tile, key_tile = divide(tile, tiles.own[3])

    def step(number: Any, total: jax.Array) -> jax.Array:
        place = tiles.sharer((row, head, query_tile, key_tile), number)
        return total + kernel.gradient(inputs, *place)[1]

    start = jnp.zeros((kernel.height, kernel.width), jnp.float32)
    total = lax.fori_loop(jnp.int32(0), jnp.int32(tiles.sharers), step, start)
    d_bias_ref[row, head, kernel.queries(query_tile), kernel.keys(key_tile)] = total


def forward(
    q: jax.Array, k: jax.Array, v: jax.Array, masks: Masks, settings: Settings
) -> tuple[jax.Array, Softmax]:
    kernel = _Kernel.of(q, k, masks, settings, backwards=False)
    batch, length, heads, _ = q.shape
    masks = kernel.pad_masks(masks, q, k)
    inputs = (kernel.pad(q, 0), kernel.pad(k, 1), kernel.pad(v, 1), masks)
    statistic: Any = jax.ShapeDtypeStruct((batch, heads, kernel.lengths[0], 1), jnp.float32)
    out, softmax = kernel.launch(
        _forward,
        (batch * kernel.counts[0], heads),
        (inputs[0], Softmax(statistic, statistic)),
        inputs,
        live_range(live_tiles(masks, batch, kernel.counts)),
    )
    return unpad(out, q), jax.tree.map(lambda array: array[:, :, :length], softmax)


def backward(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    masks: Masks,
    settings: Settings,
    softmax: Softmax,
    delta: jax.Array,
    d_out: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array, Masks]:
    kernel = _Kernel.of(q, k, masks, settings, backwards=True)
    batch, _, heads, _ = q.shape
    query_tiles, key_tiles = kernel.counts
    biases, masks = masks.biases, kernel.pad_masks(masks, q, k)
    large = (kernel.pad(q, 0), kernel.pad(k, 1), kernel.pad(v, 1), kernel.pad(d_out, 0))
    inputs = (*large, masks, *pad_statistics(softmax, delta, kernel.lengths[0]))
    by_query, by_key = kernel.with_short_steps(biases)
    live = live_tiles(masks, batch, by_query.counts)
    grid, results = (batch * query_tiles, heads), (large[0], masks.factors)
    dq, d_factors = by_query.launch(_query_gradient, grid, results, inputs, live_range(live))
    live = live_tiles(masks, batch, by_key.counts).swapaxes(1, 2)
    parts = group_parts(q, large[1], settings.card)
    grid, result = (batch * key_tiles, k.shape[2] * parts), in_parts(large[1], parts)
    found = by_key.launch(_key_gradient, grid, (result, result), inputs, live_range(live))
    dk, dv = (sum_parts(grad, parts) for grad in found)
    d_bias = None
    if biases.bias is not None:  # a launch of its own, which the compiler drops for a constant mask
        tiles = kernel.bias_tiles(q, masks.bias)
        grid = (math.prod(tiles.own) // tiles.own[1], tiles.own[1])
        result = tiles.result(kernel.height, kernel.width)
        d_bias = tiles.summed(kernel.launch(_bias_gradient, grid, result, inputs))
    return unpad((dq, dk, dv, Masks(bias=d_bias, factors=d_factors)), (q, k, v, biases))
