"""A faster interleaved schedule, in which each stage picks its chunk of layers by `lax.switch`.

Stages are on different chunks at the same tick. Picking one by an index copies its weights, and
its gradients out and back, at every tick. A branch uses them in place. But devices that take
different branches must not meet in a collective, so a stage must be one device for each replica.
"""

import functools
from collections.abc import Callable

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
from jaxshard.training.one_f_one_b.stage_vjp import (
    Activations,
    Forward,
    LayerStates,
    Residuals,
    StageVJP,
    squeeze,
    unsqueeze,
)

OLDEST_JAX = (0, 11, 2)  # 0.10 copies every gradient that passes through a branch


def layers_may_branch(model: SingleStack, inputs: PyTree) -> bool:
    """Whether stages have several chunks, and the layers can run inside `shard_map`.

    A layer that uses the mesh other than through its `layout` cannot. Tracing shows which do.
    """
    mesh = model.layout.mesh
    if mesh is None or model.layout.pipeline_chunks == 1 or jax.__version_info__ < OLDEST_JAX:
        return False
    layout = _OnOneDevice(**vars(model.layout.without(mesh.axis_names)))

    def run_layers(model: SingleStack, hidden: Hidden, inputs: PyTree) -> Hidden:
        model.set_attributes(layout=layout)
        arguments = (), model.layer_arguments(show_static(inputs))
        slots = model.get_stack().section().unstacked()
        return run_slots([slots], hidden, arguments, RunConfig(layout)).hidden

    inputs = hide_static(inputs)
    hidden = jax.eval_shape(lambda model, inputs: model.embed(show_static(inputs)), model, inputs)
    return not _uses_the_mesh(jax.make_jaxpr(run_layers)(model, hidden, inputs).jaxpr)


def _uses_the_mesh(jaxpr: Jaxpr) -> bool:
    return any(
        equation.primitive.name in ("sharding_constraint", "shard_map")
        or any(equation.params.get("devices", ()))  # a `device_put` that names some
        or any(map(_uses_the_mesh, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


def can_branch(stages: Stages, replica_axes: MeshAxes) -> bool:
    """Whether each replica's stage is one device, and its layers have no mutable state."""
    layout = stages.layout
    devices = layout.count(layout.axes("layers") + replica_axes)
    return bool(layout.mesh and layout.mesh.size == devices) and not jax.tree.leaves(stages.state())


def split_chunks(stages: Stages) -> nnx.List:
    """A `Stages` for each chunk, whose arrays are `[stages, 1, ...]`."""
    indices = range(stages.layout.pipeline_chunks)
    return nnx.List(jax.tree.map(lambda array, n=n: array[:, n : n + 1], stages) for n in indices)


class BranchingStageVJP(StageVJP):
    """`StageVJP` for layers that `split_chunks` has split."""

    @property
    def stages(self) -> Stages:
        return self.layers.unreplicated()[0]

    def _replica_forward(
        self, work: Work, state: LayerStates, stages: nnx.List, hidden: Hidden, inputs: PyTree
    ) -> Forward:
        def stage(_: int, chunk: Stages, work: Work, hidden: Hidden, args: PyTree) -> Forward:
            return self._chunk_forward(chunk, work, hidden, state, show_static(args))

        arguments = jax.vmap(
            lambda work: hide_static(self._arguments(inputs, work)),
            spmd_axis_name=self.layers.layout.axes("layers"),
        )(work)
        return _switch_on_chunk(stage, stages, work, hidden, arguments)

    def _backward_pass(
        self, cotangent: Activations, residuals: Residuals, grads: nnx.State, work: Work
    ) -> tuple[Activations, nnx.State]:
        def stage(index: int, chunk: Stages, _: Work, totals: PyTree, *saved: PyTree) -> PyTree:
            new, hidden = self._chunk_backward(chunk, *saved)
            added = jax.tree.map(jnp.add, totals[index], unsqueeze(unsqueeze(jax.tree.leaves(new))))
            return hidden, [*totals[:index], added, *totals[index + 1 :]]

        def replica(chunks: nnx.List, *args: PyTree) -> PyTree:
            return _switch_on_chunk(stage, chunks, work, *args)

        def stages_first(total: jax.Array) -> jax.Array:  # `[stages, replicas, 1, ...]`
            return total.swapaxes(0, 1) if self.layers.axes else total[:, None]

        indices = range(self.layers.layout.pipeline_chunks)
        totals = [jax.tree.leaves(grads[i]) if i in grads else [] for i in indices]
        args = jax.tree.map(stages_first, totals), cotangent, residuals
        hidden, totals = self.layers.call(replica, self.layers.params, 0, *args, axis=1)
        grads = jax.tree.unflatten(jax.tree.structure(grads), jax.tree.leaves(totals))
        grads = self.layers.pin(jax.tree.map(self._replicas_first, grads))
        return cotangent._replace(hidden=hidden), grads


def _switch_on_chunk(
    function: Callable[..., PyTree], chunks: nnx.List, work: Work, *args: PyTree
) -> PyTree:
    """Calls `function(index, chunk, work, *args)` on every stage, for the chunk that it is on."""
    layout = chunks[0].layout

    def branch(index: int, chunks: list[Stages], *args: PyTree) -> PyTree:
        chunk = squeeze(chunks[index])
        chunk.set_attributes(layout=_OnOneDevice(**vars(layout)))
        return function(index, chunk, *args)

    @jax.named_scope("stage")
    def stage(*shards: PyTree) -> PyTree:
        chunks, work, *args = squeeze(shards)
        branches = [functools.partial(branch, index) for index in range(len(chunks))]
        with jax.named_scope("one_chunk"):  # the planner reads it
            return unsqueeze(lax.switch(work.chunk, branches, chunks, work, *args))

    spec = partition(layout.axes("layers"))
    return layout.per_shard(stage, spec, spec)(list(chunks), work, *args)


class _OnOneDevice(Layout):
    """The layout inside `shard_map`, where nothing is left to shard."""

    def pin(self, array: jax.Array, *split: MeshAxes) -> jax.Array:
        return array

    def per_shard(self, function: Callable, in_specs: PyTree, out_specs: PyTree) -> Callable:
        return function
