"""Running a step's microbatches one after another."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxshard.core.param_spec import WeightCopy, is_trained
from jaxshard.layers import dropout
from jaxshard.layers.bad_inputs import InputWatch
from jaxshard.layers.casts import add_casts, vouch_for_casts
from jaxshard.layers.mode import run_mode, running_with
from jaxshard.models.naming import WEIGHTS
from jaxshard.sharding.layout import MeshAxes
from jaxshard.stack.microbatches import Microbatches
from jaxshard.training.objective import Totals
from jaxshard.training.replicas import Replicas

_UNCHANGING = (*WEIGHTS, WeightCopy)


class Feed(NamedTuple):
    inputs: Microbatches  # for the model
    batch: Microbatches  # for the objective
    objective: Callable[[Any, Any], Totals]


class Summed(NamedTuple):
    totals: Totals
    grads: list[nnx.State]
    changed: nnx.State  # of the model's other variables


def output_of(model: Any, inputs: Any, prepared: bool) -> Any:
    return model.run(inputs) if prepared else model(**inputs)


@dataclasses.dataclass(frozen=True)
class GradientAccumulation:
    """Calls the whole model on each microbatch, under plain autodiff."""

    count: int
    prepared: bool  # the model is one of ours, and its inputs are checked already
    in_stacks: int | None = None  # microbatches that each stack makes of a call's rows, as GPipe
    row_groups: int = 1  # see `RunMode`

    def parts(self, model: Any, replica_axes: MeshAxes) -> list[nnx.Module]:
        gathers_once = replica_axes and replica_axes != model.layout.replica_axes
        if self.count > 1 or gathers_once:
            add_casts(model)
        return [model]

    def run(self, model: nnx.Module, parts: list[Replicas], feed: Feed) -> Summed:
        (replicas,) = parts
        mode = dataclasses.replace(
            run_mode(), microbatches=self.in_stacks, row_groups=self.row_groups
        )
        sites, _, state = replicas.rest.split(dropout.DropoutState, _UNCHANGING, ...)

        def loss(params: nnx.State, state: nnx.State, number: jax.Array) -> Any:
            def call(model: Any, inputs: Any) -> Any:
                if state:  # each microbatch hands it on to the next
                    nnx.update(model, state)
                with running_with(mode):
                    output = output_of(vouch_for_casts(model), inputs, self.prepared)
                rest = nnx.state(model, nnx.Not(is_trained))
                ran, _, after = rest.split(dropout.DropoutState, _UNCHANGING, ...)
                return (
                    output,
                    after,
                    nnx.State({}) if self.prepared else dropout.with_steps_of(sites, ran),
                )

            watch = InputWatch()
            with contextlib.nullcontext() if self.prepared else watch:
                output, *after = replicas.call(
                    call, params, number * feed.inputs.size, feed.inputs[number]
                )
            totals = feed.objective(output, feed.batch[number])
            total, metrics = watch.nan_if_bad((totals.loss, totals.metrics))
            totals = totals._replace(loss=total, metrics=metrics)
            return totals.loss, (totals, *after)

        def step(carry: Any, number: Any) -> Any:
            gradient = jax.grad(loss, has_aux=True)
            grads, (totals, state, stepped) = gradient(replicas.params, carry[1], number)
            return (replicas.accumulate(carry[0], grads), state), (totals, stepped)

        if self.count == 1:
            (grads, state), (totals, stepped) = step((replicas.zero_grads(), state), 0)
            metrics = jax.tree.map(lambda each: each[None], totals.metrics)
        else:
            start, numbers = (replicas.zero_grads(), state), jnp.arange(self.count)
            (grads, state), (totals, stepped) = jax.lax.scan(step, start, numbers)
            totals, metrics = jax.tree.map(lambda each: each.sum(0), totals), totals.metrics
            stepped = jax.tree.map(lambda each: each[-1], stepped)
        return Summed(totals._replace(metrics=metrics), [grads], nnx.merge_state(stepped, state))
