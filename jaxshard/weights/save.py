"""Writing a model as a Hugging Face folder."""

import functools
import os
import warnings
from pathlib import Path

import jax
from flax import nnx
from jax.typing import DTypeLike

from jaxshard.annotations import Config
from jaxshard.formats import safetensors_format
from jaxshard.formats.json_files import json_bytes, read_json
from jaxshard.formats.tensors import cast
from jaxshard.layers.precision import float_type
from jaxshard.layers.quantised import method_of
from jaxshard.models.base import PretrainedModel
from jaxshard.models.registry import architecture_of
from jaxshard.paths import local_path
from jaxshard.training.lora import adapted
from jaxshard.weights import staging
from jaxshard.weights.carried import tensors_to_save
from jaxshard.weights.configs import config_content, exported_tensors
from jaxshard.weights.experts import fused, separate
from jaxshard.weights.folders import MODEL, is_same, write_folder
from jaxshard.weights.generation_settings import generation_files, has_new_settings, with_end_token
from jaxshard.weights.matching import stored_dtype
from jaxshard.weights.source import (
    COMPANIONS,
    CONFIG,
    TOKENIZER_FILES,
    read_files,
    with_other_files,
)


def save_pretrained(
    model: PretrainedModel,
    folder: str | os.PathLike,
    *,
    dtype: DTypeLike | None = None,
    max_shard_size: int | str = "5GB",
    overwrite: bool = False,
    fused_experts: bool = False,
) -> None:
    """Writes a folder that transformers opens, with the model's `generation_config`, and the
    source's tokenizer and other files.

    A model that is there already is replaced, but a tokenizer that was saved there stays. It takes
    `overwrite=True` to write over the model's source or into a folder of other
    things. Outside the source, that replaces the tokenizer too.

    Each expert of a mixture gets tensors of its own, which transformers 4 and 5 read. With
    `fused_experts`, a layer's share two, which only version 5 reads.

    With several processes all must call this, and the first one writes.
    """
    if not isinstance(model, PretrainedModel):
        raise TypeError(
            f"A {type(model).__name__} has no transformers class to open it. Save the jaxshard "
            "model inside it, or take js.state_dict(model)."
        )
    if adapted(model):
        raise ValueError(
            "The model has LoRA adapters, which a transformers folder cannot hold. Call "
            "js.merge_lora(model) first, or save them alone with js.save_lora."
        )
    if method := method_of(model):
        raise ValueError(
            f"The model is quantised ({method}), so the folder would be a coarser copy of its "
            "source at full size. Load it without quantize to save it, or use js.Checkpoints."
        )
    if len(jax.tree.leaves(model)) > len(jax.tree.leaves(nnx.state(model))):
        raise ValueError(
            "The model holds one weight in two places, which its config does not say. Put an "
            "nnx.clone in one of them."
        )
    target, max_bytes = local_path(folder), safetensors_format.shard_bytes(max_shard_size)
    dtype = None if dtype is None else float_type(dtype)
    tensors = (fused if fused_experts else separate)(model, cast(tensors_to_save(model), dtype))
    tensors = exported_tensors(model.config, tensors)
    stored = stored_dtype(tensors, model.float32_parts)
    config = with_end_token(config_content(model.config, architecture_of(model), stored), model)

    write = functools.partial(safetensors_format.write, max_bytes=max_bytes)
    settings = generation_files(model)
    files = files_for(target, model.origin.files | settings, config, overwrite, model.origin.folder)
    if has_new_settings(model):  # otherwise a file that was put in a fresh folder stays
        files |= settings
    files |= {CONFIG: json_bytes(config)}
    write_folder(target, MODEL, files, tensors, write, overwrite, model.origin.folder)


def files_for(
    folder: Path, files: dict[str, bytes], config: Config, overwrite: bool, source: Path | None
) -> dict[str, bytes]:
    """A tokenizer in the folder is the user's own, unless it came with another kind of model."""
    staging.finish_interrupted(folder)
    if overwrite and not is_same(folder, source):
        return dict(files)
    there, tokenizer = read_files(folder, COMPANIONS), read_files(folder, TOKENIZER_FILES)
    if (folder / CONFIG).is_file():
        try:
            before = read_json(folder / CONFIG)
        except ValueError:
            return dict(files)
        if before.get("model_type") != config["model_type"]:
            return dict(files)
        there = tokenizer
        if not overwrite and any(files.get(name) != content for name, content in there.items()):
            warnings.warn(
                f"Kept the tokenizer in {folder}, which differs from the one that the model came "
                "with. To replace it, pass --overwrite (overwrite=True in Python).",
                stacklevel=3,
            )
    return with_other_files(files, there)
