"""Reading and writing the JSON files of a model folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any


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


def json_bytes(content: Mapping[str, Any]) -> bytes:
    return (json.dumps(content, indent=2, sort_keys=True) + "\n").encode()
