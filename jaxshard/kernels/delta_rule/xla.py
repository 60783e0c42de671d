"""The chunked gated delta rule as a `lax.scan`, which runs anywhere."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import PyTree

from jaxshard.core.annotations import Heads
from jaxshard.kernels.delta_rule import chunks
from jaxshard.kernels.delta_rule.chunks import CHUNK, Chunk, Gates, Keys, Values
from jaxshard.kernels.delta_rule.gradients import Columns, gradients, retreat
from jaxshard.kernels.delta_rule.recurrence import State, Tokens


def scan(state: State, tokens: Tokens, size: int = CHUNK) -> tuple[State, Heads]:
    """The state after all tokens, and their outputs."""
    length = tokens.v.shape[1]
    size = min(size, length)
    tokens = tokens.padded(size)

    def cut(array: Heads) -> jax.Array:
        array = array.reshape(len(array), -1, size, *array.shape[2:])
        return jnp.moveaxis(array, (1, 2), (0, 3))

    gates = jax.tree.map(lambda array: jnp.moveaxis(array, 2, 0), Gates.of(tokens, size))
    state, out = _scan(state, cut(tokens.q), cut(tokens.k), cut(tokens.v), gates)
    return state, lax.collapse(jnp.moveaxis(out, (0, 3), (1, 2)), 1, 3)[:, :length]


@jax.custom_vjp
def _scan(state: State, q: Keys, k: Keys, v: Values, gates: Gates) -> tuple[State, Values]:
    """Arrays start with `[chunks, batch, heads]`."""
    return _forward(state, q, k, v, gates)[0]


def _by_value_head(chunk: Chunk) -> Chunk:
    group = chunk.v.shape[1] // chunk.k.shape[1]
    return chunk._replace(q=chunk.q.repeat(group, 1), k=chunk.k.repeat(group, 1))


def _forward(state: State, q: Keys, k: Keys, v: Values, gates: Gates) -> tuple[PyTree, PyTree]:
    def step(state: State, chunk: Chunk) -> tuple[State, PyTree]:
        chunk = _by_value_head(chunk)
        after, writes = chunks.advance(state, chunk)
        results = chunks.outputs(state, chunk, writes), state, writes
        return after, [array.astype(v.dtype) for array in results]

    overlaps = chunks.product(k, k.mT).repeat(v.shape[2] // k.shape[2], 2)
    # A TPU would round to bfloat16 at each level, and the errors would add up.
    inverse = chunks.invert(overlaps, gates, lax.Precision.HIGHEST)
    inverse = checkpoint_name(inverse.astype(k.dtype), "attention")
    whole = Chunk(q, k, v, gates, inverse)
    state, (out, states, writes) = lax.scan(step, state, whole)
    return (state, out), (whole, states, writes)


def _backward(saved: PyTree, cotangents: tuple[State, Values]) -> PyTree:
    def step(d_state: State, inputs: PyTree) -> tuple[State, PyTree]:
        by_key_head, state, writes, d_out = inputs
        chunk = _by_value_head(by_key_head)
        d_before, d_errors = retreat(d_state, chunk, d_out)
        columns = Columns(chunk.v, state, writes, d_state, d_out, d_errors)
        *keys, d_gates = gradients(chunk, lambda function, _: function(columns))
        dq, dk = (a.reshape(*by_key_head.k.shape[:2], -1, *a.shape[2:]).sum(2) for a in keys)
        dv = (chunk.gates.beta[..., None] * d_errors).astype(chunk.v.dtype)
        return d_before, (dq, dk, dv, d_gates)

    d_state, rest = lax.scan(step, cotangents[0], (*saved, cotangents[1]), reverse=True)
    return d_state, *rest


_scan.defvjp(_forward, _backward)
