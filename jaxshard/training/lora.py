"""Adding, switching off and merging LoRA adapters."""

import re
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from jaxshard.description import described, name_of
from jaxshard.errors import check_count
from jaxshard.layers.lora import Adapter
from jaxshard.layers.stack import adopt
from jaxshard.models.base import PretrainedModel
from jaxshard.models.naming import WEIGHTS, recatalogue
from jaxshard.rng import check_rate
from jaxshard.training.lora_sites import Site, sites_of
from jaxshard.trees import dotted, eval_view, jit_arrays, named_variables

T = TypeVar("T")

CLASSIFIER_HEADS = ("score", "classifier")


class WholeParam(nnx.LoRAParam):
    """A parameter that trains beside the adapters and is saved with them, whole."""


def add_lora(
    model: nnx.Module,
    *,
    rank: int,
    alpha: float,
    targets: str | Sequence[str] | None = None,
    dropout: float = 0.0,
    modules_to_save: Sequence[str] = (),
    rngs: nnx.Rngs,
) -> None:
    """Adds float32 adapters in place, sharded like their layers. Train with `wrt=nnx.LoRAParam`.

    A classifier's head becomes an `nnx.LoRAParam` too, so that it trains and is saved.

    Args:
        alpha: The update is scaled by `alpha / rank`.
        targets: As in PEFT: a list of endings of transformers' module names, such as "q_proj", or
            one regular expression for whole names. By default every linear layer but the head.
        modules_to_save: Other modules, such as "mask_decoder", that train whole and are saved.
    """
    check_count("rank", rank)
    check_rate(dropout)
    sites, whole = _targeted(sites_of(model), targets), _weights_of(model, modules_to_save)
    attach(model, sites, rank, alpha / rank, dropout, rngs)
    keep_whole(model, whole)
    for path, variable in named_variables(model):
        if described(variable).resized and not isinstance(variable, nnx.LoRAParam):
            module = name_of(path, variable).split(".")[-2]
            warnings.warn(
                f"{module} was resized but is frozen, so added tokens learn nothing there. To "
                f"train it, pass modules_to_save=[{module!r}].",
                stacklevel=2,
            )


def _weights_of(model: nnx.Module, modules: Sequence[str]) -> set[str]:
    """The names of the weights inside the modules whose names end so."""
    held = [name_of(*each) for each in named_variables(nnx.state(model, WEIGHTS))]
    names: set[str] = set()
    for module in [modules] if isinstance(modules, str) else modules:
        found = {name for name in held if f".{module}." in f".{name}"}
        if not found:
            raise ValueError(f"No module is called {module!r}. js.summary(model) lists the names.")
        names |= found
    return names


def keep_whole(model: nnx.Module, names: Collection[str]) -> None:
    """Makes the named weights train with the adapters, and be saved with them."""
    _retype(model, nnx.Param, WholeParam, names.__contains__)


def _targeted(sites: list[Site], targets: str | Sequence[str] | None) -> list[Site]:
    sites = [site for site in sites if site.is_called]
    if targets is None or targets == "all-linear":
        return [site for site in sites if site.owner is None and site.name not in CLASSIFIER_HEADS]
    patterns = [targets] if isinstance(targets, str) else list(targets)

    def matches(pattern: str, name: str) -> bool:
        ends = f".{name}".endswith(f".{pattern}")
        return ends or (isinstance(targets, str) and re.fullmatch(pattern, name) is not None)

    for pattern in patterns or [""]:
        if not any(matches(pattern, site.name) for site in sites):
            endings = sorted({site.name.rpartition(".")[2] for site in sites})
            raise ValueError(
                f"No linear layer is called {pattern!r}. There are {', '.join(endings)}."
            )
    return [site for site in sites if any(matches(pattern, site.name) for pattern in patterns)]


def attach(
    model: nnx.Module, sites: list[Site], rank: int, scale: float, dropout: float, rngs: nnx.Rngs
) -> None:
    """Gives each site a new adapter."""
    if adapted(model):
        raise ValueError(
            "The model has adapters already. Call js.merge_lora first, or load it again."
        )
    if not sites:
        raise ValueError(f"{type(model).__name__} has no linear layer from js.layers to adapt.")
    training = any(not getattr(m, "deterministic", True) for _, m in nnx.iter_modules(model))
    for site in sites:
        site.layer.adapter = _new_adapter(site, rank, scale, dropout, rngs)
        site.layer.adapter.dropout.deterministic = not training
    _retype(model, nnx.Param, WholeParam, lambda name: name.split(".")[0] in CLASSIFIER_HEADS)
    recatalogue(model)


def _new_adapter(site: Site, rank: int, scale: float, dropout: float, rngs: nnx.Rngs) -> Adapter:
    options = site.layer.options(rngs) | {"param_dtype": jnp.float32}
    adapter = Adapter(site.kernel, rank, scale, dropout, site.padded_outputs, **options)
    if site.kernel.over_stages:
        adopt(adapter, adapter.layout)
    return adapter


def _retype(model: nnx.Module, old: Any, new: Any, chosen: Callable[[str], bool]) -> None:
    for path, module in nnx.iter_modules(model):
        for name, variable in list(vars(module).items()):
            if type(variable) is old and chosen(name_of(dotted((*path, name)), variable)):
                setattr(module, name, new(variable.get_value(), **variable.get_metadata()))


def adapted(model: nnx.Module) -> list[Site]:
    return [site for site in sites_of(model) if site.layer.adapter is not None]


def without_lora(model: T) -> T:
    """The model with its adapters and dropout off, over the same weights: a reference for DPO."""
    view = eval_view(model)
    for site in adapted(view):
        site.layer.adapter.enabled = False
    return view


def merge_lora(model: nnx.Module) -> None:
    """Adds each adapter into its weight and removes it, in place."""
    sites = adapted(model)
    if not sites:
        raise ValueError("The model has no adapters to merge. Add some, or call js.load_lora.")
    for site in sites:
        layer, adapter = site.layer, site.layer.adapter
        layer.adapter = nnx.data(None)
        is_head = site.owner is not None
        if is_head and site.owner.tied:
            layer = _untie(model, site.owner)  # the adapter changed the head, and not the embedding
        weight = layer.embedding if is_head else layer.kernel
        weight.set_value(_merged(weight, adapter, is_head))
    _retype(model, WholeParam, nnx.Param, lambda _: True)
    recatalogue(model)


def _untie(model: nnx.Module, owner: Any) -> Any:
    owner.untie()
    config = owner.config
    for _, module in nnx.iter_modules(model):
        if isinstance(module, PretrainedModel) and vars(module).get("language_model", 0) is owner:
            module.reconfigure(**{module.text_config_name: config})
    return owner.lm_head


@jit_arrays
def _merged(weight: nnx.Variable, adapter: Adapter, outputs_first: bool) -> jax.Array:
    update = jnp.tensordot(adapter.down[...], adapter.up[...], 1, precision="highest")
    update = (update.T if outputs_first else update) * adapter.scale
    update = jnp.pad(update, [(0, a - b) for a, b in zip(weight.shape, update.shape, strict=True)])
    merged = weight.replace((weight[...] + update).astype(weight.dtype))
    return adapter.layout.pin_variables(merged)[...]
