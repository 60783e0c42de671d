"""Visiting a head's logits a chunk of the vocabulary at a time, on each of its shards."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxshard.core.padding import round_up
from jaxshard.layers.embedding import IGNORED
from jaxshard.layers.transforms import Transform
from jaxshard.sharding.layout import Layout, MeshAxes, partition

FEWEST_CHUNKS = 4
_CHUNK_LOGITS = 2**22  # a chunk's logits on one device, by default
_NARROWEST_CHUNK = 1024  # below this the matrix products are inefficient


class Factors(NamedTuple):
    """The two arrays whose product is the logits, or their gradients."""

    hidden: Array
    table: Array


class Chunk(NamedTuple):
    """Columns that are padding, or that an earlier chunk had, have id -1 and logits of -inf."""

    start: Array
    rows: Float[Array, "width features"]
    logits: Float[Array, "tokens width"]
    ids: Int[Array, "1 width"]
    slope: Float[Array, "tokens width"] | None  # the derivative of the head's transform, if any

    def is_target(self, wanted: Int[Array, "tokens 1"]) -> Array:
        return (self.ids == wanted) & (self.ids >= 0)

    def pulled_back(self, sums: Factors, error: Array, weighted: Array) -> Factors:
        """`sums` with the gradients for `error`, that of the logits less a factor for each token.

        In float16 that factor would underflow. `weighted` is the hidden states times it, and the
        caller multiplies their gradient by it.
        """
        error = (error if self.slope is None else error * self.slope).astype(weighted.dtype)
        d_hidden = jnp.einsum("tv,ve->te", error, self.rows, preferred_element_type=jnp.float32)
        d_rows = jnp.einsum("tv,te->ve", error, weighted, preferred_element_type=jnp.float32)
        d_rows += lax.dynamic_slice_in_dim(sums.table, self.start, len(self.rows))
        d_table = lax.dynamic_update_slice_in_dim(sums.table, d_rows, self.start, 0)
        return Factors(sums.hidden + d_hidden, d_table)


@dataclasses.dataclass(frozen=True)
class Plan:
    """How the tokens and the vocabulary are split."""

    layout: Layout
    batch_axes: MeshAxes
    vocab_size: int
    transforms: tuple[Transform | None, ...]  # of each head's logits
    chunk_size: int | None = None

    @property
    def specs(self) -> tuple[Any, Any]:
        """Of arrays that go by token, and of the table."""
        tokens = partition(self.batch_axes, self.layout.axes("length"))
        return tokens, partition(self.layout.axes("vocab"))

    @property
    def partial_table(self) -> Any:
        """The spec of a table's gradient, with a first axis for each shard of the tokens."""
        return partition(self.batch_axes + self.layout.axes("length"), self.layout.axes("vocab"))

    def weights(self, targets: Array) -> Array:
        """0 for no target, and NaN for a bad one: multiplied in, it reaches the gradients too."""
        valid = (targets >= 0) & (targets < self.vocab_size)
        return jnp.where(targets == IGNORED, 0, jnp.where(valid, 1, jnp.nan)).astype(jnp.float32)

    def over_chunks(self, heads: Sequence[Factors], visit: Callable[..., Any], carry: Any) -> Any:
        """Calls `visit(carry, *chunks)` along a shard's tables, with a chunk for each head."""
        (tokens, size), axes = map(len, heads[0]), self.layout.axes("vocab")
        wanted = self.chunk_size or max(_NARROWEST_CHUNK, _CHUNK_LOGITS // tokens)
        chunks = -(-size // wanted) if self.chunk_size else max(-(-size // wanted), FEWEST_CHUNKS)
        width = min(size, round_up(-(-size // chunks), 1 if self.chunk_size else 8))
        first_id = lax.axis_index(axes) * size if axes else 0

        def step(number: Any, carry: Any) -> Any:
            start = jnp.minimum(number * width, size - width)  # the last may overlap the one before
            local = start + jnp.arange(width)[None]
            real = (local >= number * width) & (first_id + local < self.vocab_size)
            ids = jnp.where(real, first_id + local, -1)

            def chunk(hidden: Array, table: Array, transform: Transform | None) -> Chunk:
                rows = lax.dynamic_slice_in_dim(table, start, width)
                logits = jnp.einsum("te,ve->tv", hidden, rows, preferred_element_type=jnp.float32)
                slope = None
                if transform is not None:
                    logits, slope = jax.jvp(transform, (logits,), (jnp.ones_like(logits),))
                    slope = jnp.where(real, slope, 0)
                return Chunk(start, rows, jnp.where(real, logits, -jnp.inf), ids, slope)

            pairs = zip(heads, self.transforms, strict=True)
            return visit(carry, *(chunk(*head, transform) for head, transform in pairs))

        return lax.fori_loop(0, -(-size // width), step, carry)


def zero_gradients(head: Factors) -> Factors:
    return jax.tree.map(lambda array: jnp.zeros(array.shape, jnp.float32), head)
