"""Reducing a model to the few sizes from which the search estimates time and memory."""

import math
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx

from jaxshard.core.param_spec import spec_of
from jaxshard.core.trees import named_variables
from jaxshard.io.weights.parameters import stored_parameters
from jaxshard.layers.attention import Attention
from jaxshard.layers.experts import MixtureOfExperts
from jaxshard.layers.quantized import Quantized, Scales
from jaxshard.models.samples import sample_batch
from jaxshard.planning.step import TrainStep
from jaxshard.planning.workload import Choice, Workload
from jaxshard.stack.layer_stack import LayerStack
from jaxshard.training.runners import why_rows_stay_together


class Stack(NamedTuple):
    """The sizes of one `LayerStack`."""

    layers: int
    parameters: int
    width: int
    heads: int
    kv_heads: int
    tokens: int  # in one row
    experts: int = 1  # in a layer
    expert_parameters: int = 0
    top_k: int = 0  # experts for each token

    @property
    def active(self) -> float:
        """The number of parameters that one token uses."""
        return self.parameters - self.expert_parameters * (1 - self.top_k / self.experts)


class Outline(NamedTuple):
    """The sizes of a whole model. `parameters`, `trained` and `quantized` count weights."""

    parameters: int  # without padding
    trained: int
    stacks: tuple[Stack, ...]
    has_loss: bool
    has_length: bool  # false if the config fixes every input's size
    quantized: int
    quantized_bytes: int
    can_gather_once: bool


def outline(workload: Workload) -> Outline:
    """Builds the model from shapes alone. Raises if it refuses the options or the length."""
    step = TrainStep(workload, Choice(remat=workload.remat or False), None)
    step.check_batch()
    model, stacks = step.model, []
    for path, module in nnx.iter_modules(model):
        if isinstance(module, LayerStack):
            stacks.append(_stack(module, model.tokens_in(str(path[0]), workload.length)))
    parameters = sum(math.prod(p.stored_shape) for p in stored_parameters(model))
    trained = min(parameters, _count(model, step.wrt))
    short, long = (jax.tree.map(np.shape, sample_batch(model, 1, length)) for length in (1, 2))
    packed = sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(nnx.state(model, Quantized)))
    return Outline(
        parameters,
        trained,
        tuple(stacks),
        step.has_loss,
        has_length=short != long,
        quantized=_count(model, Quantized),
        quantized_bytes=packed,
        can_gather_once=not why_rows_stay_together(model),
    )


def _stack(stack: LayerStack, tokens: int) -> Stack:
    attention = next(m for _, m in nnx.iter_modules(stack) if isinstance(m, Attention))
    width = next(
        spec_of(variable).unpacked().shape[axes.index("embed")]
        for _, variable in named_variables(stack)
        if "embed" in (axes := spec_of(variable).axes or ()) and not isinstance(variable, Scales)
    )
    heads = attention.head_plan.heads, attention.head_plan.kv_heads
    dense = Stack(len(stack), _count(stack, nnx.Param), width, *heads, tokens)
    mixtures = [m for _, m in nnx.iter_modules(stack) if isinstance(m, MixtureOfExperts)]
    if not mixtures:
        return dense
    count = sum(_count(part, nnx.Param) for m in mixtures for part in (m.experts_in, m.experts_out))
    return dense._replace(
        experts=mixtures[0].num_experts, expert_parameters=count, top_k=mixtures[0].top_k
    )


def _count(module: nnx.Module, kind: type[nnx.Variable]) -> int:
    """The weights of this kind. A quantized array counts unpacked, and its scales do not."""
    found = (v for _, v in named_variables(nnx.state(module, kind)) if not isinstance(v, Scales))
    return sum(math.prod((spec_of(v).packing or v).shape) for v in found)
