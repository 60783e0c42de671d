"""Reading and writing the JSON files of a model folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub.dataclasses import type_validator


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object. Read as bytes, so that a byte-order mark or UTF-16 does no harm."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(
            f"{path} is not valid JSON ({error}). Mend it, or fetch it again."
        ) from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, {{...}}. Mend it, or fetch it again.")
    return content


def check_types(content: Mapping[str, Any], types: Mapping[str, Any], where: object) -> None:
    """Refuses a value that is not of its key's type, such as `list[str] | None`."""
    for key in content.keys() & types.keys():
        try:
            type_validator(key, content[key], types[key])
        except TypeError:
            wanted = types[key].__name__ if type(types[key]) is type else types[key]
            raise ValueError(
                f"{where} has {key} = {content[key]!r:.80}, which must be {wanted}. Correct it."
            ) from None


def json_bytes(content: Any) -> bytes:
    return (json.dumps(content, indent=2, sort_keys=True) + "\n").encode()
