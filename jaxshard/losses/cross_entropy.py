"""Cross-entropy over a split vocabulary, a chunk at a time, so that the logits are never all held.

The loss's sum makes its gradients while a chunk of tokens' logits exist: three products in all.
The log-probabilities may be weighed in any way, so theirs take the logits again, by vocabulary.
A step computes only the one that it uses.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxshard.core.padding import pad_axis, round_up
from jaxshard.core.trees import jit_arrays
from jaxshard.kernels.attention.tiles import Softmax, absorb
from jaxshard.layers.bad_inputs import InputWatch
from jaxshard.layers.embedding import IGNORED, VocabParallelEmbedding, checked_ids
from jaxshard.layers.outputs import loss_fields
from jaxshard.losses.chunks import FEWEST_CHUNKS, Chunk, Factors, Plan, zero_gradients
from jaxshard.losses.predictions import Predictions, ScoredOutput
from jaxshard.sharding.layout import psum

_MOST_LOGIT_BYTES = 2**30  # in a chunk of tokens


class TokenLoss(ScoredOutput):
    """`token_log_probs[b, t]` is the log-probability of `labels[b, t]`, or 0 without a target."""

    loss: jax.Array
    loss_sum: jax.Array
    loss_count: jax.Array
    token_log_probs: jax.Array


def cross_entropy(
    hidden: Float[Array, "batch length features"],
    head: VocabParallelEmbedding,
    labels: Any,
    *,
    shift: bool = False,
    chunk_size: int | None = None,
) -> TokenLoss:
    """The mean cross-entropy of `head.attend(hidden)` against `[batch, length]` labels.

    A label of -100 is ignored; with no label left, the loss is 0.

    Args:
        shift: Position `t` predicts `labels[t + 1]`, as in a causal language model.
        chunk_size: Vocabulary rows that a device handles at a time. This takes the least memory,
            and a third more arithmetic.
    """
    if not isinstance(head, VocabParallelEmbedding):
        raise TypeError(
            f"cross_entropy(hidden, head, labels) builds its own logits, so head must be a "
            f"VocabParallelEmbedding, not a {type(head).__name__}."
        )
    with InputWatch() as watch:
        size = head.num_embeddings
        labels = checked_ids(labels, size, "labels", "the vocabulary", ignorable=True)
    if labels.ndim != 2 or hidden.shape != (*labels.shape, head.features):
        raise ValueError(
            f"hidden is {hidden.shape} and labels {labels.shape}, but they must be [batch, length, "
            f"{head.features}] and [batch, length]."
        )
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"chunk_size={chunk_size}: give a positive number of vocabulary rows.")
    return watch.nan_if_bad(token_loss(hidden, head, labels, shift, chunk_size))


def token_loss(
    hidden: jax.Array,
    head: VocabParallelEmbedding,
    labels: jax.Array,
    shift: bool,
    chunk_size: int | None = None,
) -> TokenLoss:
    """`cross_entropy` for arguments that are checked already."""
    if type(head).attend is not VocabParallelEmbedding.attend:
        raise TypeError(
            f"{type(head).__name__} overrides attend, which the loss cannot follow, since it never "
            "holds the logits. Give the head a logit_transform instead."
        )
    hidden = head.head_inputs(hidden)
    output = _cross_entropy(hidden, head, labels, shift, chunk_size)
    head = jax.tree.map(lambda array: array, head)  # over the same arrays, which updates spare
    output.predictions = Predictions(
        output.token_log_probs, hidden, labels, head, head.layout, bool(shift)
    )
    return output


@jit_arrays
@jax.named_scope("loss")
def _cross_entropy(
    hidden: jax.Array,
    head: VocabParallelEmbedding,
    labels: jax.Array,
    shift: bool,
    chunk_size: int | None,
) -> TokenLoss:
    layout, length = head.layout, labels.shape[1]
    padded = round_up(length, layout.size("length"))
    targets = pad_axis(labels[:, int(shift) :], 1, padded, constant_values=IGNORED)
    hidden = pad_axis(hidden, 1, padded)
    batch_axes, transform = layout.dividing("batch", len(labels)), head.logit_transform
    plan = Plan(layout, batch_axes, head.num_embeddings, (transform,), chunk_size)
    table, counted = head.head_table(), targets != IGNORED
    log_probs = _log_probs(plan, hidden, table, targets)
    log_probs = jnp.where(counted, log_probs * plan.weights(targets), 0)
    aligned = jnp.pad(log_probs, ((0, 0), (int(shift), 0)))[:, :length]
    total = -log_probs.sum()
    if chunk_size is None and transform is None:  # the quicker gradient needs plain products
        total = _total(plan, hidden, table, targets, lax.stop_gradient(total))
    return TokenLoss(token_log_probs=aligned, **loss_fields(total, counted.sum()))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _log_probs(plan: Plan, hidden: jax.Array, table: jax.Array, targets: jax.Array) -> jax.Array:
    return _forward(plan, hidden, table, targets)[0]


def _forward(
    plan: Plan, hidden: jax.Array, table: jax.Array, targets: jax.Array
) -> tuple[jax.Array, Any]:
    axes = plan.layout.axes("vocab")

    def on_shard(
        hidden: jax.Array, table: jax.Array, targets: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        wanted = targets.reshape(-1, 1)

        def visit(carry: Any, chunk: Chunk) -> Any:
            picked = jnp.where(chunk.is_target(wanted), chunk.logits, 0).sum(-1, keepdims=True)
            return absorb(carry[0], chunk.logits)[0], carry[1] + picked

        start = (Softmax.empty(wanted.shape), jnp.zeros(wanted.shape, jnp.float32))
        head = Factors(hidden.reshape(len(wanted), -1), table)
        softmax, picked = plan.over_chunks([head], visit, start)
        top = lax.pmax(softmax.top, axes) if axes else softmax.top
        total, picked = psum(jnp.stack([softmax.total * jnp.exp(softmax.top - top), picked]), axes)
        log_probs, normaliser = picked - top - jnp.log(total), top + jnp.log(total)
        return log_probs.reshape(targets.shape), normaliser.reshape(targets.shape)

    tokens, rows = plan.specs
    run = plan.layout.per_shard(on_shard, (tokens, rows, tokens), (tokens, tokens))
    log_probs, normaliser = run(hidden, table, targets)
    return log_probs, (hidden, table, targets, normaliser)


def _backward(plan: Plan, saved: Any, cotangent: jax.Array) -> Any:
    def on_shard(
        hidden: jax.Array, table: jax.Array, *by_token: Any
    ) -> tuple[jax.Array, jax.Array]:
        wanted, normaliser, cotangent = (array.reshape(-1, 1) for array in by_token)
        flat = hidden.reshape(len(wanted), -1)

        def visit(sums: Factors, chunk: Chunk) -> Factors:
            error = chunk.is_target(wanted) - jnp.exp(chunk.logits - normaliser)
            return chunk.pulled_back(sums, error, weighted)

        head, weighted = Factors(flat, table), (flat * cotangent).astype(flat.dtype)
        d_flat, d_table = plan.over_chunks([head], visit, zero_gradients(head))
        d_hidden = psum(d_flat * cotangent, plan.layout.axes("vocab")).reshape(hidden.shape)
        return d_hidden.astype(hidden.dtype), d_table.astype(table.dtype)[None]

    tokens, rows = plan.specs
    specs = (tokens, rows, tokens, tokens, tokens), (tokens, plan.partial_table)
    d_hidden, d_table = plan.layout.per_shard(on_shard, *specs)(*saved, cotangent)
    return d_hidden, lax.reduce_sum(d_table, (0,)), None


_log_probs.defvjp(_forward, _backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _total(plan: Plan, hidden: Array, table: Array, targets: Array, value: Array) -> Array:
    """The loss's sum, which is `value` unless it is differentiated."""
    return value


def _total_and_gradients(
    plan: Plan, hidden: jax.Array, table: jax.Array, targets: jax.Array, _: Any
) -> Any:
    axes = plan.layout.axes("vocab")

    def on_shard(hidden: Array, table: Array, targets: Array) -> tuple[Array, Array, Array]:
        first_id, tokens = lax.axis_index(axes) * len(table) if axes else 0, targets.size
        columns, features = jnp.arange(len(table))[None], table.shape[1]
        rows, own = hidden.reshape(tokens, -1), targets.reshape(-1, 1) - first_id
        weight, is_mine = plan.weights(targets).reshape(-1, 1), (own >= 0) & (own < len(table))
        # The target is handled apart, in float32, so that the logits need be read only twice.
        place = jnp.where(is_mine, own, 0)[:, 0]
        target_rows = jnp.where(is_mine, table[place], 0).astype(jnp.float32)
        picked = psum((rows * target_rows).sum(1, keepdims=True), axes)
        left, right, picked = _centred(rows, table, picked)

        def chunk(d_table: Array, part: tuple[Array, ...]) -> tuple[Array, Any]:
            left, own, picked, weight = part
            logits = jnp.einsum("te,ve->tv", left, right).astype(jnp.float32)
            is_rival = (columns != own) & (first_id + columns < plan.vocab_size)
            logits = jnp.where(is_rival, logits, -jnp.inf)
            top = jnp.maximum(logits.max(1, keepdims=True), picked)
            top = lax.pmax(top, axes) if axes else top
            odds = jnp.exp(logits - top).astype(left.dtype)
            d_rows = jnp.einsum("tv,ve->te", odds, right, preferred_element_type=jnp.float32)
            # The table's column of ones, where it has one, has summed the odds on the way.
            rivals = psum(odds.sum(1, keepdims=True) if right is table else d_rows[:, -1:], axes)
            mass = rivals + jnp.exp(picked - top)
            share = weight / mass
            weighted = (left[:, :features] * share).astype(left.dtype)
            d_table += jnp.einsum("tv,te->ve", odds, weighted, preferred_element_type=jnp.float32)
            losses = jnp.where(weight == 0, 0, weight * (top - picked + jnp.log(mass)))
            return d_table, (losses, d_rows[:, :features], share, rivals * share)

        count = min(tokens, FEWEST_CHUNKS)
        while count < tokens and tokens * table[:, 0].nbytes > count * _MOST_LOGIT_BYTES:
            count *= 2
        padded = round_up(tokens, count)
        parts = tuple(
            pad_axis(each, 0, padded).reshape(count, padded // count, -1)
            for each in (left, own, picked, weight)
        )
        d_table, results = lax.scan(chunk, jnp.zeros(table.shape, jnp.float32), parts)
        losses, d_rows, share, missed = (each.reshape(padded, -1)[:tokens] for each in results)
        d_table = d_table.at[place].add(jnp.where(is_mine, -missed * rows, 0))
        d_hidden = psum(d_rows * share - missed * target_rows, axes).reshape(hidden.shape)
        return losses.reshape(targets.shape), d_hidden, d_table[None]

    tokens, rows = plan.specs
    specs = (tokens, rows, tokens), (tokens, tokens, plan.partial_table)
    losses, *gradients = plan.layout.per_shard(on_shard, *specs)(hidden, table, targets)
    return losses.sum(), (*gradients, jnp.zeros((), table.dtype))


def _centred(rows: Array, table: Array, picked: Array) -> tuple[Array, Array, Array]:
    """Operands whose product is the logits less about the target's, and what is left of that one.

    The likely tokens' logits then lie near zero, where 16 bits hold them well.
    """
    if rows.dtype.itemsize > 2:
        return rows, table, picked
    bits = jnp.finfo(rows.dtype)
    centre = lax.reduce_precision(picked, bits.nexp, bits.nmant)
    more = ((0, 0), (0, 7))  # tensor cores read rows of 16 bytes
    left = jnp.concatenate([rows, jnp.pad(-centre.astype(rows.dtype), more)], 1)
    return left, jnp.pad(table, ((0, 0), (0, 8)), constant_values=1), picked - centre


def _scaled(plan: Plan, saved: Any, cotangent: Array) -> Any:
    *gradients, like = saved
    d_hidden, d_table = ((cotangent * each).astype(like.dtype) for each in gradients)
    return d_hidden, lax.reduce_sum(d_table, (0,)), None, None


_total.defvjp(_total_and_gradients, _scaled)
