"""Writing a model as a Hugging Face folder."""

import functools
import os
import tempfile

import jax
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxshard.core.paths import local_path
from jaxshard.core.tensors import Tensor
from jaxshard.io.adapters.base import find_base
from jaxshard.io.formats import safetensors, stores
from jaxshard.io.formats.json_files import json_bytes
from jaxshard.io.metadata.config import exported_config, exported_tensors
from jaxshard.io.metadata.files import CONFIG, SOURCE_TOKENIZER, tokenizer_digest
from jaxshard.io.metadata.generation_config import with_end_token
from jaxshard.io.output.added_tokens import warn_of_short_tokenizer
from jaxshard.io.output.folder import ADAPTER, MODEL, check_target, write_folder
from jaxshard.io.output.tokenizer import TokenizerOption, files_to_save
from jaxshard.io.sources.source import holds_model
from jaxshard.io.text_only import whole_config, whole_names
from jaxshard.io.weights.experts import split_experts
from jaxshard.io.weights.parameters import cast_for_file, stored_dtype, stored_tensors
from jaxshard.layers.precision import float_type
from jaxshard.layers.quantized import method_of
from jaxshard.lora.adapters import as_base_model
from jaxshard.lora.sites import adapted
from jaxshard.models.base import PretrainedModel
from jaxshard.models.registry import architecture_of
from jaxshard.sharding.processes import ProcessGroup


def save_pretrained(
    model: PretrainedModel,
    folder: str | os.PathLike,
    *,
    dtype: DTypeLike | None = None,
    max_shard_size: int | str = "5GB",
    overwrite: bool = False,
    fused_experts: bool = False,
    tokenizer: TokenizerOption = None,
) -> None:
    """Writes a folder that transformers opens, with the model's `generation_config`, and the
    source's tokenizer and other files.

    A model that is there already is replaced, but a tokenizer that you saved there for this one
    stays. It takes `overwrite=True` to write over the model's source, into a folder of other
    things, or over a tokenizer whose owner is unclear. A `tokenizer` or processor that you pass is
    saved in place of any other; False saves none.

    Each expert of a mixture gets tensors of its own, which transformers 4 and 5 read. With
    `fused_experts`, a layer's share two, which only version 5 reads. gpt-oss and Qwen3-VL-MoE are
    always fused, as they are published.

    With several processes all must call this, and the first one writes.
    """
    if not isinstance(model, PretrainedModel):
        raise TypeError(
            f"A {type(model).__name__} has no transformers class to open it. Save the jaxshard "
            "model inside it, or take js.state_dict(model)."
        )
    if (base := as_base_model(model)) is not None:
        model = base
    if adapted(model):
        raise ValueError(
            "The model has LoRA adapters, which a transformers folder cannot hold. Call "
            "js.merge_lora(model) first, or save them alone with js.save_lora."
        )
    if method := method_of(model):
        raise ValueError(
            f"The model is quantised ({method}), so the folder would be a coarser copy at "
            "full size. Load it without quantize to save it, widen a quantised checkpoint with "
            "jaxshard export, or use js.Checkpoints."
        )
    if len(jax.tree.leaves(model)) > len(jax.tree.leaves(nnx.state(model))):
        raise ValueError(
            "The model holds one weight in two places, which its config does not say. Put an "
            "nnx.clone in one of them."
        )
    target, max_bytes = local_path(folder), safetensors.shard_bytes(max_shard_size)
    tensors = tensors_to_save(model, fused_experts)
    tensors = cast_for_file(model, tensors, None if dtype is None else float_type(dtype))
    tensors = exported_tensors(model.config, tensors)
    stored = stored_dtype(tensors, model.float32_parts)
    config = with_end_token(exported_config(model.config, architecture_of(model), stored), model)
    config = whole_config(model, config)
    config[SOURCE_TOKENIZER] = tokenizer_digest(model.origin.files)

    def files() -> dict[str, bytes]:
        return files_to_save(model, target, tokenizer, overwrite) | {CONFIG: json_bytes(config)}

    write = functools.partial(safetensors.write, max_bytes=max_bytes)
    write_folder(target, MODEL, files, tensors, write, overwrite, model.origin.folder)
    if (saved := os.path.abspath(target)) not in model.origin.provenance.exports:
        model.origin.provenance.exports.append(saved)  # where `save_lora` may find its base
    if tokenizer is None:
        warn_of_short_tokenizer(model, target)


def tensors_to_save(model: PretrainedModel, fused_experts: bool = True) -> dict[str, Tensor]:
    """The weights under their names in a file, and the tensors that were kept only for export."""
    tensors = model.as_published(stored_tensors(model))
    tensors = whole_names(model, tensors if fused_experts else split_experts(model, tensors))
    for name, (shape, dtype, content) in model.origin.carried.items():
        tensors[name] = Tensor.of(np.frombuffer(content, dtype).reshape(shape))
    return tensors


def check_output_folder(
    model: PretrainedModel, folder: str | os.PathLike, *, overwrite: bool = False
) -> None:
    """Raises now what saving the model there would raise after the training. It saves nothing.

    That is `save_lora` for a model with adapters, whose base it also looks for, and else
    `save_pretrained`. With several processes all must call this.
    """
    target, has_adapters = local_path(folder), bool(adapted(model))
    if has_adapters:
        find_base(model, target)

    def check() -> None:
        kind, source = (ADAPTER, None) if has_adapters else (MODEL, model.origin.folder)
        check_target(target, kind, overwrite, source)
        if not (has_adapters and holds_model(target)):  # beside its base, that tokenizer stays
            files_to_save(model, target, None, overwrite)
        nearest = next(path for path in (target, *target.absolute().parents) if path.exists())
        with stores.writing(target):
            tempfile.TemporaryFile(dir=nearest).close()

    ProcessGroup().first(check)
