"""The gated delta rule on a chunk of tokens, as matrix products. Every back end runs this code.

What a token writes to the state depends on what the earlier ones wrote. Within a chunk that is a
triangular system, whose inverse does not depend on the state. Only the state then passes from one
chunk to the next, so time and memory are linear in the length.

Arrays are those of one head, with any leading axes. Triton cannot slice them, so masks do that.
"""

from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxshard.kernels.delta_rule.recurrence import Tokens

CHUNK = 64  # tokens
Square: TypeAlias = Float[Array, "... size size"]
Keys: TypeAlias = Float[Array, "... size key_dim"]
Values: TypeAlias = Float[Array, "... size value_dim"]
Matrix: TypeAlias = Float[Array, "... key_dim value_dim"]  # a state, or its gradient
_ByToken: TypeAlias = Float[Array, "... size"]


class Gates(NamedTuple):
    """A number for each token of a chunk. A decay across the start of a document is 0."""

    beta: _ByToken
    log_decay: _ByToken  # summed from the chunk's start
    from_start: _ByToken  # the decay from the chunk's start to the token
    to_end: _ByToken  # and from the token to the chunk's end
    document: _ByToken  # how many have started in this chunk

    @classmethod
    def of(cls, tokens: Tokens, size: int) -> "Gates":
        """`[batch, heads, chunks, size]` arrays, for a length that `size` divides."""

        def cut(array: jax.Array) -> jax.Array:
            return array.mT.reshape(len(array), array.shape[2], -1, size)

        total = jnp.cumsum(cut(tokens.log_decay), -1)
        document = jnp.zeros_like(total)
        if tokens.starts is not None:
            document += jnp.cumsum(cut(tokens.starts[..., None]), -1)
        from_start = jnp.where(document == 0, jnp.exp(total), 0)
        to_end = jnp.where(document == document[..., -1:], jnp.exp(total[..., -1:] - total), 0)
        return cls(cut(tokens.beta), total, from_start, to_end, document)

    def between(self, strictly: bool) -> Square:
        """The decay to each row's token from each column's. It is 0 from a later token."""
        gaps = self.log_decay[..., :, None] - self.log_decay[..., None, :]
        rows, columns = _places(gaps)
        sees = rows > columns if strictly else rows >= columns
        sees &= self.document[..., :, None] == self.document[..., None, :]
        return jnp.exp(jnp.where(sees, gaps, -jnp.inf))

    @property
    def is_last(self) -> jax.Array:
        shape = self.beta.shape
        return lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1) == shape[-1] - 1

    def through(self, state: Matrix) -> Matrix:
        """The state, decayed over the whole chunk."""
        decay = jnp.where(self.is_last, self.from_start, 0).sum(-1, keepdims=True)
        return decay[..., None] * state


class Chunk(NamedTuple):
    """A chunk's tokens."""

    q: Keys
    k: Keys
    v: Values
    gates: Gates
    inverse: Square  # from `invert`

    def product(self, left: jax.Array, right: jax.Array) -> jax.Array:
        """A matrix product of operands in the tokens' type."""
        return product(left.astype(self.k.dtype), right.astype(self.k.dtype))

    def scores(self) -> Square:
        """How much of each token's write each query sees."""
        return product(self.q, self.k.mT) * self.gates.between(strictly=False)


def product(left: jax.Array, right: jax.Array) -> jax.Array:
    """A matrix product that is summed in float32 at least."""
    wide = jnp.promote_types(left.dtype, jnp.float32)
    # Triton has nothing more exact for 16-bit inputs, whatever precision the caller has set.
    precision = None if left.dtype == wide else lax.Precision.DEFAULT
    return jnp.matmul(left, right, precision=precision, preferred_element_type=wide)


def _places(square: Square) -> tuple[jax.Array, jax.Array]:
    """Each entry's row and column."""
    shape = (1,) * (square.ndim - 2) + square.shape[-2:]
    rows, columns = (lax.broadcasted_iota(jnp.int32, shape, square.ndim - n) for n in (2, 1))
    return rows, columns


def invert(overlaps: Square, gates: Gates, precision: lax.Precision | None = None) -> Square:
    """From the old state's errors at a chunk's keys to what its tokens write, given `k @ k.T`.

    It is the inverse of the identity plus a strictly lower triangular matrix. Blocks on the
    diagonal are joined in pairs until one is left. A power series would take as many products, and
    lose every digit where tokens repeat.
    """
    lower = gates.beta[..., None] * overlaps * gates.between(strictly=True)
    rows, columns = _places(lower)

    def joining(level: jax.Array | int) -> Square:
        return jnp.where((rows ^ columns) >> level == 1, lower, 0)

    def join(level: jax.Array, inverse: Square) -> Square:
        half = jnp.matmul(inverse, joining(level), precision=precision)
        return inverse - jnp.matmul(half, inverse, precision=precision)

    pairs = (rows == columns).astype(lower.dtype) - joining(0)
    levels = (lower.shape[-1] - 1).bit_length()
    return lax.fori_loop(jnp.int32(1), jnp.int32(levels), join, pairs)


def advance(state: Matrix, chunk: Chunk) -> tuple[Matrix, Values]:
    """The state after a chunk, and the values that its tokens write."""
    gates = chunk.gates
    errors = chunk.v - gates.from_start[..., None] * chunk.product(chunk.k, state)
    writes = chunk.product(chunk.inverse, gates.beta[..., None] * errors)
    added = chunk.product(chunk.k.mT, gates.to_end[..., None] * writes)
    return gates.through(state) + added, writes


def outputs(state: Matrix, chunk: Chunk, writes: Values) -> Values:
    """What the queries read, of the state before the chunk and of the chunk's own writes."""
    inherited = chunk.gates.from_start[..., None] * chunk.product(chunk.q, state)
    return inherited + chunk.product(chunk.scores(), writes)
