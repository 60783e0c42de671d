"""Keeping each data-parallel replica's gradients apart until the step ends.

Left alone, the compiler all-reduces the gradients of every microbatch, in the compute type. Here
the parameters get a leading axis of replicas, which costs no memory, and the model runs under
`vmap`. What remains is one float32 sum over that axis.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxshard.layers import dropout
from jaxshard.layers.outputs import Output
from jaxshard.parallel.layout import Layout, MeshAxes
from jaxshard.trees import hide_static, is_variable, show_static


class Replicas:
    """A model split into the parameters to differentiate and the rest, over mesh `axes`.

    With no axes there is one replica, and no leading axis.
    """

    def __init__(self, model: Any, wrt: Any, layout: Layout, axes: MeshAxes) -> None:
        self.layout, self.axes, self.count = layout, axes, layout.count(axes)
        if axes:
            model.set_attributes(layout=layout.without(axes))
        parts: Any = nnx.split(model, wrt, ...)
        self.graphdef, self._params, self.rest = parts
        self._wrt = wrt
        self._lead = (self.count,) if axes else ()

    @property
    def params(self) -> Any:
        spread = jax.tree.map(lambda a: jnp.broadcast_to(a, self._lead + a.shape), self._params)
        return self._pin(spread)

    def zero_grads(self) -> Any:
        def zeros(array: jax.Array) -> jax.Array:
            return jnp.zeros(self._lead + array.shape, jnp.promote_types(array.dtype, jnp.float32))

        return self._pin(jax.tree.map(zeros, self._params))

    def accumulate(self, total: Any, grads: Any) -> Any:
        return self._pin(jax.tree.map(jnp.add, total, grads))

    def finish(self, total: Any, divide: Callable[[jax.Array], jax.Array]) -> Any:
        """The replicas' gradients summed and divided, typed and sharded like the parameters."""

        def finish(grad: jax.Array, param: jax.Array) -> jax.Array:
            return divide(grad.sum(0) if self.axes else grad).astype(param.dtype)

        return self.layout.pin_variables(jax.tree.map(finish, total, self._params))

    def _pin(self, tree: Any) -> Any:
        def pin(own: nnx.Variable, original: nnx.Variable) -> nnx.Variable:
            split = self.layout.storage_of(original)
            if split is None:
                return own
            return own.replace(self.layout.pin(own[...], *[self.axes][: len(self._lead)], *split))

        return jax.tree.map(pin, tree, self._params, is_leaf=is_variable)

    def model(self, params: Any, rest: Any, first_row: Any) -> Any:
        return nnx.merge(self.graphdef, params, dropout.for_rows(rest, first_row), copy=True)

    def rest_of(self, model: Any) -> Any:
        return nnx.state(model, nnx.Not(self._wrt))

    def call(
        self, function: Callable[..., Any], params: Any, first_row: Any, *trees: Any, axis: int = 0
    ) -> Any:
        """`function(model, *trees)`, with each replica on its own rows, which lie along `axis`."""
        if not self.axes:
            return function(self.model(params, self.rest, first_row), *trees)
        rows = jax.tree.leaves(hide_static(trees))[0].shape[axis] // self.count

        def split(array: jax.Array) -> jax.Array:
            own = array.shape[axis] // self.count
            return array.reshape(*array.shape[:axis], self.count, own, *array.shape[axis + 1 :])

        def join(tree: Any) -> Any:
            return jax.tree.map(lambda array: jax.lax.collapse(array, axis, axis + 2), tree)

        def one(params: Any, replica: jax.Array, trees: Any) -> Any:
            model = self.model(params, self.rest, first_row + replica * rows)
            return function(model, *show_static(trees))

        mapped = jax.vmap(one, (0, 0, axis), axis, spmd_axis_name=self.axes)
        result = mapped(params, jnp.arange(self.count), jax.tree.map(split, hide_static(trees)))
        return result.joined(join) if isinstance(result, Output) else join(result)
