"""Keeping each data-parallel replica's gradients apart until the step ends.

Left alone, the compiler all-reduces the gradients of every microbatch, in the compute type. Here
the parameters get a leading axis of replicas, which costs no memory, and the model runs under
`vmap`. What remains is one float32 sum over that axis. FSDP shards can be replicas too, for the
memory of whole weights and gradients: that is ZeRO-1.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxshard.core.param_spec import is_trained
from jaxshard.core.trees import hide_static, is_variable, show_static
from jaxshard.layers import dropout
from jaxshard.layers.outputs import Output
from jaxshard.losses.predictions import ScoredOutput
from jaxshard.sharding.layout import Layout, MeshAxes


class Replicas:
    """A module split into the parameters to differentiate and the rest, over mesh `axes`.

    With no axes there is one replica, and no leading axis.
    """

    def __init__(self, module: nnx.Module, layout: Layout, axes: MeshAxes) -> None:
        self.layout, self.axes, self.count = layout, axes, layout.count(axes)
        self.kind = type(module)
        self._inside, self._lead = layout.without(axes), (self.count,) if axes else ()
        if axes:
            module.set_attributes(layout=self._inside)
        parts: Any = nnx.split(module, is_trained, ...)
        self.graphdef, self.unspread, rest = parts
        self.rest = self._inside.pin_variables(rest) if axes else rest  # gathered here, once
        spread = jax.tree.map(lambda a: jnp.broadcast_to(a, self._lead + a.shape), self.unspread)
        self.params = self.pin(spread)

    def zero_grads(self) -> nnx.State:
        def zeros(array: jax.Array) -> jax.Array:
            return jnp.zeros(array.shape, jnp.promote_types(array.dtype, jnp.float32))

        return self.pin(jax.tree.map(zeros, self.params))

    def accumulate(self, total: nnx.State, grads: nnx.State) -> nnx.State:
        return self.pin(jax.tree.map(jnp.add, total, grads))

    def summed(self, grads: nnx.State) -> nnx.State:
        total = jax.tree.map(lambda grad: grad.sum(0), grads) if self.axes else grads
        return self.layout.pin_variables(total)

    def pin(self, tree: nnx.State) -> nnx.State:
        def pin(own: nnx.Variable, original: nnx.Variable) -> nnx.Variable:
            split = self._inside.storage_of(original)
            if split is None:
                return own
            return own.replace(self.layout.pin(own[...], *[self.axes][: len(self._lead)], *split))

        return jax.tree.map(pin, tree, self.unspread, is_leaf=is_variable)

    def call(
        self,
        function: Callable[..., Any],
        params: nnx.State,
        first_row: Any,
        *trees: Any,
        axis: int = 0,
    ) -> Any:
        """`function(module, *trees)`, with each replica on its own rows, which lie along `axis`."""

        def run(params: nnx.State, first_row: Any, trees: Any) -> Any:
            rest = dropout.for_rows(self.rest, first_row)
            return function(nnx.merge(self.graphdef, params, rest, copy=True), *show_static(trees))

        if not self.axes:
            return run(params, first_row, trees)
        trees = hide_static(trees)
        first_rows = first_row + jnp.arange(self.count) * (
            jax.tree.leaves(trees)[0].shape[axis] // self.count
        )

        def split(array: jax.Array) -> jax.Array:
            own = array.shape[axis] // self.count
            return array.reshape(*array.shape[:axis], self.count, own, *array.shape[axis + 1 :])

        def join(node: Any) -> Any:
            if isinstance(node, Output):
                return node.joined(lambda fields: jax.tree.map(join, fields, is_leaf=_is_output))
            return jax.lax.collapse(node, axis, axis + 2)

        def with_predictions(*arguments: Any) -> Any:
            result = run(*arguments)
            return result, [output.predictions for output in _scored(result)]  # vmap drops them

        mapped = jax.vmap(with_predictions, (0, 0, axis), axis, spmd_axis_name=self.axes)
        result, predictions = mapped(params, first_rows, jax.tree.map(split, trees))
        result = jax.tree.map(join, result, is_leaf=_is_output)
        for output, each in zip(_scored(result), predictions, strict=True):
            output.predictions = each and each.joined(join, self.layout, self.axes)
        return result


def _scored(tree: Any) -> list[ScoredOutput]:
    return [x for x in jax.tree.leaves(tree, is_leaf=_is_output) if isinstance(x, ScoredOutput)]


def _is_output(node: Any) -> bool:
    return isinstance(node, Output)
