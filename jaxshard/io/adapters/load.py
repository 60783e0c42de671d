"""Loading a PEFT folder into a model."""

import dataclasses
import os
import warnings
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxshard.core.errors import printable_errors
from jaxshard.core.param_spec import update_spec
from jaxshard.core.text import some
from jaxshard.io import configs
from jaxshard.io.adapters import experts as expert_adapters
from jaxshard.io.adapters.base_record import BaseRecord
from jaxshard.io.companions import has_vocabulary, read_files, with_other_files
from jaxshard.io.formats import peft_format
from jaxshard.io.formats.tensors import Tensor
from jaxshard.io.generation_settings import settings_after
from jaxshard.io.matching import check_tensor
from jaxshard.io.parameters import StoredParameter, stored_parameters, stored_tensors
from jaxshard.io.source import adapter_folder
from jaxshard.lora import adapters as lora
from jaxshard.lora.modules_to_save import aliases
from jaxshard.lora.sites import (
    CLASSIFIER_HEADS,
    Site,
    by_pattern,
    is_named,
    sites_of,
    tied_ends,
    unquantize,
)
from jaxshard.lora.tokens import tokens_by_site
from jaxshard.models.base import PretrainedModel
from jaxshard.models.registry import classes_of
from jaxshard.models.vocabulary import resize_token_embeddings, trust_tokenizer

_SHAPE_CURE = (
    "Load the model that the adapter was trained on, with the same num_labels; for a larger "
    "vocabulary, call js.resize_token_embeddings first."
)


@dataclasses.dataclass
class _Fit:
    """A folder, as it applies to one model."""

    recipe: lora.Recipe
    frozen: dict[str, Tensor]  # what replaces weights of the base model
    trained: dict[str, Tensor]


@printable_errors()
def load_lora(
    model: nnx.Module,
    folder: str | os.PathLike,
    *,
    rngs: nnx.Rngs | None = None,
    allow_changes: bool | Collection[str] = False,
    **hub_options: Any,
) -> None:
    """Adds the adapters of a PEFT folder, or of a hub id, to the model in place.

    The model also takes on the folder's tokenizer, processor and generation settings.

    Args:
        rngs: Seeds the adapters' dropout.
        allow_changes: Config fields, such as "rope_theta", that may differ from the overrides
            with which the adapter was trained; or True for all.
        **hub_options: `revision`, `token`, `cache_dir`, `subfolder` and `local_files_only`.
    """
    source = adapter_folder(folder, **hub_options)
    if not isinstance(model, PretrainedModel):
        put_adapter(model, source, rngs)
        return
    if allow_changes is not True:
        _check_overrides(model, source, allow_changes or ())
    files = with_other_files(model.origin.files, read_files(source))
    if configs.resizes_images(model.origin.provenance.overrides):
        files = configs.with_image_size(files, model)
    settings = settings_after(model, files)
    put_adapter(model, source, rngs)
    model.generation_config = settings  # first, since this parts its origin from its clones'
    model.origin.files = files


def _check_overrides(model: PretrainedModel, source: Path, allowed: Collection[str]) -> None:
    if not (overrides := BaseRecord.read(source).overrides):
        return
    allowed = [allowed] if isinstance(allowed, str) else allowed
    changes = {
        name: f"{name} was {trained!r} and is {own!r}"
        for name, (trained, own) in configs.unmet(model.config, overrides).items()
        if not any(f".{each}." in f".{name}." for each in allowed)
    }
    if changes:
        names = sorted({*allowed, *(name.rpartition(".")[2] for name in changes)})
        raise ValueError(
            f"{source} was trained with another config: {'; '.join(changes.values())}. Load the "
            "base model with those values, or open the adapter with js.from_pretrained. If the "
            f"change is meant, pass allow_changes={names}."
        )


def put_adapter(model: nnx.Module, source: Path, rngs: nnx.Rngs | None) -> None:
    """Adds the tensors of a PEFT folder to the model."""
    fit, arrays = _fitted(model, source), dict[int, jax.Array]()

    def read_once(parameter: StoredParameter, tensor: Tensor) -> jax.Array:
        if id(tensor) not in arrays:
            check_tensor(parameter.name, tensor, parameter.stored_shape, _SHAPE_CURE)
            sharding = parameter.variable.get_value().sharding
            narrowed = tensor.astype(parameter.variable.get_value().dtype, parameter.name)
            arrays[id(tensor)] = parameter.load(
                narrowed, sharding if hasattr(sharding, "mesh") else None
            )
        return arrays[id(tensor)]

    # On a copy first, so that a folder that does not fit leaves the model as it was.
    for each in (nnx.clone(model), model):
        unquantize(each, fit.frozen)
        _fill(each, fit.frozen, read_once, source)
        before = {parameter.name for parameter in stored_parameters(each)}
        lora.attach(each, fit.recipe, nnx.Rngs(0) if rngs is None else rngs)
        new = {p.name for p in stored_parameters(each) if peft_format.module_of(p.name) != p.name}
        if lacking := new - before - fit.trained.keys():
            raise ValueError(f"{source} lacks {some(sorted(lacking))}. Save the adapter again.")
        _fill(each, _without_copies(each, fit.trained, source), read_once, source)
    if has_vocabulary(read_files(source)):
        trust_tokenizer(model)


def _fill(
    model: nnx.Module, tensors: dict[str, Tensor], read: Callable[..., jax.Array], source: Path
) -> None:
    parameters = {parameter.name: parameter for parameter in stored_parameters(model)}
    if unknown := sorted(tensors.keys() - parameters.keys()):
        raise ValueError(
            f"{source} holds {some(unknown)}, which nothing in this model takes. If this is its "
            "base model, merge it with PEFT's merge_and_unload, and load the result."
        )
    for name, tensor in tensors.items():
        variable = parameters[name].variable
        variable.set_value(read(parameters[name], tensor))
        if not isinstance(variable, nnx.LoRAParam):
            update_spec(variable, from_adapter=True)


def _fitted(model: nnx.Module, source: Path) -> _Fit:
    config, contents = peft_format.read_config(source), peft_format.read_tensors(source)
    peft_format.check_known_keys(config, source)
    sites = sites_of(model)
    _check_parameter_targets(sites, config, source)
    config, contents.adapters = expert_adapters.from_peft(sites, config, contents.adapters, source)
    whole, frozen = _whole_and_frozen(model, config, contents)
    stays_tied = _is_our_first_form(config)
    for embedding, head in tied_ends(model) if config.get("ensure_weight_tying") else ():
        own, copy = (f"{site.name}.weight" for site in (embedding, head))
        if stays_tied := _same(whole.get(own), contents.weights.get(copy)):
            frozen.pop(copy, None)
        if f"{embedding.name}.lora_embedding_A" in contents.adapters:
            warnings.warn(
                f"{source} ties the adapters of {embedding.name} and {head.name}. They give "
                "PEFT's outputs here, but further training moves them apart.",
                stacklevel=4,
            )
    recipe = lora.Recipe(
        _ranks_and_scales(model, config, contents.adapters, source),
        config.get("lora_dropout") or 0.0,
        bool(config.get("use_dora")),
        frozenset(whole),
        tokens_by_site(model, config.get("trainable_token_indices")),
        stays_tied,
    )
    copies = {name.removesuffix(".weight") for name in aliases(model)} - {*recipe.tokens}
    copied_rows = {f"{module}.{peft_format.TOKEN_ROWS}" for module in copies}
    adapters = {name: t for name, t in contents.adapters.items() if name not in copied_rows}
    return _Fit(recipe, _without_copies(model, frozen, source), adapters | whole)


def _check_parameter_targets(sites: list[Site], config: dict[str, Any], source: Path) -> None:
    others = [f"{site.name}.weight" for site in sites if not site.is_parameter]
    targets = config.get("target_parameters") or ()
    if unknown := [name for name in others if is_named(name, targets)]:
        raise ValueError(
            f"{source} uses target_parameters for {some(unknown)}, and that is supported only for "
            "experts and routers. Merge it with PEFT's merge_and_unload, and load the result."
        )


def _is_our_first_form(config: dict[str, Any]) -> bool:
    """`save_lora` once left this key out, and listed no saved module but a classifier's head."""
    listed = set(config.get("modules_to_save") or ())
    return "init_lora_weights" not in config and listed <= set(CLASSIFIER_HEADS)


def _whole_and_frozen(
    model: nnx.Module, config: dict[str, Any], contents: peft_format.Contents
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """A weight in the file trains, unless it is a table that PEFT only carries along."""
    others, saved = aliases(model), config.get("modules_to_save") or ()
    tables = {f"{site.name}.weight": site for site in sites_of(model) if site.is_vocabulary}
    whole, frozen = dict[str, Tensor](), dict(contents.originals)
    for name, tensor in contents.weights.items():
        site = tables.get(name)
        is_saved = any(f".{module}." in f".{name}" for module in saved)
        if site is None or _is_our_first_form(config) or (is_saved and site.is_called):
            whole[name] = tensor
        elif not is_saved:
            frozen[name] = tensor
    for own in tables:  # a table that transformers looks up under other names alone
        copies = [name for name in others if others[name] == own and name not in tables]
        if copies and all(name in whole for name in copies):
            whole[own] = whole.pop(copies[0])
    return whole, frozen


def _ranks_and_scales(
    model: nnx.Module, config: dict[str, Any], tensors: dict[str, Tensor], source: Path
) -> dict[str, tuple[int, float]]:
    modules = {peft_format.module_of(name) for name in tensors if ".lora_" in name}
    found = {}
    for site in (site for site in sites_of(model) if site.name in modules):
        rank = by_pattern(config.get("rank_pattern"), site.peft_name, config["r"])
        alpha = by_pattern(config.get("alpha_pattern"), site.peft_name, config.get("lora_alpha", 8))
        for leaf in ("lora_A.weight", "lora_embedding_A"):  # before anything that large is built
            if (down := tensors.get(f"{site.name}.{leaf}")) and down.shape[-2:-1] != (rank,):
                raise ValueError(
                    f"{site.name}.{leaf} has shape {down.shape} in {source}, but r and "
                    f"rank_pattern give it rank {rank}. Correct {peft_format.CONFIG}."
                )
        found[site.name] = rank, alpha / (rank**0.5 if config.get("use_rslora") else rank)
    if not found:
        raise ValueError(
            f"{source} adapts {some(sorted(tensors), 2)}, which {type(model).__name__} does not "
            "have. Load the model, and the class, that the adapter was trained on."
        )
    return found


def _without_copies(
    model: nnx.Module, stored: dict[str, Tensor], source: Path
) -> dict[str, Tensor]:
    """Each tensor under the one name that the model holds it under."""
    tensors, others = dict(stored), aliases(model)
    heads = {f"{head.name}.weight" for _, head in tied_ends(model)}
    for alias in sorted(others.keys() & stored.keys()):
        tensor, own = tensors.pop(alias), others[alias]
        if alias in heads:
            tensors.setdefault(own, tensor)
        if not _same(tensor, tensors.get(own) or stored_tensors(model)[own]):
            raise ValueError(
                f"{source} holds {alias!r} with other values than {own!r}, and here they are one "
                "tensor. Train the adapter without that module in modules_to_save."
            )
    return tensors


def _same(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return False
    return first is second or np.array_equal(first.read().astype(second.dtype), second.read())


def adapter_tensors(folder: Path) -> dict[str, Tensor]:
    """The weights that a PEFT folder holds whole."""
    contents = peft_format.read_tensors(folder)
    return contents.originals | contents.weights


def for_adapter(
    folder: Path, base: dict[str, Any], cls: Any, overrides: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The class and the config overrides with which an adapter's base model was loaded."""
    config, tensors = peft_format.read_config(folder), adapter_tensors(folder)
    task, name = config.get("task_type"), (config.get("auto_mapping") or {}).get("base_model_class")
    family = classes_of(base["model_type"])
    cls = cls or next(
        (c for c in family if (c.peft_task == task if task else c.__name__ == name)), None
    )
    head = next(filter(None, (tensors.get(f"{n}.weight") for n in CLASSIFIER_HEADS)), None)
    return cls, overrides if head is None else {"num_labels": head.shape[0]} | overrides


def fit_vocabulary(model: nnx.Module, folder: Path) -> None:
    """Resizes the vocabulary to that of any table which the adapter was saved with."""
    tensors, tables = adapter_tensors(folder), [s for s in sites_of(model) if s.is_vocabulary]
    held = [site for site in tables if f"{site.name}.weight" in tensors]
    size = tensors[f"{held[0].name}.weight"].shape[0] if held else None
    if size is None or size == held[0].layer.num_embeddings:
        return
    lacking = [s.name for s in tables if not any(s.layer is each.layer for each in held)]
    if lacking and size > held[0].layer.num_embeddings:
        raise ValueError(
            f"{folder} has {size} tokens, but no rows for the added ones in {lacking[0]}. Save it "
            "in PEFT with save_embedding_layers=True. To start those rows at the mean instead, "
            f"load the base model, and call js.resize_token_embeddings(model, {size}) and "
            "js.load_lora."
        )
    resize_token_embeddings(model, size)
