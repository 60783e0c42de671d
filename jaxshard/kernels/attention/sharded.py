"""Runs a tiled back end on each shard of a mesh, and makes it differentiable.

The custom gradient sits outside `shard_map`, so the only collectives are the ones written here.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxshard.core.annotations import Heads
from jaxshard.core.padding import pad_axis, round_up
from jaxshard.kernels.attention.masks import Masks, Settings, pad_masks
from jaxshard.kernels.attention.ring import Ring
from jaxshard.sharding.layout import Layout, MeshAxes, partition, psum


@dataclasses.dataclass(frozen=True)
class _Plan:
    backend: Any
    settings: Settings
    layout: Layout
    split: tuple[MeshAxes, MeshAxes, MeshAxes, MeshAxes]  # of batch, heads, queries and keys

    def like_scores(self, tree: Any) -> Any:
        def spec(array: jax.Array) -> Any:
            dims = zip(self.split, array.shape, strict=True)
            return partition(*(axes if extent > 1 else () for axes, extent in dims))

        return jax.tree.map(spec, tree)

    @property
    def specs(self) -> tuple[Any, Any, Any]:
        """Of the queries, of the keys, and of the statistics that each query has."""
        batch, heads, queries, keys = self.split
        return (
            partition(batch, queries, heads),
            partition(batch, keys, heads),
            partition(batch, heads, queries),
        )


def attend(
    q: Heads,
    k: Heads,
    v: Heads,
    masks: Masks,
    settings: Settings,
    backend: Any,
    layout: Layout,
    causal: bool,
) -> jax.Array:
    queries, keys = q.shape[1], k.shape[1]
    shards = layout.size("length")
    query_axes = layout.axes("length") if queries >= shards else ()
    key_axes: MeshAxes = ()
    if query_axes:
        padded = (round_up(queries, 2 * shards), keys)
        # With a bias, or keys from another sequence, each shard gathers all the keys instead.
        if queries == keys and masks.bias is None and masks.factors is None:
            backend, key_axes = Ring(backend, query_axes, shards, causal), query_axes
            padded = (padded[0], padded[0])
        masks = pad_masks(masks, (queries, keys), padded)
        q, k, v = pad_axis(q, 1, padded[0]), pad_axis(k, 1, padded[1]), pad_axis(v, 1, padded[1])
    batch_axes, head_axes = layout.dividing("batch", len(q)), layout.dividing("heads", k.shape[2])
    plan = _Plan(backend, settings, layout, (batch_axes, head_axes, query_axes, key_axes))
    return _attend(plan, q, k, v, masks)[:, :queries]


def attend_whole_rows(
    q: Heads, k: Heads, v: Heads, masks: Masks, settings: Settings, function: Any, layout: Layout
) -> jax.Array:
    """For a back end that is one differentiable function, and keeps the length whole."""
    split = (layout.dividing("batch", len(q)), layout.dividing("heads", k.shape[2]), (), ())
    plan = _Plan(function, settings, layout, split)
    queries, keys, _ = plan.specs
    return layout.per_shard(
        lambda *shards: function(*shards, settings),
        (queries, keys, keys, plan.like_scores(masks)),
        queries,
    )(q, k, v, masks)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(plan: _Plan, q: Heads, k: Heads, v: Heads, masks: Masks) -> jax.Array:
    return _forward(plan, q, k, v, masks)[0]


def _forward(plan: _Plan, q: Heads, k: Heads, v: Heads, masks: Masks) -> tuple[jax.Array, Any]:
    queries, keys, statistics = plan.specs
    out, softmax = plan.layout.per_shard(
        lambda *shards: plan.backend.forward(*shards, plan.settings),
        (queries, keys, keys, plan.like_scores(masks)),
        (queries, statistics),
    )(q, k, v, masks)
    out, softmax = jax.tree.map(lambda array: checkpoint_name(array, "attention"), (out, softmax))
    return out, (q, k, v, masks, out, softmax)


def _backward(plan: _Plan, saved: Any, d_out: jax.Array) -> Any:
    queries, keys, statistics = plan.specs
    biases = saved[3].biases

    def on_shard(
        q: Heads, k: Heads, v: Heads, masks: Masks, out: Any, softmax: Any, d_out: Any
    ) -> Any:
        delta = (out.astype(jnp.float32) * d_out).sum(-1, keepdims=True).swapaxes(1, 2)
        dq, dk, dv, d_bias = plan.backend.backward(
            q, k, v, masks, plan.settings, softmax, delta, d_out
        )
        if not plan.split[3]:
            dk, dv = psum(dk, plan.split[2]), psum(dv, plan.split[2])
        return dq, dk, dv, jax.tree.map(sum_over_sharers, d_bias, biases)

    def sum_over_sharers(grad: jax.Array, whole: jax.Array) -> jax.Array:
        dims = zip(plan.split, whole.shape, strict=True)
        return psum(grad, sum((axes for axes, extent in dims if extent == 1), ()))

    return plan.layout.per_shard(
        on_shard,
        (queries, keys, keys, plan.like_scores(saved[3]), queries, statistics, queries),
        (queries, keys, keys, plan.like_scores(biases)),
    )(*saved, d_out)


_attend.defvjp(_forward, _backward)
