"""Choosing how a step runs its microbatches, and over which mesh axes it keeps gradients apart."""

import math
from typing import Any

import jax
from flax import nnx

from jaxshard.core.platforms import memory_of
from jaxshard.kernels.attention.backends import target_device
from jaxshard.models.base import PretrainedModel, changing_state
from jaxshard.models.single_stack import SingleStack
from jaxshard.sharding.layout import Layout, MeshAxes
from jaxshard.stack.pipeline.schedule import Schedule
from jaxshard.training.accumulation import GradientAccumulation
from jaxshard.training.one_f_one_b.branches import layers_may_branch
from jaxshard.training.one_f_one_b.runner import OneFOneB

Runner = GradientAccumulation | OneFOneB

_ROW_GROUPS = 2  # four hide no more, and take twice as long to compile
_OWN_CALL = "it has a __call__ of its own"
_COUPLED = "its loss scores rows against each other"


def is_prepared(model: nnx.Module) -> bool:
    """Whether the model's call is `run(prepare(...))`, which a step can take apart."""
    return isinstance(model, PretrainedModel) and type(model).__call__ is PretrainedModel.__call__


def choose_runner(
    model: Any, inputs: Any, layout: Layout, microbatches: int, schedule: str | None
) -> Runner:
    """The `schedule` that is named, or else 1F1B where it can run and GPipe where it cannot."""
    name, prepared = "1f1b" if schedule is None else schedule, is_prepared(model)
    pipeline = Schedule(name, layout.size("layers"), microbatches, layout.pipeline_chunks)
    if pipeline.stages == 1 and not _is_coupled(model):
        in_groups = layout.exchanges_sequence and not why_rows_stay_together(model)
        return GradientAccumulation(
            microbatches, prepared, row_groups=_ROW_GROUPS if in_groups else 1
        )
    if pipeline.stages > 1 and name != "gpipe":
        if not (obstacle := _why_not_1f1b(model, inputs)):
            return OneFOneB(pipeline, may_branch=layers_may_branch(model, inputs))
        if schedule is not None:
            raise ValueError(
                f"schedule={schedule!r} cannot run this {type(model).__name__}, because "
                f"{obstacle}. Pass schedule='gpipe', which holds every microbatch's activations, "
                "or leave schedule out."
            )
    return GradientAccumulation(1, prepared, in_stacks=microbatches)


def _is_coupled(model: nnx.Module) -> bool:
    parts = (part for _, part in nnx.iter_modules(model))
    return any(getattr(part, "whole_batch_loss", None) is not None for part in parts)


def _why_not_1f1b(model: nnx.Module, inputs: Any) -> str | None:
    if not is_prepared(model):
        return _OWN_CALL
    if _is_coupled(model):
        return _COUPLED
    if not isinstance(model, SingleStack):
        return "it is not one stack of layers between an embedding and a head"
    if not model.can_cut(inputs):
        return "this call is not one pass through its stack, or asks for outputs by layer"
    # The embedding is recomputed, which it could not be if it had state.
    whole, inside = (len(jax.tree.leaves(changing_state(x))) for x in (model, model.get_stack()))
    return "it has state outside its layers" if whole > inside else None


def why_rows_stay_together(model: nnx.Module) -> str | None:
    """None if rows are known to be independent and to share no state, so replicas can run apart."""
    if not is_prepared(model):
        return _OWN_CALL
    if _is_coupled(model):
        return _COUPLED
    return "its rows share state" if jax.tree.leaves(changing_state(model)) else None


def choose_replica_axes(
    model: nnx.Module, params: nnx.State, layout: Layout, runner: Runner, gather_once: bool | None
) -> MeshAxes:
    """The FSDP axis is one of them if the weights are gathered once."""
    gathering = tuple(axis for axis in layout.axes("batch") if axis not in layout.axes("experts"))
    has_fsdp = gathering != layout.replica_axes
    if obstacle := why_rows_stay_together(model):
        if gather_once and has_fsdp:
            raise ValueError(
                f"gather_once=True runs each FSDP shard's rows apart, which this "
                f"{type(model).__name__} does not allow, because {obstacle}. Leave gather_once out."
            )
        return ()
    if gather_once is None and has_fsdp and runner.count > 1:
        # A 16-bit copy of each weight, and float32 gradients.
        sizes = ((2, nnx.state(model)), (4, params))
        needed = sum(n * array.size for n, each in sizes for array in jax.tree.leaves(each))
        shards = math.prod(map(layout.size, ("layers", "mlp", "length", "experts")))
        gather_once = needed / shards <= memory_of(target_device(layout)) / 4
    return gathering if gather_once else layout.replica_axes
