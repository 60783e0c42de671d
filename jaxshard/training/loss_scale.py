"""Loss scaling for float16, in which large gradients overflow and small ones vanish.

A weight's gradient is a sum over tokens, so the safe scale depends on the batch. The step starts
with a large scale and retries with smaller ones, so it keeps no state and is never skipped.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import PyTree

from jaxshard.core.trees import is_array
from jaxshard.layers.bad_inputs import nan_if
from jaxshard.training.accumulation import Accumulated

_MEAN_SCALE = 2**12  # the first scale of a mean over tokens; it leaves room for gradients up to 16
_BACKOFF, _MAX_ATTEMPTS = 16, 5
# The attempts so far, the last one's scale, whether it overflowed, and its result.
_Carry = tuple[jax.Array | int, jax.Array, jax.Array, Accumulated]


def computes_in_float16(model: nnx.Module) -> bool:
    dtypes = (getattr(module, "dtype", None) for _, module in nnx.iter_modules(model))
    return any(dtype in (jnp.float16, "float16") for dtype in dtypes)


def initial_scale(inputs: PyTree, pieces: int) -> float:
    """A power of two to multiply the loss's sum by. Float16 sums span one of the batch's pieces."""
    arrays = filter(is_array, jax.tree.leaves(inputs))
    tokens = max((a.size for a in arrays if jnp.issubdtype(a.dtype, jnp.integer)), default=1)
    return 2.0 ** -math.ceil(math.log2(max(tokens / pieces / _MEAN_SCALE, 1)))


def run_without_overflow(run: Callable[[jax.Array], Accumulated], scale: float) -> Accumulated:
    """Calls `run(scale)`, with ever smaller scales while a finite loss has infinite gradients.

    The result is divided by the scale. Its loss is NaN if no scale gave finite gradients.
    """
    run, start = jax.jit(run), jnp.float32(scale)  # so that it is traced once

    def should_retry(carry: _Carry) -> jax.Array:
        attempts, _, overflowed, _ = carry
        return overflowed & (attempts < _MAX_ATTEMPTS)

    def attempt(carry: _Carry) -> _Carry:
        result = run(scale := carry[1] / _BACKOFF)
        finite = jnp.stack([jnp.isfinite(grad).all() for grad in jax.tree.leaves(result.grads)])
        return carry[0] + 1, scale, jnp.isfinite(result.sums.loss_sum) & ~finite.all(), result

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(run, start))
    first: _Carry = (0, start * _BACKOFF, jnp.array(True), zeros)
    _, used, overflowed, (sums, grads, state) = jax.lax.while_loop(should_retry, attempt, first)
    loss_sum, grads = jax.tree.map(lambda x: x / used, (sums.loss_sum, grads))
    return Accumulated(sums._replace(loss_sum=nan_if(overflowed, loss_sum)), grads, state)
