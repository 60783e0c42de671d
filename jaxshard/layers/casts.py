"""Casting weight matrices to the compute type once, for all microbatches or tokens to read.

A layer may change a kernel before it uses it, as weight normalisation does, and the cast is then
stale. Within one trace, identity shows that. Across a transformation it cannot, so we drop stale
casts before a module goes through one of ours, and vouch for the rest on the other side. After any
other transformation or copy nothing vouches for a cast, and the layer casts its kernel again.
"""

import weakref
from typing import ClassVar, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from jaxshard.core.param_spec import ParamSpec, WeightCopy, spec_of
from jaxshard.kernels.float8 import FLOAT8, rounded
from jaxshard.kernels.pallas import present
from jaxshard.layers.base import Layer

T = TypeVar("T")

# The kernel and the cast that each layer held when it was vouched for.
_VOUCHED: weakref.WeakKeyDictionary[nnx.Module, list[jax.Array]] = weakref.WeakKeyDictionary()


class CastKernel(WeightCopy):
    """A kernel in the type of its products. Its gradient goes to the kernel."""


class CastsKernel(Layer):
    """The base of layers that read `cast_kernel`, if there is one, in place of their matrix."""

    cast_kernel: CastKernel | None = None
    cast_exponent: CastKernel | None = None  # the cast's scale, if that is in 8 bits
    matmul_dtype: str | None = None  # "float8", or None for the compute type
    casts_in_steps: ClassVar[bool] = True  # else only for decoding

    def matrix(self) -> nnx.Param | None:
        """The weight to cast, or None if a cast of it could not stand in for it."""
        raise NotImplementedError

    @property
    def cast_dtype(self) -> jnp.dtype:
        return jnp.dtype(FLOAT8 if self.matmul_dtype else self.dtype)

    def cast(self) -> tuple[CastKernel, jax.Array | None]:
        """The matrix in `cast_dtype`, sharded as it is stored, and any scale's exponent."""
        if self.cast_kernel is not None:
            return self.cast_kernel, None if self.cast_exponent is None else self.cast_exponent[...]
        matrix = present(self.matrix())
        value = jax.lax.stop_gradient(matrix.get_value())
        value, exponent = rounded(value) if self.matmul_dtype else (value.astype(self.dtype), None)
        value = self.layout.pin(value, *self.layout.storage_of(matrix) or ())
        return CastKernel(value, spec=spec_of(matrix)), exponent


def add_casts(tree: T) -> T:
    """Casts the kernels in a step's own copy of a module, in place."""
    for layer in _layers_in(tree):
        if layer.casts_in_steps:
            _add_cast(layer)
    return tree


def add_decoding_casts(model: T, head: CastsKernel) -> T:
    """`add_casts` for `generate`: of the head too, and only where that narrows a matrix."""
    for layer in _layers_in(model):
        matrix = layer.matrix() if layer.casts_in_steps or layer is head else None
        if matrix is not None and matrix.dtype.itemsize > layer.cast_dtype.itemsize:
            _add_cast(layer)
    return model


def _add_cast(layer: CastsKernel) -> None:
    matrix = layer.matrix()
    if layer.cast_kernel is None and matrix is not None and matrix.dtype != layer.cast_dtype:
        cast, exponent = layer.cast()
        layer.cast_kernel = nnx.data(cast)
        if exponent is not None:
            layer.cast_exponent = nnx.data(CastKernel(exponent, spec=ParamSpec((), ())))


def vouch_for_casts(tree: T) -> T:
    """Notes that the casts match the kernels. Call it just before a layer's own code runs."""
    for layer in _layers_in(tree):
        if layer.cast_kernel is not None:
            _VOUCHED[layer] = _values(layer)
    return tree


def without_stale_casts(tree: T) -> T:
    """The tree, or a copy that lacks the casts of kernels that may have changed."""

    def is_stale(node: object) -> bool:
        if not isinstance(node, CastsKernel) or node.cast_kernel is None:
            return False
        return list(map(id, _VOUCHED.get(node, []))) != list(map(id, _values(node)))

    def without_cast(layer: CastsKernel) -> CastsKernel:
        layer = jax.tree.map(lambda array: array, layer)
        layer.cast_kernel = None
        return layer

    # Outside a step there are no casts, and no time goes into looking for them.
    if not _VOUCHED or not any(map(is_stale, _layers_in(tree))):
        return tree
    return jax.tree.map(lambda x: without_cast(x) if is_stale(x) else x, tree, is_leaf=is_stale)


def _layers_in(tree: object) -> list[CastsKernel]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, CastsKernel))
    return [node for node in nodes if isinstance(node, CastsKernel)]


def _values(layer: CastsKernel) -> list[jax.Array]:
    return jax.tree.leaves((layer.matrix(), layer.cast_kernel))
