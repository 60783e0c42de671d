"""Taking tokens to the devices that hold their experts, and through those experts.

Devices that share out the experts, or their width, gather each other's tokens. Each runs its own
part for all of them, and the sums are scattered back.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jaxshard.core.padding import pad_axis, round_up
from jaxshard.kernels.attention.backends import target_device
from jaxshard.kernels.ragged_dot import backends, loop, reference
from jaxshard.kernels.ragged_dot.front import grouped_product
from jaxshard.kernels.ragged_dot.sorting import Sorting, tiles_for
from jaxshard.kernels.ragged_dot.tiles import Backend
from jaxshard.sharding.layout import Layout, MeshAxes, partition, psum

_HEADROOM = 1.25  # times a device's even share of the choices, which one round takes
_SMALLEST_ROUND = 512  # choices

# A projection: its kernels, then any adapters' two factors. Each is `[experts, inputs, outputs]`.
Factors = tuple[jax.Array, ...]
Product = Callable[[jax.Array, jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Dispatch:
    """Runs gated MLPs. The first projection gives a shard's gates, then its other half."""

    layout: Layout
    experts: int  # without padding
    expert_axes: MeshAxes
    width_axes: MeshAxes
    activation: Callable[[jax.Array], jax.Array]
    unpadded: bool = False  # for counting the arithmetic

    def __call__(
        self, x: jax.Array, chosen: jax.Array, weights: jax.Array, first: Factors, second: Factors
    ) -> jax.Array:
        """`x` is `[batch, length, features]`; `chosen` and `weights` have a column a choice."""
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
            (by_output, whole, by_output)[: len(first)],
            (by_input, by_input, whole)[: len(second)],
        )
        on_shard = functools.partial(self._on_shard, split)
        run = layout.per_shard(on_shard, (tokens, tokens, tokens, *specs), tokens)
        return run(x, chosen, weights, first, second)[:, :length]

    def _on_shard(self, split: tuple[MeshAxes, ...], *arrays: Any) -> jax.Array:
        *by_token, first, second = arrays
        sharing = self.expert_axes + self.width_axes
        across = [tuple(axis for axis in axes if axis in sharing) for axes in split]
        exchanges = [(dim, axes) for dim, axes in enumerate(across) if axes]
        for dim, axes in exchanges:
            by_token = [lax.all_gather(each, axes, axis=dim, tiled=True) for each in by_token]
        x, chosen, weights = (lax.collapse(each, 0, 2) for each in by_token)
        if self.expert_axes:
            chosen -= lax.axis_index(self.expert_axes) * len(first[0])
        y = self._through_own(x, chosen, weights, first, second).reshape(by_token[0].shape)
        for dim, axes in exchanges:
            y = lax.psum_scatter(y, axes, scatter_dimension=dim, tiled=True)
        return psum(y, tuple(axis for axis in sharing if axis not in sum(across, ())))

    def _through_own(
        self, x: jax.Array, chosen: jax.Array, weights: jax.Array, first: Factors, second: Factors
    ) -> jax.Array:
        """Room for the worst case would be mostly empty, so a crowded device takes more rounds."""
        (tokens, choices), held = chosen.shape, len(first[0])
        each, device = chosen.size / self.experts, target_device(self.layout)
        backend, tile = (
            (reference, 1) if self.unpadded else backends.choose(device, x.dtype, math.ceil(each))
        )
        most = tokens * min(choices, held)
        usual = min(most, max(math.ceil(_HEADROOM * each * held), _SMALLEST_ROUND))
        count = tiles_for(usual, held, tile)
        total = round_up(tiles_for(most, held, tile), count)
        sorting = jax.tree.map(_kept, Sorting.of(chosen, held, tile, total))
        one_round = functools.partial(self._round, backend, count)
        y = one_round(0, sorting, (x, weights, first, second))
        if total > count:
            y += _more_rounds(one_round, count, sorting, (x, weights, first, second))
        return y

    def _round(
        self, backend: Backend | None, count: int, number: Any, sorting: Sorting, operands: Any
    ) -> jax.Array:
        (x, weights, first, second), own = operands, sorting.part(number, count)
        if backend is None:
            halves = (functools.partial(f, jnp.matmul) for f in (_project, self._second_half))
            return loop.tile_by_tile(tuple(halves), own, (x, own.by_row(weights), first, second))

        def product(rows: jax.Array, kernels: jax.Array) -> jax.Array:
            return grouped_product(backend, rows, kernels, own.tiles)

        hidden = _kept(_project(product, own.spread(x), first))
        return own.collect(self._second_half(product, hidden, own.by_row(weights), second))

    def _second_half(
        self, product: Product, hidden: jax.Array, weights: jax.Array, factors: Factors
    ) -> jax.Array:
        gate, up = jnp.split(hidden.astype(weights.dtype), 2, -1)
        # Weighted here, so that the backward pass needs no result of the second product.
        return _project(
            product, (self.activation(gate) * up * weights).astype(hidden.dtype), factors
        )


def _kept(array: jax.Array) -> jax.Array:
    return checkpoint_name(array, "mlp_hidden")


def _project(product: Product, rows: jax.Array, factors: Factors) -> jax.Array:
    kernels, *adapter = factors
    y = product(rows, kernels)
    return y + functools.reduce(product, adapter, rows) if adapter else y


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _more_rounds(one_round: Any, count: int, sorting: Sorting, operands: Any) -> jax.Array:
    """As many as are needed after the first, usually none. The backward pass runs them again."""
    return _sum_over_rounds(lambda n: one_round(n, sorting, operands), sorting, count, operands[0])


def _more_rounds_backward(one_round: Any, count: int, saved: Any, cotangent: jax.Array) -> Any:
    sorting, operands = saved

    def gradients(number: jax.Array) -> Any:
        return jax.vjp(functools.partial(one_round, number, sorting), operands)[1](cotangent)[0]

    return None, _sum_over_rounds(gradients, sorting, count, operands)


def _sum_over_rounds(term: Callable[..., Any], sorting: Sorting, count: int, like: Any) -> Any:
    with jax.named_scope("overflow"):
        return lax.fori_loop(
            1,
            -(-sorting.tiles.used // count),
            lambda number, total: jax.tree.map(jnp.add, total, term(number)),
            jax.tree.map(jnp.zeros_like, like),
        )


_more_rounds.defvjp(lambda *args: (_more_rounds(*args), args[2:]), _more_rounds_backward)
