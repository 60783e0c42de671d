"""Cross-entropy over a sharded vocabulary, a chunk at a time, so the logits are never all held.

It has two gradients, and the compiler drops the one that a step does not use. That of `loss_sum`
is computed in the forward pass, while a chunk of tokens' logits exist: three matrix products in
all. `token_log_probs` may be weighted in any way, so its backward pass computes the logits again.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxshard.core.annotations import IdsLike
from jaxshard.core.padding import pad_axis, round_up
from jaxshard.core.trees import jit_arrays
from jaxshard.kernels.attention.tiles import Softmax, absorb
from jaxshard.layers.bad_inputs import InputWatch
from jaxshard.layers.embedding import IGNORED, VocabParallelEmbedding, checked_ids
from jaxshard.layers.mode import run_mode
from jaxshard.layers.outputs import loss_fields
from jaxshard.losses.chunks import MIN_CHUNKS, Chunk, Operands, Tiling, zero_gradients
from jaxshard.losses.predictions import Predictions, ScoredOutput
from jaxshard.sharding.layout import psum

_MAX_LOGIT_BYTES = 2**30  # in a chunk of tokens
_Residuals = tuple[Array, ...]


class TokenLoss(ScoredOutput):
    """`token_log_probs[b, t]` is the log-probability of `labels[b, t]`, or 0 without a target."""

    loss: Float[Array, ""]
    loss_sum: Float[Array, ""]
    loss_count: Array
    token_log_probs: Float[Array, "batch length"]


def cross_entropy(
    hidden: Float[Array, "batch length features"],
    head: VocabParallelEmbedding,
    labels: IdsLike,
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
        ids = checked_ids(labels, size, "labels", "the vocabulary", ignorable=True)
    if ids.ndim != 2 or hidden.shape != (*ids.shape, head.features):
        raise ValueError(
            f"hidden is {hidden.shape} and labels {ids.shape}, but they must be [batch, length, "
            f"{head.features}] and [batch, length]."
        )
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"chunk_size={chunk_size}: give a positive number of vocabulary rows.")
    return watch.nan_if_bad(token_loss(hidden, head, ids, shift, chunk_size))


def token_loss(
    hidden: Array,
    head: VocabParallelEmbedding,
    labels: Array,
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
    head = jax.tree.map(lambda array: array, head)  # a copy, so that updates do not reach it
    output.predictions = Predictions(
        output.token_log_probs, hidden, labels, head, head.layout, bool(shift)
    )
    return output


@jit_arrays
@jax.named_scope("loss")
def _cross_entropy(
    hidden: Array, head: VocabParallelEmbedding, labels: Array, shift: bool, chunk_size: int | None
) -> TokenLoss:
    layout, length = head.layout, labels.shape[1]
    padded = round_up(length, layout.size("length"))
    targets = pad_axis(labels[:, int(shift) :], 1, padded, constant_values=IGNORED)
    hidden = pad_axis(hidden, 1, padded)
    batch_axes, transform = layout.dividing("batch", len(labels)), head.logit_transform
    tiling = Tiling(layout, batch_axes, head.num_embeddings, (transform,), chunk_size)
    table, counted = head.head_table(), targets != IGNORED
    log_probs = _log_probs(tiling, hidden, table, targets)
    log_probs = jnp.where(counted, log_probs * tiling.weights(targets), 0)
    aligned = jnp.pad(log_probs, ((0, 0), (int(shift), 0)))[:, :length]
    total = -log_probs.sum()
    # The faster gradient allows no transform. The other computes the logits again, which is no
    # part of the useful arithmetic.
    if chunk_size is None and (transform is None or run_mode().counting_flops):
        total = _loss_sum(tiling, hidden, table, targets, lax.stop_gradient(total))
    return TokenLoss(token_log_probs=aligned, **loss_fields(total, counted.sum()))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _log_probs(tiling: Tiling, hidden: Array, table: Array, targets: Array) -> Array:
    return _log_probs_forward(tiling, hidden, table, targets)[0]


def _log_probs_forward(
    tiling: Tiling, hidden: Array, table: Array, targets: Array
) -> tuple[Array, _Residuals]:
    axes = tiling.layout.axes("vocab")

    def on_shard(hidden: Array, table: Array, targets: Array) -> tuple[Array, Array]:
        target_ids = targets.reshape(-1, 1)

        def visit(carry: tuple[Softmax, Array], chunk: Chunk) -> tuple[Softmax, Array]:
            picked = jnp.where(chunk.is_target(target_ids), chunk.logits, 0).sum(-1, keepdims=True)
            return absorb(carry[0], chunk.logits)[0], carry[1] + picked

        start = (Softmax.empty(target_ids.shape), jnp.zeros(target_ids.shape, jnp.float32))
        head = Operands(hidden.reshape(len(target_ids), -1), table)
        softmax, picked = tiling.fold_chunks([head], visit, start)
        top = lax.pmax(softmax.top, axes) if axes else softmax.top
        total, picked = psum(jnp.stack([softmax.total * jnp.exp(softmax.top - top), picked]), axes)
        log_probs, normalizer = picked - top - jnp.log(total), top + jnp.log(total)
        return log_probs.reshape(targets.shape), normalizer.reshape(targets.shape)

    tokens, rows = tiling.specs
    run = tiling.layout.per_shard(on_shard, (tokens, rows, tokens), (tokens, tokens))
    log_probs, normalizer = run(hidden, table, targets)
    return log_probs, (hidden, table, targets, normalizer)


def _log_probs_backward(
    tiling: Tiling, saved: _Residuals, cotangent: Array
) -> tuple[Array, Array, None]:
    def on_shard(hidden: Array, table: Array, *by_token: Array) -> tuple[Array, Array]:
        target_ids, normalizer, cotangent = (array.reshape(-1, 1) for array in by_token)
        flat = hidden.reshape(len(target_ids), -1)

        def visit(sums: Operands, chunk: Chunk) -> Operands:
            error = chunk.is_target(target_ids) - jnp.exp(chunk.logits - normalizer)
            return chunk.add_gradients(sums, error, weighted)

        head, weighted = Operands(flat, table), (flat * cotangent).astype(flat.dtype)
        d_flat, d_table = tiling.fold_chunks([head], visit, zero_gradients(head))
        d_hidden = psum(d_flat * cotangent, tiling.layout.axes("vocab")).reshape(hidden.shape)
        return d_hidden.astype(hidden.dtype), d_table.astype(table.dtype)[None]

    tokens, rows = tiling.specs
    specs = (tokens, rows, tokens, tokens, tokens), (tokens, tiling.table_gradient_spec)
    d_hidden, d_table = tiling.layout.per_shard(on_shard, *specs)(*saved, cotangent)
    return d_hidden, lax.reduce_sum(d_table, (0,)), None


_log_probs.defvjp(_log_probs_forward, _log_probs_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _loss_sum(tiling: Tiling, hidden: Array, table: Array, targets: Array, value: Array) -> Array:
    """Returns `value`, the loss's sum. Under differentiation it is computed with its gradients."""
    return value


def _loss_sum_forward(
    tiling: Tiling, hidden: Array, table: Array, targets: Array, _: Array
) -> tuple[Array, _Residuals]:
    axes = tiling.layout.axes("vocab")

    def on_shard(hidden: Array, table: Array, targets: Array) -> tuple[Array, Array, Array]:
        first_id, tokens = lax.axis_index(axes) * len(table) if axes else 0, targets.size
        columns, features = jnp.arange(len(table))[None], table.shape[1]
        rows, local_id = hidden.reshape(tokens, -1), targets.reshape(-1, 1) - first_id
        weight, is_local = (
            tiling.weights(targets).reshape(-1, 1),
            (local_id >= 0) & (local_id < len(table)),
        )
        # The target's logit is computed apart, in float32, so the others are read only twice.
        place = jnp.where(is_local, local_id, 0)[:, 0]
        target_rows = jnp.where(is_local, table[place], 0).astype(jnp.float32)
        picked = psum((rows * target_rows).sum(1, keepdims=True), axes)
        left, right, picked = _centred(rows, table, picked)

        def chunk(d_table: Array, part: tuple[Array, ...]) -> tuple[Array, tuple[Array, ...]]:
            left, local_id, picked, weight = part
            logits = jnp.einsum("te,ve->tv", left, right).astype(jnp.float32)
            is_other = (columns != local_id) & (first_id + columns < tiling.vocab_size)
            logits = jnp.where(is_other, logits, -jnp.inf)
            top = jnp.maximum(logits.max(1, keepdims=True), picked)
            top = lax.pmax(top, axes) if axes else top
            odds = jnp.exp(logits - top).astype(left.dtype)
            d_rows = jnp.einsum("tv,ve->te", odds, right, preferred_element_type=jnp.float32)
            # If `_centred` gave the table a column of ones, that product has summed the odds.
            other_mass = psum(
                odds.sum(1, keepdims=True) if right is table else d_rows[:, -1:], axes
            )
            mass = other_mass + jnp.exp(picked - top)
            share = weight / mass
            weighted = (left[:, :features] * share).astype(left.dtype)
            d_table += jnp.einsum("tv,te->ve", odds, weighted, preferred_element_type=jnp.float32)
            losses = jnp.where(weight == 0, 0, weight * (top - picked + jnp.log(mass)))
            return d_table, (losses, d_rows[:, :features], share, other_mass * share)

        # `d_table` has only the other tokens' part until the targets' is added below.
        count = min(tokens, MIN_CHUNKS)
        while count < tokens and tokens * table[:, 0].nbytes > count * _MAX_LOGIT_BYTES:
            count *= 2
        padded = round_up(tokens, count)
        parts = tuple(
            pad_axis(x, 0, padded).reshape(count, padded // count, -1)
            for x in (left, local_id, picked, weight)
        )
        d_table, results = lax.scan(chunk, jnp.zeros(table.shape, jnp.float32), parts)
        losses, d_rows, share, p_other = (x.reshape(padded, -1)[:tokens] for x in results)
        d_table = d_table.at[place].add(jnp.where(is_local, -p_other * rows, 0))
        d_hidden = psum(d_rows * share - p_other * target_rows, axes).reshape(hidden.shape)
        return losses.reshape(targets.shape), d_hidden, d_table[None]

    tokens, rows = tiling.specs
    specs = (tokens, rows, tokens), (tokens, tokens, tiling.table_gradient_spec)
    losses, *gradients = tiling.layout.per_shard(on_shard, *specs)(hidden, table, targets)
    return losses.sum(), (*gradients, jnp.zeros((), table.dtype))


def _centred(rows: Array, table: Array, picked: Array) -> tuple[Array, Array, Array]:
    """Widens 16-bit operands, so that their product subtracts the target's logit, once rounded.

    The likely tokens' logits then lie near zero, where 16 bits hold them well. The third result is
    the target's logit after that subtraction.
    """
    if rows.dtype.itemsize > 2:
        return rows, table, picked
    bits = jnp.finfo(rows.dtype)
    centre = lax.reduce_precision(picked, bits.nexp, bits.nmant)
    more = ((0, 0), (0, 7))  # tensor cores read rows of 16 bytes
    left = jnp.concatenate([rows, jnp.pad(-centre.astype(rows.dtype), more)], 1)
    return left, jnp.pad(table, ((0, 0), (0, 8)), constant_values=1), picked - centre


def _loss_sum_backward(
    tiling: Tiling, saved: _Residuals, cotangent: Array
) -> tuple[Array, Array, None, None]:
    *gradients, like = saved
    d_hidden, d_table = ((cotangent * grad).astype(like.dtype) for grad in gradients)
    return d_hidden, lax.reduce_sum(d_table, (0,)), None, None


_loss_sum.defvjp(_loss_sum_forward, _loss_sum_backward)
