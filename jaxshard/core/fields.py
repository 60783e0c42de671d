"""Checking the types of a config's values."""

from collections.abc import Mapping
from typing import Any

from huggingface_hub.dataclasses import type_validator


def check_types(content: Mapping[str, Any], types: Mapping[str, Any], where: object) -> None:
    """Refuses a value that is not of its key's type, such as `list[str] | None`."""
    for key in sorted(content.keys() & types.keys()):
        try:
            type_validator(key, content[key], types[key])
        except TypeError:
            wanted = types[key].__name__ if type(types[key]) is type else types[key]
            raise ValueError(
                f"{where} has {key} = {content[key]!r:.80}, which must be {wanted}. Correct it."
            ) from None
