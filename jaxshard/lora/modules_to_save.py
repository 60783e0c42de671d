"""Weights that train whole beside the adapters, while the base model's values wait beside them."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx

from jaxshard.core.param_spec import name_of
from jaxshard.core.trees import dotted, named_variables
from jaxshard.layers.lora import Original
from jaxshard.models.base import PretrainedModel
from jaxshard.models.naming import WEIGHTS

ORIGINAL = "original_"  # before the weight's attribute


class WholeParam(nnx.LoRAParam):
    """A parameter that trains beside the adapters and is saved with them, whole."""


def weights_inside(model: nnx.Module, modules: Sequence[str]) -> set[str]:
    """The names of the weights inside the modules whose names end so. A tied head has its own."""
    held = [name_of(*each) for each in named_variables(nnx.state(model, WEIGHTS))]
    held += aliases(model)
    names: set[str] = set()
    for module in [modules] if isinstance(modules, str) else modules:
        found = {name for name in held if f".{module}." in f".{name}"}
        if not found:
            raise ValueError(f"No module is called {module!r}. js.summary(model) lists the names.")
        names |= found
    return names


def aliases(model: nnx.Module) -> dict[str, str]:
    """The other names that transformers has for tensors."""
    return model.tied_names() if isinstance(model, PretrainedModel) else {}


def keep_whole(model: nnx.Module, names: Collection[str]) -> None:
    """Makes the named weights train with the adapters, in float32, and be saved with them."""
    for module, attribute, weight, name in variables_of_type(model, nnx.Param):
        if name in names:
            value, about = weight.get_value(), weight.get_metadata()
            setattr(module, attribute, WholeParam(value.astype(jnp.float32), **about))
            # A copy, since a step cannot donate one buffer twice.
            setattr(module, ORIGINAL + attribute, Original(jnp.copy(value), **about))


def settle_whole(model: nnx.Module) -> None:
    """Makes the trained values the base model's."""
    for module, attribute, weight, _ in variables_of_type(model, WholeParam):
        value = weight.get_value().astype(getattr(module, ORIGINAL + attribute).dtype)
        setattr(module, attribute, nnx.Param(value, **weight.get_metadata()))
        delattr(module, ORIGINAL + attribute)


def restore_originals(view: nnx.Module) -> None:
    """Puts the base model's variables themselves in place, so that they follow a donating step."""
    for module, attribute, _, _ in variables_of_type(view, WholeParam):
        setattr(module, attribute, getattr(module, ORIGINAL + attribute))
        delattr(module, ORIGINAL + attribute)


def untie(model: nnx.Module, owner: Any) -> None:
    """Gives a language model's head its own table, and tells any model around it."""
    owner.untie()
    for _, module in nnx.iter_modules(model):
        if isinstance(module, PretrainedModel) and vars(module).get("language_model", 0) is owner:
            module.reconfigure(**{module.text_config_name: owner.config})


def variables_of_type(model: nnx.Module, kind: Any) -> Iterator[tuple[Any, str, Any, str]]:
    """Each with its module and attribute before it, and its tensor's name after."""
    for path, module in list(nnx.iter_modules(model)):
        for attribute, variable in list(vars(module).items()):
            if type(variable) is kind:
                yield module, attribute, variable, name_of(dotted((*path, attribute)), variable)
