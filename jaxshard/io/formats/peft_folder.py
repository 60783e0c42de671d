"""Reading the files of a LoRA folder that PEFT, or `save_lora`, wrote."""

import dataclasses
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from jaxshard.core.fields import check_types
from jaxshard.core.tensors import Tensor, unwrapped
from jaxshard.core.text import some
from jaxshard.io.formats import weight_files
from jaxshard.io.formats.json_files import read_json
from jaxshard.lora.peft.config import CONFIG, PeftConfig
from jaxshard.lora.peft.names import Contents, sort_tensors

WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
RECORD = "jaxshard_base.json"
_SAMPLE = 1024  # values from the end of each tensor


def read_config(folder: Path, *, strict: bool = False) -> PeftConfig:
    """Raises for a config that we cannot load and, if `strict`, for one with unknown keys."""
    if not (folder / CONFIG).is_file():
        raise FileNotFoundError(
            f"{folder} has no {CONFIG}. Give a folder that save_lora or PEFT wrote."
        )
    return PeftConfig.parse(read_json(folder / CONFIG), folder, strict)


def read_tensors(folder: Path) -> Contents:
    file = folder / next((name for name in WEIGHTS if (folder / name).exists()), WEIGHTS[0])
    return sort_tensors(unwrapped(weight_files.read(file)), file)


@dataclasses.dataclass(frozen=True)
class BaseRecord:
    """The options with which the base was loaded, and how to recognise a local one.

    It is a file of its own, because PEFT warns of any key that it does not know.
    """

    subfolder: str | None = None
    overrides: dict[str, Any] = dataclasses.field(default_factory=dict)
    ignore_tensors: list[str] = dataclasses.field(default_factory=list)
    quantize: str | None = None
    rounded_to: str | None = None
    relative_path: str | None = None  # from the adapter's folder, for when both are moved
    checksum: int | None = None  # a folder has no revision, and may be written over
    source_tokenizer: str | None = None  # a digest of the tokenizer that came with the model

    @classmethod
    def read(cls, folder: Path) -> Self:
        """An empty record for a folder that has none, such as PEFT's."""
        content = read_json(folder / RECORD) if (folder / RECORD).exists() else {}
        types = {field.name: field.type for field in dataclasses.fields(cls)}
        if unknown := sorted(content.keys() - types.keys()):
            raise ValueError(
                f"{folder / RECORD} sets {some(unknown)}, which this jaxshard does not know. "
                "Upgrade jaxshard."
            )
        check_types(content, types, folder / RECORD)
        return cls(**content)


def checksum(tensors: Mapping[str, Tensor]) -> int:
    """A checksum of a few values of every tensor, which any training or merging changes.

    Names and types do not count, so a converted or widened copy has the same.
    """

    def sample_checksum(tensor: Tensor) -> int:
        rows = [slice(max(extent - 1, 0), extent) for extent in tensor.shape[:-1]]
        columns = [slice(max(extent - _SAMPLE, 0), extent) for extent in tensor.shape[-1:]]
        return zlib.crc32(np.asarray(tensor.read_region((*rows, *columns)), "<f4").tobytes())

    return zlib.crc32(np.array(sorted(map(sample_checksum, tensors.values())), "<u4").tobytes())
