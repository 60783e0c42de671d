"""The pipeline stages' forward and backward functions, which a schedule calls ticks apart.

The function that `jax.vjp` returns is a pytree. `forward` returns its arrays as residuals, and
`backward` rebuilds it from them, so no forward pass runs twice.
"""

import functools
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import PyTree

from jaxshard.core.annotations import Hidden
from jaxshard.core.param_spec import is_trained
from jaxshard.layers.contract import Sums
from jaxshard.sharding.layout import partition
from jaxshard.stack.microbatches import Microbatches
from jaxshard.stack.pipeline.schedule import Work
from jaxshard.stack.pipeline.stages import Stages
from jaxshard.stack.slots import Arguments
from jaxshard.training.replicas import Replicas, split_params

T = TypeVar("T")
LayerStates = list[nnx.State]  # the layers' mutable variables, from `Stages.state`
Residuals = list[jax.Array]
Forward = tuple[Hidden, Sums, LayerStates, Residuals]


class Activations(NamedTuple):
    """What one stage sends to the next, or its gradient on the way back."""

    hidden: Hidden
    sums: Sums  # of the layers so far, with a row for each replica


class StageVJP:
    """Runs all stages at once, under `vmap` over replicas and then over stages.

    Arrays are `[stages, rows, ...]`. One that has no rows gets a row for each replica, so that
    `Replicas.call` can split and join it like the others.
    """

    def __init__(self, layers: Replicas, embed_and_head: Replicas, inputs: Microbatches) -> None:
        self.layers, self.embed_and_head, self.inputs = layers, embed_and_head, inputs
        # Jitted, so that each is traced once for all of the schedule's phases.
        self._forward, self.backward = jax.jit(self._forward_pass), jax.jit(self._backward_pass)
        self._sum_shapes: Sums | None = None

    @property
    def stages(self) -> Stages:
        return self.layers.unreplicated()

    def zero_sums(self, hidden: Hidden) -> Sums:
        """Zeros for the sums that the layers return. Only tracing them tells which those are."""
        if self._sum_shapes is None:
            stages = self.layers.layout.size("layers")
            work = Work(*jnp.zeros((2, stages), jnp.int32))
            hidden = jnp.zeros((stages, *hidden.shape), hidden.dtype)
            self._sum_shapes = jax.eval_shape(self._forward, hidden, self.stages.state(), work)[1]
        return jax.tree.map(lambda x: jnp.zeros(x.shape[1:], x.dtype), self._sum_shapes)

    def forward(
        self, incoming: Activations, state: LayerStates, work: Work
    ) -> tuple[Activations, LayerStates, Residuals]:
        hidden, sums, state, residuals = self._forward(incoming.hidden, state, work)
        return Activations(hidden, incoming.sums.plus(sums)), state, residuals

    def _forward_pass(self, hidden: Hidden, state: LayerStates, work: Work) -> Forward:
        replica = functools.partial(self._replica_forward, work, state)
        return self.layers.call(replica, self.layers.params, 0, hidden, self.inputs.arrays, axis=1)

    def _replica_forward(
        self, work: Work, state: LayerStates, stages: PyTree, hidden: Hidden, inputs: PyTree
    ) -> Forward:
        def stage(chunk: Stages, work: Work, hidden: Hidden, state: LayerStates) -> Forward:
            return self._chunk_forward(chunk, work, hidden, state, self._arguments(inputs, work))

        return stages.on_each(stage, work, hidden, state)

    def _arguments(self, inputs: PyTree, work: Work) -> Arguments:
        """The layers' masks, positions and the like, for the microbatch that a stage is on."""
        model = self.embed_and_head.unreplicated()
        return (), model.layer_arguments(self.inputs.take(inputs, _microbatch(work)))

    def _chunk_forward(
        self, chunk: Stages, work: Work, hidden: Hidden, state: LayerStates, arguments: Arguments
    ) -> Forward:
        graphdef, params, rest = split_params(chunk, is_trained)
        rows = self.inputs.rows_of(_microbatch(work))

        def run(params: nnx.State, hidden: Hidden) -> tuple[tuple[Hidden, Sums], LayerStates]:
            chunk = nnx.merge(graphdef, params, rest, copy=True)
            hidden, sums, _, new_state = chunk.run_chunk(work, hidden, state, arguments, rows)
            return (hidden, sums), new_state

        outputs, pullback, new_state = jax.vjp(run, params, hidden, has_aux=True)
        residuals = self._residuals_of(pullback, jax.tree.leaves(chunk))
        return outputs[0], unsqueeze(outputs[1]), new_state, unsqueeze(residuals)

    def _residuals_of(self, pullback: PyTree, weights: list[jax.Array]) -> Residuals:
        """The pullback's distinct arrays, less the weights. Notes how to put it together again."""
        arrays, self._pullback_structure = jax.tree.flatten(pullback)
        weight_ids = set(map(id, weights))
        residuals = {id(array): array for array in arrays if id(array) not in weight_ids}
        index_of = {id(array): i for i, array in enumerate([*weights, *residuals.values()])}
        self._pullback_indices = [index_of[id(array)] for array in arrays]
        return list(residuals.values())

    def _chunk_backward(
        self, chunk: Stages, cotangent: Activations, residuals: Residuals
    ) -> tuple[nnx.State, Hidden]:
        """The gradients of the chunk's weights, and of its input."""
        arrays = [*jax.tree.leaves(chunk), *squeeze(residuals)]
        leaves = [arrays[i] for i in self._pullback_indices]
        pullback = jax.tree.unflatten(self._pullback_structure, leaves)
        return pullback((cotangent.hidden, squeeze(cotangent.sums)))

    def _backward_pass(
        self, cotangent: Activations, residuals: Residuals, grads: nnx.State, work: Work
    ) -> tuple[Activations, nnx.State]:
        """Returns the cotangent for the stage before, and `grads` with this tick's added."""

        def stage(chunk: Stages, _: Work, *saved: PyTree) -> tuple[Hidden, nnx.State]:
            grads, hidden = self._chunk_backward(chunk, *saved)
            return hidden, unsqueeze(grads)

        def replica(stages: Stages, *saved: PyTree) -> tuple[Hidden, nnx.State]:
            return stages.on_each(stage, work, *saved)

        hidden, new = self.layers.call(replica, self.layers.params, 0, cotangent, residuals, axis=1)
        grads = jax.tree.map(functools.partial(self._add_to_chunk, work.chunk), grads, new)
        return cotangent._replace(hidden=hidden), self.layers.pin(grads)

    def _replicas_first(self, array: jax.Array) -> jax.Array:
        """From `[stages, replicas, ...]` to the order of axes that the parameters have."""
        return array.swapaxes(0, 1) if self.layers.axes else array[:, 0]

    def _add_to_chunk(self, chunks: PyTree, total: jax.Array, new: jax.Array) -> jax.Array:
        """Adds each stage's `new` to its current chunk in `[replicas, stages, chunks, ...]`."""
        layout, axis = self.layers.layout, 1 + bool(self.layers.axes)
        new = jnp.expand_dims(self._replicas_first(new), axis)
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


def unsqueeze(tree: T) -> T:
    return jax.tree.map(lambda array: array[None], tree)


def squeeze(tree: T) -> T:
    return jax.tree.map(lambda array: array[0], tree)


def _microbatch(work: Work) -> jax.Array:
    return jnp.maximum(work.microbatch, 0)  # an idle stage has -1, but must read valid masks
