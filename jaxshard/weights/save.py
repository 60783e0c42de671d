"""Writing models and checkpoints: Hugging Face folders and converted ones."""

import fnmatch
import functools
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jax.typing import DTypeLike

from jaxshard.layers.precision import float_type
from jaxshard.models.base import PretrainedModel
from jaxshard.models.registry import architecture_of
from jaxshard.training.lora import adapted
from jaxshard.weights import orbax_format, safetensors_format
from jaxshard.weights.configs import build_config, config_content, with_dtype
from jaxshard.weights.folders import MODEL, check_target, write_folder
from jaxshard.weights.json_files import json_bytes, read_json
from jaxshard.weights.load import abstract_model
from jaxshard.weights.matching import match_tensors, stored_dtype
from jaxshard.weights.parameters import stored_tensors
from jaxshard.weights.source import COMPANIONS, CONFIG, TOKENIZER_FILES, Source, read_files
from jaxshard.weights.t5_head import settle_head, with_stored_head
from jaxshard.weights.tensors import Tensor


def save_pretrained(
    model: Any,
    folder: str | os.PathLike,
    *,
    dtype: DTypeLike | None = None,
    max_shard_size: int | str = "5GB",
    overwrite: bool = False,
) -> None:
    """Writes a folder that transformers opens, with the source's tokenizer and other files.

    A model that is there already is replaced, but a tokenizer that was saved there stays. With
    `overwrite=True` it does not, and the folder may hold other things, which stay.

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
    target, max_bytes = Path(folder).expanduser(), safetensors_format.shard_bytes(max_shard_size)
    tensors = {
        model.file_prefix + name: t for name, t in _cast(stored_tensors(model), dtype).items()
    }
    tensors = with_stored_head(model.config, tensors)
    stored = stored_dtype(tensors, model.float32_parts)
    config = config_content(model.config, architecture_of(model), stored)

    write = functools.partial(safetensors_format.write, max_bytes=max_bytes)
    files = (
        model.origin.files
        if overwrite
        else _with_files_saved_before(model.origin.files, target, config)
    )
    write_folder(target, MODEL, files | {CONFIG: json_bytes(config)}, tensors, write, overwrite)


def _with_files_saved_before(
    files: dict[str, bytes], folder: Path, config: Any
) -> dict[str, bytes]:
    """A tokenizer in the folder is the user's own, unless it came with another kind of model."""
    there, tokenizer = read_files(folder, COMPANIONS), read_files(folder, TOKENIZER_FILES)
    if (folder / CONFIG).is_file():
        try:
            before = read_json(folder / CONFIG)
        except ValueError:
            return files
        if before.get("model_type") != config["model_type"]:
            return files
        there = tokenizer
        if any(files.get(name) != content for name, content in tokenizer.items()):
            warnings.warn(
                f"Kept the tokenizer in {folder}, which differs from the one that the model came "
                "with. To replace it, pass overwrite=True.",
                stacklevel=3,
            )
    if tokenizer:  # two tokenizers' files must not mix
        files = {
            n: c
            for n, c in files.items()
            if not any(fnmatch.fnmatch(n, p) for p in TOKENIZER_FILES)
        }
    return files | there


def convert(
    source: str | os.PathLike,
    folder: str | os.PathLike,
    *,
    dtype: DTypeLike | None = None,
    overwrite: bool = False,
    **hub_options: Any,
) -> None:
    """Rewrites a checkpoint as an Orbax folder, with every tensor under its own name."""
    _rewrite(source, folder, dtype, overwrite, hub_options, orbax_format.write)


def export(
    source: str | os.PathLike,
    folder: str | os.PathLike,
    *,
    dtype: DTypeLike | None = None,
    max_shard_size: int | str = "5GB",
    overwrite: bool = False,
) -> None:
    """Rewrites a checkpoint as a Hugging Face folder, with every tensor under its own name."""
    max_bytes = safetensors_format.shard_bytes(max_shard_size)
    write = functools.partial(safetensors_format.write, max_bytes=max_bytes)
    _rewrite(source, folder, dtype, overwrite, {}, write)


def _rewrite(
    source: Any,
    folder: Any,
    dtype: Any,
    overwrite: bool,
    hub_options: Any,
    write: Callable[..., None],
) -> None:
    dtype = None if dtype is None else float_type(dtype)
    found, target = Source.find(source, **hub_options), Path(folder).expanduser()
    check_target(target, MODEL, overwrite, found.folder)
    converted = (target / orbax_format.MANIFEST).exists()
    if not overwrite and (target / CONFIG).exists() and converted != (write is orbax_format.write):
        raise FileExistsError(
            f"{target} holds a model in the other format. Are SRC and OUT swapped? To replace it, "
            "pass --overwrite."
        )
    config = build_config(found.config, {})
    settle_head(config, found.tensors, found.config)
    match_tensors(abstract_model(config), found.tensors)
    files = found.companions() | {CONFIG: json_bytes(with_dtype(found.config, dtype))}
    write_folder(target, MODEL, files, _cast(found.tensors, dtype), write, overwrite)


def _cast(tensors: Mapping[str, Tensor], dtype: Any) -> dict[str, Tensor]:
    dtype = None if dtype is None else float_type(dtype)
    return {name: tensor.astype(dtype, name) for name, tensor in tensors.items()}
