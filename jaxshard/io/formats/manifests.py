"""Reads and writes `jaxshard.json`, which lists a checkpoint's tensors under a checksum."""

import json
import zlib
from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

from jaxshard.core.errors import DamagedError
from jaxshard.core.fields import Json, check_types
from jaxshard.io.formats.json_files import json_bytes
from jaxshard.io.formats.stores import Location

NAME = "jaxshard.json"
Settings = dict[str, dict[str, Json]]  # for each model and optimizer, its settings by name


class TensorInfo(TypedDict):
    """A manifest's entry for one tensor. docs/checkpoints.md explains the optional fields."""

    shape: list[int]
    dtype: str
    base: NotRequired[str]
    bound_to: NotRequired[list[list[int]]]


class Manifest(TypedDict, total=False):
    """A converted folder's has only the first two fields. Older versions lack some others."""

    format_version: int
    tensors: dict[str, TensorInfo]
    settings: Settings
    extra: Json
    run: str | None
    non_finite: list[str]


def encode(manifest: Manifest) -> bytes:
    return json_bytes({**manifest, "crc32": _checksum(manifest)})


def decode(data: bytes, where: Location, newest_version: int) -> Manifest:
    """Parses and checks a manifest. Any fault but a newer version is a `DamagedError`."""
    damage = DamagedError(f"The {NAME} of {where} is missing or damaged.")
    try:
        manifest = json.loads(data)
        version = manifest["format_version"]
    except (ValueError, KeyError, TypeError):
        raise damage from None
    _check_types(manifest, {"format_version": int}, where)
    if version > newest_version:
        raise ValueError(
            f"{where} has format version {version}, and this jaxshard reads up to version "
            f"{newest_version}. Upgrade jaxshard."
        )
    stored = manifest.pop("crc32", None)
    if stored != (None if version == 1 else _checksum(manifest)) or "tensors" not in manifest:
        raise damage
    # Version 1 has no checksum to vouch for these.
    _check_types(manifest, {"tensors": dict}, where)
    _check_types(manifest["tensors"], dict.fromkeys(manifest["tensors"], dict), where)
    for name, info in manifest["tensors"].items():
        _check_types(info, {"shape": list[int], "dtype": str}, f"{where}, under {name!r},")
    return manifest


def _check_types(content: dict[str, Any], types: Mapping[str, type], where: Location) -> None:
    """Reports a wrong type as damage, so that a run falls back to an earlier step."""
    try:
        check_types(content, dict(types), f"The {NAME} of {where} is damaged: it")
    except ValueError as error:
        raise DamagedError(str(error).removesuffix(" Correct it.")) from None


def _checksum(manifest: Manifest) -> int:
    """Covers the parsed content and not the file, whose line endings Git may change."""
    return zlib.crc32(json_bytes(manifest))
