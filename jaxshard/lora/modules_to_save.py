"""PEFT's `modules_to_save`: weights that train whole beside the adapters.

Each keeps a frozen copy of its first value, so that `without_lora` can give the base model.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import TypeVar

import jax.numpy as jnp
from flax import nnx

from jaxshard.core.param_spec import WeightCopy, name_of
from jaxshard.core.trees import dotted, named_variables
from jaxshard.layers.quantized import Scales
from jaxshard.lora.peft.names import has_part
from jaxshard.lora.sites import Site
from jaxshard.models.base import PretrainedModel
from jaxshard.models.naming import WEIGHTS

V = TypeVar("V", bound=nnx.Variable)

_ORIGINAL = "original_"  # before a weight's attribute, it gives that of the frozen copy


class WholeParam(nnx.LoRAParam):
    """A parameter that trains beside the adapters and is saved with them, whole."""


class Original(WeightCopy):
    """The base model's value of a `WholeParam`. No call reads or changes it."""


def aliases(model: nnx.Module) -> dict[str, str]:
    """Maps transformers' second names for tied tensors, such as "lm_head.weight", to the first."""
    return model.tied_names() if isinstance(model, PretrainedModel) else {}


def weights_by_name(model: nnx.Module) -> dict[str, nnx.Variable]:
    """The model's weights under transformers' names. A tied one is there under each."""
    weights = {
        name_of(path, variable): variable
        for path, variable in named_variables(model)
        if isinstance(variable, WEIGHTS) and not isinstance(variable, Scales)
    }
    return weights | {alias: weights[n] for alias, n in aliases(model).items() if n in weights}


def weights_inside(model: nnx.Module, modules: Sequence[str]) -> frozenset[str]:
    """The names of the weights inside the modules with these endings. A tied head has its own."""
    weights, names = weights_by_name(model), set[str]()
    for module in [modules] if isinstance(modules, str) else modules:
        if not (found := {name for name in weights if has_part(name, [module])}):
            raise ValueError(f"No module is called {module!r}. js.summary(model) lists the names.")
        names |= found
    return frozenset(names)


def train_whole(model: nnx.Module, names: Collection[str]) -> None:
    """Makes the named weights train with the adapters, in float32, and be saved with them."""
    for module, attribute, weight, name in variables_of_type(model, nnx.Param):
        if name in names:
            value, metadata = weight.get_value(), weight.get_metadata()
            setattr(module, attribute, WholeParam(value.astype(jnp.float32), **metadata))
            # A copy, since a step cannot donate one buffer twice.
            setattr(module, _ORIGINAL + attribute, Original(jnp.copy(value), **metadata))


def merge_whole(model: nnx.Module) -> None:
    """Turns the trained weights back into ordinary parameters of the base model's type."""
    for module, attribute, weight, _ in variables_of_type(model, WholeParam):
        value = weight.get_value().astype(getattr(module, _ORIGINAL + attribute).dtype)
        setattr(module, attribute, nnx.Param(value, **weight.get_metadata()))
        delattr(module, _ORIGINAL + attribute)


def restore_originals(view: nnx.Module) -> None:
    """Puts each `Original` in its weight's place. It is shared, so it follows a donating step."""
    for module, attribute, _, _ in variables_of_type(view, WholeParam):
        setattr(module, attribute, getattr(module, _ORIGINAL + attribute))
        delattr(module, _ORIGINAL + attribute)


def untie(model: nnx.Module, head: Site) -> None:
    """Gives a head its own table, and updates the config of any image-to-text model around it."""
    owner = head.head_of
    assert owner is not None
    owner.untie()
    config = owner.config
    for _, module in nnx.iter_modules(model):
        if isinstance(module, PretrainedModel) and vars(module).get("language_model") is owner:
            module.reconfigure(**{module.text_config_name: config})


def variables_of_type(model: nnx.Module, kind: type[V]) -> Iterator[tuple[nnx.Module, str, V, str]]:
    """`(module, attribute, variable, tensor's name)` for each variable of exactly that type."""
    for path, module in list(nnx.iter_modules(model)):
        for attribute, variable in list(vars(module).items()):
            if type(variable) is kind:
                yield module, attribute, variable, name_of(dotted((*path, attribute)), variable)
