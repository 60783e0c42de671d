"""Functions of each token's whole distribution, and their gradients, that never hold the logits.

Each pass computes the logits anew, a chunk of the vocabulary at a time. A table has a first axis:
of one, or of the replicas whose gradients are kept apart, which then lead the plan's batch axes.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxshard.kernels.attention.tiles import Softmax, absorb
from jaxshard.losses.chunks import Chunk, Factors, Plan, zero_gradients
from jaxshard.sharding.layout import MeshAxes, partition, psum


class TokenStats(NamedTuple):
    """Of the logits over the temperature. Each is `[batch, length]`, and 0 without a target.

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


class _Running(NamedTuple):
    """The softmax of p so far, perhaps q's, and the sum of p's weights times the logits' gap.

    The gap is p's logits less q's, if any. Each counts from its largest, so that nothing cancels.
    """

    softmaxes: list[Softmax]
    gap: Array

    @classmethod
    def empty(cls, heads: Sequence[Factors]) -> "_Running":
        shape = (len(heads[0].hidden), 1)
        return cls([Softmax.empty(shape) for _ in heads], jnp.zeros(shape, jnp.float32))

    def _gap_from(self, tops: Sequence[Array]) -> Array:
        moved = _gap([old.top - top for old, top in zip(self.softmaxes, tops, strict=True)])
        p = self.softmaxes[0]
        return jnp.exp(p.top - tops[0]) * (self.gap + p.total * moved)

    def absorbing(self, *chunks: Chunk) -> "_Running":
        steps = [absorb(old, c.logits) for old, c in zip(self.softmaxes, chunks, strict=True)]
        softmaxes, weights = [step[0] for step in steps], steps[0][1]
        gaps = _gap([c.logits - new.top for c, new in zip(chunks, softmaxes, strict=True)])
        added = _sum_of(chunks[0].ids >= 0, weights * gaps)
        return _Running(softmaxes, self._gap_from([new.top for new in softmaxes]) + added)

    def finished(self, axes: MeshAxes) -> tuple[Array, list[Array], list[Array]]:
        """Over all shards: the mean under p of log p (less log q), the tops and the log-totals."""
        tops = [lax.pmax(own.top, axes) if axes else own.top for own in self.softmaxes]
        totals = [s.total * jnp.exp(s.top - t) for s, t in zip(self.softmaxes, tops, strict=True)]
        gap, *totals = psum(jnp.stack([self._gap_from(tops), *totals]), axes)
        logs = [jnp.log(total) for total in totals]
        return gap / totals[0] - _gap(logs), tops, logs


def _gap(values: Sequence[Array]) -> Array:
    return functools.reduce(jnp.subtract, values)


def _sum_of(chosen: Array, values: Array) -> Array:
    return jnp.where(chosen, values, 0).sum(-1, keepdims=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def statistics(plan: Plan, head: Factors, scale: Array, targets: Array) -> TokenStats:
    """Of the logits times `scale`, at every position."""
    return _statistics_forward(plan, head, scale, targets)[0]


def _statistics_forward(plan: Plan, head: Factors, scale: Array, targets: Array) -> Any:
    axes = plan.layout.axes("vocab")

    def on_shard(heads: list[Factors], scale: Array, wanted: Array) -> Any:
        def visit(carry: Any, chunk: Chunk) -> Any:
            chosen = chunk.is_target(wanted), chunk.ids >= 0
            sums = jnp.stack([_sum_of(each, chunk.logits) for each in chosen])
            return carry[0].absorbing(chunk), carry[1] + sums

        start = _Running.empty(heads), jnp.zeros((2, *wanted.shape), jnp.float32)
        running, sums = _over_scaled_chunks(plan, heads, scale, visit, start)
        (expected, (top,), (log,)), (picked, total) = running.finished(axes), psum(sums, axes)
        mean = total / plan.vocab_size
        return TokenStats(picked - top - log, -expected, top + log, mean - top - log), ()

    stats, _ = _per_shard(plan, on_shard, [head], scale, targets)
    return stats, (head, scale, targets, stats.log_normalizer, stats.entropy)


def _statistics_backward(plan: Plan, saved: Any, cotangent: TokenStats) -> Any:
    def errors(by_token: Any, chunk: Chunk) -> list[Array]:
        wanted, normalizer, entropy, d = by_token
        log_p = chunk.logits - normalizer
        of_p = d.log_normalizer - d.log_probs - d.mean_log_prob - d.entropy * (log_p + entropy)
        direct = d.log_probs * chunk.is_target(wanted) + d.mean_log_prob / plan.vocab_size
        return [jnp.exp(log_p) * of_p + direct]

    head, scale, *by_token = saved
    size = functools.reduce(jnp.maximum, map(jnp.abs, cotangent))
    relative = TokenStats(*(each / jnp.where(size == 0, 1, size) for each in cotangent))
    (d_head,), d_scale = _gradients(plan, errors, [head], scale, size, (*by_token, relative))
    return d_head, d_scale, None


statistics.defvjp(_statistics_forward, _statistics_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def divergence(plan: Plan, heads: list[Factors], scale: Array) -> Array:
    """KL(p ‖ q) of two heads' logits times `scale`, at every position."""
    return _divergence_forward(plan, heads, scale)[0]


def _divergence_forward(plan: Plan, heads: list[Factors], scale: Array) -> Any:
    def on_shard(heads: list[Factors], scale: Array, _: Any) -> Any:
        running = _over_scaled_chunks(plan, heads, scale, _Running.absorbing, _Running.empty(heads))
        kl, tops, logs = running.finished(plan.layout.axes("vocab"))
        return (kl, *map(jnp.add, tops, logs)), ()

    by_token, _ = _per_shard(plan, on_shard, heads, scale, ())
    return by_token[0], (heads, scale, by_token)


def _divergence_backward(plan: Plan, saved: Any, cotangent: Array) -> Any:
    def errors(by_token: Any, p: Chunk, q: Chunk) -> list[Array]:
        kl, p_normalizer, q_normalizer = by_token
        log_p, log_q = p.logits - p_normalizer, q.logits - q_normalizer
        return [jnp.exp(log_p) * (log_p - log_q - kl), jnp.exp(log_q) - jnp.exp(log_p)]

    heads, scale, by_token = saved
    return _gradients(plan, errors, heads, scale, cotangent, by_token)


divergence.defvjp(_divergence_forward, _divergence_backward)


class _Sums(NamedTuple):
    """What a head's backward pass adds up over the chunks."""

    gradients: Factors
    along_logits: Array  # each token's error times its scaled logits, for a transformed head

    def plus(self, chunk: Chunk, error: Array, weighted: Array) -> "_Sums":
        along = self.along_logits
        if chunk.slope is not None:
            along += _sum_of(chunk.ids >= 0, error * chunk.logits)
        return _Sums(chunk.pulled_back(self.gradients, error, weighted), along)


def _gradients(
    plan: Plan,
    errors: Callable[..., list[Array]],
    heads: list[Factors],
    scale: Array,
    size: Array,
    by_token: Any,
) -> tuple[list[Factors], Array]:
    """Of the heads and the scale. That of the scaled logits is `size * errors(by_token, *chunks)`.

    The compiler drops the products of a head that is frozen.
    """
    axes = plan.layout.axes("vocab")

    def on_shard(heads: list[Factors], scale: Array, own: Any) -> Any:
        size, by_token = own
        weighted = [(h.hidden * (size * scale)).astype(h.hidden.dtype) for h in heads]

        def visit(sums: list[_Sums], *chunks: Chunk) -> list[_Sums]:
            real = [jnp.where(chunks[0].ids >= 0, each, 0) for each in errors(by_token, *chunks)]
            return list(map(_Sums.plus, sums, chunks, real, weighted))

        start = [_Sums(zero_gradients(head), jnp.zeros(size.shape, jnp.float32)) for head in heads]
        sums = _over_scaled_chunks(plan, heads, scale, visit, start)
        d_hiddens, d_scales, d_tables = [], [], []
        for head, transform, (summed, along) in zip(heads, plan.transforms, sums, strict=True):
            d_scaled = psum(summed.hidden * size, axes)  # of the hidden states times the scale
            d_hiddens.append((d_scaled * scale).astype(head.hidden.dtype))
            d_tables.append(summed.table.astype(head.table.dtype)[None])
            if transform is None:  # scaling the logits is then scaling the hidden states
                d_scales.append((d_scaled * head.hidden).sum(1, keepdims=True))
            else:
                d_scales.append(psum(along * size / scale, axes))
        return (d_hiddens, sum(d_scales)), d_tables

    def of_head(head: Factors, d_hidden: Array, d_table: Array) -> Factors:
        by_replica = d_table.reshape(len(head.table), -1, *head.table.shape[1:])
        return Factors(d_hidden.reshape(head.hidden.shape), lax.reduce_sum(by_replica, (1,)))

    (d_hiddens, d_scale), d_tables = _per_shard(plan, on_shard, heads, scale, (size, by_token))
    return list(map(of_head, heads, d_hiddens, d_tables)), d_scale.sum()


def _over_scaled_chunks(
    plan: Plan, heads: list[Factors], scale: Array, visit: Callable[..., Any], carry: Any
) -> Any:
    def scaled(carry: Any, *chunks: Chunk) -> Any:
        return visit(carry, *(chunk._replace(logits=chunk.logits * scale) for chunk in chunks))

    return plan.over_chunks(heads, scaled, carry)


def _per_shard(
    plan: Plan, function: Callable[..., Any], heads: list[Factors], scale: Array, by_token: Any
) -> Any:
    """Calls `function` with each shard's tokens along one axis, and a token's numbers as a column.

    It returns arrays by token, and tables' gradients.
    """

    def on_shard(heads: list[Factors], scale: Array, by_token: Any) -> Any:
        shape = heads[0].hidden.shape[:2]
        flat = [Factors(lax.collapse(hidden, 0, 2), table[0]) for hidden, table in heads]
        by_token, tables = function(flat, scale, jax.tree.map(lambda a: a.reshape(-1, 1), by_token))
        return jax.tree.map(lambda array: _by_row(array, shape), by_token), tables

    def replicas(table: Array) -> MeshAxes:
        leading = (plan.batch_axes[:n] for n in range(len(plan.batch_axes) + 1))
        return next(axes for axes in leading if plan.layout.count(axes) == len(table))

    tokens, vocab = plan.specs[0], plan.layout.axes("vocab")
    specs = [Factors._make((tokens, partition(replicas(h.table), vocab))) for h in heads]
    run = plan.layout.per_shard(
        on_shard, (specs, partition(), tokens), (tokens, plan.partial_table)
    )
    return run(heads, scale, by_token)


def _by_row(array: Array, shape: tuple[int, ...]) -> Array:
    return array.reshape(shape if array.shape[1] == 1 else (*shape, -1))
