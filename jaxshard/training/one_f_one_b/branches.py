"""Interleaved passes in which each stage branches to its chunk.

Stages are on different chunks at the same tick. Picking one by an index copies its weights, and
its gradients out and back, at every tick. A branch has them where they lie. But devices that take
different branches must not meet in a collective, so a stage must be one device for each replica.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.extend.core import Jaxpr, jaxprs_in_params
from jaxtyping import PyTree

from jaxshard.core.annotations import Hidden
from jaxshard.core.trees import hide_static, show_static
from jaxshard.models.single_stack import SingleStack
from jaxshard.sharding.layout import Layout, MeshAxes, partition
from jaxshard.stack.pipeline.schedule import Work
from jaxshard.stack.pipeline.stages import Stages
from jaxshard.stack.slots import RunConfig, run_slots
from jaxshard.training.one_f_one_b.passes import Passes, Travelling, as_row, from_row

OLDEST_JAX = (0, 11, 2)  # 0.10 copies every total that passes through a branch


def layers_may_branch(model: SingleStack, inputs: PyTree) -> bool:
    """Whether stages have chunks to choose from, and the layers can run inside `shard_map`.

    One that uses the mesh other than through its `layout` cannot. Tracing them shows that.
    """
    if model.layout.pipeline_chunks == 1 or jax.__version_info__ < OLDEST_JAX:
        return False

    def run_layers(model: SingleStack, hidden: Hidden, inputs: PyTree) -> Hidden:
        model.set_attributes(layout=(layout := _OnOneDevice(**vars(model.layout))))
        arguments = (), model.layer_arguments(show_static(inputs))
        slots = model.get_stack().section().unstacked()
        return run_slots([slots], hidden, arguments, RunConfig(layout)).hidden

    inputs = hide_static(inputs)
    hidden = jax.eval_shape(lambda model, inputs: model.embed(show_static(inputs)), model, inputs)
    return not _names_a_mesh(jax.make_jaxpr(run_layers)(model, hidden, inputs).jaxpr)


def _names_a_mesh(jaxpr: Jaxpr) -> bool:
    return any(
        equation.primitive.name in ("sharding_constraint", "shard_map", "device_put")
        or any(map(_names_a_mesh, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


def can_branch(stages: Stages, replica_axes: MeshAxes) -> bool:
    """Whether each replica's stage is one device, and has no state to hand on."""
    layout = stages.layout
    devices = layout.count(layout.axes("layers") + replica_axes)
    return bool(layout.mesh and layout.mesh.size == devices) and not jax.tree.leaves(stages.state())


def chunks_of(stages: Stages) -> nnx.List:
    """Stages of one chunk each, whose arrays are `[stages, 1, ...]`."""
    numbers = range(stages.layout.pipeline_chunks)
    return nnx.List(jax.tree.map(lambda array, n=n: array[:, n : n + 1], stages) for n in numbers)


class BranchingPasses(Passes):
    """Over what `chunks_of` returns."""

    @property
    def stages(self) -> Stages:
        return nnx.merge(self.middle.graphdef, self.middle.unspread, self.middle.rest)[0]

    def _replica_forward(
        self, work: Work, state: Any, stages: Any, hidden: Hidden, own_inputs: Any
    ) -> Any:
        def stage(_: int, chunk: Stages, work: Work, hidden: Hidden, arguments: Any) -> Any:
            return self._run(chunk, work, hidden, state, show_static(arguments))

        arguments = jax.vmap(
            lambda work: hide_static(self._arguments(own_inputs, work)),
            spmd_axis_name=self.middle.layout.axes("layers"),
        )(work)
        return _on_own_chunk(stage, stages, work, hidden, arguments)

    def _backward_pass(
        self, cotangent: Travelling, residuals: Any, grads: nnx.State, work: Work
    ) -> tuple[Travelling, nnx.State]:
        def stage(number: int, chunk: Stages, _: Work, totals: list[Any], *trees: Any) -> Any:
            new, hidden = self._pull_back(chunk, *trees)
            added = jax.tree.map(jnp.add, totals[number], as_row(as_row(jax.tree.leaves(new))))
            return hidden, [*totals[:number], added, *totals[number + 1 :]]

        def replica(chunks: nnx.List, *trees: Any) -> Any:
            return _on_own_chunk(stage, chunks, work, *trees)

        def by_stage(total: jax.Array) -> jax.Array:  # `[stages, replicas, 1, ...]`
            return total.swapaxes(0, 1) if self.middle.axes else total[:, None]

        def by_replica(total: jax.Array) -> jax.Array:
            return total.swapaxes(0, 1) if self.middle.axes else total[:, 0]

        numbers = range(self.middle.layout.pipeline_chunks)
        totals = [jax.tree.leaves(grads[n]) if n in grads else [] for n in numbers]
        trees = jax.tree.map(by_stage, totals), cotangent, residuals
        hidden, totals = self.middle.call(replica, self.middle.params, 0, *trees, axis=1)
        grads = jax.tree.unflatten(jax.tree.structure(grads), jax.tree.leaves(totals))
        return (hidden, cotangent[1]), self.middle.pin(jax.tree.map(by_replica, grads))


def _on_own_chunk(function: Callable[..., Any], chunks: nnx.List, work: Work, *trees: Any) -> Any:
    """`function(number, chunk, work, *trees)` on every stage, for the chunk that it is on."""
    layout = chunks[0].layout

    def branch(number: int, chunks: list[Stages], *trees: Any) -> Any:
        chunk = from_row(chunks[number])
        chunk.set_attributes(layout=_OnOneDevice(**vars(layout)))
        return function(number, chunk, *trees)

    @jax.named_scope("stage")
    def stage(*shards: Any) -> Any:
        chunks, work, *trees = from_row(shards)
        branches = [functools.partial(branch, number) for number in range(len(chunks))]
        with jax.named_scope("one_chunk"):  # the planner reads it
            return as_row(lax.switch(work.chunk, branches, chunks, work, *trees))

    spec = partition(layout.axes("layers"))
    return layout.per_shard(stage, spec, spec)(list(chunks), work, *trees)


class _OnOneDevice(Layout):
    """Inside `shard_map`, where nothing is left to split."""

    def pin(self, array: jax.Array, *split: MeshAxes) -> jax.Array:
        return array

    def per_shard(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable:
        return function
