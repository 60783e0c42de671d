"""Writing models and checkpoints: Hugging Face folders and converted ones."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.typing import DTypeLike

from jaxshard.layers.precision import float_type
from jaxshard.models.base import PretrainedModel
from jaxshard.models.registry import architecture_of
from jaxshard.weights import orbax_format, safetensors_format
from jaxshard.weights.configs import build_config, config_content, with_dtype
from jaxshard.weights.folders import check_target, replacing
from jaxshard.weights.json_files import json_bytes
from jaxshard.weights.load import abstract_model
from jaxshard.weights.matching import match_tensors, stored_dtype
from jaxshard.weights.parameters import stored_tensors
from jaxshard.weights.source import CONFIG, Source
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

    A model that is there already is replaced. A folder of other things needs `overwrite=True`,
    and they stay. With several processes all must call this, and the first one writes.
    """
    if not isinstance(model, PretrainedModel):
        raise TypeError(
            f"A {type(model).__name__} has no transformers class to open it. Save the jaxshard "
            "model inside it, or take js.state_dict(model)."
        )
    target, max_bytes = Path(folder).expanduser(), safetensors_format.shard_bytes(max_shard_size)
    tensors = {
        model.file_prefix + name: t for name, t in _cast(stored_tensors(model), dtype).items()
    }
    config = config_content(model.config, architecture_of(model), stored_dtype(tensors))

    def write(tensors: Mapping[str, Tensor]) -> None:
        check_target(target, overwrite)
        with replacing(target, model.origin.files | {CONFIG: json_bytes(config)}) as staging:
            safetensors_format.write(staging, tensors, max_bytes)

    if jax.process_count() == 1:
        write(tensors)
    else:
        _write_on_first_process(write, tensors)


def _write_on_first_process(write: Callable[..., None], tensors: Mapping[str, Tensor]) -> None:
    """Reading a tensor is a collective, so every process reads them all, even after an error."""
    unread = dict(tensors)

    def tracked(name: str, tensor: Tensor) -> Tensor:
        return Tensor(
            tensor.shape, tensor.dtype, lambda region: unread.pop(name).read_region(region)
        )

    failure = None
    if jax.process_index() == 0:
        try:
            write({name: tracked(name, tensor) for name, tensor in tensors.items()})
        except (OSError, ValueError) as error:
            failure = error
    for tensor in unread.values():
        try:
            tensor.read()
        except ValueError as error:
            failure = failure or error
    if multihost_utils.process_allgather(np.array(failure is not None)).any():
        raise failure or OSError("The first process could not write the model. See its error.")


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

    def write(staging: Path, tensors: Mapping[str, Tensor]) -> None:
        safetensors_format.write(staging, tensors, max_bytes)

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
    check_target(target, overwrite, found.folder)
    match_tensors(abstract_model(build_config(found.config, {})), found.tensors)
    files = found.companions() | {CONFIG: json_bytes(with_dtype(found.config, dtype))}
    with replacing(target, files) as staging:
        write(staging, _cast(found.tensors, dtype))


def _cast(tensors: Mapping[str, Tensor], dtype: Any) -> dict[str, Tensor]:
    dtype = None if dtype is None else float_type(dtype)
    return {name: tensor.astype(dtype, name) for name, tensor in tensors.items()}
