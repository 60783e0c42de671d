"""Bad inputs under jit, where nothing can raise: the result is NaN, and its gradients are zero.

A NaN that ran through the model would reach every gradient, and from there the weights. So the
model runs on a harmless value in the bad one's place, and its result is made NaN afterwards.
"""

import contextvars
import copy
import functools
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state
from jaxtyping import PyTree

from jaxshard.core.trees import is_array
from jaxshard.layers.outputs import Output

T = TypeVar("T")


class InputWatch:
    """A `with` block that notes the bad inputs found inside it. Pass its result to `nan_if_bad`."""

    def __init__(self) -> None:
        self.bad: jax.Array | None = None  # a traced boolean, once a traced input has been checked

    def __enter__(self) -> Self:
        self._trace, self._token = get_opaque_trace_state(), _WATCH.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _WATCH.reset(self._token)
        if self.bad is not None:
            _noted(self.bad)  # by any watch around this one

    def nan_if_bad(self, result: T) -> T:
        return nan_if(self.bad, result)


_WATCH = contextvars.ContextVar[InputWatch | None]("input_watch", default=None)


def _noted(bad: jax.Array) -> bool:
    watch = _WATCH.get()
    # A value from an inner jit, scan or vmap cannot leave it.
    if watch is None or watch._trace != get_opaque_trace_state():
        return False
    watch.bad = bad.any() if watch.bad is None else watch.bad | bad.any()
    return True


def zero_where_bad(values: jax.Array, bad: jax.Array) -> jax.Array:
    """Traced inputs with zeros for the bad ones, if a watch takes note. Else they stay bad."""
    return jnp.where(bad, 0, values) if _noted(bad) else values


def nan_if(bad: jax.Array | None, tree: T) -> T:
    """The tree, whose floating-point arrays are NaN, and pass no gradient back, if `bad` holds."""
    if bad is None:
        return tree

    def of(node: PyTree) -> PyTree:
        if isinstance(node, Output):  # flattening it would compute its lazy fields, and drop others
            output = copy.copy(node)
            vars(output).update(nan_if(bad, vars(node)))
            return output
        if isinstance(node, functools.partial):
            return functools.partial(lambda: of(node()))
        is_float = is_array(node) and jnp.issubdtype(node.dtype, jnp.floating)
        return jnp.where(bad, jnp.nan, node) if is_float else node

    return jax.tree.map(of, tree, is_leaf=lambda node: isinstance(node, Output))
