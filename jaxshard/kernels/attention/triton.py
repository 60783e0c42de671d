"""Flash attention as Pallas Triton kernels, for NVIDIA GPUs from Ampere on.

Masks and statistics are padded to whole tiles before the call. The heads, whose copies would cost
more, are masked where a tile crosses their edge. No kernel uses atomics, so gradients repeat bit
for bit.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pl_triton

from jaxshard.core.annotations import Heads
from jaxshard.core.padding import pad_axis, round_up
from jaxshard.kernels.attention import sharded
from jaxshard.kernels.attention.cost import costing_forward
from jaxshard.kernels.attention.factored import FactoredBias, selectors
from jaxshard.kernels.attention.masks import Masks, apply_dropout, apply_masks, pad_masks
from jaxshard.kernels.attention.ring import Passes
from jaxshard.kernels.attention.spec import AttentionSpec, Settings
from jaxshard.kernels.attention.tiles import (
    BiasTiles,
    Cotangent,
    Gradients,
    Softmax,
    absorb,
    group_splits,
    live_range,
    live_tiles,
    split_gradient,
    sum_splits,
    tile_gradient,
    unpad,
)
from jaxshard.kernels.gpu_info import GpuInfo
from jaxshard.kernels.pallas import MIN_TILE, Index, Ref, Shaped, divide, dot, present, tile_side
from jaxshard.kernels.requirements import Target

Range = tuple[Ref, Ref]  # `[batch, tiles]`: the start and stop of the other side's live tiles
Inputs = tuple[Ref, Ref, Ref, Masks]  # q, k, v and the masks
BackwardInputs = tuple[Ref, Ref, Ref, Ref, Masks, Softmax, Ref]  # also d_out, softmax and delta
_STAGES = 2
_QUERIES, _KEYS = 0, 1


def _aligned(heads: Heads) -> Heads:
    """Pads the head size to a multiple of 8, without which Triton loads one entry at a time."""
    return pad_axis(heads, 3, round_up(heads.shape[3], 8))


def _shared_bytes(spec: AttentionSpec, gpu: GpuInfo, backwards: bool, tile: tuple[int, int]) -> int:
    """Bounds a kernel's shared memory. It is fitted to Triton, which stages every operand."""
    (height, width), depth = tile, tile_side(spec.head_dim)
    entries = ((1 + backwards) * height + 2 * width) * depth + height * width
    size = entries * jnp.dtype(spec.dtype).itemsize
    size += 32 * (height + width)  # masks and statistics
    for side, dtype in spec.factors:
        size += (height + width) * tile_side(side) * jnp.dtype(dtype).itemsize
    if spec.bias:
        size += 4 * height * width
    # On an H100 or B200 it double-buffers the tiles that the loop reads.
    return int(size * (1.6 if 9 <= gpu.capability[0] <= 11 else 1.15))


def _tile(spec: AttentionSpec, gpu: GpuInfo, backwards: bool) -> tuple[int, int]:
    """Returns the largest tile that the registers hold, halved until shared memory does too."""
    row_bytes = tile_side(spec.head_dim) * jnp.dtype(spec.dtype).itemsize
    if row_bytes <= 256:
        height, width = (64, 64) if backwards else (128, 64)
    else:
        height, width = (32, 32) if backwards else (64, 32)
    if row_bytes > 512:
        height, width = height // 2, width // 2
    while _shared_bytes(spec, gpu, backwards, (height, width)) > gpu.shared_memory:
        if height == MIN_TILE:
            break
        height, width = (height // 2, width) if height > width else (height, width // 2)
    return height, width


def unsupported(target: Target, spec: AttentionSpec) -> str | None:
    if spec.score_transform is not None and spec.has_bias:  # whose gradient would need no slope
        return "it takes a score_transform or a bias, not both"
    least = _shared_bytes(spec, target.gpu, True, (MIN_TILE, MIN_TILE))
    return spec.head_dim_above(256) or target.gpu.lacks_shared_memory(least)


class _Place(NamedTuple):
    """A tile of the scores."""

    row: Index
    head: Index
    query_tile: Index
    key_tile: Index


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
    def of(cls, q: Heads, k: Heads, masks: Masks, settings: Settings, backwards: bool) -> "_Kernel":
        height, width = _tile(AttentionSpec.of(q, k, masks, settings), settings.gpu, backwards)
        height, width = min(height, tile_side(q.shape[1])), min(width, tile_side(k.shape[1]))
        depth = tile_side(q.shape[3])
        lengths = (round_up(q.shape[1], height), round_up(k.shape[1], width))
        warps = 8 if depth >= 128 or height == 128 else 4
        grid_width = 0 if masks.factors is None else masks.factors.columns.shape[3]
        group = q.shape[2] // k.shape[2]
        return cls(settings, height, width, depth, lengths, group, warps, grid_width)

    @property
    def counts(self) -> tuple[int, int]:
        return self.lengths[0] // self.height, self.lengths[1] // self.width

    def with_short_steps(self, biases: Masks) -> tuple["_Kernel", "_Kernel"]:
        """Returns the kernels that loop over keys and over queries, by 32 if 64 would spill."""
        step = 32 if self.depth >= 128 or jax.tree.leaves(biases) else 64
        return (
            dataclasses.replace(self, width=min(self.width, step)),
            dataclasses.replace(self, height=min(self.height, step)),
        )

    def pad_masks(self, masks: Masks, q: jax.Array, k: jax.Array) -> Masks:
        """The factors of a bias come from the queries, and are laid out and read like them."""
        factors = jax.tree.map(lambda factor: _aligned(factor.swapaxes(1, 2)), masks.factors)
        masks = pad_masks(masks._replace(factors=None), (q.shape[1], k.shape[1]), self.lengths)
        return masks._replace(factors=factors)

    def queries(self, tile: Index) -> pl.Slice | slice:
        return pl.ds(tile * self.height, self.height)

    def keys(self, tile: Index) -> pl.Slice | slice:
        return pl.ds(tile * self.width, self.width)

    def _part(self, ref: Ref, side: int, row: Index, head: Index, tile: Index) -> tuple[Any, Any]:
        """Returns a tile of one head, and which of its entries exist, or None if all do."""
        tokens, depth = (self.height, self.width)[side], tile_side(ref.shape[3])
        index = functools.partial(lax.broadcasted_iota, jnp.int32, (tokens, depth))
        exists = None
        if ref.shape[1] < self.lengths[side]:
            exists = tile * tokens + index(0) < ref.shape[1]
        if ref.shape[3] < depth:
            exists = (
                index(1) < ref.shape[3] if exists is None else exists & (index(1) < ref.shape[3])
            )
        features = pl.ds(0 * tile, depth)  # traced, or Pallas would refuse a slice past the edge
        return ref.at[row, pl.ds(tile * tokens, tokens), head, features], exists

    def read(self, ref: Ref, side: int, row: Index, head: Index, tile: Index) -> jax.Array:
        """Reads a tile of one head's `_QUERIES` or `_KEYS`, with zeros past the array's edges."""
        part, exists = self._part(ref, side, row, head, tile)
        return pl_triton.load(part, mask=exists, other=None if exists is None else 0)

    def write(
        self, ref: Ref, side: int, row: Index, head: Index, tile: Index, value: jax.Array
    ) -> None:
        part, exists = self._part(ref, side, row, head, tile)
        pl_triton.store(part, value.astype(ref.dtype), mask=exists)

    def load(self, refs: tuple, at: _Place) -> Any:
        """Reads a tile of each of a pytree's arrays, which broadcast against the scores."""
        index = (at.row, at.head, self.queries(at.query_tile), self.keys(at.key_tile))
        broadcast = (0, 0, slice(None), slice(None))

        def read(ref: Ref) -> jax.Array:
            choices = zip(index, broadcast, ref.shape, strict=True)
            return ref[tuple(whole if extent == 1 else part for part, whole, extent in choices)]

        return jax.tree.map(read, refs)

    def load_factors(self, refs: Masks, row: Index, head: Index, tile: Index) -> Any:
        """Reads the factors of a bias for a tile of queries, or returns None if there are none."""
        read = jax.tree.map(lambda ref: self.read(ref, _QUERIES, row, head, tile), refs.factors)
        return read and read.finite(read.rows.dtype)

    def load_masks(self, refs: Masks, factors: FactoredBias | None, at: _Place) -> Masks:
        """Reads a tile of the masks. A factored bias becomes part of the dense one."""
        masks = self.load(refs._replace(factors=None), at)
        if factors is None:
            return masks
        pairs = zip(factors, self.selectors(factors, at.key_tile), strict=True)
        rows, columns = (dot(factor, picks.T) for factor, picks in pairs)
        bias = rows + columns
        return masks._replace(bias=bias if masks.bias is None else bias + masks.bias)

    def selectors(self, factors: FactoredBias, key_tile: Index) -> FactoredBias:
        picks = selectors(key_tile * self.width, self.width, self.grid_width, factors)
        return jax.tree.map(lambda one_hot, ref: one_hot.astype(ref.dtype), picks, factors)

    def scores(self, q: jax.Array, k: jax.Array, masks: Masks) -> tuple[jax.Array, Any]:
        """Returns a tile's masked scores, and the derivative of their transform if there is one."""
        scores, slope = dot(q, k.T) * self.settings.scale, None
        if transform := self.settings.score_transform:
            scores, slope = jax.jvp(transform, (scores,), (jnp.ones_like(scores),))
        return apply_masks(scores, masks), slope

    def gradient(self, inputs: BackwardInputs, at: _Place) -> tuple[jax.Array, ...]:
        """Returns a tile's weights and score gradient, and the q, k and d_out of that tile."""
        q_ref, k_ref, v_ref, d_out_ref, mask_refs = inputs[:5]
        row, head, query_tile, key_tile = at
        q, d_out = (self.read(ref, _QUERIES, row, head, query_tile) for ref in (q_ref, d_out_ref))
        kv_head, _ = divide(head, self.group)
        k, v = (self.read(ref, _KEYS, row, kv_head, key_tile) for ref in (k_ref, v_ref))
        masks = self.load_masks(mask_refs, self.load_factors(mask_refs, *at[:3]), at)
        softmax, delta = self.load(inputs[5:], at)
        (scores, slope), rate = self.scores(q, k, masks), self.settings.dropout_rate
        weights, d_scores = tile_gradient(
            scores, dot(d_out, v.T), softmax, delta, masks, rate, on_gpu=True
        )
        return weights, d_scores if slope is None else d_scores * slope, q, k, d_out

    def bias_tiles(self, q: Shaped, bias: Shaped) -> BiasTiles:
        return BiasTiles(bias.shape, (q.shape[0], q.shape[2], *self.counts))

    def launch(self, body: Callable, grid: tuple[int, int], results: Any, *inputs: tuple) -> Any:
        """Runs `body(self, *input_refs, *result_refs)`. Profiles show it as `flash` + its name."""
        return pl.pallas_call(
            functools.partial(body, self),
            out_shape=jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), results),
            grid=grid,
            compiler_params=pl_triton.CompilerParams(num_warps=self.warps, num_stages=_STAGES),
            interpret=self.settings.interpret,
            name=f"flash{body.__name__}",
        )(*inputs)


def _program(tiles: int) -> tuple[Index, Index, Index]:
    """Returns this program's row, head and tile. Only the first grid axis may exceed 65,535."""
    row, tile = divide(pl.program_id(0), tiles)
    return row, pl.program_id(1), tile


def _forward(
    kernel: _Kernel, inputs: Inputs, live: Range, out_ref: Ref, softmax_refs: list[Ref]
) -> None:
    q_ref, k_ref, v_ref, mask_refs = inputs
    row, head, tile = _program(kernel.counts[0])
    q = kernel.read(q_ref, _QUERIES, row, head, tile)
    factors = kernel.load_factors(mask_refs, row, head, tile)
    kv_head, _ = divide(head, kernel.group)

    def step(key_tile: Index, carry: tuple[jax.Array, Softmax]) -> tuple[jax.Array, Softmax]:
        out, softmax = carry
        k, v = (kernel.read(ref, _KEYS, row, kv_head, key_tile) for ref in (k_ref, v_ref))
        masks = kernel.load_masks(mask_refs, factors, _Place(row, head, tile, key_tile))
        softmax, weights, decay = absorb(softmax, kernel.scores(q, k, masks)[0], on_gpu=True)
        weights = apply_dropout(weights, masks, kernel.settings.dropout_rate)
        return out * decay + dot(weights, v), softmax

    start = (jnp.zeros(q.shape, jnp.float32), Softmax.empty((kernel.height, 1)))
    out, softmax = lax.fori_loop(live[0][row, tile], live[1][row, tile], step, start)
    kernel.write(out_ref, _QUERIES, row, head, tile, out * softmax.scale)
    for ref, value in zip(softmax_refs, softmax, strict=True):
        ref[row, head, kernel.queries(tile), :] = value


def _query_gradient(
    kernel: _Kernel, inputs: BackwardInputs, live: Range, dq_ref: Ref, factor_refs: Any
) -> None:
    """Computes the gradients of q and of a factored bias, which are both sums over keys."""
    row, head, tile = _program(kernel.counts[0])
    factors = kernel.load_factors(inputs[4], row, head, tile)  # only their shapes are used here

    def step(key_tile: Index, grads: tuple) -> tuple:
        _, d_scores, _, k, _ = kernel.gradient(inputs, _Place(row, head, tile, key_tile))
        picks = factors and kernel.selectors(factors, key_tile)
        return jax.tree.map(lambda grad, right: grad + dot(d_scores, right), grads, (k, picks))

    def zeros(ref: Ref) -> jax.Array:
        return jnp.zeros((kernel.height, tile_side(ref.shape[3])), jnp.float32)

    start = jax.tree.map(zeros, (dq_ref, factor_refs))
    dq, d_factors = lax.fori_loop(live[0][row, tile], live[1][row, tile], step, start)
    kernel.write(dq_ref, _QUERIES, row, head, tile, dq * kernel.settings.scale)
    for ref, grad in zip(factor_refs or (), d_factors or (), strict=True):
        kernel.write(ref, _QUERIES, row, head, tile, grad)


def _key_gradient(
    kernel: _Kernel, inputs: BackwardInputs, live: Range, dk_ref: Ref, dv_ref: Ref
) -> None:
    """Computes dk and dv, summed over one split of a key head's query heads."""
    (row, split, tile), heads = _program(kernel.counts[1]), inputs[0].shape[2] // dk_ref.shape[2]

    def for_head(head: Index, grads: tuple) -> tuple:
        def step(query_tile: Index, grads: tuple) -> tuple:
            at = _Place(row, head, query_tile, tile)
            weights, d_scores, q, _, d_out = kernel.gradient(inputs, at)
            weights, d_scores = weights.astype(q.dtype), d_scores.astype(q.dtype)
            return grads[0] + dot(d_scores.T, q), grads[1] + dot(weights.T, d_out)

        return lax.fori_loop(live[0][row, tile], live[1][row, tile], step, grads)

    zeros = jnp.zeros((kernel.width, kernel.depth), jnp.float32)
    dk, dv = lax.fori_loop(split * heads, (split + 1) * heads, for_head, (zeros, zeros))
    kernel.write(dk_ref, _KEYS, row, split, tile, dk * kernel.settings.scale)
    kernel.write(dv_ref, _KEYS, row, split, tile, dv)


def _bias_gradient(kernel: _Kernel, inputs: BackwardInputs, d_bias_ref: Ref) -> None:
    """Computes a tile of a dense bias's gradient, summed where it was broadcast."""
    tiles = kernel.bias_tiles(inputs[0], present(inputs[4].bias))
    row, head, tile = _program(tiles.counts[2] * tiles.counts[3])
    query_tile, key_tile = divide(tile, tiles.counts[3])

    def step(number: Index, total: jax.Array) -> jax.Array:
        at = _Place(*tiles.term((row, head, query_tile, key_tile), number))
        return total + kernel.gradient(inputs, at)[1]

    start = jnp.zeros((kernel.height, kernel.width), jnp.float32)
    total = lax.fori_loop(jnp.int32(0), jnp.int32(tiles.terms), step, start)
    d_bias_ref[row, head, kernel.queries(query_tile), kernel.keys(key_tile)] = total


def forward(
    q: Heads, k: Heads, v: Heads, masks: Masks, settings: Settings
) -> tuple[Heads, Softmax]:
    kernel = _Kernel.of(q, k, masks, settings, backwards=False)
    batch, length, heads, _ = q.shape
    masks = kernel.pad_masks(masks, q, k)
    inputs = (*map(_aligned, (q, k, v)), masks)
    statistic = jax.ShapeDtypeStruct((batch, heads, kernel.lengths[0], 1), jnp.float32)
    grid, results = (batch * kernel.counts[0], heads), (inputs[0], [statistic, statistic])
    live = live_range(live_tiles(masks, batch, kernel.counts))
    with costing_forward(q, k, masks):
        out, softmax = kernel.launch(_forward, grid, results, inputs, live)
    return unpad(out, q), Softmax(*(array[:, :, :length] for array in softmax))


def backward(
    q: Heads, k: Heads, v: Heads, masks: Masks, settings: Settings, cotangent: Cotangent
) -> Gradients:
    kernel = _Kernel.of(q, k, masks, settings, backwards=True)
    batch, _, heads, _ = q.shape
    query_tiles, key_tiles = kernel.counts
    biases, masks = masks.biases, kernel.pad_masks(masks, q, k)
    padded = tuple(map(_aligned, (q, k, v, cotangent.d_out)))
    inputs = (*padded, masks, *cotangent.statistics(kernel.lengths[0]))
    by_query, by_key = kernel.with_short_steps(biases)
    live = live_tiles(masks, batch, by_query.counts)
    grid, results = (batch * query_tiles, heads), (padded[0], masks.factors)
    dq, d_factors = by_query.launch(_query_gradient, grid, results, inputs, live_range(live))
    live = live_tiles(masks, batch, by_key.counts).swapaxes(1, 2)
    splits = group_splits(q, padded[1].shape, settings.gpu)
    grid = (batch * key_tiles, k.shape[2] * splits)
    result = split_gradient(padded[1].shape, k.dtype, splits)
    found = by_key.launch(_key_gradient, grid, (result, result), inputs, live_range(live))
    dk, dv = (sum_splits(grad, splits) for grad in found)
    d_bias, d_factors = None, jax.tree.map(lambda grad: grad.swapaxes(1, 2), d_factors)
    if masks.bias is not None:  # a separate launch, so that the compiler can drop it if unused
        tiles = kernel.bias_tiles(q, masks.bias)
        grid = (tiles.counts[0] * tiles.counts[2] * tiles.counts[3], tiles.counts[1])
        result = tiles.result(kernel.height, kernel.width)
        d_bias = tiles.summed(kernel.launch(_bias_gradient, grid, result, inputs))
    return unpad((dq, dk, dv, Masks(bias=d_bias, factors=d_factors)), (q, k, v, biases))


attend = sharded.tiled(Passes(forward, backward))
