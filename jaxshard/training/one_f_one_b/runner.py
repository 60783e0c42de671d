"""The runner that cuts a single-stack model into embedding, pipeline stages and head."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from jaxshard.layers.outputs import with_sums
from jaxshard.models.base import changing_state
from jaxshard.models.single_stack import SingleStack
from jaxshard.sharding.layout import MeshAxes
from jaxshard.stack.microbatches import Microbatches
from jaxshard.stack.pipeline.schedule import Schedule
from jaxshard.stack.pipeline.ticks import Parts, run_forward_backward
from jaxshard.training.accumulation import Accumulated, MicrobatchLoss
from jaxshard.training.objective import LossSums
from jaxshard.training.one_f_one_b.branches import BranchingStageVJP, can_branch, split_chunks
from jaxshard.training.one_f_one_b.stage_vjp import Activations, StageVJP
from jaxshard.training.replicas import Replicas


@dataclasses.dataclass(frozen=True)
class OneFOneB:
    schedule: Schedule
    may_branch: bool  # see `layers_may_branch`

    @property
    def microbatches(self) -> int:
        return self.schedule.microbatches

    def arrange(self, model: SingleStack, replica_axes: MeshAxes) -> list[nnx.Module]:
        """Returns the model without its layers, and the layers on their stages."""
        stack = model.get_stack()
        # A stage holds several microbatches' residuals at once, so it recomputes the cheap ones.
        stages = stack.on_stages(default_remat="selective")
        stack.layers = nnx.List()
        branches = self.may_branch and can_branch(stages, replica_axes)
        return [model, split_chunks(stages) if branches else stages]

    def run(
        self,
        model: SingleStack,
        modules: list[Replicas],
        inputs: Microbatches,
        loss_of: MicrobatchLoss,
    ) -> Accumulated:
        embed_and_head, layers = modules
        branches = isinstance(layers.unreplicated(), nnx.List)
        vjp = (BranchingStageVJP if branches else StageVJP)(layers, embed_and_head, inputs)

        def embed(params: nnx.State, index: jax.Array) -> Activations:
            first_row = index * inputs.size
            hidden = embed_and_head.call(type(model).embed, params, first_row, inputs[index])
            return Activations(hidden, vjp.zero_sums(hidden))

        def head(params: nnx.State, last: Activations, index: jax.Array) -> LossSums:
            output = embed_and_head.call(
                type(model).head, params, index * inputs.size, last.hidden, inputs[index]
            )
            sums = loss_of(with_sums(output, jax.tree.map(lambda x: x.sum(0), last.sums)), index)

            def one_hot(metric: jax.Array) -> jax.Array:  # the schedule's sum then stacks them
                zeros = jnp.zeros((self.microbatches, *metric.shape), metric.dtype)
                return zeros.at[index].set(metric)

            return sums._replace(metrics=jax.tree.map(one_hot, sums.metrics))

        sums, grads, state = run_forward_backward(
            self.schedule,
            layers.layout,
            Parts(embed, vjp.forward, vjp.backward, head, embed_and_head.accumulate),
            embed_and_head.params,
            (embed_and_head.zero_grads(), layers.zero_grads()),
            vjp.stages.state(),
        )
        model.get_stack().keep_states(vjp.stages.by_layer(state))
        return Accumulated(sums, list(grads), changing_state(model))
