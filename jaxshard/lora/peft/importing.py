"""Working out what a PEFT config and its tensors mean for one of our models."""

import warnings
from pathlib import Path

import numpy as np
from flax import nnx

from jaxshard.core.tensors import Tensor
from jaxshard.core.text import some
from jaxshard.lora.adapters import Recipe
from jaxshard.lora.modules_to_save import aliases
from jaxshard.lora.peft import experts
from jaxshard.lora.peft.config import CONFIG, MERGE_IN_PEFT, PeftConfig
from jaxshard.lora.peft.names import (
    DOWN,
    LOOKUP_DOWN,
    TOKEN_ROWS,
    Contents,
    has_part,
    is_named,
    module_of,
)
from jaxshard.lora.sites import (
    CLASSIFIER_HEADS,
    Site,
    by_pattern,
    sites_of,
    tied_ends,
    vocabulary_sites,
)
from jaxshard.lora.tokens import tokens_by_site


def plan_import(
    model: nnx.Module, config: PeftConfig, contents: Contents, folder: Path
) -> tuple[dict[str, Tensor], Recipe, dict[str, Tensor]]:
    """The frozen tensors to set, such as a resized table; what to attach; the trained tensors.

    Raises if the folder needs what we lack. The model is not changed.
    """
    sites = sites_of(model)
    modules = [site.weight_name for site in sites if not site.is_parameter]
    if unknown := [name for name in modules if is_named(name, config.target_parameters or ())]:
        raise ValueError(
            f"{folder} uses target_parameters for {some(unknown)}, and that is supported only for "
            f"experts and routers. Merge it {MERGE_IN_PEFT}"
        )
    config, adapters = experts.from_peft(sites, config, contents.adapters, folder)
    whole, frozen = _whole_and_frozen(model, config, contents)
    stays_tied = _is_from_first_release(config)
    for embedding, head in tied_ends(model) if config.ensure_weight_tying else ():
        tables = whole.get(embedding.weight_name), contents.weights.get(head.weight_name)
        if stays_tied := same_values(*tables):
            frozen.pop(head.weight_name, None)
        if f"{embedding.name}.{LOOKUP_DOWN}" in adapters:
            warnings.warn(
                f"{folder} ties the adapters of {embedding.name} and {head.name}. They give "
                "PEFT's outputs here, but further training moves them apart.",
                stacklevel=4,
            )
    recipe = Recipe(
        _ranks_and_scales(model, sites, config, adapters, folder),
        config.lora_dropout or 0.0,
        bool(config.use_dora),
        frozenset(whole),
        tokens_by_site(model, config.trainable_token_indices),
        stays_tied,
    )
    # PEFT repeats the embedding's token rows for each module that is tied to it.
    for module in {name.removesuffix(".weight") for name in aliases(model)} - {*recipe.tokens}:
        adapters.pop(f"{module}.{TOKEN_ROWS}", None)
    return frozen, recipe, adapters | whole


def _is_from_first_release(config: PeftConfig) -> bool:
    """Our first `save_lora` wrote no `init_lora_weights`, and listed only a classifier's head.

    Every whole weight in such a file trained, and a tied table stayed tied.
    """
    return config.init_lora_weights is None and {*(config.modules_to_save or ())} <= {
        *CLASSIFIER_HEADS
    }


def _whole_and_frozen(
    model: nnx.Module, config: PeftConfig, contents: Contents
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Splits the file's whole weights. They train, but for a table that PEFT only carries along."""
    tables = {site.weight_name: site for site in vocabulary_sites(model)}
    whole, frozen = {}, dict(contents.originals)
    for name, tensor in contents.weights.items():
        site, is_saved = tables.get(name), has_part(name, config.modules_to_save or ())
        if site is None or _is_from_first_release(config) or (is_saved and site.is_called):
            whole[name] = tensor
        elif not is_saved:
            frozen[name] = tensor
    tied = aliases(model)
    for table in tables:  # such as T5's, which transformers looks up only under its aliases
        copies = [alias for alias in tied if tied[alias] == table and alias not in tables]
        if copies and all(name in whole for name in copies):
            whole[table] = whole.pop(copies[0])
    return whole, frozen


def _ranks_and_scales(
    model: nnx.Module,
    sites: list[Site],
    config: PeftConfig,
    tensors: dict[str, Tensor],
    folder: Path,
) -> dict[str, tuple[int, float]]:
    modules = {module_of(name) for name in tensors if ".lora_" in name}
    found = {}
    for site in (site for site in sites if site.name in modules):
        rank = by_pattern(config.rank_pattern, site, config.r)
        alpha = by_pattern(config.alpha_pattern, site, config.lora_alpha)
        for leaf in (DOWN, LOOKUP_DOWN):  # checked now, before a wrong rank allocates anything
            if (down := tensors.get(f"{site.name}.{leaf}")) and down.shape[-2:-1] != (rank,):
                raise ValueError(
                    f"{site.name}.{leaf} has shape {down.shape} in {folder}, but r and "
                    f"rank_pattern give it rank {rank}. Correct {CONFIG}."
                )
        found[site.name] = rank, alpha / rank**config.rank_exponent
    if not found:
        raise ValueError(
            f"{folder} adapts {some(sorted(tensors), 2)}, which {type(model).__name__} does not "
            "have. Load the model, and the class, that the adapter was trained on."
        )
    return found


def same_values(first: Tensor | None, second: Tensor | None) -> bool:
    """Whether both exist and are equal, in the type of the second."""
    if first is None or second is None:
        return False
    return first is second or np.array_equal(first.read().astype(second.dtype), second.read())
