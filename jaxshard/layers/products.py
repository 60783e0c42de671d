"""A layer's matrix products, arranged for the device that runs them."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.experimental.layout import Layout as MemoryLayout
from jax.experimental.layout import with_layout_constraint
from jax.typing import DTypeLike
from jaxtyping import PyTree

from jaxshard.core.padding import pad_axis
from jaxshard.core.platforms import Traits, traits_of
from jaxshard.sharding.layout import Layout, target_device

_FEW_ROWS = 16  # up to here, a CPU multiplies faster than it repacks a table
_SHORT_PROMPT = 128  # rows; likewise for widening a bfloat16 kernel
_STRIP = 2048  # rows of a table that `against_first_rows` takes at a time

Pair = tuple[jax.Array, jax.Array]
Residuals = tuple[jax.Array, jax.Array, jax.Array]


def traits(layout: Layout) -> Traits:
    """What is fast and what is slow on the layout's devices."""
    return traits_of(target_device(layout).platform)


def in_axis_order(array: jax.Array, layout: Layout) -> jax.Array:
    """Keeps an array and its gradient in memory in the order of their axes."""
    is_split = layout.mesh is not None and layout.mesh.size > 1
    would_gather = is_split and jax.__version_info__ < (0, 11, 2)
    if would_gather or not traits(layout).takes_layout_hints:
        return array
    return with_layout_constraint(array, MemoryLayout(tuple(range(array.ndim))))


def against_table(
    x: jax.Array, table: jax.Array, dtype: DTypeLike | None, layout: Layout
) -> jax.Array:
    """`[..., features]` times each row of `[rows, features]`."""
    if not traits(layout).repacks_operands or math.prod(x.shape[:-1]) > _FEW_ROWS:
        return jnp.einsum("...e,ve->...v", x, table, preferred_element_type=dtype)
    # For a few rows, repacking the table would cost more than multiplying.
    axes = ((1,), (x.ndim - 1,)), ((), ())
    return jnp.moveaxis(lax.dot_general(table, x, axes, preferred_element_type=dtype), 0, -1)


def against_first_rows(
    x: jax.Array, table: jax.Array, count: int, dtype: DTypeLike | None, layout: Layout
) -> jax.Array:
    """`against_table` for `table[:count]`, a strip at a time, since that slice would be a copy."""
    strips = -(-count // _STRIP)
    width = -(-count // strips)

    def strip(start: int | jax.Array) -> jax.Array:
        rows = lax.dynamic_slice_in_dim(table, start, width)
        return against_table(lax.stop_gradient(x), lax.stop_gradient(rows), dtype, layout)

    def write(number: jax.Array, result: jax.Array) -> jax.Array:
        start = jnp.minimum(number * width, count - width)
        return lax.dynamic_update_slice_in_dim(result, strip(start), start, -1)

    whole = against_table(x, table[:count], dtype, layout)  # only its derivative runs
    return straight_through(whole, lax.fori_loop(1, strips, write, pad_axis(strip(0), -1, count)))


def multiplies_apart(x: jax.Array, layout: Layout) -> bool:
    """Whether a fused kernel's parts get a product each.

    Cutting up the result would copy it. For this many rows, cutting up the kernel copies less.
    """
    rows = math.prod(x.shape[:-1]) // (layout.size("batch") * layout.size("length"))
    return rows > x.shape[-1] and not traits(layout).repacks_operands


def project(x: jax.Array, kernel: jax.Array, layout: Layout) -> jax.Array:
    """`[batch, ..., features]` times `[features, ...]`."""
    if kernel.ndim == 3 and multiplies_apart(x, layout):
        # Each reads x through a barrier of its own, or XLA would merge the products again.
        parts = jnp.unstack(kernel, axis=1)
        return jnp.stack([project(not_before(x, [part])[0], part, layout) for part in parts], -2)
    return project_whole(x, kernel, layout)


def project_whole(x: jax.Array, kernel: jax.Array, layout: Layout) -> jax.Array:
    """`project` as one product, however many parts the kernel has."""
    # Joining axes would gather an array that is split along any but the first of them.
    explicit = any(any(jax.typeof(array).sharding.spec) for array in (x, kernel))
    if not traits(layout).repacks_operands or layout.axes("sequence") or explicit:
        return jnp.tensordot(x, kernel, 1)
    matrix = kernel if layout.axes("heads") or layout.axes("mlp") else lax.collapse(kernel, 1)
    return _as_matrices(x, matrix).reshape(*x.shape[:-1], *kernel.shape[1:])


@jax.custom_jvp
def straight_through(weight: jax.Array, copy: jax.Array) -> jax.Array:
    """The value of `copy` with the gradient of `weight`, whose own value is never computed."""
    return copy


straight_through.defjvps(lambda tangent, *_: tangent, None)


@jax.custom_jvp
def as_cast_of(weight: jax.Array, copy: jax.Array) -> jax.Array:
    """`straight_through` for a copy that replicas share, while each has a weight of its own.

    Under `vmap`, JAX expects a value to be mapped if its tangent is. XLA folds the select away.
    """
    return lax.select(True, copy, weight.astype(copy.dtype))


as_cast_of.defjvps(lambda tangent, *_: tangent, None)


def chained(x: jax.Array, count: int) -> list[jax.Array]:
    """`x`, a copy of it, a copy of that and so on, each as the input of one product.

    Each product's gradient is then added to the sum of the later ones, which a GPU does inside it.
    """
    return list(itertools.accumulate(range(count - 1), lambda x, _: jnp.copy(x), initial=x))


def not_before(x: jax.Array, frozen: PyTree) -> tuple[jax.Array, PyTree]:
    """Returns its arguments, behind a barrier that delays any use of `frozen` until `x` is ready.

    Without it, XLA may expand every quantized weight at the start, or hoist that out of a loop.
    """
    copy, frozen = lax.optimization_barrier(lax.stop_gradient((x, frozen)))
    return straight_through(x, copy), frozen


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def project_cast(x: jax.Array, kernel: jax.Array, cast: jax.Array, layout: Layout) -> jax.Array:
    """`x @ cast`, where `cast` is a 16-bit copy of `kernel`, which gets the gradient.

    That gradient is computed in the kernel's own type, so that a GPU can add it to the
    microbatches' running total inside the product.
    """
    return project(x, cast, layout)


def _cast_forward(
    x: jax.Array, kernel: jax.Array, cast: jax.Array, layout: Layout
) -> tuple[jax.Array, Residuals]:
    return project(x, cast, layout), (x, cast, jnp.zeros((), kernel.dtype))


def _cast_backward(_: Layout, saved: Residuals, dy: jax.Array) -> tuple[jax.Array, jax.Array, None]:
    x, cast, like = saved
    rows = (tuple(range(x.ndim - 1)),) * 2
    dx = jnp.tensordot(dy, jnp.moveaxis(cast, 0, -1), cast.ndim - 1)
    return dx, jnp.tensordot(x, dy, rows, preferred_element_type=like.dtype), None


project_cast.defvjp(_cast_forward, _cast_backward)


@jax.custom_jvp
def _as_matrices(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """`x @ kernel` with the leading axes of `x` joined, which is the form that a CPU runs best."""
    rows = _rows(x)
    if len(rows) > _SHORT_PROMPT or not x.dtype == kernel.dtype == jnp.bfloat16:
        return jnp.tensordot(rows, kernel, 1)
    # Asked for bfloat16, JAX 0.10 widens the whole kernel first, which costs more than few rows do.
    return jnp.tensordot(rows, kernel, 1, preferred_element_type=jnp.float32).astype(x.dtype)


def _rows(x: jax.Array) -> jax.Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _tangent(primals: Pair, tangents: Pair) -> Pair:
    (x, kernel), (dx, d_kernel) = primals, tangents
    terms = [] if isinstance(dx, SymbolicZero) else [jnp.tensordot(_rows(dx), kernel, 1)]
    if not isinstance(d_kernel, SymbolicZero):
        # A wide kernel's gradient is up to twice as fast from a transposed copy of x, and this is
        # a way to write one that the compiler does not fold into the product.
        wide = kernel.size > len(kernel) ** 2
        transposed = jnp.moveaxis(x, -1, 0).reshape(len(kernel), -1) if wide else _rows(x).T
        terms.append(jnp.tensordot(transposed, d_kernel, (0, 0)))
    return _as_matrices(x, kernel), sum(terms[1:], terms[0])


_as_matrices.defjvp(_tangent, symbolic_zeros=True)
