"""Running tokens through their experts, on the devices that hold those.

The devices that split the experts, or their width, all-gather each other's tokens. Each runs its
own part for all of them, and a reduce-scatter returns the sums.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import PyTree

from jaxshard.core.padding import pad_axis, round_up
from jaxshard.kernels.ragged_dot import backends, float8, loop, reference
from jaxshard.kernels.ragged_dot.product import ragged_dot
from jaxshard.kernels.ragged_dot.sorting import Sorting, tiles_for
from jaxshard.kernels.ragged_dot.tiles import Products
from jaxshard.layers.float8 import Placement, project_float8
from jaxshard.layers.products import not_before
from jaxshard.sharding.layout import Layout, MeshAxes, partition, psum, target_device

_HEADROOM = 1.25  # one round takes this many times a device's even share of the choices
_SMALLEST_ROUND = 512  # choices


class Factors(NamedTuple):
    """A projection's arrays, each `[experts, inputs, outputs]`. A bias has one input."""

    kernels: jax.Array
    down: jax.Array | None = None  # with `up`, an adapter
    up: jax.Array | None = None
    bias: jax.Array | None = None


class Product(NamedTuple):
    """How rows are multiplied by their experts' kernels, and by their adapters' factors."""

    by_kernels: Callable[[jax.Array, jax.Array], jax.Array]
    by_factor: Callable[[jax.Array, jax.Array], jax.Array]


# What a round differentiates: the tokens, the router's weights, and the two projections.
Operands = tuple[jax.Array, jax.Array, Factors, Factors]
Round = Callable[[int | jax.Array, Sorting, Operands], jax.Array]  # takes its number first
_Saved = tuple[Callable[[jax.Array], tuple[Operands]], Sorting, Operands]
T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Dispatch:
    """Runs gated MLPs. Only the first projection may have a bias."""

    layout: Layout
    experts: int  # without padding
    expert_axes: MeshAxes  # the mesh axes that split the experts
    width_axes: MeshAxes  # those that split each expert's width
    # From a shard's gates and ups, and each row's weight, to half as many columns.
    activation: Callable[[jax.Array, jax.Array], jax.Array]
    unpadded: bool = False  # no tiles, so that FLOPs are counted exactly
    keeps_rows: bool = False  # that enter the products, or else the backward pass makes them again
    float8: bool = False  # the kernels' products round their operands

    def __call__(
        self, x: jax.Array, chosen: jax.Array, weights: jax.Array, first: Factors, second: Factors
    ) -> jax.Array:
        """`x` is `[batch, length, features]`; `chosen` and `weights` end in an axis of top k."""
        layout, (batch, length, _) = self.layout, x.shape
        shards = layout.size("sequence")
        padded = round_up(length, shards) if length > shards else length
        x, weights = pad_axis(x, 1, padded), pad_axis(weights, 1, padded)
        chosen = pad_axis(chosen, 1, padded, constant_values=-1)
        split = layout.dividing("batch", batch), layout.dividing("sequence", padded)
        tokens, whole = partition(*split), partition(self.expert_axes)
        by_output = partition(self.expert_axes, (), self.width_axes)
        by_input = partition(self.expert_axes, self.width_axes)
        specs = (
            Factors._make((by_output, whole, by_output, by_output)),
            Factors._make((by_input, by_input, whole, None)),
        )
        on_shard = functools.partial(self._on_shard, split)
        run = layout.per_shard(on_shard, (tokens, tokens, tokens, *specs), tokens)
        return run(x, chosen, weights, first, second)[:, :length]

    def _on_shard(
        self,
        split: tuple[MeshAxes, ...],
        x: jax.Array,
        chosen: jax.Array,
        weights: jax.Array,
        first: Factors,
        second: Factors,
    ) -> jax.Array:
        """Runs inside `shard_map`. `split` holds the mesh axes of the batch and of the length."""
        # Else XLA puts off all layers' kernel gradients to the end, and keeps what they read.
        x, first, second = _gradients_together((x, first, second))
        by_token = [x, chosen, weights]
        sharing = self.expert_axes + self.width_axes
        across = [tuple(axis for axis in axes if axis in sharing) for axes in split]
        exchanges = [(dim, axes) for dim, axes in enumerate(across) if axes]
        for dim, axes in exchanges:
            # Or XLA would send FSDP's weights along, and the tokens would wait for those too.
            with set_xla_metadata(combiner_key="tokens"):
                by_token = [lax.all_gather(a, axes, axis=dim, tiled=True) for a in by_token]
        x, chosen, weights = (lax.collapse(array, 0, 2) for array in by_token)
        weights = _keep_for_backward(weights)
        if self.keeps_rows and exchanges:  # so that the kernels are cast while the tokens travel
            x = not_before(x, (first.kernels, second.kernels))[0]
        if self.expert_axes:
            chosen -= lax.axis_index(self.expert_axes) * len(first[0])
        y = self._local_experts(x, chosen, weights, first, second).reshape(by_token[0].shape)
        for dim, axes in exchanges:
            y = lax.psum_scatter(y, axes, scatter_dimension=dim, tiled=True)
        return psum(y, tuple(axis for axis in sharing if axis not in sum(across, ())))

    def _local_experts(
        self, x: jax.Array, chosen: jax.Array, weights: jax.Array, first: Factors, second: Factors
    ) -> jax.Array:
        """Each token's weighted sum over this device's experts.

        Buffers for the worst routing would be mostly empty. So they fit the usual load, and a
        device that gets more tokens takes further rounds.
        """
        (tokens, choices), local = chosen.shape, len(first[0])
        per_expert, device = chosen.size / self.experts, target_device(self.layout)
        backend, tile = (
            (reference, 1)
            if self.unpadded
            else backends.choose(device, x.dtype, math.ceil(per_expert))
        )
        if self.float8 and backend is not None:
            tile = max(tile, float8.LEAST_TILE)
        most = tokens * min(choices, local)
        usual = min(most, max(math.ceil(_HEADROOM * per_expert * local), _SMALLEST_ROUND))
        round_tiles = tiles_for(usual, local, tile)
        all_tiles = round_up(tiles_for(most, local, tile), round_tiles)
        sorting = jax.tree.map(_keep_for_backward, Sorting.of(chosen, local, tile, all_tiles))
        one_round = functools.partial(self._round, backend, round_tiles)
        if all_tiles == round_tiles:
            return one_round(0, sorting, (x, weights, first, second))
        return _in_rounds(one_round, round_tiles, sorting, (x, weights, first, second))

    def _round(
        self,
        backend: Products | None,
        round_tiles: int,
        number: int | jax.Array,
        sorting: Sorting,
        operands: Operands,
    ) -> jax.Array:
        (x, weights, first, second), part = operands, sorting.part(number, round_tiles)
        if backend is None:
            rounding = functools.partial(project_float8, placement=Placement(self.layout))
            product = Product(rounding if self.float8 else jnp.matmul, jnp.matmul)
            halves = (functools.partial(f, product) for f in (_project, self._second_half))
            return loop.tile_by_tile(tuple(halves), part, (x, part.by_row(weights), first, second))

        def on(backend: Products) -> Callable[[jax.Array, jax.Array], jax.Array]:
            return lambda rows, kernels: ragged_dot(backend, rows, kernels, part.tiles)

        product = Product(on(backend), on(backend))
        if self.float8:
            tile, device = len(part.choices) // round_tiles, target_device(self.layout)
            product = Product(on(float8.choose(device, tile, backend, x.dtype)), on(backend))
        if first.bias is not None:  # each tile's; a gather's gradient would add up in any order
            owns = jax.nn.one_hot(part.tiles.owners, len(first.bias), dtype=bool)
            first = first._replace(
                bias=jnp.where(owns[..., None, None], first.bias[None], 0).sum(1)
            )
        if self.keeps_rows:
            hidden = _project(product, _keep_for_backward(part.spread(x)), first)
        else:  # behind a barrier, so that the backward pass starts while it still gathers `x`
            widen = jax.checkpoint(lambda x, first: _project(product, part.spread(x), first))
            hidden = widen(x, first)
        hidden = _keep_for_backward(hidden)
        return part.collect(self._second_half(product, hidden, part.by_row(weights), second))

    def _second_half(
        self, product: Product, hidden: jax.Array, weights: jax.Array, factors: Factors
    ) -> jax.Array:
        # Weighted here, so that the backward pass needs no result of the second product.
        rows = self.activation(hidden.astype(weights.dtype), weights).astype(hidden.dtype)
        return _project(product, _keep_for_backward(rows) if self.keeps_rows else rows, factors)


def _keep_for_backward(array: jax.Array) -> jax.Array:
    return checkpoint_name(array, "mlp_hidden")


def _project(product: Product, rows: jax.Array, factors: Factors) -> jax.Array:
    y = product.by_kernels(rows, factors.kernels)
    if factors.down is not None and factors.up is not None:
        y += product.by_factor(product.by_factor(rows, factors.down), factors.up)
    if factors.bias is None:
        return y
    by_tile = factors.bias.reshape(-1, 1, y.shape[1])
    return (y.reshape(len(by_tile), -1, y.shape[1]) + by_tile).reshape(y.shape)


@jax.custom_jvp
def _gradients_together(arrays: T) -> T:
    """Returns `arrays`. None of their gradients is used until all have been computed."""
    return arrays


@functools.partial(_gradients_together.defjvp, symbolic_zeros=True)
def _behind_one_barrier(primals: tuple[T], tangents: tuple[T]) -> tuple[T, T]:
    leaves, structure = jax.tree.flatten(tangents[0])
    trained = {n: leaf for n, leaf in enumerate(leaves) if not isinstance(leaf, SymbolicZero)}
    held = dict(enumerate(leaves)) | lax.optimization_barrier(trained)
    return primals[0], jax.tree.unflatten(structure, held.values())


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _in_rounds(
    one_round: Round, round_tiles: int, sorting: Sorting, operands: Operands
) -> jax.Array:
    """The sum of all rounds. The backward pass recomputes those after the first, usually none."""
    return _rounds_forward(one_round, round_tiles, sorting, operands)[0]


def _rounds_forward(
    one_round: Round, round_tiles: int, sorting: Sorting, operands: Operands
) -> tuple[jax.Array, _Saved]:
    y, pull_back = jax.vjp(functools.partial(one_round, 0, sorting), operands)
    y = _add_overflow(y, lambda number: one_round(number, sorting, operands), sorting, round_tiles)
    return y, (pull_back, sorting, operands)


def _rounds_backward(
    one_round: Round, round_tiles: int, saved: _Saved, cotangent: jax.Array
) -> tuple[None, Operands]:
    pull_back, sorting, operands = saved
    (of_first_round,) = pull_back(cotangent)

    def total(which: slice) -> PyTree:
        def term(number: jax.Array) -> PyTree:
            again = jax.vjp(functools.partial(one_round, number, sorting), operands)[1]
            return again(cotangent)[0][which]

        return _add_overflow(tuple(of_first_round)[which], term, sorting, round_tiles)

    # Two loops, so that the tokens' gradients can travel while the kernels' are computed.
    return None, total(slice(2)) + total(slice(2, None))


def _add_overflow(
    first: T, term: Callable[[jax.Array], T], sorting: Sorting, round_tiles: int
) -> T:
    """Adds each later round's `term` to `first`, in place: with no such round, nothing is moved."""
    with jax.named_scope("overflow"):
        return lax.fori_loop(
            1,
            -(-sorting.tiles.used // round_tiles),
            lambda number, total: jax.tree.map(jnp.add, total, term(number)),
            first,
        )


_in_rounds.defvjp(_rounds_forward, _rounds_backward)
