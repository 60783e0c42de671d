"""The few numbers about a model that the search's arithmetic needs."""

from typing import Any, NamedTuple

import jax
from flax import nnx

from jaxshard.layers.attention import Attention
from jaxshard.layers.images import pair
from jaxshard.layers.stack import LayerStack
from jaxshard.models.base import PretrainedModel
from jaxshard.overview import summary
from jaxshard.planning.step import TrainStep
from jaxshard.planning.workload import Choice, Workload
from jaxshard.trees import metadata, named_variables


class Stack(NamedTuple):
    layers: int
    parameters: int
    width: int
    heads: int
    kv_heads: int
    tokens: int  # in one row


class Outline(NamedTuple):
    parameters: int  # without padding
    trained: int
    stacks: tuple[Stack, ...]
    has_loss: bool


def outline(workload: Workload) -> Outline:
    """Also checks the options and the length against the model."""
    step = TrainStep(workload, Choice(remat=workload.remat or False), None)
    step.check_batch()
    model, stacks = step.model, []
    for path, module in nnx.iter_modules(model):
        if isinstance(module, LayerStack):
            stacks.append(_stack(module, _tokens(model, path, workload.length)))
    parameters = summary(model).parameters
    trained = min(parameters, _count(model, step.wrt))
    return Outline(parameters, trained, tuple(stacks), step.has_loss)


def _stack(stack: LayerStack, tokens: int) -> Stack:
    attention = next(m for _, m in nnx.iter_modules(stack) if isinstance(m, Attention))
    width = next(
        variable.get_value().shape[1 + axes.index("embed")]
        for _, variable in named_variables(stack)
        if "embed" in (axes := metadata(variable, "axes", ()))
    )
    heads = attention.head_plan.heads, attention.head_plan.kv_heads
    return Stack(len(stack), _count(stack, nnx.Param), width, *heads, tokens)


def _tokens(model: PretrainedModel, path: tuple[Any, ...], length: int) -> int:
    config = model.config
    if "vision" in str(path[0]):
        config = getattr(config, "vision_config", config)
    if hasattr(config, "patch_size"):
        (height, width), (down, across) = pair(config.image_size), pair(config.patch_size)
        return (height // down) * (width // across)
    if config.model_type.startswith("siglip"):
        return getattr(config, "text_config", config).max_position_embeddings
    return getattr(config, "num_query_tokens", length) if path[0] == "qformer" else length


def _count(module: Any, kind: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(nnx.state(module, kind)))
