"""Loss scaling for float16, in which large gradients overflow and small ones vanish.

A weight's gradient is a sum over tokens, so the safe scale depends on the batch. It is searched for
inside the step, from above, which needs no state between steps and skips none.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxshard.core.trees import is_array
from jaxshard.layers.bad_inputs import nan_if
from jaxshard.training.accumulation import Summed

_MEAN_SCALE = 2**12  # on a mean over tokens, at first: it leaves room for gradients up to 16
_BACKOFF, _ATTEMPTS = 16, 5


def float16_layers(model: nnx.Module) -> list[nnx.Module]:
    """The modules that compute in float16."""
    modules = (module for _, module in nnx.iter_modules(model))
    return [each for each in modules if getattr(each, "dtype", None) in (jnp.float16, "float16")]


def first_scale(inputs: Any, pieces: int) -> float:
    """A power of two for the loss's sum, if gradients add up within each of the `pieces`."""
    arrays = filter(is_array, jax.tree.leaves(inputs))
    tokens = max((a.size for a in arrays if jnp.issubdtype(a.dtype, jnp.integer)), default=1)
    return 2.0 ** -math.ceil(math.log2(max(tokens / pieces / _MEAN_SCALE, 1)))


def without_overflow(run: Callable[[jax.Array], Summed], scale: float) -> Summed:
    """`run(scale)`, again with a smaller scale while a finite loss has gradients that are not.

    The result is scaled back. Its loss is NaN if no scale gave finite gradients.
    """
    run, start = jax.jit(run), jnp.float32(scale)  # so that it is traced once

    def should_retry(carry: Any) -> jax.Array:
        attempts, _, overflowed, _ = carry
        return overflowed & (attempts < _ATTEMPTS)

    def attempt(carry: Any) -> Any:
        result = run(scale := carry[1] / _BACKOFF)
        finite = jnp.stack([jnp.isfinite(each).all() for each in jax.tree.leaves(result.grads)])
        return carry[0] + 1, scale, jnp.isfinite(result.totals.loss) & ~finite.all(), result

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(run, start))
    _, used, overflowed, (totals, grads, changed) = jax.lax.while_loop(
        should_retry, attempt, (0, start * _BACKOFF, jnp.array(True), blank)
    )
    loss, grads = jax.tree.map(lambda each: each / used, (totals.loss, grads))
    return Summed(totals._replace(loss=nan_if(overflowed, loss)), grads, changed)
