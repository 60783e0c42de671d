"""Writing a model's adapters as a PEFT folder."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from flax import nnx

from jaxshard.core.errors import printable_errors
from jaxshard.core.paths import local_path
from jaxshard.core.tensors import Tensor
from jaxshard.io.adapters.base import find_base
from jaxshard.io.formats import safetensors
from jaxshard.io.formats.json_files import json_bytes
from jaxshard.io.formats.peft_folder import RECORD, BaseRecord, checksum
from jaxshard.io.metadata.files import read_files, tokenizer_digest
from jaxshard.io.output.added_tokens import warn_of_short_tokenizer, warn_of_untrained_tokens
from jaxshard.io.output.folder import ADAPTER, write_folder
from jaxshard.io.output.tokenizer import TokenizerOption, files_to_save
from jaxshard.io.sources.source import Source, holds_model
from jaxshard.io.weights.parameters import StoredParameter
from jaxshard.lora.peft import experts, exporting
from jaxshard.lora.peft.names import PREFIX
from jaxshard.lora.sites import adapted
from jaxshard.models.base import PretrainedModel
from jaxshard.models.provenance import Provenance


@printable_errors()
def save_lora(
    model: nnx.Module,
    folder: str | os.PathLike,
    *,
    overwrite: bool = False,
    base: str | os.PathLike | Literal[False] | None = None,
    tokenizer: TokenizerOption = None,
) -> None:
    """Writes the adapters as PEFT does, with what trains beside them and any resized embedding.

    The folder names the checkpoint that holds the frozen weights, which is read again to be sure
    of that: the model's source, or else a folder that `save_pretrained` wrote for it. If neither
    holds them, nothing is written. With several processes all must call this, and the first writes.

    Args:
        base: Another folder or hub id to name. False names none, and compares nothing.
        tokenizer: A tokenizer or processor to save in place of the source's. False saves none.
    """
    if not adapted(model):
        raise ValueError("The model has no adapters. Call js.add_lora, or use js.save_pretrained.")
    model = exporting.exportable(model)
    variables = exporting.saved_variables(model)
    tensors = {key: StoredParameter(key, variable).tensor() for key, variable in variables.items()}
    tensors = {PREFIX + key: t for key, t in experts.to_peft(adapted(model), tensors).items()}

    def write(new: Path, tensors: Mapping[str, Tensor]) -> None:
        safetensors.write_file(new / ADAPTER.weights[0], tensors)

    target = local_path(folder)
    found = find_base(model, target, base) if isinstance(model, PretrainedModel) else None
    config = exporting.config_of(model, found.provenance if found else Provenance())

    def files() -> dict[str, bytes]:
        if not isinstance(model, PretrainedModel):
            return read_files(target) | {ADAPTER.config: json_bytes(config)}
        record = json_bytes(dataclasses.asdict(_record(model, found, target)))
        if holds_model(target) and tokenizer is None:  # keep the files of the base beside it
            companions = read_files(target)
        else:
            companions = files_to_save(model, target, tokenizer, overwrite)
        return companions | {ADAPTER.config: json_bytes(config), RECORD: record}

    write_folder(target, ADAPTER, files, tensors, write, overwrite)
    if isinstance(model, PretrainedModel):
        warn_of_untrained_tokens(model, target)
        if tokenizer is None:
            warn_of_short_tokenizer(model, target)


def _record(model: PretrainedModel, base: Source | None, folder: Path) -> BaseRecord:
    digest = tokenizer_digest(model.origin.files)
    if base is None:
        return BaseRecord(overrides=model.origin.provenance.overrides, source_tokenizer=digest)
    provenance = base.provenance
    record = BaseRecord(
        subfolder=provenance.subfolder,
        overrides=provenance.overrides,
        ignore_tensors=list(provenance.ignore_tensors),
        quantize=provenance.quantize,
        rounded_to=provenance.rounded_to,
        source_tokenizer=digest,
    )
    if provenance.revision is not None:  # on the hub
        return record
    relative = Path(os.path.relpath(str(provenance.name), folder.resolve())).as_posix()
    return dataclasses.replace(record, relative_path=relative, checksum=checksum(base.tensors))
