"""Finding a checkpoint: in a folder, in a file, or on the Hugging Face hub."""

import dataclasses
import fnmatch
import functools
import glob
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxshard.formats import orbax_format, peft_format, weight_files
from jaxshard.formats.json_files import read_json
from jaxshard.formats.tensors import Tensor
from jaxshard.models.registry import check_supported
from jaxshard.paths import local_path
from jaxshard.weights import foreign, hub, staging

CONFIG, ADAPTER_CONFIG, ADAPTER_WEIGHTS = "config.json", peft_format.CONFIG, peft_format.WEIGHTS
_TOKENIZER = (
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
_TOKENIZERS = (_TOKENIZER, tuple(f"qformer_tokenizer/{name}" for name in _TOKENIZER))
TOKENIZER_FILES = tuple(name for names in _TOKENIZERS for name in names)
# The files that follow a model when it is saved.
COMPANIONS = (*TOKENIZER_FILES, "generation_config.json", "*processor_config.json")
# Whether each is there says what to load.
_DECISIVE = [ADAPTER_CONFIG, orbax_format.MANIFEST, CONFIG]
_OTHER_SMALL = [*weight_files.STANDARD[1::2], *COMPANIONS]


@dataclasses.dataclass
class Source:
    """A checkpoint whose config is at hand. Its weights are fetched when first asked for."""

    name: str | None  # the hub id or folder
    config: dict[str, Any]
    read_tensors: Callable[[], dict[str, Tensor]]
    files: dict[str, bytes]  # the tokenizer and other companions
    folder: Path | None = None
    adapter: Path | None = None  # the folder of a PEFT adapter that belongs on top
    is_standard: bool = False  # the folder's usual files are the model, with nothing to translate

    def __post_init__(self) -> None:
        check_supported(self.config.get("model_type"), self.config.get("architectures"))
        if method := self.config.get("quantization_config"):
            method = method.get("quant_method") if isinstance(method, dict) else None
            raise ValueError(
                f"{self.name or 'The model'} is quantised ({method or 'bitsandbytes'!r}). Use the "
                "model's unquantised checkpoint."
            )

    @functools.cached_property
    def tensors(self) -> dict[str, Tensor]:
        return self.read_tensors()

    @classmethod
    def find(
        cls,
        source: "str | os.PathLike | Source",
        overrides: Mapping[str, Any] | None = None,
        layout: str | None = None,
        **hub_options: Any,
    ) -> "Source":
        """`overrides` and `layout` serve checkpoints that another library wrote."""
        if isinstance(source, Source):
            return source
        place = _Place.of(source, hub_options)
        if place.file is not None or not (place.folder / ADAPTER_CONFIG).is_file():
            return place.model(overrides or {}, layout)
        adapter = place.fetch_first(ADAPTER_WEIGHTS)
        base = place if (place.folder / CONFIG).is_file() else place.base_of_adapter()
        if base.config().get("quantization_config"):
            raise ValueError(
                f"{source} is an adapter for {base.repository or base.folder}, which is quantised. "
                "Load the unquantised base model with js.from_pretrained, then call "
                f"js.load_lora(model, {str(source)!r})."
            )
        model = base.model(overrides or {}, layout)
        files = with_other_files(model.files, read_files(place.folder, COMPANIONS))
        return dataclasses.replace(model, files=files, adapter=adapter, is_standard=False)


@dataclasses.dataclass
class _Place:
    folder: Path
    hub_options: dict[str, Any]
    file: Path | None = None  # the weights, if they were named
    repository: str | None = None

    @classmethod
    def of(cls, source: str | os.PathLike, hub_options: dict[str, Any]) -> "_Place":
        path = local_path(source)
        if path.is_file():
            names_weights = path.suffix in weight_files.SUFFIXES or path.name.endswith(
                ".index.json"
            )
            if not names_weights and path.name not in (CONFIG, ADAPTER_CONFIG):
                raise ValueError(
                    f"{path} is no checkpoint. Give a folder, or a file that ends in "
                    f"{', '.join(weight_files.SUFFIXES)}."
                )
            names_weights &= path.name not in ADAPTER_WEIGHTS
            file = weight_files.whole_of(path) if names_weights else None
            return cls(path.parent, hub_options, file)
        if path.is_dir():
            folder = path / (hub_options.get("subfolder") or "")
            if folder.is_dir():
                staging.finish_interrupted(folder)
                return cls(folder, hub_options)
            source = folder
        elif isinstance(source, str) and hub.could_be_repository(source):
            folder = hub.download(source, _DECISIVE, _OTHER_SMALL, **hub_options)
            return cls(folder, hub_options, None, source)
        raise FileNotFoundError(
            f"There is no folder {str(source)!r}. Give the folder that holds {CONFIG}, or a hub id "
            "like 'openai-community/gpt2'."
        )

    def fetch(self, names: list[str]) -> None:
        if self.repository is not None:
            hub.fetch(self.repository, names, **self.hub_options)

    def fetch_first(self, names: tuple[str, ...]) -> Path:
        """Fetches the first of the files that exists, and no other."""
        for name in names:
            try:
                if not (self.folder / name).exists():
                    self.fetch([name])
            except OSError:
                if not any((self.folder / other).exists() for other in names):
                    raise
                break  # another will do
            if (self.folder / name).exists():
                break
        return self.folder

    def base_of_adapter(self) -> "_Place":
        config = peft_format.read_config(self.folder)
        options = self.hub_options | {"subfolder": None, "revision": config.get("revision")}
        cure = "Load the base model, then call js.load_lora(model, folder)."
        if not (base := config.get("base_model_name_or_path")):
            raise ValueError(f"The adapter in {self.folder} does not name its base model. {cure}")
        try:
            return _Place.of(base, options)
        except FileNotFoundError as error:
            raise FileNotFoundError(
                f"{self.folder} is an adapter, and its base model is missing. {error} Or: {cure}"
            ) from None

    def config(self) -> dict[str, Any]:
        return read_json(self.folder / CONFIG) if (self.folder / CONFIG).is_file() else {}

    def model(self, overrides: Mapping[str, Any], layout: str | None) -> Source:
        folder, name = self.folder, self.repository or str(self.file or self.folder)
        config = self.config()
        files, ranks = read_files(folder, COMPANIONS), foreign.rank_files(self.file or folder)
        read: Callable[[], dict[str, Tensor]] = functools.cache(self.tensors)
        # Another library's weights show only in their names, and then decide the config.
        lone_weights = not config and bool(self.file or weight_files.candidates(folder))
        suspect = lone_weights or "architecture" in config or (self.file and "model_type" in config)
        if layout or ranks or suspect:
            parts = list(map(weight_files.read, ranks)) or [read()]
            paths = ranks or ([self.file] if self.file else weight_files.candidates(folder))
            found = foreign.translated(foreign.Foreign(parts, paths, config, overrides), layout)
            if found is not None:
                config, files, read = found.config, found.files | files, found.tensors.copy
        if not config:
            raise FileNotFoundError(
                f"{self.repository or folder} has no {CONFIG}. Give the folder that "
                "save_pretrained or jaxshard convert wrote, or put the model's config there."
            )
        return Source(name, config, read, files, folder, None, not (layout or ranks or suspect))

    def tensors(self) -> dict[str, Tensor]:
        if self.file is not None:
            return weight_files.read(self.file)
        if (self.folder / orbax_format.MANIFEST).exists():
            if not (self.folder / orbax_format.WEIGHTS / "manifest.ocdbt").exists():
                for part in ("*d/*", "*"):  # the data first, so that the manifest means all is here
                    self.fetch([f"{orbax_format.WEIGHTS}/{part}"])
            return orbax_format.read(self.folder)
        path = weight_files.only_candidate(self.fetch_first(weight_files.STANDARD))
        if not all((self.folder / name).exists() for name in weight_files.files_of(path)):
            self.fetch([*map(glob.escape, weight_files.files_of(path))])
        return weight_files.read(path)


def adapter_folder(source: str | os.PathLike, **hub_options: Any) -> Path:
    """Where an adapter's files lie, once they are fetched."""
    if unknown := hub_options.keys() - hub.HUB_OPTIONS:
        raise TypeError(f"{min(unknown)!r} is no option. There are {', '.join(hub.HUB_OPTIONS)}.")
    place = _Place.of(source, hub_options)
    peft_format.read_config(place.folder)  # before the weights are fetched
    return place.fetch_first(ADAPTER_WEIGHTS)


def read_files(folder: Path, patterns: tuple[str, ...]) -> dict[str, bytes]:
    paths = (path for pattern in patterns for path in folder.glob(pattern))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def with_other_files(files: dict[str, bytes], others: dict[str, bytes]) -> dict[str, bytes]:
    """`files | others`, except that two tokenizers' files never mix."""

    def among(names: Iterable[str], patterns: tuple[str, ...]) -> set[str]:
        return {name for pattern in patterns for name in fnmatch.filter(names, pattern)}

    replaced = {name for own in _TOKENIZERS if among(others, own) for name in among(files, own)}
    return {name: content for name, content in files.items() if name not in replaced} | others
