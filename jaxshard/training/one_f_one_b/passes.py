"""The forward and backward passes of a pipeline's stages, with residuals between them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxshard.core.annotations import Hidden
from jaxshard.core.param_spec import is_trained
from jaxshard.layers.contract import Sums
from jaxshard.sharding.layout import partition
from jaxshard.stack.microbatches import Microbatches
from jaxshard.stack.pipeline.schedule import Work
from jaxshard.stack.pipeline.stages import Stages
from jaxshard.stack.slots import Arguments
from jaxshard.training.replicas import Replicas

# The layers' sums travel with the activations, each replica's as one row.
Travelling = tuple[Hidden, Sums]


class Passes:
    """Their arrays are `[stages, rows, ...]`. One that has no rows gets one for each replica."""

    def __init__(self, middle: Replicas, ends: Replicas, inputs: Microbatches) -> None:
        self.middle, self.ends, self.inputs = middle, ends, inputs
        # Jitted, so that each is traced once for all of the schedule's phases.
        self._forward, self.backward = jax.jit(self._forward_pass), jax.jit(self._backward_pass)
        self._sums: Sums | None = None

    @property
    def stages(self) -> Stages:
        return nnx.merge(self.middle.graphdef, self.middle.unspread, self.middle.rest)

    def zero_sums(self, hidden: Hidden) -> Sums:
        if self._sums is None:
            stages = self.middle.layout.size("layers")
            idle = Work(*jnp.zeros((2, stages), jnp.int32))
            hidden = jnp.zeros((stages, *hidden.shape), hidden.dtype)
            self._sums = jax.eval_shape(self._forward, hidden, self.stages.state(), idle)[1]
        return jax.tree.map(lambda each: jnp.zeros(each.shape[1:], each.dtype), self._sums)

    def forward(self, travelling: Travelling, state: Any, work: Work) -> Any:
        hidden, sums, state, residuals = self._forward(travelling[0], state, work)
        return (hidden, travelling[1].plus(sums)), state, residuals

    def _forward_pass(self, hidden: Hidden, state: Any, work: Work) -> Any:
        replica = functools.partial(self._replica_forward, work, state)
        return self.middle.call(replica, self.middle.params, 0, hidden, self.inputs.arrays, axis=1)

    def _replica_forward(
        self, work: Work, state: Any, stages: Any, hidden: Hidden, own_inputs: Any
    ) -> Any:
        def stage(chunk: Stages, work: Work, hidden: Hidden, state: Any) -> Any:
            return self._run(chunk, work, hidden, state, self._arguments(own_inputs, work))

        return stages.on_each(stage, work, hidden, state)

    def _arguments(self, own_inputs: Any, work: Work) -> Arguments:
        model = nnx.merge(self.ends.graphdef, self.ends.unspread, self.ends.rest)
        return (), model.layer_arguments(self.inputs.take(own_inputs, _number(work)))

    def _run(
        self, chunk: Stages, work: Work, hidden: Hidden, state: Any, arguments: Arguments
    ) -> Any:
        parts: Any = nnx.split(chunk, is_trained, ...)
        (graphdef, params, rest), rows = parts, self.inputs.rows_of(_number(work))

        def run(params: nnx.State, hidden: Hidden) -> Any:
            chunk = nnx.merge(graphdef, params, rest, copy=True)
            hidden, sums, _, after = chunk.run_chunk(work, hidden, state, arguments, rows)
            return (hidden, sums), after

        (hidden, sums), pull_back, state = jax.vjp(run, params, hidden, has_aux=True)
        return hidden, as_row(sums), state, as_row(self._keep(pull_back, jax.tree.leaves(chunk)))

    def _keep(self, pull_back: Any, weights: list[jax.Array]) -> list[jax.Array]:
        """The arrays of a pullback, each once, but for the weights, which the stage has anyway."""
        arrays, self._structure = jax.tree.flatten(pull_back)
        known = {id(weight): weight for weight in weights}
        residuals = {id(array): array for array in arrays if id(array) not in known}
        places = {id(array): place for place, array in enumerate([*weights, *residuals.values()])}
        self._places = [places[id(array)] for array in arrays]
        return list(residuals.values())

    def _pull_back(self, chunk: Stages, cotangent: Travelling, residuals: Any) -> Any:
        """The gradients of the chunk's weights, and of its input."""
        held = [*jax.tree.leaves(chunk), *from_row(residuals)]
        pull_back = jax.tree.unflatten(self._structure, [held[place] for place in self._places])
        return pull_back((cotangent[0], from_row(cotangent[1])))

    def _backward_pass(
        self, cotangent: Travelling, residuals: Any, grads: nnx.State, work: Work
    ) -> tuple[Travelling, nnx.State]:
        def stage(chunk: Stages, _: Work, cotangent: Travelling, residuals: Any) -> Any:
            grads, hidden = self._pull_back(chunk, cotangent, residuals)
            return hidden, as_row(grads)

        def replica(stages: Stages, *trees: Any) -> Any:
            return stages.on_each(stage, work, *trees)

        hidden, new = self.middle.call(replica, self.middle.params, 0, cotangent, residuals, axis=1)
        grads = jax.tree.map(functools.partial(self._added, work.chunk), grads, new)
        return (hidden, cotangent[1]), self.middle.pin(grads)

    def _added(self, chunks: Any, total: jax.Array, new: jax.Array) -> jax.Array:
        """`[replicas, stages, chunks, ...]`, plus `[stages, replicas, ...]` in each's chunk."""
        layout, axis = self.middle.layout, 1 + bool(self.middle.axes)
        new = jnp.expand_dims(new.swapaxes(0, 1) if self.middle.axes else new[:, 0], axis)
        if layout.pipeline_chunks == 1:
            return total + new

        # A scatter, or a sum inside the product, would copy the chunk's total out and back.
        def on_stage(chunks: jax.Array, total: jax.Array, new: jax.Array) -> jax.Array:
            new, chunk = lax.optimization_barrier((new, chunks[0].astype(jnp.uint32)))
            new += lax.dynamic_slice_in_dim(total, chunk, 1, axis)
            return lax.dynamic_update_slice_in_dim(total, new, chunk, axis)

        stages = layout.axes("layers")
        spec = partition(*[()] * (axis - 1), stages)
        return jax.shard_map(
            on_stage,
            mesh=layout.mesh,
            in_specs=(partition(stages), spec, spec),
            out_specs=spec,
            axis_names=frozenset(stages),
        )(chunks, total, new.astype(total.dtype))


def as_row(tree: Any) -> Any:
    return jax.tree.map(lambda array: array[None], tree)


def from_row(tree: Any) -> Any:
    return jax.tree.map(lambda array: array[0], tree)


def _number(work: Work) -> jax.Array:
    return jnp.maximum(work.microbatch, 0)  # an idle stage needs masks that it can read
