"""Rounding to 8-bit floats, with scales that are computed from the array at hand.

Every scale is a power of two. Scaling is then exact, and a value's rounding does not depend on its
scale unless it underflows, which it starts to at 1/14,000 of the largest value that shares it.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

FLOAT8 = jnp.float8_e4m3fn  # for gradients too: in e5m2 their error is 1.6 times as large
_OF_ZEROS = -1000  # an exponent that loses to any other, also in a sum of two
LOWEST_EXPONENT = 2 * _OF_ZEROS  # of a product


class Rounded(NamedTuple):
    """The array `codes * 2**exponents`. The exponents broadcast against the codes."""

    codes: jax.Array
    exponents: jax.Array


def result_type(operands: DTypeLike) -> jnp.dtype:
    """The type in which a kernel returns a product. A sum of codes does not fit in 8 bits."""
    return jnp.dtype(jnp.bfloat16 if operands == FLOAT8 else operands)


@jax.custom_jvp
def without_derivative(array: jax.Array) -> jax.Array:
    """Returns `array`, and raises where rounding would turn its derivative into zero."""
    return array


@without_derivative.defjvp
def _refuse(*_: object) -> NoReturn:
    raise NotImplementedError(
        'Products with matmul_dtype="float8" have no second derivatives. Call '
        "js.set_matmul_dtype(model, None) first."
    )


def rounded(array: jax.Array, axes: Sequence[int] | None = None) -> Rounded:
    """Rounds with one scale along `axes`, or for the whole array. It has no derivative."""
    array = without_derivative(array)
    largest = jnp.abs(array).max(axes, keepdims=axes is not None, initial=0).astype(jnp.float32)
    # The largest code is 1.75 * 2**8. The sum carries into the exponent from any larger mantissa.
    biased = (lax.bitcast_convert_type(largest, jnp.uint32) + 0x1F_FFFF) >> 23
    exponents = jnp.where(largest == 0, _OF_ZEROS, biased.astype(jnp.int32) - (127 + 8))
    return Rounded(scaled(array, -exponents).astype(FLOAT8), exponents)


def scaled(array: jax.Array, exponents: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
    """`array * 2**exponents`, exactly. Unlike `jnp.ldexp`, it costs one multiplication."""
    power = lax.bitcast_convert_type((jnp.clip(exponents, -127, 127) + 127) << 23, jnp.float32)
    return array.astype(dtype or array.dtype) * power.astype(dtype or array.dtype)


def for_sum_over_rows(
    cotangent: jax.Array, x: Rounded, of_sums: Callable[[jax.Array], jax.Array] | None = None
) -> Rounded:
    """Rounds `cotangent` for `x.codes.T @ cotangent`, with one scale for that whole product.

    The sum runs over rows that have scales of their own, so those of `x` move to the cotangent's
    rows. A row whose cotangent is zero, as padding's is, has no say in the scale.

    Args:
        of_sums: If the rows make several sums: from each row's exponent to the largest in its sum.
    """
    own = rounded(cotangent, range(1, cotangent.ndim)).exponents
    of_x = x.exponents.reshape(own.shape)
    largest = of_sums(own + of_x) if of_sums else (own + of_x).max(initial=LOWEST_EXPONENT)
    return Rounded(scaled(cotangent, of_x - largest).astype(FLOAT8), largest)
