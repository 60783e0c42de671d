"""Keeping a saved tokenizer in step with a vocabulary that has grown.

Nothing here raises. A user may save a tokenizer into the folder afterwards, or have resized only
to pad the table, and an error at the end of a run would lose what it trained.
"""

import warnings
from collections.abc import Mapping
from pathlib import Path

import jax

from jaxshard.io.metadata.files import (
    TOKENIZER_CONFIG,
    has_vocabulary,
    main_tokenizer_files,
    read_files,
    tokenizer_digest,
)
from jaxshard.lora.modules_to_save import WholeParam
from jaxshard.lora.sites import sites_of
from jaxshard.models.base import PretrainedModel
from jaxshard.models.tokenizer_size import tokenizer_size
from jaxshard.models.vocabulary import size_past_tokenizer

# A vocabulary that is resized only for speed becomes a multiple of this. Its tokenizer still fits.
_PADDING_MULTIPLE = 8


def without_short_tokenizer(
    files: Mapping[str, bytes], model: PretrainedModel, folder: Path
) -> dict[str, bytes]:
    """Leaves out the source's tokenizer if it lacks added tokens. The folder's own files stay."""
    size = size_past_tokenizer(model)
    if size is None or size % _PADDING_MULTIPLE == 0:
        return dict(files)
    new = dict(main_tokenizer_files(files).items() - read_files(folder).items())
    return {name: content for name, content in files.items() if name not in new}


def warn_of_short_tokenizer(model: PretrainedModel, folder: Path) -> None:
    """Warns if a resized model was saved, and its folder has no tokenizer but the source's."""
    origin, size = model.origin, size_past_tokenizer(model)
    had_one = has_vocabulary(origin.files) or TOKENIZER_CONFIG in origin.provenance.unfetched
    if size is None or not had_one or jax.process_index():
        return
    if not has_vocabulary(saved := read_files(folder)):
        holds = "no tokenizer"
    elif tokenizer_digest(saved) == tokenizer_digest(origin.files):
        holds = "that tokenizer, which is right only if the new rows are padding"
    else:
        return
    warnings.warn(
        f"The vocabulary was resized to {size} tokens, more than its checkpoint's tokenizer has. "
        f"{folder} holds the weights, and {holds}. Pass yours as tokenizer=..., or call "
        "tokenizer.save_pretrained on that folder.",
        stacklevel=3,
    )


def warn_of_untrained_tokens(model: PretrainedModel, folder: Path) -> None:
    """Warns if an adapter's tokenizer has added tokens in spare rows that stayed frozen."""
    if size_past_tokenizer(model) is not None or jax.process_index():
        return  # after a resize, `add_lora` trains the new rows
    before, now = (tokenizer_size(files) for files in (model.origin.files, read_files(folder)))
    for site in (site for site in sites_of(model) if site.is_vocabulary and site.looks_up):
        if site.adapter is not None or isinstance(site.weight, WholeParam):
            continue
        added = range(before or site.layer.num_embeddings, now or 0)
        if frozen := sorted({*added} - {*getattr(site.layer.tokens, "ids", ())}):
            warnings.warn(
                f"The adapter is saved in {folder}, but its tokenizer has added tokens, ids "
                f"{frozen[0]} to {frozen[-1]}, whose rows did not train. To train them, call "
                "js.resize_token_embeddings(model, len(tokenizer)) before js.add_lora, even if "
                "the table is large enough.",
                stacklevel=3,
            )
            return
