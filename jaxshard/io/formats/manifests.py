"""`jaxshard.json`: a format's version and its tensors, under a checksum."""

import json
import zlib
from typing import Any

from jaxshard.core.errors import DamagedError
from jaxshard.core.fields import check_types
from jaxshard.io.formats.json_files import json_bytes

NAME = "jaxshard.json"
FORMAT_VERSION = 2  # of converted folders; training checkpoints have their own


def encoded(version: int = FORMAT_VERSION, **content: Any) -> bytes:
    content["format_version"] = version
    return json_bytes(content | {"crc32": _checksum(content)})


def decoded(data: bytes, where: Any, newest: int = FORMAT_VERSION) -> dict[str, Any]:
    damage = DamagedError(f"The {NAME} of {where} is missing or damaged.")
    try:
        content = json.loads(data)
        version = content["format_version"]
    except (ValueError, KeyError, TypeError):
        raise damage from None
    _check_types(content, {"format_version": int}, where)
    if version > newest:
        raise ValueError(
            f"{where} has format version {version}, and this jaxshard reads up to version "
            f"{newest}. Upgrade jaxshard."
        )
    stored = content.pop("crc32", None)
    if stored != (None if version == 1 else _checksum(content)):
        raise damage
    # Version 1 has no checksum to vouch for these.
    _check_types(content, {"tensors": dict}, where)
    tensors = content.get("tensors", {})
    _check_types(tensors, dict.fromkeys(tensors, dict), where)
    for name, entry in tensors.items():
        _check_types(entry, {"shape": list[int], "dtype": str}, f"{where}, under {name!r},")
    return content


def _check_types(content: dict[str, Any], types: dict[str, Any], where: Any) -> None:
    """As damage, so that a run falls back to its step before."""
    try:
        check_types(content, types, f"The {NAME} of {where} is damaged: it")
    except ValueError as error:
        raise DamagedError(str(error).removesuffix(" Correct it.")) from None


def _checksum(content: dict[str, Any]) -> int:
    """Of the content, not the file, so that Git may change the line endings."""
    return zlib.crc32(json_bytes(content))
