"""Adding, switching off and merging LoRA adapters."""

import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxshard.core.errors import check_count
from jaxshard.core.param_spec import name_of
from jaxshard.core.rng import check_rate
from jaxshard.core.trees import eval_view, jit_arrays, named_variables
from jaxshard.layers.base import Layer
from jaxshard.layers.lora import Adapter
from jaxshard.layers.precision import float_type
from jaxshard.lora import merging as lora_sums
from jaxshard.lora import modules_to_save as lora_whole
from jaxshard.lora import tokens as lora_tokens
from jaxshard.lora.sites import (
    CLASSIFIER_HEADS,
    Site,
    adapted,
    by_pattern,
    sites_of,
    targeted,
    tied_ends,
    unquantize,
)
from jaxshard.models.naming import WEIGHTS, recatalogue
from jaxshard.stack.layer_stack import adopt

T = TypeVar("T")
M = TypeVar("M", bound=nnx.Module)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What is to train, by the names that transformers has, in which a tied head has its own."""

    adapters: Mapping[str, tuple[int, float]]  # each module's rank and scale
    dropout: float
    dora: bool
    whole: frozenset[str]  # tensors
    tokens: Mapping[str, tuple[int, ...]]
    stays_tied: bool  # though one end, or both, train whole


def add_lora(
    model: nnx.Module,
    *,
    rank: int,
    alpha: float,
    targets: str | Sequence[str] | None = None,
    dropout: float = 0.0,
    modules_to_save: Sequence[str] = (),
    rank_pattern: Mapping[str, int] | None = None,
    alpha_pattern: Mapping[str, float] | None = None,
    use_dora: bool = False,
    trainable_token_indices: lora_tokens.TokenIndices = None,
    ensure_weight_tying: bool | None = None,
    rngs: nnx.Rngs,
) -> None:
    """Adds float32 adapters in place, sharded like their layers. Train with `wrt=nnx.LoRAParam`.

    A classifier's head becomes an `nnx.LoRAParam` too, so that it trains and is saved.

    Args:
        alpha: The update is scaled by `alpha / rank`.
        targets: As in PEFT: a list of endings of transformers' module names, such as "q_proj", or
            one regular expression for whole names. By default every linear layer but the head,
            and any experts, but not their router.
        modules_to_save: Other modules, such as "mask_decoder", that train whole and are saved.
        rank_pattern: Other ranks, by regular expressions for the endings of module names.
        alpha_pattern: Likewise for `alpha`.
        use_dora: Also trains the length of each output's weights.
        trainable_token_indices: Tokens whose rows train, in the embedding and a head tied to it.
            Or a dict of such lists, by module name. Tokens that `resize_token_embeddings` added
            train too, unless this is an empty list.
        ensure_weight_tying: Whether a tied table in `modules_to_save` stays one table. By default
            it does, unless the head is named.
    """
    check_count("rank", rank)
    check_rate(dropout)
    adapters = {}
    for site in targeted(sites_of(model), targets):
        own_rank = by_pattern(rank_pattern, site.peft_name, rank)
        own_alpha = by_pattern(alpha_pattern, site.peft_name, alpha)
        check_count(f"rank_pattern's rank for {site.name}", own_rank)
        if not isinstance(own_alpha, numbers.Real) or not math.isfinite(own_alpha):
            raise ValueError(f"alpha is {own_alpha!r} for {site.name}. Give a finite number.")
        adapters[site.name] = own_rank, float(own_alpha) / own_rank
    whole = lora_whole.weights_inside(model, modules_to_save)
    if ensure_weight_tying is None:
        ensure_weight_tying = not any(f"{h.name}.weight" in whole for _, h in tied_ends(model))
    tokens = lora_tokens.tokens_by_site(model, trainable_token_indices)
    recipe = Recipe(adapters, dropout, use_dora, frozenset(whole), tokens, ensure_weight_tying)
    if trainable_token_indices is None or len(trainable_token_indices):
        trained = {*adapters, *_whole_tables(model, recipe)}
        tokens = lora_tokens.with_added_tokens(model, tokens, trained)
    attach(model, dataclasses.replace(recipe, tokens=tokens), rngs)


def _whole_tables(model: nnx.Module, recipe: Recipe) -> set[str]:
    """The modules that train whole, with both ends of a table that stays tied."""
    saved = {name.removesuffix(".weight") for name in recipe.whole}
    others = lora_whole.aliases(model)
    for embedding, head in tied_ends(model) if recipe.stays_tied else ():
        if any(others.get(name, name) == f"{embedding.name}.weight" for name in recipe.whole):
            saved |= {embedding.name, head.name}
    return saved


def attach(model: nnx.Module, recipe: Recipe, rngs: nnx.Rngs) -> None:
    """Gives the model new adapters, and marks what trains beside them."""
    if adapted(model):
        raise ValueError(
            "The model has adapters already. Call js.merge_lora first, or load it again."
        )
    if not recipe.adapters:
        raise ValueError(f"{type(model).__name__} has no linear layer from js.layers to adapt.")
    bare = [s.name for s in sites_of(model) if s.is_parameter and s.name in recipe.adapters]
    if bare and (recipe.dropout or recipe.dora):
        raise ValueError(
            f"Adapters on experts and routers, such as {bare[0]}, have no dropout and no DoRA, as "
            "in PEFT. Leave those options out, or name other targets."
        )
    saved = {name.removesuffix(".weight") for name in recipe.whole}
    lora_tokens.check_alone(model, recipe.tokens, {*recipe.adapters, *saved})
    for embedding, head in tied_ends(model):
        names = {f"{embedding.name}.weight", f"{head.name}.weight"}
        other_rows = lora_tokens.parts_the_ends(model, recipe.tokens, embedding, head)
        if other_rows or (names & recipe.whole and not recipe.stays_tied):
            lora_whole.untie(model, head.owner)
    unquantize(model, recipe.whole)
    others = lora_whole.aliases(model)
    held = (name_of(*each) for each in named_variables(nnx.state(model, WEIGHTS)))
    heads = {name for name in held if name.split(".")[0] in CLASSIFIER_HEADS}
    lora_whole.keep_whole(model, heads | {others.get(name, name) for name in recipe.whole})
    training = any(not getattr(m, "deterministic", True) for _, m in nnx.iter_modules(model))
    for site in sites_of(model):
        if site.name in recipe.adapters:
            adapter = _new_adapter(site, recipe, rngs)
            adapter.enabled, adapter.dropout.deterministic = site.is_called, not training
            setattr(site.layer, site.attribute, adapter)
        if site.name in recipe.tokens:
            lora_tokens.add_tokens(site, recipe.tokens[site.name], rngs)
    recatalogue(model)


def _new_adapter(site: Site, recipe: Recipe, rngs: nnx.Rngs) -> Adapter:
    options = site.layer.options(rngs) | {"param_dtype": jnp.float32}
    (rank, scale), form = recipe.adapters[site.name], (site.padded, site.looks_up, recipe.dora)
    adapter = Adapter(site.kernel, rank, scale, recipe.dropout, *form, **options)
    if site.kernel.over_stages:
        adopt(adapter, adapter.layout)
    if recipe.dora:
        adapter.magnitude.set_value(_lengths(site.plain_weight, adapter, site.owner is not None))
    return adapter


@jit_arrays
def _lengths(weight: nnx.Variable, adapter: Adapter, outputs_first: bool) -> jax.Array:
    lengths = jnp.linalg.norm(weight[...].astype(jnp.float32), axis=int(outputs_first))
    magnitude = adapter.magnitude.replace(lengths[: adapter.magnitude.shape[0]])
    return adapter.layout.pin_variables(magnitude)[...]


def without_lora(model: T) -> T:
    """The base model in eval mode, over the same arrays: a reference for DPO."""
    view = eval_view(model)
    for site in adapted(view):
        site.adapter.enabled = False
    for site in lora_tokens.with_tokens(view):
        site.layer.tokens.enabled = False
    lora_whole.restore_originals(view)
    return view


def as_base_model(view: M) -> M | None:
    """The plain model that a result of `without_lora` stands for; None for any other model."""
    if not (called := [site for site in adapted(view) if site.is_called]):
        return None
    if any(site.adapter.enabled for site in called):
        return None
    base = nnx.clone(view)
    for site in lora_tokens.with_tokens(base):
        site.layer.tokens = nnx.data(None)
    unquantize(base)
    merge_sites(base, adapted(base))
    return base


def merge_lora(model: nnx.Module, *, dtype: DTypeLike | None = None) -> None:
    """Adds each adapter into its weight and removes it, in place.

    A quantised model becomes an ordinary one, with all its weights in `param_dtype`. If that is a
    16-bit type which the checkpoint chose, and it would round much of the update away, this raises
    and changes nothing.

    Args:
        dtype: "float32" keeps the whole update: a 16-bit model then holds its weights, and
            computes, in float32. The weights' own type accepts the rounding.
    """
    sites = adapted(model)
    if not sites:
        raise ValueError("The model has no adapters to merge. Add some, or call js.load_lora.")
    if dtype is None:
        lora_sums.check_rounding(model, sites)
    elif (dtype := float_type(dtype)) == jnp.float32:
        unquantize(model)
        lora_sums.widen(model, dtype)
    elif all(
        dtype != each.param_dtype for _, each in nnx.iter_modules(model) if isinstance(each, Layer)
    ):
        raise ValueError(
            f"dtype={dtype.name!r} is neither float32 nor the weights' type. Merge in float32, and "
            f"pass dtype={dtype.name!r} to js.save_pretrained."
        )
    for site in lora_tokens.with_tokens(model):
        lora_tokens.merge_tokens(site.layer)
    lora_tokens.forget_added_tokens(model)
    unquantize(model)
    merge_sites(model, sites)
    lora_whole.settle_whole(model)  # last, so that what trained in float32 is rounded once


def merge_sites(model: nnx.Module, sites: list[Site]) -> None:
    adapters = {site.name: site.adapter for site in sites if site.adapter.enabled}
    for site in sites:
        setattr(site.layer, site.attribute, nnx.data(None))
    for embedding, head in tied_ends(model):
        if adapters.keys() & {embedding.name, head.name}:  # an adapter changed one end alone
            lora_whole.untie(model, head.owner)
    for site in sites_of(model):
        if (adapter := adapters.get(site.name)) is not None:
            site.weight.set_value(lora_sums.merged(site.weight, adapter, site.owner is not None))
    recatalogue(model)
