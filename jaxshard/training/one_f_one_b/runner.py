"""Cutting a single-stack model at its seams, for a 1F1B schedule."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from jaxshard.layers.outputs import with_sums
from jaxshard.models.base import changing_state
from jaxshard.models.single_stack import SingleStack
from jaxshard.sharding.layout import MeshAxes
from jaxshard.stack.pipeline.schedule import Schedule
from jaxshard.stack.pipeline.ticks import Parts, run_forward_backward
from jaxshard.training.accumulation import Feed, Summed
from jaxshard.training.objective import Totals
from jaxshard.training.one_f_one_b.branches import BranchingPasses, can_branch, chunks_of
from jaxshard.training.one_f_one_b.passes import Passes, Travelling
from jaxshard.training.replicas import Replicas


@dataclasses.dataclass(frozen=True)
class OneFOneB:
    schedule: Schedule
    may_branch: bool  # see `layers_may_branch`
    prepared = True  # as for `GradientAccumulation`

    @property
    def count(self) -> int:
        return self.schedule.microbatches

    def parts(self, model: SingleStack, replica_axes: MeshAxes) -> list[nnx.Module]:
        """The model without its layers, and those on their stages."""
        stack = model.get_stack()
        # A stage holds several microbatches' residuals, so it never keeps those that are cheap.
        stages = stack.on_stages(default_remat="selective")
        stack.layers = nnx.List()
        branches = self.may_branch and can_branch(stages, replica_axes)
        return [model, chunks_of(stages) if branches else stages]

    def run(self, model: SingleStack, parts: list[Replicas], feed: Feed) -> Summed:
        (ends, middle), inputs = parts, feed.inputs
        passes = (BranchingPasses if middle.kind is nnx.List else Passes)(middle, ends, inputs)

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
