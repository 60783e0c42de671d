"""Rewriting a checkpoint in another format, a tensor at a time."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax.typing import DTypeLike

from jaxshard.core.errors import printable_errors
from jaxshard.core.paths import local_path
from jaxshard.io import experts
from jaxshard.io.added_tokens import warn_of_short_tokenizer, without_short_tokenizer
from jaxshard.io.carried import tensors_to_save
from jaxshard.io.companions import digest
from jaxshard.io.configs import (
    build_config,
    config_content,
    exported_tensors,
    overridden,
    settle,
    spelt_both_ways,
    with_dtype,
)
from jaxshard.io.folders import MODEL, check_target, write_folder
from jaxshard.io.formats import orbax_format, safetensors_format
from jaxshard.io.formats.json_files import json_bytes
from jaxshard.io.formats.tensors import Tensor, cast
from jaxshard.io.generation_settings import check_fetched, with_generation_settings
from jaxshard.io.load import abstract_model, from_pretrained
from jaxshard.io.matching import match_tensors, rounded, stored_dtype, without_ignored
from jaxshard.io.saved_files import files_for, with_source_tokenizer
from jaxshard.io.source import CONFIG, SOURCE_TOKENIZER, Source
from jaxshard.layers.precision import float_type
from jaxshard.lora.adapters import merge_lora
from jaxshard.models.registry import architecture_of


def convert(source: str | os.PathLike, folder: str | os.PathLike, **options: Any) -> None:
    """Rewrites a checkpoint as an Orbax folder, with every tensor under its own name."""
    _rewrite(source, folder, orbax_format.write, **options)


def export(
    source: str | os.PathLike | Source,
    folder: str | os.PathLike,
    *,
    max_shard_size: int | str = "5GB",
    fused_experts: bool = False,
    **options: Any,
) -> None:
    """Rewrites a checkpoint as a Hugging Face folder. Only experts may change their names."""
    max_bytes = safetensors_format.shard_bytes(max_shard_size)
    write = functools.partial(safetensors_format.write, max_bytes=max_bytes)
    spell = experts.fused if fused_experts else experts.separate
    _rewrite(source, folder, write, spell=spell, **options)


@printable_errors()
def _rewrite(
    source: Any,
    folder: Any,
    write: Callable[..., None],
    *,
    spell: Callable[..., dict[str, Tensor]] | None = None,
    dtype: DTypeLike | None = None,
    overwrite: bool = False,
    layout: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    ignore_tensors: Sequence[str] | str = (),
    **hub_options: Any,
) -> None:
    dtype, overrides = None if dtype is None else float_type(dtype), overrides or {}
    target, found = local_path(folder), Source.find(source, overrides, layout, **hub_options)
    for each in (found.folder, found.adapter):
        check_target(target, MODEL, overwrite, each)
    converted = (target / orbax_format.MANIFEST).exists()
    if not overwrite and (target / CONFIG).exists() and converted != (write is orbax_format.write):
        raise FileExistsError(
            f"{target} holds a model in the other format. Are SRC and OUT swapped? To replace it, "
            "pass --overwrite."
        )
    read = functools.partial(_merged, dtype=dtype) if found.adapter else _checked
    model, content, tensors = read(found, overrides, ignore_tensors)
    tensors = tensors if spell is None else spell(model, tensors)
    check_fetched(model, found.files, found.provenance)
    own = with_generation_settings(found.files, found.config, overrides)
    config = json_bytes(with_dtype(content, dtype) | {SOURCE_TOKENIZER: digest(own)})

    def files() -> dict[str, bytes]:
        source = found.adapter or found.folder
        chosen = files_for(target, own, content, overwrite, source, found.name)
        chosen = with_source_tokenizer(chosen, model, found.provenance)
        return without_short_tokenizer(chosen, model, target) | {CONFIG: config}

    write_folder(target, MODEL, files, cast(tensors, dtype), write, overwrite)
    warn_of_short_tokenizer(model, target)


def _checked(
    found: Source, overrides: Mapping[str, Any], ignore: Sequence[str] | str
) -> tuple[Any, dict, dict[str, Tensor]]:
    content = overridden(found.config, overrides)
    config = build_config(content, {})
    settle(config, lambda: found.tensors, content)
    model = abstract_model(config)
    matched = match_tensors(model, found.tensors, ignore=ignore)
    tensors = without_ignored(found.tensors, ignore, model.base_prefix)
    # transformers 4 needs a tower's prefix, and a tied tensor under its first name.
    tensors = {model.file_prefix * (name in matched) + name: t for name, t in tensors.items()}
    for own in {*model.tied_names().values(), *model.copies}:
        if not tensors.keys() & {own, own.removeprefix(f"{model.base_prefix}.")}:
            tensors[own] = matched[own]
    return model, spelt_both_ways(content, config), exported_tensors(config, tensors)


def _merged(
    found: Source,
    overrides: Mapping[str, Any],
    ignore: Sequence[str] | str,
    dtype: DTypeLike | None,
) -> tuple[Any, dict, dict[str, Tensor]]:
    """An adapter is added into its base model, which takes the whole model in memory."""
    stored = stored_dtype(rounded(found.tensors, found.provenance.rounded_to, ()))
    # So that the sum is rounded once, to the type that was asked for.
    wide = None if dtype is None or dtype == stored else "float32"
    model = from_pretrained(found, param_dtype=wide, ignore_tensors=ignore, **overrides)
    merge_lora(model, dtype=None if dtype is None else model.param_dtype)
    content = config_content(model.config, architecture_of(model), model.param_dtype)
    return model, content, exported_tensors(model.config, tensors_to_save(model))
