"""Whether T5's head is its embedding, which the config of transformers 5 does not say.

transformers 4 has one flag for two things: a tied head, and a decoder output that is scaled.
transformers 5 always sets that flag, keeps the scaling in `scale_decoder_outputs`, and unties a
head that differs.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxshard.models.t5.model import has_own_head
from jaxshard.weights.tensors import Tensor

_FLAG = "tie_word_embeddings"


def t5_config(config: Any) -> Any:
    """The config of the T5 that a model is or holds, or None."""
    text = getattr(config, "text_config", config)
    return text if type(text).model_type == "t5" else None


def settle_head(config: Any, tensors: Mapping[str, Tensor], *contents: Mapping[str, Any]) -> None:
    """Sets `separate_head`, by the tensors and by the last of `contents` that has the flag."""
    if (text := t5_config(config)) is None:
        return
    parts = contents if text is config else [part.get("text_config") for part in contents]
    flags = [part[_FLAG] for part in parts if isinstance(part, Mapping) and _FLAG in part]
    head, *copies = (
        next((t for name, t in tensors.items() if f".{name}".endswith(f".{module}.weight")), None)
        for module in ("lm_head", "shared", "embed_tokens")
    )
    embedding = next(filter(None, copies), None)
    text.separate_head = flags[-1:] == [False] or (
        head is not None
        and embedding is not None
        and not np.array_equal(head.read(), embedding.read())
    )


def head_fields(text: Any) -> dict[str, bool]:
    """What a config.json needs, to mean the same in both versions."""
    scaled = text.scale_decoder_outputs
    return {_FLAG: scaled and not has_own_head(text), "scale_decoder_outputs": scaled}


def with_stored_head(config: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A tied head that is not scaled is stored as a copy, since the flag must call it untied."""
    text = t5_config(config)
    if text is None or has_own_head(text) or text.scale_decoder_outputs:
        return tensors
    shared = (name for name in tensors if name.endswith("shared.weight"))
    return {name.replace("shared", "lm_head"): tensors[name] for name in shared} | tensors
