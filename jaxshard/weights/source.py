"""Finding a checkpoint, in a folder or on the Hugging Face hub."""

import dataclasses
import functools
import os
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from jaxshard.models.registry import check_supported
from jaxshard.weights import orbax_format, safetensors_format
from jaxshard.weights.json_files import read_json
from jaxshard.weights.tensors import ProgressBar, Tensor

CONFIG = "config.json"
HUB_OPTIONS = ("revision", "token", "cache_dir", "subfolder", "local_files_only")
TOKENIZER_FILES = (
    "added_tokens.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "merges.txt",
    "special_tokens_map.json",
    "spiece.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)
# The files that follow a model when it is saved.
COMPANIONS = (*TOKENIZER_FILES, "generation_config.json", "*processor_config.json")


@dataclasses.dataclass
class Source:
    """A checkpoint whose config is at hand. Its weights are fetched when first asked for."""

    folder: Path
    config: dict[str, Any]
    repository: str | None = None
    hub_options: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def find(cls, source: str | os.PathLike, **hub_options: Any) -> "Source":
        path, repository = Path(source).expanduser(), None
        if path.is_file() and path.name in (CONFIG, safetensors_format.SINGLE):
            folder = path.parent
        elif path.is_dir():
            folder = path / (hub_options.get("subfolder") or "")
        elif isinstance(source, str) and not path.exists() and _could_be_repository(source):
            small = [CONFIG, safetensors_format.INDEX, orbax_format.MANIFEST, *COMPANIONS]
            repository, folder = source, _download(source, small, **hub_options)
        else:
            raise FileNotFoundError(
                f"There is no folder {str(source)!r}. Give the folder that holds {CONFIG}, or a "
                "hub id like 'openai-community/gpt2'."
            )
        if not (folder / CONFIG).is_file():
            raise FileNotFoundError(
                f"{repository or folder} has no {CONFIG}. Give the folder that save_pretrained or "
                "jaxshard convert wrote."
            )
        config = read_json(folder / CONFIG)
        check_supported(config.get("model_type"), config.get("architectures"))
        if config.get("quantization_config"):
            raise ValueError(f"{source} is quantised. Use the model's unquantised checkpoint.")
        return cls(folder, config, repository, hub_options)

    @functools.cached_property
    def tensors(self) -> dict[str, Tensor]:
        converted = (self.folder / orbax_format.MANIFEST).exists()
        if self.repository is not None:
            orbax_files = [f"{orbax_format.WEIGHTS}/*"]
            names = orbax_files if converted else safetensors_format.file_names(self.folder)
            _download(self.repository, names, **self.hub_options)
        return (orbax_format if converted else safetensors_format).read(self.folder)

    def companions(self) -> dict[str, bytes]:
        return read_files(self.folder, COMPANIONS)


def read_files(folder: Path, patterns: tuple[str, ...]) -> dict[str, bytes]:
    paths = (path for pattern in patterns for path in folder.glob(pattern))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _could_be_repository(source: str) -> bool:
    try:
        huggingface_hub.utils.validate_repo_id(source)
    except errors.HFValidationError:
        return False
    return True


def _download(
    repository: str, patterns: list[str], subfolder: str | None = None, **options: Any
) -> Path:
    patterns = [Path(subfolder or "", pattern).as_posix() for pattern in patterns]
    try:
        snapshot = huggingface_hub.snapshot_download(
            repository, allow_patterns=patterns, tqdm_class=ProgressBar, **options
        )
    except errors.GatedRepoError:
        raise PermissionError(
            f"{repository!r} is gated. Accept its terms on the hub, then run: hf auth login"
        ) from None
    except (OSError, errors.HfHubHTTPError) as error:
        raise FileNotFoundError(
            f"{repository!r} is no local folder, and could not be fetched from the hub "
            f"({type(error).__name__}). Check its spelling, the revision and the network; for a "
            "private model run: hf auth login"
        ) from error
    return Path(snapshot, subfolder or "")
