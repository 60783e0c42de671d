"""Choosing how a step runs its microbatches, and which mesh axes it treats as replicas.

A runner has two methods. `arrange` turns the model into the modules to differentiate, and `run`
adds up their gradients over the microbatches.
"""

import math

import jax
from flax import nnx
from jaxtyping import PyTree

from jaxshard.core.platforms import memory_of
from jaxshard.models.base import changing_state
from jaxshard.models.single_stack import SingleStack
from jaxshard.sharding.layout import Layout, MeshAxes, target_device
from jaxshard.stack.pipeline.schedule import Schedule
from jaxshard.training.accumulation import GradientAccumulation, has_standard_call
from jaxshard.training.one_f_one_b.branches import layers_may_branch
from jaxshard.training.one_f_one_b.runner import OneFOneB

Runner = GradientAccumulation | OneFOneB

_ROW_GROUPS = 2  # four hide no more communication, and take twice as long to compile


def choose_runner(
    model: nnx.Module, inputs: PyTree, layout: Layout, microbatches: int, schedule: str | None
) -> Runner:
    """The `schedule` that is named, or else 1F1B where it can run and GPipe where it cannot."""
    name = "1f1b" if schedule is None else schedule
    pipeline = Schedule(name, layout.size("layers"), microbatches, layout.pipeline_chunks)
    if pipeline.stages == 1 and not _has_whole_batch_loss(model):
        in_groups = layout.exchanges_sequence and not why_rows_stay_together(model)
        return GradientAccumulation(microbatches, row_groups=_ROW_GROUPS if in_groups else 1)
    if pipeline.stages > 1 and name != "gpipe":
        obstacle = _why_not_1f1b(model, inputs)
        if not obstacle and isinstance(model, SingleStack):
            return OneFOneB(pipeline, may_branch=layers_may_branch(model, inputs))
        if schedule is not None:
            raise ValueError(
                f"schedule={schedule!r} cannot run this {type(model).__name__}, because "
                f"{obstacle}. Pass schedule='gpipe', which holds every microbatch's activations, "
                "or leave schedule out."
            )
    return GradientAccumulation(1, gpipe_microbatches=microbatches)


def _has_whole_batch_loss(model: nnx.Module) -> bool:
    """Whether the loss compares rows with each other, as a contrastive loss does."""
    modules = (module for _, module in nnx.iter_modules(model))
    return any(getattr(module, "whole_batch_loss", None) is not None for module in modules)


def _why_rows_may_interact(model: nnx.Module) -> str | None:
    if not has_standard_call(model):
        return "it has a __call__ of its own"
    return "its loss scores rows against each other" if _has_whole_batch_loss(model) else None


def _why_not_1f1b(model: nnx.Module, inputs: PyTree) -> str | None:
    if reason := _why_rows_may_interact(model):
        return reason
    if not isinstance(model, SingleStack):
        return "it is not one stack of layers between an embedding and a head"
    if not model.can_cut(inputs):
        return "this call is not one pass through its stack, or asks for outputs by layer"
    # The backward pass runs the embedding again, which would update its state twice.
    whole, inside = (len(jax.tree.leaves(changing_state(x))) for x in (model, model.get_stack()))
    return "it has state outside its layers" if whole > inside else None


def why_rows_stay_together(model: nnx.Module) -> str | None:
    """Why replicas cannot each run their own rows, or None if they can."""
    if reason := _why_rows_may_interact(model):
        return reason
    return "its rows share state" if jax.tree.leaves(changing_state(model)) else None


def choose_replica_axes(
    model: nnx.Module, params: nnx.State, layout: Layout, runner: Runner, gather_once: bool | None
) -> MeshAxes:
    """The mesh axes for `Replicas`: data, and FSDP too if the weights are gathered once a step."""
    with_fsdp = tuple(axis for axis in layout.axes("batch") if axis not in layout.axes("experts"))
    has_fsdp = with_fsdp != layout.replica_axes
    if obstacle := why_rows_stay_together(model):
        if gather_once and has_fsdp:
            raise ValueError(
                f"gather_once=True runs each FSDP shard's rows apart, which this "
                f"{type(model).__name__} does not allow, because {obstacle}. Leave gather_once out."
            )
        return ()
    if gather_once is None and has_fsdp and runner.microbatches > 1:
        # A 16-bit copy of each weight, and float32 gradients.
        sizes = ((2, nnx.state(model)), (4, params))
        needed = sum(n * array.size for n, tree in sizes for array in jax.tree.leaves(tree))
        shards = math.prod(map(layout.size, ("layers", "mlp", "length", "experts")))
        gather_once = needed / shards <= memory_of(target_device(layout)) / 4
    return with_fsdp if gather_once else layout.replica_axes
