"""`value_and_grad`: the same loss and gradients on every mesh, schedule and microbatch count."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.filterlib import Filter

from jaxshard.core.arrays import as_arrays
from jaxshard.core.capturing import check_not_captured
from jaxshard.core.param_spec import TRAINED, is_trained
from jaxshard.core.trees import Static, jit_arrays, named_variables
from jaxshard.layers import dropout
from jaxshard.layers.bad_inputs import InputWatch, nan_if
from jaxshard.layers.mode import run_mode
from jaxshard.layers.outputs import mean_of
from jaxshard.sharding.layout import Layout, MeshAxes
from jaxshard.stack.microbatches import Microbatches
from jaxshard.training import loss_scale
from jaxshard.training.accumulation import Feed, Summed, output_of
from jaxshard.training.metrics import combined
from jaxshard.training.objective import Objective
from jaxshard.training.replicas import Replicas
from jaxshard.training.rows import check_rows
from jaxshard.training.runners import Runner, choose_replica_axes, choose_runner, is_prepared
from jaxshard.training.trainable import check_trainable, default_wrt


class _Plan(NamedTuple):
    """What a step is compiled for."""

    graphdef: nnx.GraphDef
    layout: Layout
    replica_axes: MeshAxes
    rows: int
    runner: Runner
    objective: Objective
    in_float16: bool


def value_and_grad(
    model: nnx.Module,
    batch: Mapping[str, Any],
    *,
    microbatches: int = 1,
    rows_together: int = 1,
    schedule: str | None = None,
    loss_fn: Callable[[Any, Any], Any] | None = None,
    has_aux: bool = False,
    wrt: Filter = None,
    rngs: nnx.Rngs | jax.Array | None = None,
    gather_once: bool | None = None,
) -> tuple[Any, nnx.State]:
    """The mean loss of `model(**batch)` and its gradients, for `nnx.Optimizer.update`.

    If the loss is not finite, the gradients are zero. Under jit, an id, label or position that is
    out of range makes the loss NaN; outside, `model(**batch)` raises and names it.

    Args:
        batch: The model's arguments. `batch["extra"]` reaches `loss_fn` and not the model. It may
            hold a frozen model, or a language model's output for the same rows.
        microbatches: Cuts the batch into runs of adjacent rows. The loss is divided once, by the
            whole batch's count.
        rows_together: Raises rather than cut through a group of this many adjacent rows.
        schedule: "gpipe", "1f1b" or "interleaved". It matters only on a pipeline mesh. By default
            1F1B for a model that allows it, and GPipe for any other.
        loss_fn: `loss_fn(output, microbatch)` returns `(sum, count)`.
        has_aux: `loss_fn` returns `(sum, count, metrics)`, and the result is
            `((loss, metrics), grads)`. Metrics are summed over the microbatches, but one with a
            value for each row comes back for the whole batch, in its order.
        wrt: An NNX filter, such as `js.select(...)`, for the variables to differentiate. By
            default `nnx.LoRAParam` if the model has adapters, and otherwise `nnx.Param`. The
            optimizer needs the same one.
        rngs: The dropout key for this call. The model's own random state stays as it is.
        gather_once: With FSDP, gathers the weights and reduces the gradients once a step, and
            holds both whole meanwhile. By default it does so for several microbatches, if they
            take no more than a quarter of a device's memory.
    """
    check_not_captured(model, "js.value_and_grad", "Use nnx.grad around the captured call.")
    if has_aux and loss_fn is None:
        raise ValueError("has_aux=True needs a loss_fn that returns (sum, count, metrics).")
    batch, layout = as_arrays(batch), _layout_of(model)
    rows = check_rows(batch, microbatches, rows_together, layout)
    inputs = {name: value for name, value in batch.items() if name != "extra"}
    if loss_fn is None:
        inputs = {**(getattr(model, "whole_batch_loss", None) or {}), **inputs}
    prepared = is_prepared(model)
    with InputWatch() as watch:
        inputs = model.prepare(**inputs) if prepared else inputs  # type: ignore[attr-defined]
    runner = choose_runner(model, inputs, layout, microbatches, schedule)
    if prepared and runner.count < microbatches:
        inputs = model.as_microbatches(inputs, microbatches)  # type: ignore[attr-defined]
    wrt = default_wrt(model) if wrt is None else wrt
    seeded = model if rngs is None else dropout.reseeded(model, rngs)
    parts: Any = nnx.split(seeded, wrt, ...)
    graphdef, params, rest = parts
    check_trainable(seeded, params, wrt)
    replica_axes = choose_replica_axes(model, params, layout, runner, gather_once)
    objective = Objective(loss_fn, has_aux, in_pieces=runner.count > 1)
    in_float16 = bool(loss_scale.float16_layers(model)) and not run_mode().counting_flops
    plan = _Plan(graphdef, layout, replica_axes, rows, runner, objective, in_float16)
    # A loss_fn may close over values that have changed, so its compilation is never reused.
    step = _compiled_step if loss_fn is None else jit_arrays(lambda *args: _step(*args))
    loss, metrics, grads, changed = step(Static(plan), params, rest, inputs, batch, watch.bad)
    if rngs is not None:
        changed = changed.filter(nnx.Not(dropout.DropoutState))
    elif prepared:
        dropout.advance(model)
    if changed:
        nnx.update(model, changed)
    return ((loss, metrics) if has_aux else loss), grads


def _step(
    static: Static,
    params: nnx.State,
    rest: nnx.State,
    inputs: Any,
    batch: Any,
    has_bad_input: jax.Array | None,
) -> Any:
    """Split, run a schedule, reduce."""
    graphdef, layout, replica_axes, rows, runner, objective, in_float16 = static.value

    def split(params: nnx.State) -> list[nnx.Module]:
        marked = jax.tree.map(lambda array: array, params)
        for _, variable in named_variables(marked):
            variable.set_metadata(TRAINED, True)
        return runner.parts(nnx.merge(graphdef, marked, rest, copy=True), replica_axes)

    parts = [Replicas(part, layout, replica_axes) for part in split(params)]
    cut = [Microbatches(each, rows, runner.count, layout) for each in (inputs, batch)]

    def run(scale: jax.Array | None) -> Summed:
        feed = Feed(cut[0], cut[1], objective if scale is None else objective.times(scale))
        summed = runner.run(nnx.merge(graphdef, params, rest, copy=True), parts, feed)
        sums = [part.summed(each) for part, each in zip(parts, summed.grads, strict=True)]
        return summed._replace(grads=sums)

    if in_float16:
        scale = loss_scale.first_scale(inputs, runner.count * layout.count(replica_axes))
        totals, sums, changed = loss_scale.without_overflow(run, scale)
    else:
        totals, sums, changed = run(None)

    def of_whole_batch() -> Any:
        model = nnx.merge(graphdef, params, rest, copy=True)
        own_batch = jax.tree.map(lambda leaf: leaf, batch)  # a call may change a module in it
        return objective(output_of(model, inputs, runner.prepared), own_batch).metrics

    metrics = combined(totals.metrics, of_whole_batch, cut[1].size)
    loss, metrics = nan_if(has_bad_input, (mean_of(totals.loss, totals.counted), metrics))
    finite = jnp.isfinite(loss)

    def mean(total: jax.Array, like: jax.Array) -> jax.Array:
        # The choice fuses with the division, so it is no further pass over the gradients. `finite`
        # serves as the zero, since XLA would write a constant out at the table's full size.
        return jnp.where(finite, mean_of(total, totals.counted), finite).astype(like.dtype)

    # The gradients go back the way that the parameters came.
    stored, pull_back = jax.vjp(lambda p: [nnx.state(x, is_trained) for x in split(p)], params)
    grads, changed = layout.pin_variables((*pull_back(jax.tree.map(mean, sums, stored)), changed))
    return loss, metrics, grads, changed


_compiled_step = jit_arrays(_step)


def _layout_of(model: nnx.Module) -> Layout:
    layouts = (getattr(module, "layout", None) for _, module in nnx.iter_modules(model))
    return next((x for x in layouts if isinstance(x, Layout) and x.mesh is not None), Layout())
