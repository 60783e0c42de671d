"""Cutting a single-stack model at its seams, for a 1F1B schedule."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxshard.annotations import Hidden
from jaxshard.description import is_trained
from jaxshard.layers.contract import Sums
from jaxshard.layers.outputs import with_sums
from jaxshard.layers.stages import Stages
from jaxshard.models.base import SingleStack, changing_state
from jaxshard.parallel.layout import partition
from jaxshard.parallel.microbatches import Microbatches
from jaxshard.parallel.pipeline import Parts, run_forward_backward
from jaxshard.parallel.schedule import Schedule, Work
from jaxshard.training.in_turn import Feed, Summed
from jaxshard.training.objective import Totals
from jaxshard.training.replicas import Replicas

# The layers' sums travel with the activations, each replica's as one row.
Travelling = tuple[Hidden, Sums]


@dataclasses.dataclass(frozen=True)
class OneFOneB:
    schedule: Schedule
    prepared = True  # as for `InTurn`

    @property
    def count(self) -> int:
        return self.schedule.microbatches

    def parts(self, model: SingleStack) -> list[nnx.Module]:
        """The model without its layers, and those on their stages."""
        stack = model.get_stack()
        # A stage holds several microbatches' residuals, so it never keeps those that are cheap.
        stages = stack.on_stages(remat="selective")
        stack.layers = nnx.List()
        return [model, stages]

    def run(self, model: SingleStack, parts: list[Replicas], feed: Feed) -> Summed:
        (ends, middle), inputs = parts, feed.inputs
        passes = _Passes(middle, ends, inputs)

        def embed(params: nnx.State, number: jax.Array) -> Travelling:
            hidden = ends.call(type(model).embed, params, number * inputs.size, inputs[number])
            return hidden, passes.zero_sums(hidden)

        def head(params: nnx.State, travelling: Travelling, number: jax.Array) -> Totals:
            hidden, sums = travelling
            output = ends.call(
                type(model).head, params, number * inputs.size, hidden, inputs[number]
            )
            sums = jax.tree.map(lambda each: each.sum(0), sums)
            totals = feed.objective(with_sums(output, sums), feed.batch[number])

            def in_its_place(metric: jax.Array) -> jax.Array:  # so that adding up stacks them
                return jnp.zeros((self.count, *metric.shape), metric.dtype).at[number].set(metric)

            return totals._replace(metrics=jax.tree.map(in_its_place, totals.metrics))

        totals, grads, state = run_forward_backward(
            self.schedule,
            ends.layout,
            Parts(embed, passes.forward, passes.backward, head, ends.accumulate),
            ends.params,
            (ends.zero_grads(), middle.zero_grads()),
            passes.stages.state(),
        )
        model.get_stack().keep_states(passes.stages.by_layer(state))
        return Summed(totals, list(grads), changing_state(model))


class _Passes:
    """The stages' forward and backward passes, as two functions with residuals between them.

    Their arrays are `[stages, rows, ...]`. One that has no rows gets one for each replica.
    """

    def __init__(self, middle: Replicas, ends: Replicas, inputs: Microbatches) -> None:
        self.middle, self.ends, self.inputs = middle, ends, inputs
        self.stages: Stages = nnx.merge(middle.graphdef, middle.unspread, middle.rest)
        # Jitted, so that each is traced once for all of the schedule's phases.
        self._forward, self.backward = jax.jit(self._forward_pass), jax.jit(self._backward_pass)
        self._sums: Sums | None = None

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
        def replica(stages: Stages, hidden: Hidden, own_inputs: Any) -> Any:
            return stages.on_each(functools.partial(self._stage, own_inputs), work, hidden, state)

        return self.middle.call(replica, self.middle.params, 0, hidden, self.inputs.arrays, axis=1)

    def _stage(self, own_inputs: Any, chunk: Stages, work: Work, hidden: Hidden, state: Any) -> Any:
        number = jnp.maximum(work.microbatch, 0)  # an idle stage needs masks that it can read
        model = nnx.merge(self.ends.graphdef, self.ends.unspread, self.ends.rest)
        arguments = (), model.layer_arguments(self.inputs.take(own_inputs, number))
        parts: Any = nnx.split(chunk, is_trained, ...)
        (graphdef, params, rest), rows = parts, self.inputs.rows_of(number)

        def run(params: nnx.State, hidden: Hidden) -> Any:
            chunk = nnx.merge(graphdef, params, rest, copy=True)
            hidden, sums, _, after = chunk.run_chunk(work, hidden, state, arguments, rows)
            return (hidden, sums), after

        (hidden, sums), pull_back, state = jax.vjp(run, params, hidden, has_aux=True)
        return hidden, _as_row(sums), state, _as_row(self._keep(pull_back, jax.tree.leaves(chunk)))

    def _keep(self, pull_back: Any, weights: list[jax.Array]) -> list[jax.Array]:
        """The arrays of a pullback, each once, but for the weights, which the stage has anyway."""
        arrays, self._structure = jax.tree.flatten(pull_back)
        known = {id(weight): weight for weight in weights}
        residuals = {id(array): array for array in arrays if id(array) not in known}
        places = {id(array): place for place, array in enumerate([*weights, *residuals.values()])}
        self._places = [places[id(array)] for array in arrays]
        return list(residuals.values())

    def _backward_pass(
        self, cotangent: Travelling, residuals: Any, grads: nnx.State, work: Work
    ) -> tuple[Travelling, nnx.State]:
        def stage(chunk: Stages, work: Work, cotangent: Travelling, residuals: Any) -> Any:
            held = [*jax.tree.leaves(chunk), *_from_row(residuals)]
            pull_back = jax.tree.unflatten(self._structure, [held[place] for place in self._places])
            grads, hidden = pull_back((cotangent[0], _from_row(cotangent[1])))
            return hidden, _as_row(grads)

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


def _as_row(tree: Any) -> Any:
    return jax.tree.map(lambda array: array[None], tree)


def _from_row(tree: Any) -> Any:
    return jax.tree.map(lambda array: array[0], tree)
