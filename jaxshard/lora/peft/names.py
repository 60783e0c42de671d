"""How PEFT names an adapter's tensors, and how it matches the names of modules."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from jaxshard.core.tensors import Tensor
from jaxshard.core.text import some

PREFIX = "base_model.model."  # of every key in a file
# What follows the adapted module's name.
DOWN, UP = "lora_A.weight", "lora_B.weight"
LOOKUP_DOWN, LOOKUP_UP = "lora_embedding_A", "lora_embedding_B"
MAGNITUDE = "lora_magnitude_vector"
TOKEN_ROWS = "token_adapter.trainable_tokens_delta"

_ADAPTER_TENSOR = re.compile(rf"\.(lora_\w+(\.weight)?|{TOKEN_ROWS})$")
_WRAPPERS = re.compile(r"\.(original_module|modules_to_save|(token_adapter\.)?base_layer)\b")
# The adapter's name, such as "default". A file that was saved from a state dict still has it.
_ADAPTER_NAME = re.compile(
    r"(?:(?<=\.lora_[AB])|(?<=\.lora_embedding_[AB])|(?<=\.lora_magnitude_vector)"
    r"|(?<=\.trainable_tokens_delta)|(?<=\.modules_to_save))\.(?!weight$|bias$)([^.]+)"
)
# Here `base_layer` tells the two adapters of a layer's experts apart, so it must stay.
_INNER_EXPERTS_ADAPTER = re.compile(r"\.experts\.base_layer\.lora_")


def is_named(name: str, endings: Collection[str]) -> bool:
    """Whether the name ends in one of these, counting only whole words."""
    return any(f".{name}".endswith(f".{ending}") for ending in endings)


def has_part(name: str, endings: Collection[str]) -> bool:
    """Whether the tensor lies inside a module whose name ends in one of these."""
    return any(f".{ending}." in f".{name}" for ending in endings)


def is_adapter_tensor(name: str) -> bool:
    return bool(_ADAPTER_TENSOR.search(name))


def module_of(adapter_tensor: str) -> str:
    """The name of the module that an adapter's tensor belongs to."""
    return _ADAPTER_TENSOR.sub("", adapter_tensor)


@dataclasses.dataclass(frozen=True)
class Contents:
    """The tensors of a PEFT file, under the names that the model has without PEFT's wrappers."""

    adapters: dict[str, Tensor]
    weights: dict[str, Tensor]  # whole weights, as the adapted model uses them
    originals: dict[str, Tensor]  # the base model's values of `modules_to_save`


def sort_tensors(stored: Mapping[str, Tensor], file: Path) -> Contents:
    """Renames the tensors of a PEFT file, and sorts them by what they are."""
    # What follows `modules_to_save` may be an adapter's name or a submodule's, so it cannot tell.
    keys = (key for key in stored if ".modules_to_save." not in key)
    if len(names := {name for key in keys for name in _ADAPTER_NAME.findall(key)}) > 1:
        raise ValueError(
            f"{file} holds several adapters: {some(sorted(names))}. Save the one that you want "
            "with PEFT's save_pretrained."
        )
    names.add("default")
    contents = Contents({}, {}, {})
    # Longest first: a saved module may be there twice, and PEFT reads the plain name.
    for key in sorted(stored, key=len, reverse=True):
        if ".trainable_tokens_original." in key:  # a copy of the base model's rows
            continue
        name = _ADAPTER_NAME.sub(lambda m: "" if m[1] in names else m[0], key.removeprefix(PREFIX))
        name = name if _INNER_EXPERTS_ADAPTER.search(name) else _WRAPPERS.sub("", name)
        is_original = ".original_module." in key
        if not is_adapter_tensor(name):
            (contents.originals if is_original else contents.weights)[name] = stored[key]
        elif not is_original:  # an adapter in there never runs
            contents.adapters[name.replace(f"{MAGNITUDE}.weight", MAGNITUDE)] = stored[key]
    return contents
