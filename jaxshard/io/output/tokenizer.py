"""Choosing the tokenizer and the other auxiliary files to save with a model or an adapter.

The output folder may hold a tokenizer already. One that the user saved for this model, perhaps with
added tokens, must stay, and one that belongs to another model must go. To tell them apart, each
save records a digest of the tokenizer that its model was loaded with.
"""

import contextlib
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, Protocol

from jaxshard.core.fields import Fields
from jaxshard.io.formats.json_files import read_json
from jaxshard.io.formats.peft_folder import BaseRecord
from jaxshard.io.metadata.files import (
    CONFIG,
    SOURCE_TOKENIZER,
    TOKENIZER_CONFIG,
    has_vocabulary,
    merge_files,
    read_files,
    tokenizer_digest,
    tokenizer_files,
    without_redundant_token_map,
)
from jaxshard.io.metadata.generation_config import generation_files, has_changed_settings
from jaxshard.io.output.added_tokens import without_short_tokenizer
from jaxshard.io.output.folder import is_same_folder
from jaxshard.io.sources.source import ADAPTER_CONFIG, Source, holds_model
from jaxshard.models.base import PretrainedModel
from jaxshard.models.provenance import Provenance


class Saveable(Protocol):
    """A tokenizer or a processor of transformers."""

    def save_pretrained(self, folder: str, /) -> object: ...


TokenizerOption = Saveable | Literal[False] | None


def files_to_save(
    model: PretrainedModel, folder: Path, tokenizer: TokenizerOption, overwrite: bool
) -> dict[str, bytes]:
    """All the auxiliary files that the folder is to hold after the save."""
    origin, settings = model.origin, generation_files(model)
    files = origin.files | settings
    if tokenizer is None:
        config = model.config.to_dict()
        files = merge_with_folder(folder, files, config, overwrite, origin.folder, origin.name)
        files = without_redundant_token_map(with_source_tokenizer(files, model, origin.provenance))
        files = without_short_tokenizer(files, model, folder)
    else:
        files = _without_tokenizer(files) | ({} if tokenizer is False else _serialize(tokenizer))
    # Settings that the user changed on the model win over a file that was in the folder.
    return files | settings if has_changed_settings(model) else files


def _without_tokenizer(files: Mapping[str, bytes]) -> dict[str, bytes]:
    return {name: content for name, content in files.items() if name not in tokenizer_files(files)}


def _serialize(tokenizer: Saveable) -> dict[str, bytes]:
    if not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(
            f"tokenizer is a {type(tokenizer).__name__}. Give a tokenizer or a processor of "
            "transformers, or False to save none."
        )
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(scratch)
        return read_files(Path(scratch))


def with_source_tokenizer(
    files: dict[str, bytes], model: PretrainedModel, provenance: Provenance
) -> dict[str, bytes]:
    """Adds the source's tokenizer, if the model was loaded offline from a cache that lacked it."""
    config = getattr(model.config, model.text_config_name, model.config)
    was_missing = TOKENIZER_CONFIG in provenance.unfetched and not has_vocabulary(files)
    if not was_missing or not hasattr(config, "vocab_size"):
        return files
    found = Source.reopen(provenance, local_files_only=False)
    if TOKENIZER_CONFIG in found.provenance.unfetched and not has_vocabulary(found.files):
        raise FileNotFoundError(
            f"The tokenizer of {provenance.name!r} is not in the cache, and the hub is out of "
            "reach, so nothing was saved. Try again online or, in Python, pass your own as "
            "tokenizer=..., or tokenizer=False to save none."
        )
    return tokenizer_files(found.files) | files


def merge_with_folder(
    folder: Path,
    files: Mapping[str, bytes],
    config: Fields,
    overwrite: bool,
    source: Path | None,
    name: str | None,
) -> dict[str, bytes]:
    """Merges a model's auxiliary `files` with those in the output folder that are to stay.

    `source` is the folder that the model was loaded from, and `name` what it was called.
    """
    existing, tokenizer = read_files(folder), tokenizer_files(files)
    replaces = overwrite and not is_same_folder(folder, source)
    if not (folder / CONFIG).exists() and not (folder / ADAPTER_CONFIG).exists():
        return merge_files(existing, files) if replaces else merge_files(files, existing)
    if (folder / CONFIG).exists() and not holds_model(folder):  # they belong to no earlier model
        files = _without_tokenizer(existing) | {**files}
    existing = tokenizer_files(existing)
    if existing.items() <= tokenizer.items() or (replaces and tokenizer):
        return dict(files)
    earlier_config, earlier_digest = _earlier_save(folder, config, tokenizer, name)
    same_type = earlier_config.get("model_type") == config.get("model_type")
    fits = same_type and earlier_config.get("vocab_size") == config.get("vocab_size")
    came_with_earlier = earlier_digest == tokenizer_digest(existing)
    if is_same_folder(folder, source) or (fits and earlier_digest == tokenizer_digest(tokenizer)):
        return merge_files(files, existing)  # the user saved it for an earlier state of this model
    if overwrite and fits and not came_with_earlier:
        return merge_files(files, existing)  # this model has no tokenizer to put in its place
    if overwrite or came_with_earlier or not same_type:
        return dict(files)
    raise FileExistsError(
        f"{folder} holds an earlier model with another tokenizer than this one came with, so "
        "nothing was saved. Choose another folder, or pass --overwrite (overwrite=True in Python) "
        "to replace both. To save a tokenizer of your own, pass it as tokenizer=..."
    )


def _earlier_save(
    folder: Path, config: Fields, tokenizer: Mapping[str, bytes], name: str | None
) -> tuple[Fields, str | None]:
    """The config of the model in the folder, and the tokenizer digest that its save recorded.

    An adapter has no config, so `config` stands in. If it recorded no digest, but its base is
    `name`, it came with this model's `tokenizer`.
    """
    with contextlib.suppress(ValueError):  # a damaged file tells neither
        if (folder / CONFIG).exists():
            earlier = read_json(folder / CONFIG)
            return earlier, earlier.get(SOURCE_TOKENIZER)
        recorded = BaseRecord.read(folder).source_tokenizer
        base = read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
        return config, recorded or (tokenizer_digest(tokenizer) if base == name else None)
    return config, None
