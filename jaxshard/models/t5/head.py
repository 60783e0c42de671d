"""Whether T5's head is its embedding, which the config of transformers 5 does not say.

transformers 4 has one flag for two things: a tied head, and a decoder output that is scaled.
transformers 5 always sets that flag, keeps the scaling in `scale_decoder_outputs`, and unties a
head that differs.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxshard.core.annotations import Config
from jaxshard.models.checkpoint_hooks import Tensor

_FLAG = "tie_word_embeddings"


def has_own_head(config: Config) -> bool:
    """Whether the head is untied. Loading sets `separate_head` from the checkpoint's tensors."""
    return getattr(config, "separate_head", not config.scale_decoder_outputs)


def settle(
    config: Config, fields: Mapping[str, Any], read_tensors: Callable[[], Mapping[str, Any]]
) -> None:
    """Sets `separate_head` if the file's config unties the head, or its tensors differ."""
    tensors = read_tensors()
    head, *copies = (
        next((t for name, t in tensors.items() if f".{name}".endswith(f".{module}.weight")), None)
        for module in ("lm_head", "shared", "embed_tokens")
    )
    embedding = next(filter(None, copies), None)
    config.separate_head = fields.get(_FLAG) is False or (
        head is not None
        and embedding is not None
        and not np.array_equal(head.read(), embedding.read())
    )


def exported_fields(config: Config, fields: dict[str, Any]) -> dict[str, Any]:
    """What a config.json needs, to mean the same in both versions."""
    scaled = config.scale_decoder_outputs
    fields = {key: value for key, value in fields.items() if key != "separate_head"}
    return fields | {_FLAG: scaled and not has_own_head(config), "scale_decoder_outputs": scaled}


def exported_tensors(config: Config, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A tied head that is not scaled is stored as a copy, since the flag must call it untied."""
    if has_own_head(config) or config.scale_decoder_outputs:
        return tensors
    shared = (name for name in tensors if name.endswith("shared.weight"))
    return {name.replace("shared", "lm_head"): tensors[name] for name in shared} | tensors
