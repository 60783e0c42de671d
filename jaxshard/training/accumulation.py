"""Gradient accumulation: running a step's microbatches one after another."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import ArrayLike, PyTree

from jaxshard.core.param_spec import WeightCopy, is_trained
from jaxshard.layers import dropout
from jaxshard.layers.bad_inputs import InputWatch
from jaxshard.layers.casts import add_casts, vouch_for_casts
from jaxshard.layers.mode import run_mode, running_with
from jaxshard.models.base import PretrainedModel
from jaxshard.models.naming import WEIGHTS
from jaxshard.sharding.layout import MeshAxes
from jaxshard.stack.microbatches import Microbatches
from jaxshard.training.objective import LossSums
from jaxshard.training.replicas import Replicas

MicrobatchLoss = Callable[[PyTree, ArrayLike], LossSums]  # of an output and its microbatch's index
_Carry = tuple[nnx.State, nnx.State]  # the gradients so far, and the model's mutable state
# Filters for the variables that do not train: dropout's, the read-only, and the mutable.
_KINDS = (dropout.DropoutState, (*WEIGHTS, WeightCopy), ...)


class Accumulated(NamedTuple):
    """What a runner returns after the last microbatch."""

    sums: LossSums  # the metrics are not summed, but stacked by microbatch
    grads: list[nnx.State]  # for each module that the runner's `arrange` returned
    state: nnx.State  # the variables that the model's calls changed, such as batch statistics


def has_standard_call(model: nnx.Module) -> TypeGuard[PretrainedModel]:
    """Whether the model's call is `run(prepare(...))`, so that a step can call the two apart."""
    return isinstance(model, PretrainedModel) and type(model).__call__ is PretrainedModel.__call__


def call_model(model: nnx.Module, inputs: PyTree) -> PyTree:
    """Calls the model. With a standard call, `inputs` have been through `prepare` already."""
    return model.run(inputs) if has_standard_call(model) else model(**inputs)


@dataclasses.dataclass(frozen=True)
class GradientAccumulation:
    """The runner that calls the whole model on each microbatch, under plain autodiff."""

    microbatches: int
    gpipe_microbatches: int | None = None  # how many each `LayerStack` cuts a call's rows into
    row_groups: int = 1  # see `RunMode`

    def arrange(self, model: PretrainedModel, replica_axes: MeshAxes) -> list[nnx.Module]:
        """Casts the weights up front, if several microbatches or one gather will share that."""
        gathers_once = replica_axes and replica_axes != model.layout.replica_axes
        return [add_casts(model) if self.microbatches > 1 or gathers_once else model]

    def run(
        self,
        model: nnx.Module,
        modules: list[Replicas],
        inputs: Microbatches,
        loss_of: MicrobatchLoss,
    ) -> Accumulated:
        (replicas,), is_standard = modules, has_standard_call(model)
        mode = dataclasses.replace(
            run_mode(), microbatches=self.gpipe_microbatches, row_groups=self.row_groups
        )
        old_dropout, _, state = nnx.split_state(replicas.rest, *_KINDS)

        def loss(params: nnx.State, state: nnx.State, index: ArrayLike) -> tuple[jax.Array, PyTree]:
            def call(model: nnx.Module, inputs: PyTree) -> tuple[PyTree, nnx.State, nnx.State]:
                if state:  # as the previous microbatch left it
                    nnx.update(model, state)
                with running_with(mode):
                    output = call_model(vouch_for_casts(model), inputs)
                rest = nnx.state(model, nnx.Not(is_trained))
                new_dropout, _, new_state = nnx.split_state(rest, *_KINDS)
                if is_standard:  # `value_and_grad` advances its dropout, and has checked its inputs
                    return output, new_state, nnx.State({})
                return output, new_state, dropout.with_steps_of(old_dropout, new_dropout)

            watch = InputWatch()
            with contextlib.nullcontext() if is_standard else watch:
                output, *states = replicas.call(call, params, index * inputs.size, inputs[index])
            sums = loss_of(output, index)
            total, metrics = watch.nan_if_bad((sums.loss_sum, sums.metrics))
            return total, (LossSums(total, sums.loss_count, metrics), *states)

        def step(carry: _Carry, index: ArrayLike) -> tuple[_Carry, tuple[LossSums, nnx.State]]:
            gradient = jax.grad(loss, has_aux=True)
            grads, (sums, state, dropout_state) = gradient(replicas.params, carry[1], index)
            return (replicas.accumulate(carry[0], grads), state), (sums, dropout_state)

        start = replicas.zero_grads(), state
        if self.microbatches == 1:
            (grads, state), (sums, dropout_state) = step(start, 0)
            metrics = jax.tree.map(lambda x: x[None], sums.metrics)
        else:
            indices = jnp.arange(self.microbatches)
            (grads, state), (sums, dropout_state) = jax.lax.scan(step, start, indices)
            sums, metrics = jax.tree.map(lambda x: x.sum(0), sums), sums.metrics
            dropout_state = jax.tree.map(lambda x: x[-1], dropout_state)
        state = nnx.merge_state(dropout_state, state)
        return Accumulated(sums._replace(metrics=metrics), [grads], state)
