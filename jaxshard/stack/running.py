"""Choosing how a stack's layers run: unrolled, in groups of rows, scanned or pipelined."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxshard.core.annotations import Hidden
from jaxshard.core.param_spec import is_trained
from jaxshard.core.platforms import memory_of
from jaxshard.core.trees import jit_arrays
from jaxshard.layers import dropout
from jaxshard.layers.casts import add_casts
from jaxshard.layers.contract import Sums
from jaxshard.layers.linear import Projection
from jaxshard.layers.mode import run_mode, running_with
from jaxshard.layers.products import straight_through, traits
from jaxshard.sharding.layout import Layout, target_device
from jaxshard.stack import slots
from jaxshard.stack.microbatches import Microbatches
from jaxshard.stack.pipeline.stages import Stages, joined, run_gpipe
from jaxshard.stack.slots import Arguments, RunConfig, RunResult, Section


def run_section(
    section: Section, hidden: Hidden, arguments: Arguments, config: RunConfig
) -> RunResult:
    """Runs the layers in the way that the mesh and the mode call for. Records are by layer."""
    mode = run_mode()
    if config.layout.axes("layers") or (mode.microbatches or 1) > 1:
        return _pipelined(section, hidden, arguments, config)
    if config.scanned:
        return _scanned(section, hidden, arguments, config)
    if mode.row_groups > 1:
        return _in_row_groups(section, hidden, arguments, config)
    gathers = config.layout.axes("embed") and traits(config.layout).overlaps_collectives
    if gathers and _is_short_of_memory(section, hidden, config.layout):
        with running_with(dataclasses.replace(mode, saves_memory=True)):
            return _with_timely_gradients(section, hidden, arguments, config)
    if gathers and config.remat_policy is None and _trains_small_shards(section, config.layout):
        # The backward pass then gathers the forward pass's casts, and makes no others.
        section = add_casts(jax.tree.map(lambda array: array, section))
        mode = dataclasses.replace(mode, spends_memory=True)
    with running_with(mode):
        return slots.run_slots([section.unstacked()], hidden, arguments, config)


def _is_short_of_memory(section: Section, hidden: Hidden, layout: Layout) -> bool:
    """Whether the products' results, about half of all activations, fill a fifth of a device."""
    parts = _projections(section.layers)
    widths = sum(part.kernel.shape[-1] * getattr(part, "rows_per_token", 1) for part in parts)
    shards = math.prod(map(layout.size, ("batch", "length", "mlp")))
    results = hidden.nbytes / hidden.shape[-1] * widths / shards
    return results > _memory(layout) / 5


def _trains_small_shards(section: Section, layout: Layout) -> bool:
    """Whether some kernels train, and fit a quarter of a device with gradients and Adam's state."""
    kernels = (part.kernel for part in _projections(section.layers))
    trained = sum(kernel[...].nbytes for kernel in kernels if is_trained((), kernel))
    shards = layout.size("embed") * layout.size("mlp")
    return 0 < 4 * trained / shards < _memory(layout) / 4


def _memory(layout: Layout) -> float:
    return memory_of(target_device(layout)) * run_mode().share_of_depth


def _projections(tree: object) -> list[Projection]:
    nodes = jax.tree.leaves(tree, lambda node: isinstance(node, Projection))
    return [node for node in nodes if isinstance(node, Projection)]


def _with_timely_gradients(
    section: Section, hidden: Hidden, arguments: Arguments, config: RunConfig
) -> RunResult:
    """Under FSDP, finishes each layer's gradients while the backward pass is in the one before it.

    XLA would leave them all to the end, and keep every layer's activations until then. That hides
    more of their exchange, so it is left free to where memory allows.
    """
    run, sums, records = section.unstacked(), Sums(), list[slots.LayerRecord]()
    for number in range(len(run)):
        if number + 1 < len(run):
            hidden, tied = _tie_gradients(hidden, run[number + 1].layer)
            run[number + 1] = run[number + 1]._replace(layer=tied)
        result = slots.run_slots([[run[number]]], hidden, arguments, config)
        hidden, sums, records = result.hidden, sums.plus(result.sums), records + result.records
    return RunResult(hidden, sums, records)


def _tie_gradients(hidden: Hidden, layer: nnx.Module) -> tuple[Hidden, nnx.Module]:
    """Returns its arguments. The gradient of `hidden` waits for those of the layer's kernels."""
    layer = jax.tree.map(lambda array: array, layer)
    parts = [part for part in _projections(layer) if is_trained((), part.kernel)]
    # A kernel's gradient arrives in the compute type, and would be widened just for the barrier.
    narrow = [part.kernel[...].astype(part.dtype) for part in parts]
    tied, narrow = jax.lax.optimization_barrier((hidden, narrow))
    for kernel, value in zip((part.kernel for part in parts), narrow, strict=True):
        kernel.set_value(straight_through(value.astype(kernel.dtype), kernel[...]))
    return straight_through(tied, hidden), layer


def _parts(rows: int, most: int, layout: Layout) -> int:
    """The most equal parts, up to `most`, that each device's rows can be cut into."""
    local = rows // layout.count(layout.dividing("batch", rows))
    return max(count for count in range(1, most + 1) if local % count == 0)


def _in_row_groups(
    section: Section, hidden: Hidden, arguments: Arguments, config: RunConfig
) -> RunResult:
    """Each group is an array of its own, so XLA can overlap one's collectives with the others."""
    count = _parts(len(hidden), run_mode().row_groups, config.layout)
    groups = Microbatches(arguments, len(hidden), count, config.layout, strided=True)
    results = [
        slots.run_slots(
            [dropout.for_rows(section.unstacked(), *groups.rows_of(n))], part, groups[n], config
        )
        for n, part in enumerate(groups.split(hidden, "sequence"))
    ]
    hidden, sums, records = jax.tree.map(lambda *parts: jnp.stack(parts), *results)
    return RunResult(
        groups.join(hidden),
        jax.tree.map(lambda by_group: by_group.sum(0), sums),
        jax.tree.map(lambda by_group: joined(by_group, groups), records),
    )


@jit_arrays
def _scanned(
    section: Section, hidden: Hidden, arguments: Arguments, config: RunConfig
) -> RunResult:
    layers, per_layer = add_casts(section)
    numbers = slots.arrange(slots.kinds_of(layers), np.arange(len(layers)), scanned=True)
    runs = [[slots.stacked(layers, per_layer, n, config.layout) for n in run] for run in numbers]
    result = slots.run_slots(runs, hidden, arguments, config)
    return result._replace(records=slots.by_layer(numbers, result.records))


@jit_arrays
def _pipelined(
    section: Section, hidden: Hidden, arguments: Arguments, config: RunConfig
) -> RunResult:
    rows, count, layout = len(hidden), run_mode().microbatches, config.layout
    if not count or rows % count:
        # With four a stage, the stages are idle for a fifth of the time at most.
        count = _parts(rows, 4 * layout.size("layers"), layout)
    microbatches = Microbatches(arguments, rows, count, layout, strided=True)
    return run_gpipe(Stages(section, config), hidden, microbatches)
