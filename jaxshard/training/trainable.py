"""Which variables a step differentiates, and whether they can train."""

import jax
from flax import nnx
from flax.nnx.filterlib import Filter

from jaxshard.core.text import some
from jaxshard.core.trees import named_variables
from jaxshard.layers.precision import is_16_bits, unasked_16_bits
from jaxshard.layers.quantized import Quantized
from jaxshard.models.base import PretrainedModel


def default_wrt(model: nnx.Module) -> Filter:
    """The adapters, if the model has any, and otherwise all its parameters."""
    if not nnx.state(model, nnx.LoRAParam):
        return nnx.Param
    parts = (part for _, part in nnx.iter_modules(model) if isinstance(part, PretrainedModel))
    pretrained = {id(variable) for part in parts for _, variable in named_variables(part)}
    others = named_variables(nnx.state(model, nnx.All(nnx.Param, nnx.Not(nnx.LoRAParam))))
    if pretrained and (
        own := [path for path, variable in others if id(variable) not in pretrained]
    ):
        raise ValueError(
            f"The model has adapters, and weights of its own, {some(own, 2)}, which may or may not "
            "be meant to train. Pass wrt=nnx.LoRAParam for the adapters alone, or a filter such as "
            "(nnx.LoRAParam, nnx.PathContains('head')). Give the optimizer the same."
        )
    return nnx.LoRAParam


def check_trainable(model: nnx.Module, params: nnx.State, wrt: Filter) -> None:
    """Refuses `params`, the part of the model that `wrt` chose, if training would lose updates."""
    if not (arrays := jax.tree.leaves(params)):
        raise ValueError(f"wrt={wrt!r} matches no variable. js.state_dict(model) lists the names.")
    if params.filter(Quantized):
        raise ValueError(
            "wrt includes quantised weights, which cannot train. Call js.add_lora and train with "
            "wrt=nnx.LoRAParam, or load the model without quantize."
        )
    if not (narrow := {id(array) for array in arrays if is_16_bits(array)}):
        return
    for _, part in nnx.iter_modules(model):
        if isinstance(part, PretrainedModel) and part.origin.has_stored_dtype:
            for array in jax.tree.leaves(part):
                if id(array) in narrow:
                    raise unasked_16_bits(array.dtype)
