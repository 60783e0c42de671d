"""A linear layer's three products in 8-bit floats: its output, and both gradients.

A kernel has one scale, and each token one of its own, so no token's output depends on another's.
cuBLASLt takes only one scale for a matrix, so the tokens' are applied to its result.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import PyTree

from jaxshard.kernels.float8 import Rounded, for_sum_over_rows, rounded, scaled, without_derivative
from jaxshard.layers.products import traits
from jaxshard.sharding.layout import Layout

# The input, the kernel's stored copy and its exponent, and a scalar of the kernel's type.
_Saved = tuple[Rounded, PyTree, jax.Array, jax.Array]


class Placement(NamedTuple):
    """Where a product's operands lie.

    Attributes:
        token_axes: The logical axes of the input's first dimensions.
        gathers_outputs: FSDP splits the kernel's last axis, and not its first.
        gather: Makes the kernel's codes from their stored form. The backward pass calls it again,
            so that FSDP keeps only its shard meanwhile.
    """

    layout: Layout
    token_axes: tuple[str, ...] = ()
    gathers_outputs: bool = False
    gather: Callable[[PyTree], jax.Array] = lambda codes: codes


def project_float8(x: jax.Array, kernel: jax.Array, placement: Placement) -> jax.Array:
    """`[..., features]` times `[features, ...]`, with both rounded here."""
    return project_rounded(x, kernel, *rounded(lax.stop_gradient(kernel)), placement)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def project_rounded(
    x: jax.Array, kernel: jax.Array, stored: PyTree, exponent: jax.Array, placement: Placement
) -> jax.Array:
    """`project_float8` with a rounded copy of `kernel`, which itself only takes the gradient."""
    return _forward(x, kernel, stored, exponent, placement)[0]


def _forward(
    x: jax.Array, kernel: jax.Array, stored: PyTree, exponent: jax.Array, placement: Placement
) -> tuple[jax.Array, _Saved]:
    without_derivative(kernel)
    tokens, codes = rounded(x, [-1]), placement.gather(stored)
    y = _dot(tokens.codes, codes, 1, x.dtype, placement.layout)
    exponents = (tokens.exponents + exponent).reshape(*x.shape[:-1], *[1] * (codes.ndim - 1))
    return scaled(y, exponents), (tokens, stored, exponent, jnp.zeros((), kernel.dtype))


def _backward(
    placement: Placement, saved: _Saved, dy: jax.Array
) -> tuple[jax.Array, jax.Array, None, None]:
    x, stored, exponent, like = saved
    leading = x.codes.ndim - 1
    cotangent = rounded(dy, range(leading, dy.ndim))
    if placement.layout.axes("embed"):  # or XLA would keep what the forward pass has gathered
        stored = lax.optimization_barrier(stored)
    codes = jnp.moveaxis(placement.gather(stored), 0, -1)
    dx = _dot(
        cotangent.codes, codes, codes.ndim - 1, dy.dtype, placement.layout, lax.Precision.HIGHEST
    )
    dx = scaled(dx, (cotangent.exponents + exponent).reshape(x.exponents.shape))
    return dx, _kernel_gradient(x, dy, like.dtype, placement), None, None


project_rounded.defvjp(_forward, _backward)


def _kernel_gradient(
    x: Rounded, dy: jax.Array, dtype: DTypeLike, placement: Placement
) -> jax.Array:
    """Each device scales its own tokens' sum, since agreeing on a scale would make all wait."""
    layout, sizes = placement.layout, x.codes.shape[:-1]
    named = zip((*placement.token_axes, *[None] * len(sizes)), sizes, strict=False)
    counts = [layout.count(layout.dividing(name, size)) for name, size in named]

    # The axis to scatter comes first. A transpose in between would keep the scale out of cuBLASLt.
    turned = placement.gathers_outputs

    def by_shard(array: jax.Array) -> jax.Array:
        pairs = [
            n for count, size in zip(counts, sizes, strict=True) for n in (count, size // count)
        ]
        cut = array.reshape(*pairs, *array.shape[len(sizes) :])
        cut = jnp.moveaxis(cut, range(0, len(pairs), 2), range(len(sizes)))
        return lax.collapse(cut, len(sizes), len(pairs))

    def of_shard(x: Rounded, dy: jax.Array) -> jax.Array:
        codes, exponent = for_sum_over_rows(dy, x)
        left, right = (codes, x.codes) if turned else (x.codes, codes)
        return scaled(_dot(left.T, right, 1, dtype, layout, lax.Precision.HIGHEST), exponent)

    mapped = functools.reduce(lambda function, _: jax.vmap(function), sizes, of_shard)
    total = lax.reduce_sum(mapped(*jax.tree.map(by_shard, (x, dy))), range(len(sizes)))
    return total.T if turned else total


def _dot(
    left: jax.Array,
    right: jax.Array,
    axes: int,
    dtype: DTypeLike,
    layout: Layout,
    precision: lax.Precision | None = None,
) -> jax.Array:
    """`tensordot` of codes. At the default precision a Hopper adds them up in fewer bits."""
    if not traits(layout).has_16_bit_products:  # wider floats hold the codes exactly
        left, right = left.astype(jnp.float32), right.astype(jnp.float32)
        return jnp.tensordot(left, right, axes).astype(dtype)
    return jnp.tensordot(left, right, axes, precision=precision, preferred_element_type=dtype)
