"""Operations as they are written inside a kernel."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def divide(number: Any, by: int) -> tuple[Any, Any]:
    """`divmod` for a kernel, whose numbers are never negative."""
    return lax.div(number, jnp.int32(by)), lax.rem(number, jnp.int32(by))


def dot(left: jax.Array, right: jax.Array) -> jax.Array:
    """In the right side's type, with sums in float32."""
    # Triton has nothing more exact for 16-bit inputs, whatever precision the caller has set.
    precision = None if right.dtype == jnp.float32 else lax.Precision.DEFAULT
    left = left.astype(right.dtype)
    return jnp.dot(left, right, precision=precision, preferred_element_type=jnp.float32)
