"""Looping over a head's logits a chunk of the vocabulary at a time, inside `shard_map`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from jaxshard.core.padding import round_up
from jaxshard.layers.embedding import IGNORED
from jaxshard.layers.transforms import Transform
from jaxshard.sharding.layout import Layout, MeshAxes, partition

C = TypeVar("C")
MIN_CHUNKS = 4
_CHUNK_LOGITS = 2**22  # a chunk's logits on one device, by default
_NARROWEST_CHUNK = 1024  # below this the matrix products are inefficient


class Operands(NamedTuple):
    """The hidden states and the embedding table whose product is the logits, or their gradients."""

    hidden: Array
    table: Array


class Chunk(NamedTuple):
    """Some rows of a table, from `start` on, and their logits.

    Columns that are padding, or that an earlier chunk had, have id -1 and logits of -inf.
    """

    start: Array
    rows: Float[Array, "width features"]
    logits: Float[Array, "tokens width"]
    ids: Int[Array, "1 width"]
    slope: Float[Array, "tokens width"] | None  # the derivative of the head's transform, if any

    def is_target(self, target_ids: Int[Array, "tokens 1"]) -> Array:
        return (self.ids == target_ids) & (self.ids >= 0)

    def add_gradients(self, sums: Operands, error: Array, weighted: Array) -> Operands:
        """Adds this chunk's part of the hidden states' and the table's gradients to `sums`.

        The logits' gradient is `error` times a factor for each token, which is kept apart because
        the product would underflow in float16. `weighted` is the hidden states times that factor,
        and the caller multiplies their gradient by it.
        """
        error = (error if self.slope is None else error * self.slope).astype(weighted.dtype)
        d_hidden = jnp.einsum("tv,ve->te", error, self.rows, preferred_element_type=jnp.float32)
        d_rows = jnp.einsum("tv,te->ve", error, weighted, preferred_element_type=jnp.float32)
        d_rows += lax.dynamic_slice_in_dim(sums.table, self.start, len(self.rows))
        d_table = lax.dynamic_update_slice_in_dim(sums.table, d_rows, self.start, 0)
        return Operands(sums.hidden + d_hidden, d_table)


@dataclasses.dataclass(frozen=True)
class Tiling:
    """How the logits are split: over devices by token and by vocabulary, and then into chunks."""

    layout: Layout
    batch_axes: MeshAxes
    vocab_size: int
    transforms: tuple[Transform | None, ...]  # of each head's logits
    chunk_size: int | None = None

    @property
    def specs(self) -> tuple[PartitionSpec, PartitionSpec]:
        """The specs of `[batch, length, ...]` arrays, and of the table."""
        tokens = partition(self.batch_axes, self.layout.axes("length"))
        return tokens, partition(self.layout.axes("vocab"))

    @property
    def table_gradient_spec(self) -> PartitionSpec:
        """The spec of a table's gradient, with a first axis for each shard of the tokens."""
        return partition(self.batch_axes + self.layout.axes("length"), self.layout.axes("vocab"))

    def weights(self, targets: Array) -> Array:
        """1 for a target, 0 for none, and NaN for one out of range, to multiply results by."""
        valid = (targets >= 0) & (targets < self.vocab_size)
        return jnp.where(targets == IGNORED, 0, jnp.where(valid, 1, jnp.nan)).astype(jnp.float32)

    def fold_chunks(self, heads: Sequence[Operands], visit: Callable[..., C], carry: C) -> C:
        """Folds `visit(carry, *chunks)` over this device's vocabulary: one chunk of each head."""
        (tokens, size), axes = map(len, heads[0]), self.layout.axes("vocab")
        widest = self.chunk_size or max(_NARROWEST_CHUNK, _CHUNK_LOGITS // tokens)
        chunks = -(-size // widest) if self.chunk_size else max(-(-size // widest), MIN_CHUNKS)
        width = min(size, round_up(-(-size // chunks), 1 if self.chunk_size else 8))
        first_id = lax.axis_index(axes) * size if axes else 0

        def step(index: Array, carry: C) -> C:
            start = jnp.minimum(index * width, size - width)  # the last may overlap the one before
            local = start + jnp.arange(width)[None]
            real = (local >= index * width) & (first_id + local < self.vocab_size)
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


def zero_gradients(head: Operands) -> Operands:
    return jax.tree.map(lambda array: jnp.zeros(array.shape, jnp.float32), head)
