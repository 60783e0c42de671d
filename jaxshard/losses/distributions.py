"""Entropy, KL divergence and other statistics of each token's distribution, with their gradients.

Each pass computes the logits anew, a chunk of the vocabulary at a time, and never holds them all.
A table here has a leading axis: of size 1, or of the replicas whose gradients are kept apart. Their
mesh axes then come first in `Tiling.batch_axes`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from jaxshard.kernels.attention.tiles import Softmax, absorb
from jaxshard.losses.chunks import C, Chunk, Operands, Tiling, zero_gradients
from jaxshard.sharding.layout import MeshAxes, partition, psum


class TokenStats(NamedTuple):
    """Statistics of the logits divided by the temperature.

    Each is `[batch, length]`, and 0 without a target.

    Attributes:
        log_probs: The label's log-probability.
        entropy: The distribution's entropy, in nats.
        log_normalizer: The logits' log-sum-exp, for a z-loss.
        mean_log_prob: The mean log-probability over the vocabulary, for label smoothing.
    """

    log_probs: Array
    entropy: Array
    log_normalizer: Array
    mean_log_prob: Array


class _OnlineSoftmax(NamedTuple):
    """An online softmax of p, and for a KL also of q, with the mean under p of log p - log q.

    `gap` is the sum of p's unnormalized weights times p's logits, less q's if there is a q. Each
    side's logits count from their running maximum, so that no large terms cancel.
    """

    softmaxes: list[Softmax]
    gap: Array

    @classmethod
    def empty(cls, heads: Sequence[Operands]) -> "_OnlineSoftmax":
        shape = (len(heads[0].hidden), 1)
        return cls([Softmax.empty(shape) for _ in heads], jnp.zeros(shape, jnp.float32))

    def _gap_from(self, tops: Sequence[Array]) -> Array:
        """`gap`, measured from new maxima."""
        moved = _difference([old.top - top for old, top in zip(self.softmaxes, tops, strict=True)])
        p = self.softmaxes[0]
        return jnp.exp(p.top - tops[0]) * (self.gap + p.total * moved)

    def updated(self, *chunks: Chunk) -> "_OnlineSoftmax":
        steps = [absorb(old, c.logits) for old, c in zip(self.softmaxes, chunks, strict=True)]
        softmaxes, weights = [step[0] for step in steps], steps[0][1]
        gaps = _difference([c.logits - new.top for c, new in zip(chunks, softmaxes, strict=True)])
        added = _masked_sum(chunks[0].ids >= 0, weights * gaps)
        return _OnlineSoftmax(softmaxes, self._gap_from([new.top for new in softmaxes]) + added)

    def finished(self, axes: MeshAxes) -> tuple[Array, list[Array], list[Array]]:
        """Reduces over the shards. Returns that mean, the maxima, and the logs of the sums."""
        tops = [lax.pmax(s.top, axes) if axes else s.top for s in self.softmaxes]
        totals = [s.total * jnp.exp(s.top - t) for s, t in zip(self.softmaxes, tops, strict=True)]
        gap, *totals = psum(jnp.stack([self._gap_from(tops), *totals]), axes)
        logs = [jnp.log(total) for total in totals]
        return gap / totals[0] - _difference(logs), tops, logs


def _difference(values: Sequence[Array]) -> Array:
    return functools.reduce(jnp.subtract, values)


def _masked_sum(chosen: Array, values: Array) -> Array:
    return jnp.where(chosen, values, 0).sum(-1, keepdims=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def statistics(tiling: Tiling, head: Operands, scale: Array, targets: Array) -> TokenStats:
    """The statistics of the logits times `scale`, at every position."""
    return _statistics_forward(tiling, head, scale, targets)[0]


def _statistics_forward(
    tiling: Tiling, head: Operands, scale: Array, targets: Array
) -> tuple[TokenStats, PyTree]:
    axes = tiling.layout.axes("vocab")

    def on_shard(
        heads: list[Operands], scale: Array, target_ids: Array
    ) -> tuple[TokenStats, PyTree]:
        def visit(
            carry: tuple[_OnlineSoftmax, Array], chunk: Chunk
        ) -> tuple[_OnlineSoftmax, Array]:
            chosen = chunk.is_target(target_ids), chunk.ids >= 0
            sums = jnp.stack([_masked_sum(mask, chunk.logits) for mask in chosen])
            return carry[0].updated(chunk), carry[1] + sums

        start = _OnlineSoftmax.empty(heads), jnp.zeros((2, *target_ids.shape), jnp.float32)
        running, sums = _over_scaled_chunks(tiling, heads, scale, visit, start)
        (expected, (top,), (log,)), (picked, total) = running.finished(axes), psum(sums, axes)
        mean = total / tiling.vocab_size
        return TokenStats(picked - top - log, -expected, top + log, mean - top - log), ()

    stats, _ = _per_shard(tiling, on_shard, [head], scale, targets)
    return stats, (head, scale, targets, stats.log_normalizer, stats.entropy)


def _statistics_backward(
    tiling: Tiling, saved: PyTree, cotangent: TokenStats
) -> tuple[Operands, Array, None]:
    def errors(by_token: PyTree, chunk: Chunk) -> list[Array]:
        target_ids, normalizer, entropy, d = by_token
        log_p = chunk.logits - normalizer
        of_p = d.log_normalizer - d.log_probs - d.mean_log_prob - d.entropy * (log_p + entropy)
        direct = d.log_probs * chunk.is_target(target_ids) + d.mean_log_prob / tiling.vocab_size
        return [jnp.exp(log_p) * of_p + direct]

    head, scale, *by_token = saved
    # The largest cotangent is taken out as each token's factor: see `Chunk.add_gradients`.
    size = functools.reduce(jnp.maximum, map(jnp.abs, cotangent))
    relative = TokenStats(*(d / jnp.where(size == 0, 1, size) for d in cotangent))
    (d_head,), d_scale = _gradients(tiling, errors, [head], scale, size, (*by_token, relative))
    return d_head, d_scale, None


statistics.defvjp(_statistics_forward, _statistics_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def divergence(tiling: Tiling, heads: list[Operands], scale: Array) -> Array:
    """KL(p ‖ q) of two heads' logits times `scale`, at every position."""
    return _divergence_forward(tiling, heads, scale)[0]


def _divergence_forward(
    tiling: Tiling, heads: list[Operands], scale: Array
) -> tuple[Array, PyTree]:
    def on_shard(
        heads: list[Operands], scale: Array, _: PyTree
    ) -> tuple[tuple[Array, ...], PyTree]:
        running = _over_scaled_chunks(
            tiling, heads, scale, _OnlineSoftmax.updated, _OnlineSoftmax.empty(heads)
        )
        kl, tops, logs = running.finished(tiling.layout.axes("vocab"))
        return (kl, *map(jnp.add, tops, logs)), ()

    by_token, _ = _per_shard(tiling, on_shard, heads, scale, ())
    return by_token[0], (heads, scale, by_token)


def _divergence_backward(
    tiling: Tiling, saved: PyTree, cotangent: Array
) -> tuple[list[Operands], Array]:
    def errors(by_token: PyTree, p: Chunk, q: Chunk) -> list[Array]:
        kl, p_normalizer, q_normalizer = by_token
        log_p, log_q = p.logits - p_normalizer, q.logits - q_normalizer
        return [jnp.exp(log_p) * (log_p - log_q - kl), jnp.exp(log_q) - jnp.exp(log_p)]

    heads, scale, by_token = saved
    return _gradients(tiling, errors, heads, scale, cotangent, by_token)


divergence.defvjp(_divergence_forward, _divergence_backward)


class _GradientSums(NamedTuple):
    """What a head's backward pass adds up over the chunks."""

    gradients: Operands
    along_logits: Array  # each token's error times its scaled logits, for a transformed head

    def plus(self, chunk: Chunk, error: Array, weighted: Array) -> "_GradientSums":
        along = self.along_logits
        if chunk.slope is not None:
            along += _masked_sum(chunk.ids >= 0, error * chunk.logits)
        return _GradientSums(chunk.add_gradients(self.gradients, error, weighted), along)


def _gradients(
    tiling: Tiling,
    errors: Callable[..., list[Array]],
    heads: list[Operands],
    scale: Array,
    size: Array,
    by_token: PyTree,
) -> tuple[list[Operands], Array]:
    """The gradients of the heads and of the scale.

    The scaled logits' gradient is `size * errors(by_token, *chunks)`. The compiler drops the
    products of a head that is frozen.
    """
    axes = tiling.layout.axes("vocab")

    def on_shard(heads: list[Operands], scale: Array, local: PyTree) -> tuple[PyTree, list[Array]]:
        size, by_token = local
        weighted = [(h.hidden * (size * scale)).astype(h.hidden.dtype) for h in heads]

        def visit(sums: list[_GradientSums], *chunks: Chunk) -> list[_GradientSums]:
            real = [jnp.where(chunks[0].ids >= 0, e, 0) for e in errors(by_token, *chunks)]
            return list(map(_GradientSums.plus, sums, chunks, real, weighted))

        start = [
            _GradientSums(zero_gradients(head), jnp.zeros(size.shape, jnp.float32))
            for head in heads
        ]
        sums = _over_scaled_chunks(tiling, heads, scale, visit, start)
        d_hiddens, d_scales, d_tables = [], [], []
        for head, transform, (summed, along) in zip(heads, tiling.transforms, sums, strict=True):
            d_scaled = psum(summed.hidden * size, axes)  # of the hidden states times the scale
            d_hiddens.append((d_scaled * scale).astype(head.hidden.dtype))
            d_tables.append(summed.table.astype(head.table.dtype)[None])
            if transform is None:  # scaling the logits is then scaling the hidden states
                d_scales.append((d_scaled * head.hidden).sum(1, keepdims=True))
            else:
                d_scales.append(psum(along * size / scale, axes))
        return (d_hiddens, sum(d_scales)), d_tables

    def of_head(head: Operands, d_hidden: Array, d_table: Array) -> Operands:
        by_replica = d_table.reshape(len(head.table), -1, *head.table.shape[1:])
        return Operands(d_hidden.reshape(head.hidden.shape), lax.reduce_sum(by_replica, (1,)))

    (d_hiddens, d_scale), d_tables = _per_shard(tiling, on_shard, heads, scale, (size, by_token))
    return list(map(of_head, heads, d_hiddens, d_tables)), d_scale.sum()


def _over_scaled_chunks(
    tiling: Tiling, heads: list[Operands], scale: Array, visit: Callable[..., C], carry: C
) -> C:
    def scaled(carry: C, *chunks: Chunk) -> C:
        return visit(carry, *(chunk._replace(logits=chunk.logits * scale) for chunk in chunks))

    return tiling.fold_chunks(heads, scaled, carry)


def _per_shard(
    tiling: Tiling,
    function: Callable[..., PyTree],
    heads: list[Operands],
    scale: Array,
    by_token: PyTree,
) -> PyTree:
    """Calls `function(heads, scale, by_token)` under `shard_map`, with the tokens flattened.

    The arrays in `by_token` arrive as `[tokens, 1]`. It returns a pair: arrays with a row for each
    token, and the gradients of tables.
    """

    def on_shard(heads: list[Operands], scale: Array, by_token: PyTree) -> PyTree:
        shape = heads[0].hidden.shape[:2]
        flat = [Operands(lax.collapse(hidden, 0, 2), table[0]) for hidden, table in heads]
        by_token, tables = function(flat, scale, jax.tree.map(lambda a: a.reshape(-1, 1), by_token))
        return jax.tree.map(lambda array: _unflatten_tokens(array, shape), by_token), tables

    def replica_axes(table: Array) -> MeshAxes:
        leading = (tiling.batch_axes[:n] for n in range(len(tiling.batch_axes) + 1))
        return next(axes for axes in leading if tiling.layout.count(axes) == len(table))

    tokens, vocab = tiling.specs[0], tiling.layout.axes("vocab")
    specs = [Operands._make((tokens, partition(replica_axes(h.table), vocab))) for h in heads]
    run = tiling.layout.per_shard(
        on_shard, (specs, partition(), tokens), (tokens, tiling.table_gradient_spec)
    )
    return run(heads, scale, by_token)


def _unflatten_tokens(array: Array, shape: tuple[int, ...]) -> Array:
    return array.reshape(shape if array.shape[1] == 1 else (*shape, -1))
