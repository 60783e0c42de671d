"""`jaxshard.json`: a format's version and its tensors, under a checksum."""

import json
import zlib
from typing import Any

from jaxshard.errors import DamagedError
from jaxshard.formats.json_files import json_bytes

NAME = "jaxshard.json"
FORMAT_VERSION = 2  # of converted folders and of training checkpoints


def encoded(**content: Any) -> bytes:
    content["format_version"] = FORMAT_VERSION
    return json_bytes(content | {"crc32": _checksum(content)})


def decoded(data: bytes, where: Any) -> dict[str, Any]:
    damage = DamagedError(f"The {NAME} of {where} is missing or damaged.")
    try:
        content = json.loads(data)
        version = content["format_version"]
        is_newer = version > FORMAT_VERSION
    except (ValueError, KeyError, TypeError):
        raise damage from None
    if is_newer:
        raise ValueError(
            f"{where} has format version {version}, and this jaxshard reads up to version "
            f"{FORMAT_VERSION}. Upgrade jaxshard."
        )
    stored = content.pop("crc32", None)
    if stored != (None if version == 1 else _checksum(content)):
        raise damage
    return content


def _checksum(content: dict[str, Any]) -> int:
    """Of the content, not the file, so that Git may change the line endings."""
    return zlib.crc32(json_bytes(content))
