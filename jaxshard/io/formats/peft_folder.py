"""Reading the files of a LoRA folder that PEFT, or `save_lora`, wrote."""

from pathlib import Path
from typing import Any

from jaxshard.core.tensors import Tensor, unwrapped
from jaxshard.io.formats import weight_files
from jaxshard.io.formats.json_files import read_json
from jaxshard.lora.peft.config import CONFIG, PeftConfig
from jaxshard.lora.peft.names import Contents, sort_tensors

WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


def read_config(folder: Path) -> dict[str, Any]:
    """The content of the folder's config. One that we cannot load raises."""
    if not (folder / CONFIG).is_file():
        raise FileNotFoundError(
            f"{folder} has no {CONFIG}. Give a folder that save_lora or PEFT wrote."
        )
    PeftConfig.parse(content := read_json(folder / CONFIG), folder)
    return content


def read_tensors(folder: Path) -> Contents[Tensor]:
    file = folder / next((name for name in WEIGHTS if (folder / name).exists()), WEIGHTS[0])
    return sort_tensors(unwrapped(weight_files.read(file)), file)
