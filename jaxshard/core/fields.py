"""The values of configs and other JSON files, and checking their types."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from huggingface_hub.dataclasses import type_validator

Json: TypeAlias = bool | int | float | str | Sequence["Json"] | Mapping[str, "Json"] | None
Fields: TypeAlias = Mapping[str, Json]  # the content of a config, or overrides for one


def check_types(content: Fields, types: Mapping[str, Any], where: str | Path) -> None:
    """Raises if a value is not of the type that `types` has for its key, such as `int | None`.

    The message starts with `where`, which names the file or the config.
    """
    for key in sorted(content.keys() & types.keys()):
        try:
            type_validator(key, content[key], types[key])
        except TypeError:
            wanted = types[key].__name__ if type(types[key]) is type else types[key]
            raise ValueError(
                f"{where} has {key} = {content[key]!r:.80}, which must be {wanted}. Correct it."
            ) from None
