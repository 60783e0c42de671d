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
from flax.nnx.filterlib import Filter
from jaxtyping import ArrayLike, PyTree

from jaxshard.core.param_spec import is_trained
from jaxshard.core.trees import hide_static, is_variable, show_static
from jaxshard.layers import dropout
from jaxshard.layers.outputs import Output
from jaxshard.losses.predictions import ScoredOutput
from jaxshard.sharding.layout import Layout, MeshAxes


def split_params(module: nnx.Module, wrt: Filter) -> tuple[nnx.GraphDef, nnx.State, nnx.State]:
    """The structure, the variables that `wrt` matches, and the others."""
    parts: Any = nnx.split(module, wrt, ...)  # Flax's overloads do not give the length
    return parts


class Replicas:
    """A module whose trained parameters are broadcast to a replica for each device along `axes`.

    Attributes:
        params: The trained parameters, as `[replicas, ...]`. With no axes there is one replica,
            and no leading axis.
        rest: The module's other variables, which all replicas share.
    """

    def __init__(self, module: nnx.Module, layout: Layout, axes: MeshAxes) -> None:
        self.layout, self.axes, self.count = layout, axes, layout.count(axes)
        self._inner_layout, leading = layout.without(axes), (self.count,) if axes else ()
        if axes:
            module.set_attributes(layout=self._inner_layout)
        self._graphdef, self._original, rest = split_params(module, is_trained)
        self.rest = self._inner_layout.pin_variables(rest) if axes else rest  # gathered here, once
        copies = jax.tree.map(lambda a: jnp.broadcast_to(a, leading + a.shape), self._original)
        self.params = self.pin(copies)

    def unreplicated(self) -> Any:
        """The module that was given, without the axis of replicas."""
        return nnx.merge(self._graphdef, self._original, self.rest)

    def zero_grads(self) -> nnx.State:
        def zeros(array: jax.Array) -> jax.Array:
            return jnp.zeros(array.shape, jnp.promote_types(array.dtype, jnp.float32))

        return self.pin(jax.tree.map(zeros, self.params))

    def accumulate(self, total: nnx.State, grads: nnx.State) -> nnx.State:
        return self.pin(jax.tree.map(jnp.add, total, grads))

    def all_reduce(self, grads: nnx.State) -> nnx.State:
        """Sums the replicas' gradients, and shards them like the stored parameters."""
        total = jax.tree.map(lambda grad: grad.sum(0), grads) if self.axes else grads
        return self.layout.pin_variables(total)

    def pin(self, tree: nnx.State) -> nnx.State:
        """Constrains the sharding of a tree that is shaped like `params`."""

        def pin(variable: nnx.Variable, original: nnx.Variable) -> nnx.Variable:
            split = self._inner_layout.storage_of(original)
            if split is None:
                return variable
            split = (self.axes, *split) if self.axes else split
            return variable.replace(self.layout.pin(variable[...], *split))

        return jax.tree.map(pin, tree, self._original, is_leaf=is_variable)

    def call(
        self,
        function: Callable[..., PyTree],
        params: nnx.State,
        first_row: ArrayLike,
        *args: PyTree,
        axis: int = 0,
    ) -> PyTree:
        """Calls `function(module, *args)` on each replica's rows, and concatenates the results.

        Rows lie along `axis`. `first_row` is their offset in the whole batch, for dropout's masks.
        """

        def run(params: nnx.State, first_row: ArrayLike, args: PyTree) -> PyTree:
            rest = dropout.for_rows(self.rest, first_row)
            return function(nnx.merge(self._graphdef, params, rest, copy=True), *show_static(args))

        if not self.axes:
            return run(params, first_row, args)
        args = hide_static(args)
        rows_each = jax.tree.leaves(args)[0].shape[axis] // self.count
        first_rows = first_row + jnp.arange(self.count) * rows_each

        def split(array: jax.Array) -> jax.Array:
            rows = array.shape[axis] // self.count
            return array.reshape(*array.shape[:axis], self.count, rows, *array.shape[axis + 1 :])

        def join(node: Output | jax.Array) -> Output | jax.Array:
            if isinstance(node, Output):
                return node.joined(lambda fields: jax.tree.map(join, fields, is_leaf=_is_output))
            return jax.lax.collapse(node, axis, axis + 2)

        def with_predictions(*arguments: PyTree) -> PyTree:
            # `predictions` is no leaf of an output, so vmap would drop it.
            result = run(*arguments)
            return result, [output.predictions for output in _scored_outputs(result)]

        mapped = jax.vmap(with_predictions, (0, 0, axis), axis, spmd_axis_name=self.axes)
        result, predictions = mapped(params, first_rows, jax.tree.map(split, args))
        result = jax.tree.map(join, result, is_leaf=_is_output)
        for output, stacked in zip(_scored_outputs(result), predictions, strict=True):
            output.predictions = stacked and stacked.joined(join, self.layout, self.axes)
        return result


def _scored_outputs(tree: PyTree) -> list[ScoredOutput]:
    return [x for x in jax.tree.leaves(tree, is_leaf=_is_output) if isinstance(x, ScoredOutput)]


def _is_output(node: object) -> bool:
    return isinstance(node, Output)
