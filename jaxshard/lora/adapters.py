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
from jaxshard.core.rng import check_rate
from jaxshard.core.trees import eval_view, jit_arrays
from jaxshard.layers.base import Layer
from jaxshard.layers.precision import float_type
from jaxshard.lora import merging, tokens
from jaxshard.lora.layers import Adapter, ExpertsAdapter, HeadAdapter, LinearAdapter, LookupAdapter
from jaxshard.lora.modules_to_save import (
    aliases,
    merge_whole,
    restore_originals,
    train_whole,
    untie,
    weights_by_name,
    weights_inside,
)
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
from jaxshard.lora.tokens import TokenIndices, TokensBySite
from jaxshard.models.naming import recatalogue
from jaxshard.sharding.layout import Layout
from jaxshard.stack.layer_stack import adopt

T = TypeVar("T")
M = TypeVar("M", bound=nnx.Module)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What `attach` makes trainable. Both `add_lora` and `load_lora` produce one.

    The names are transformers', in which a tied head has its own.
    """

    adapters: Mapping[str, tuple[int, float]]  # each module's rank and scale
    dropout: float
    dora: bool
    whole: frozenset[str]  # the tensors that train whole
    tokens: TokensBySite
    stays_tied: bool  # a tied table stays one even if it is in `whole`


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
    trainable_token_indices: TokenIndices = None,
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
    adapters: dict[str, tuple[int, float]] = {}
    for site in targeted(model, targets):
        site_rank = by_pattern(rank_pattern, site, rank)
        site_alpha = by_pattern(alpha_pattern, site, alpha)
        check_count(f"rank_pattern's rank for {site.name}", site_rank)
        if not isinstance(site_alpha, numbers.Real) or not math.isfinite(site_alpha):
            raise ValueError(f"alpha is {site_alpha!r} for {site.name}. Give a finite number.")
        adapters[site.name] = site_rank, float(site_alpha) / site_rank
    whole = weights_inside(model, modules_to_save)
    if ensure_weight_tying is None:
        ensure_weight_tying = not any(head.weight_name in whole for _, head in tied_ends(model))
    rows = tokens.tokens_by_site(model, trainable_token_indices)
    if trainable_token_indices is None or len(trainable_token_indices):
        trained = {*adapters, *_whole_modules(model, whole, ensure_weight_tying)}
        rows = tokens.with_added_tokens(model, rows, trained)
    attach(model, Recipe(adapters, dropout, use_dora, whole, rows, ensure_weight_tying), rngs)


def _whole_modules(model: nnx.Module, whole: frozenset[str], stays_tied: bool) -> set[str]:
    """The modules whose weights are in `whole`, with both ends of a table that stays tied."""
    modules, tied = {name.removesuffix(".weight") for name in whole}, aliases(model)
    for embedding, head in tied_ends(model) if stays_tied else ():
        if any(tied.get(name, name) == embedding.weight_name for name in whole):
            modules |= {embedding.name, head.name}
    return modules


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
    saved = _whole_modules(model, recipe.whole, stays_tied=False)
    tokens.check_otherwise_frozen(model, recipe.tokens, {*recipe.adapters, *saved})
    for embedding, head in tied_ends(model):
        trains_apart = not recipe.stays_tied and {embedding.name, head.name} & saved
        if trains_apart or tokens.rows_differ(model, recipe.tokens, embedding, head):
            untie(model, head)
    unquantize(model, recipe.whole)
    heads = {name for name in weights_by_name(model) if name.split(".")[0] in CLASSIFIER_HEADS}
    tied = aliases(model)
    train_whole(model, heads | {tied.get(name, name) for name in recipe.whole})
    training = any(not getattr(m, "deterministic", True) for _, m in nnx.iter_modules(model))
    for site in sites_of(model):
        if site.name in recipe.adapters:
            adapter = _new_adapter(site, recipe, rngs)
            adapter.enabled, adapter.dropout.deterministic = site.is_called, not training
            site.set_adapter(adapter)
        if site.name in recipe.tokens:
            tokens.add_token_rows(site, recipe.tokens[site.name], rngs)
    recatalogue(model)


def _new_adapter(site: Site, recipe: Recipe, rngs: nnx.Rngs) -> Adapter:
    kind: type[Adapter] = ExpertsAdapter if site.experts else LinearAdapter
    if site.is_head or site.looks_up:
        kind = HeadAdapter if site.is_head else LookupAdapter
    rank, scale = recipe.adapters[site.name]
    options = site.layer.options(rngs) | {"param_dtype": jnp.float32}
    adapter = kind(site.kernel, site.padded, rank, scale, recipe.dropout, recipe.dora, **options)
    if site.kernel.over_stages:
        adopt(adapter, adapter.layout)
    if (magnitude := adapter.magnitude) is not None:
        magnitude.set_value(_norms(site.plain_weight(), site.is_head, magnitude, adapter.layout))
    return adapter


@jit_arrays
def _norms(
    weight: nnx.Variable, outputs_first: bool, magnitude: nnx.Variable, layout: Layout
) -> jax.Array:
    """The norm of each output's weights, sharded as `magnitude`. With it DoRA changes nothing."""
    norms = jnp.linalg.norm(weight[...].astype(jnp.float32), axis=int(outputs_first))
    return layout.pin_variables(magnitude.replace(norms[: magnitude.shape[0]]))[...]


def without_lora(model: T) -> T:
    """The base model in eval mode, over the same arrays: a reference for DPO."""
    view = eval_view(model)
    for adapter in adapted(view).values():
        adapter.enabled = False
    for rows in tokens.token_rows(view).values():
        rows.enabled = False
    restore_originals(view)
    return view


def as_base_model(view: M) -> M | None:
    """For a result of `without_lora`, a copy with no adapters. For any other model, None."""
    called = [adapter for site, adapter in adapted(view).items() if site.is_called]
    if not called or any(adapter.enabled for adapter in called):
        return None
    base = nnx.clone(view)
    for site in tokens.token_rows(base):
        site.layer.tokens = nnx.data(None)
    unquantize(base)
    merging.merge_sites(base, adapted(base))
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
    if not (adapters := adapted(model)):
        raise ValueError("The model has no adapters to merge. Add some, or call js.load_lora.")
    if dtype is None:
        merging.check_rounding(model, adapters)
    elif (dtype := float_type(dtype)) == jnp.float32:
        unquantize(model)
        merging.widen(model)
    elif all(dtype != m.param_dtype for _, m in nnx.iter_modules(model) if isinstance(m, Layer)):
        raise ValueError(
            f"dtype={dtype.name!r} is neither float32 nor the weights' type. Merge in float32, and "
            f"pass dtype={dtype.name!r} to js.save_pretrained."
        )
    tokens.merge_token_rows(model)
    unquantize(model)
    merging.merge_sites(model, adapters)
    merge_whole(model)  # last, so that what trained in float32 is rounded once
