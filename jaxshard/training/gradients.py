"""`value_and_grad`: the same loss and gradients on every mesh, schedule and microbatch count."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxshard.arrays import as_arrays
from jaxshard.layers import dropout
from jaxshard.layers.contract import Sums
from jaxshard.layers.outputs import mean_of, with_sums
from jaxshard.layers.precision import warn_16_bits
from jaxshard.layers.products import on_cpu
from jaxshard.layers.stack import LayerStack
from jaxshard.models.base import PretrainedModel, SingleStack, changing_state
from jaxshard.models.naming import WEIGHTS
from jaxshard.parallel.layout import Layout
from jaxshard.parallel.pipeline import run_forward_backward
from jaxshard.parallel.schedule import Schedule, Work
from jaxshard.training.microbatches import Microbatches, check_rows
from jaxshard.training.objective import Objective
from jaxshard.training.replicas import Replicas
from jaxshard.trees import Static, jit_arrays


class _Way(NamedTuple):
    """How a step runs the model."""

    prepared: bool  # it is one of ours, and its inputs are checked already
    one_f_one_b: bool
    whole: bool  # one call takes the whole batch, and the stacks make the microbatches


def value_and_grad(
    model: nnx.Module,
    batch: Mapping[str, Any],
    *,
    microbatches: int = 1,
    rows_together: int = 1,
    schedule: str = "1f1b",
    loss_fn: Callable[[Any, Any], Any] | None = None,
    has_aux: bool = False,
    wrt: Any = nnx.Param,
    rngs: nnx.Rngs | jax.Array | None = None,
) -> tuple[Any, nnx.State]:
    """The mean loss of `model(**batch)` and its gradients, for `nnx.Optimizer.update`.

    Args:
        batch: The model's arguments. `batch["extra"]` reaches `loss_fn` and not the model.
        microbatches: Cuts the batch into runs of adjacent rows. The loss is divided once, by the
            whole batch's count.
        rows_together: Raises rather than cut through a group of this many adjacent rows.
        schedule: "gpipe", "1f1b" or "interleaved". It matters only on a pipeline mesh.
        loss_fn: `loss_fn(output, microbatch)` returns `(sum, count)`.
        has_aux: `loss_fn` returns `(sum, count, metrics)`, and the result is
            `((loss, summed metrics), grads)`.
        wrt: An NNX filter, such as `js.select(...)`, for the variables to differentiate.
        rngs: The dropout key for this call. The model's own random state stays as it is.
    """
    if has_aux and loss_fn is None:
        raise ValueError("has_aux=True needs a loss_fn that returns (sum, count, metrics).")
    batch, layout = as_arrays(batch), _layout_of(model)
    rows = check_rows(batch, microbatches, rows_together, layout)
    plan = Schedule(schedule, layout.size("layers"), microbatches, layout.pipeline_chunks)
    _check_trainable(model, wrt)
    arguments = {name: value for name, value in batch.items() if name != "extra"}
    ours: Any = model if isinstance(model, PretrainedModel) and model.has_standard_call() else None
    # State passes between microbatches, so replicas cannot run apart, nor 1F1B recompute.
    if ours is not None and changing_state(model):
        ours = None
    if loss_fn is None:
        arguments = {**(getattr(model, "whole_batch_loss", None) or {}), **arguments}
    coupled = any(
        getattr(part, "whole_batch_loss", None) is not None for _, part in nnx.iter_modules(model)
    )
    inputs = arguments if ours is None else ours.prepare(**arguments)
    cut = plan.stages > 1 and plan.name != "gpipe"
    cut = cut and isinstance(ours, SingleStack) and ours.can_cut(inputs)
    # Otherwise each stack of a pipeline cuts the batch itself, under plain autodiff.
    whole = not cut and (plan.stages > 1 or coupled)
    way = _Way(prepared=ours is not None, one_f_one_b=cut, whole=whole)
    graphdef, state = nnx.split(model if rngs is None else dropout.reseeded(model, rngs))
    objective = Objective(loss_fn, has_aux, in_pieces=microbatches > 1 and not whole)
    # A loss_fn may close over values that have changed, so its compilation is never reused.
    step = _compiled_step if loss_fn is None else jit_arrays(lambda *args: _step(*args))
    loss, metrics, grads, changed = step(
        Static((graphdef, wrt, layout, plan, objective, way, rows)), state, inputs, batch
    )
    if rngs is not None:
        changed = changed.filter(nnx.Not(dropout.DropoutState))
    elif way.prepared:
        dropout.advance(model)
    nnx.update(model, changed)
    return ((loss, metrics) if has_aux else loss), grads


def _layout_of(model: nnx.Module) -> Layout:
    layouts = (getattr(module, "layout", None) for _, module in nnx.iter_modules(model))
    return next((x for x in layouts if isinstance(x, Layout) and x.mesh is not None), Layout())


def _check_trainable(model: nnx.Module, wrt: Any) -> None:
    params = jax.tree.leaves(nnx.state(model, wrt))
    if not params:
        raise ValueError(f"wrt={wrt!r} matches no variable. js.state_dict(model) lists the names.")
    others = jax.tree.leaves(nnx.state(model, nnx.All(wrt, nnx.Not(nnx.LoRAParam))))
    if others and jax.tree.leaves(nnx.state(model, nnx.LoRAParam)):
        warnings.warn(
            "The model has LoRA adapters, but wrt also trains weights that save_lora will not "
            "keep. Pass wrt=nnx.LoRAParam here and to the optimizer, and name any other module to "
            "train in add_lora's modules_to_save.",
            stacklevel=3,
        )
    if narrow := [param.dtype for param in params if param.dtype.itemsize == 2]:
        warn_16_bits(narrow[0])


def _step(static: Static, state: Any, inputs: Any, batch: Any) -> Any:
    graphdef, wrt, layout, plan, objective, way, rows = static.value
    model = nnx.merge(graphdef, state, copy=True)
    count = 1 if way.whole else plan.microbatches
    for _, module in nnx.iter_modules(model):
        if way.whole and isinstance(module, LayerStack):
            module.microbatches = plan.microbatches
    # Only where rows are known to be independent can replicas run apart.
    apart = way.prepared and model.whole_batch_loss is None
    replicas = Replicas(model, wrt, layout, layout.replica_axes if apart else ())
    inputs, batch = (Microbatches(tree, rows, count, layout) for tree in (inputs, batch))
    # On a CPU, dividing the loss spares a second copy of the gradients. But float16 would
    # underflow, and microbatches know the count only at the end.
    divided = way.prepared and not way.one_f_one_b and count == 1 and model.dtype != jnp.float16
    divided = divided and on_cpu(layout)
    if way.one_f_one_b:
        (total, totals), grads = _pipelined(replicas, plan, inputs, batch, objective)
        changed: Any = nnx.State({})
    else:
        found = _accumulated(replicas, inputs, batch, objective, way, divided)
        (total, totals), grads, changed = found
    grads = replicas.finish(grads, lambda g: g if divided else mean_of(g, totals.counted))
    return mean_of(total, totals.counted), totals.metrics, grads, changed


_compiled_step = jit_arrays(_step)


def _accumulated(
    replicas: Replicas,
    inputs: Microbatches,
    batch: Microbatches,
    objective: Objective,
    way: _Way,
    divided: bool,
) -> Any:
    """Sums over the microbatches, one after the other. Also returns the state that changed."""
    params = replicas.params
    sites, frozen, mutable = replicas.rest.split(dropout.DropoutState, WEIGHTS, ...)

    def loss(params: Any, mutable: Any, number: Any) -> Any:
        first_row = number * inputs.size
        if way.prepared:
            output = replicas.call(lambda model, x: model.run(x), params, first_row, inputs[number])
            after: Any = (nnx.State({}), mutable)
        else:  # a user's model may have state of any kind, which each microbatch hands on
            model = replicas.model(params, nnx.merge_state(sites, frozen, mutable), first_row)
            output = model(**inputs[number])
            ran, _, mutable = replicas.rest_of(model).split(dropout.DropoutState, WEIGHTS, ...)
            after = (dropout.with_steps_of(sites, ran), mutable)
        total, totals = objective(output, batch[number])
        return mean_of(total, totals.counted) if divided else total, (total, totals, after)

    def step(carry: Any, number: Any) -> Any:
        gradient = jax.grad(loss, has_aux=True)
        grads, (total, totals, (stepped, mutable)) = gradient(params, carry[1], number)
        return (replicas.accumulate(carry[0], grads), mutable), ((total, totals), stepped)

    start = (replicas.zero_grads(), mutable)
    if inputs.count == 1:
        (grads, mutable), (sums, stepped) = step(start, 0)
    else:
        (grads, mutable), (sums, stepped) = jax.lax.scan(step, start, jnp.arange(inputs.count))
        sums = jax.tree.map(lambda each: each.sum(0), sums)
        stepped = jax.tree.map(lambda each: each[-1], stepped)
    return sums, grads, replicas.layout.pin_variables(nnx.merge_state(stepped, mutable))


def _pipelined(
    replicas: Replicas,
    plan: Schedule,
    inputs: Microbatches,
    batch: Microbatches,
    objective: Objective,
) -> Any:
    """Cuts a single-stack model at its seams and hands the parts to the 1F1B schedule."""

    shapes: list[Sums] = []  # learnt once, as it takes a trace of the layers

    # The layers' sums travel with the activations, each replica's as one more row.
    def embed(params: Any, number: Any) -> Any:
        def run(model: Any, own_inputs: Any) -> Any:
            hidden, stack = model.embed(own_inputs), model.get_stack()
            if not shapes:
                shapes.append(stack.shapes_of_sums(hidden, **model.layer_arguments(own_inputs)))
            return hidden, jax.tree.map(lambda each: jnp.zeros_like(each)[None], shapes[0])

        return replicas.call(run, params, number * inputs.size, inputs[number])

    def stages(params: Any, travelling: Any, work: Work) -> Any:
        def run(model: Any, hidden: jax.Array, sums: Sums, own_inputs: Any) -> Any:
            def arguments_of(number: Any) -> Any:
                return (), model.layer_arguments(inputs.take(own_inputs, number))

            stack = model.get_stack()
            ran = stack.run_stages(hidden, work, arguments_of, lambda m: (m * inputs.size, 1))
            return ran.hidden, sums.plus(jax.tree.map(lambda each: each[:, None], ran.sums))

        return replicas.call(run, params, 0, *travelling, inputs.arrays, axis=1)

    def head(params: Any, travelling: Any, number: Any) -> Any:
        hidden, sums = travelling
        output = replicas.call(
            lambda model, *args: model.head(*args),
            params,
            number * inputs.size,
            hidden,
            inputs[number],
        )
        return objective(with_sums(output, jax.tree.map(lambda s: s.sum(0), sums)), batch[number])

    return run_forward_backward(
        plan,
        replicas.layout,
        replicas.params,
        embed=embed,
        stages=stages,
        head=head,
        grads=replicas.zero_grads(),
        accumulate=replicas.accumulate,
    )
