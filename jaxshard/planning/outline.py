"""The few numbers about a model that the search's arithmetic needs."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from jaxshard.core.param_spec import spec_of
from jaxshard.core.trees import named_variables
from jaxshard.io.parameters import stored_parameters
from jaxshard.layers.attention import Attention
from jaxshard.layers.experts import MixtureOfExperts
from jaxshard.layers.quantized import Quantized, Scales
from jaxshard.models.samples import sample_batch
from jaxshard.planning.step import TrainStep
from jaxshard.planning.workload import Choice, Workload
from jaxshard.stack.layer_stack import LayerStack
from jaxshard.training.runners import why_rows_stay_together


class Stack(NamedTuple):
    layers: int
    parameters: int
    width: int
    heads: int
    kv_heads: int
    tokens: int  # in one row
    experts: int = 1  # in a layer
    in_experts: int = 0  # of the parameters
    chosen: int = 0  # experts for each token

    @property
    def active(self) -> float:
        """The parameters that one token meets."""
        return self.parameters - self.in_experts * (1 - self.chosen / self.experts)


class Outline(NamedTuple):
    parameters: int  # without padding
    trained: int
    stacks: tuple[Stack, ...]
    has_loss: bool
    has_length: bool  # false if the config fixes every input's size
    quantized: int = 0  # of the parameters
    quantized_bytes: int = 0
    can_gather_once: bool = True


def outline(workload: Workload) -> Outline:
    """Also checks the options and the length against the model."""
    step = TrainStep(workload, Choice(remat=workload.remat or False), None)
    step.check_batch()
    model, stacks = step.model, []
    for path, module in nnx.iter_modules(model):
        if isinstance(module, LayerStack):
            stacks.append(_stack(module, model.tokens_in(str(path[0]), workload.length)))
    parameters = sum(math.prod(each.stored_shape) for each in stored_parameters(model))
    trained = min(parameters, _count(model, step.wrt))
    short, long = (jax.tree.map(np.shape, sample_batch(model, 1, length)) for length in (1, 2))
    packed = sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(nnx.state(model, Quantized)))
    quantized = _count(model, Quantized), packed
    apart = not why_rows_stay_together(model)
    return Outline(
        parameters, trained, tuple(stacks), step.has_loss, short != long, *quantized, apart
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
    held = sum(_count(part, nnx.Param) for m in mixtures for part in (m.experts_in, m.experts_out))
    return dense._replace(
        experts=mixtures[0].num_experts, in_experts=held, chosen=mixtures[0].top_k
    )


def _count(module: Any, kind: Any) -> int:
    """Codes count as the weights that they stand for."""
    held = (v for _, v in named_variables(nnx.state(module, kind)) if not isinstance(v, Scales))
    return sum(math.prod((spec_of(v).packing or v).shape) for v in held)
