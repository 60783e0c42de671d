"""Paged attention in plain XLA, which reads only as many pages as its rows have filled."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxshard.kernels.paged_attention.spec import Pages, Queries, Result, Settings, Starts, Table

_MASKED = -1e30
_BLOCK = 64  # tokens that a row reads at a time


@functools.partial(jax.jit, static_argnums=(4, 5))
def attend(
    q: Queries, pages: Pages, table: Table, starts: Starts, settings: Settings, group: int
) -> Result:
    """Takes up to `group` rows at a time, each group as far as its longest row goes.

    So it is fastest with the rows in order of length. `pages` may hold the bits of `q`'s type.
    """
    rows = len(q)
    group = max(size for size in range(1, min(group, rows) + 1) if rows % size == 0)
    if group == rows:
        return _attend_group(pages, settings, (q, table, starts))
    groups = jax.tree.map(lambda a: a.reshape(-1, group, *a.shape[1:]), (q, table, starts))
    out, lse = lax.map(functools.partial(_attend_group, pages, settings), groups)
    return lax.collapse(out, 0, 2), lax.collapse(lse, 0, 2)


def _attend_group(pages: Pages, settings: Settings, group: tuple[Queries, Table, Starts]) -> Result:
    q, table, starts = group
    (rows, q_len, _, head_dim), (_, _, kv_heads, page_size, _) = q.shape, pages.shape
    wide, count = jnp.promote_types(q.dtype, jnp.float32), max(_BLOCK // page_size, 1)
    queries = q.astype(wide).reshape(rows, q_len, kv_heads, -1, head_dim).swapaxes(1, 2)
    by_query, queries = queries.shape[:4], lax.collapse(queries, 2, 4) * settings.scale
    # Every layer repeats this, so it avoids jnp's division and indexing, which allow for negative
    # numbers at the cost of many more operations to compile.
    positions = starts[:, None] + np.arange(queries.shape[2], dtype=np.int32)[None] // by_query[3]
    ends = jnp.where(starts < 0, 0, starts + q_len)[:, None]
    begins = jnp.zeros_like(ends)
    if settings.window is not None:
        begins = jnp.maximum(starts - settings.window + 1, 0)[:, None]
    first = lax.div(begins, begins.dtype.type(page_size))

    def read_block(number: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        largest, total, out = state
        entries = first + number * count + jnp.arange(count)[None]
        ids = jnp.take_along_axis(table, entries, 1, mode="clip", wrap_negative_indices=False)
        k, v = (
            pages.at[ids[:, None], part, jnp.arange(kv_heads)[None, :, None]]
            .get(mode="promise_in_bounds", wrap_negative_indices=False)
            .view(q.dtype)
            .astype(wide)
            .reshape(rows, kv_heads, -1, head_dim)
            for part in (0, 1)
        )
        tokens = entries[:, :1] * page_size + jnp.arange(count * page_size)[None]
        is_written = (begins <= tokens) & (tokens < ends)  # the rest may hold anything, even NaN
        distance = positions[:, :, None] - tokens[:, None]
        seen = is_written[:, None] & (distance >= 0)
        if settings.window is not None:
            seen &= distance < settings.window
        scores = jnp.einsum("rhqd,rhtd->rhqt", queries, k)
        if settings.score_transform is not None:
            scores = settings.score_transform(scores)
        scores = jnp.where(seen[:, None], scores, -jnp.inf)
        new_largest = jnp.maximum(largest, scores.max(3, keepdims=True))
        weights, kept = jnp.exp(scores - new_largest), jnp.exp(largest - new_largest)
        v = jnp.where(is_written[:, None, :, None], v, 0)
        out = out * kept + jnp.einsum("rhqt,rhtd->rhqd", weights, v)
        return new_largest, total * kept + weights.sum(3, keepdims=True), out

    block = ends.dtype.type(count * page_size)
    blocks = lax.div((ends - first * page_size).max() + (block - 1), block)
    zeros = jnp.zeros_like(queries)
    empty = (zeros[..., :1] + _MASKED, zeros[..., :1], zeros)
    largest, total, out = lax.fori_loop(0, blocks, read_block, empty)
    total = jnp.where(total == 0, 1, total)
    out = (out / total).reshape(*by_query, head_dim).swapaxes(1, 2).reshape(q.shape)
    lse = (largest + jnp.log(total)).reshape(by_query).swapaxes(1, 2).reshape(q.shape[:3])
    return out.astype(q.dtype), lse.astype(jnp.float32)
