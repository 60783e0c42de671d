"""Finding a checkpoint: in a folder, in a file, or on the Hugging Face hub."""

import contextlib
import dataclasses
import functools
import glob
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jaxshard.core.paths import local_path
from jaxshard.io import companions, foreign, hub, prequantized, staging
from jaxshard.io.adapters import base_record
from jaxshard.io.companions import COMPANIONS, read_files, with_other_files
from jaxshard.io.configs import merged
from jaxshard.io.formats import orbax_format, peft_format, weight_files
from jaxshard.io.formats.json_files import read_json
from jaxshard.io.formats.tensors import Tensor
from jaxshard.models.provenance import Provenance
from jaxshard.models.registry import check_supported, unwrapped_architecture

CONFIG, ADAPTER_CONFIG, ADAPTER_WEIGHTS = "config.json", peft_format.CONFIG, peft_format.WEIGHTS
SOURCE_TOKENIZER = "_source_tokenizer"  # in a config.json of ours; see `saved_files`
# Whether each is there says what to load.
_DECISIVE = [base_record.NAME, ADAPTER_CONFIG, orbax_format.MANIFEST, CONFIG]
_OTHER_SMALL = [*weight_files.STANDARD[1::2], *COMPANIONS]
_WATCHED = (companions.GENERATION_CONFIG, companions.TOKENIZER_CONFIG)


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
    provenance: Provenance = dataclasses.field(default_factory=Provenance)

    def __post_init__(self) -> None:
        check_supported(self.config.get("model_type"), self.config.get("architectures"))
        self.config = dict(self.config)
        self.config.pop(SOURCE_TOKENIZER, None)
        if claim := self.config.pop(prequantized.FIELD, None):
            self.is_standard = False
            self.read_tensors = prequantized.if_stale(
                claim, self.read_tensors, self.name, self.folder
            )
        if name := unwrapped_architecture(self.config, lambda: self.tensors):
            self.config["architectures"] = [name]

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
        adapter, record = (
            place.fetch_first(ADAPTER_WEIGHTS),
            base_record.BaseRecord.read(place.folder),
        )
        base = _base_of(place, record, merged(record.overrides, overrides or {}), layout)
        provenance = dataclasses.replace(
            base.provenance,
            overrides=record.overrides,
            ignore_tensors=tuple(record.ignore_tensors),
            quantize=record.quantize,
            rounded_to=record.rounded_to,
        )
        files = with_other_files(base.files, read_files(place.folder))
        return dataclasses.replace(
            base, files=files, adapter=adapter, is_standard=False, provenance=provenance
        )

    @classmethod
    def reopen(cls, provenance: Provenance, local_files_only: bool) -> "Source":
        """The model that lies there now, without any adapter beside it."""
        options = {key: getattr(provenance, key) for key in ("revision", "subfolder", "cache_dir")}
        place = _Place.of(provenance.name or "", options | {"local_files_only": local_files_only})
        return place.model(provenance.overrides, None)


@dataclasses.dataclass
class _Place:
    folder: Path
    hub_options: dict[str, Any]
    file: Path | None = None  # the weights, if they were named
    repository: str | None = None
    unfetched: tuple[str, ...] = ()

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
            found = hub.download(source, _DECISIVE, _OTHER_SMALL, _WATCHED, **hub_options)
            pinned = hub_options | {"revision": found.commit}  # a branch may move meanwhile
            return cls(found.folder, pinned, None, source, found.unfetched)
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

    def provenance(self) -> Provenance:
        if self.repository is None:
            return Provenance(os.path.abspath(self.file or self.folder))
        revision, subfolder, cache = map(
            self.hub_options.get, ("revision", "subfolder", "cache_dir")
        )
        cache = cache and os.path.abspath(local_path(cache))
        return Provenance(self.repository, revision, subfolder, cache, unfetched=self.unfetched)

    def config(self) -> dict[str, Any]:
        return read_json(self.folder / CONFIG) if (self.folder / CONFIG).is_file() else {}

    def model(self, overrides: Mapping[str, Any], layout: str | None) -> Source:
        folder, name = self.folder, self.repository or str(self.file or self.folder)
        config = self.config()
        files, ranks = read_files(folder), foreign.rank_files(self.file or folder)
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
        is_standard = not (layout or ranks or suspect)
        return Source(name, config, read, files, folder, None, is_standard, self.provenance())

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


def holds_model(folder: Path) -> bool:
    """A config.json alone, which some trainers put beside an adapter, is no model."""
    if not (folder / CONFIG).is_file():
        return False
    return (folder / orbax_format.MANIFEST).exists() or bool(weight_files.candidates(folder))


def _base_of(
    adapter: _Place,
    record: base_record.BaseRecord,
    overrides: Mapping[str, Any],
    layout: str | None,
) -> Source:
    """The model that an adapter was trained on. One that lies beside it may have it merged in."""
    config, folder = peft_format.read_config(adapter.folder), adapter.folder
    name = config.get("base_model_name_or_path")
    beside = (folder / CONFIG).is_file() if adapter.repository else holds_model(folder)
    cure = "Load the base model, then call js.load_lora(model, folder)."
    if record.checksum is not None:
        paths = [name, record.relative_path and folder / record.relative_path]
        local = [_Place.of(path, {}) for path in paths if path and os.path.exists(path)]
        for place in [adapter] * beside + local:
            with contextlib.suppress(FileNotFoundError):
                found = place.model(overrides, layout)
                if base_record.checksum(found.tensors) == record.checksum:
                    return found
        if name and os.path.exists(name):
            raise ValueError(
                f"{folder} is an adapter for {name}, which no longer holds the weights that it was "
                f"trained on. {cure}"
            )
    if beside and name in (None, "", adapter.repository):
        return adapter.model(overrides, layout)
    if not name:
        raise ValueError(f"The adapter in {folder} does not name its base model. {cure}")
    options = {"subfolder": record.subfolder, "revision": config.get("revision")}
    try:
        return _Place.of(name, adapter.hub_options | options).model(overrides, layout)
    except FileNotFoundError as error:
        if beside:
            cure = (
                "The model beside the adapter may have it merged in. Move the adapter's files to "
                "another folder, load that model and, if it is the base, call js.load_lora."
            )
        raise FileNotFoundError(
            f"{folder} is an adapter, and its base model is missing. {error} Or: {cure}"
        ) from None


def adapter_folder(source: str | os.PathLike, **hub_options: Any) -> Path:
    """Where an adapter's files lie, once they are fetched."""
    if unknown := hub_options.keys() - hub.HUB_OPTIONS:
        raise TypeError(f"{min(unknown)!r} is no option. There are {', '.join(hub.HUB_OPTIONS)}.")
    place = _Place.of(source, hub_options)
    peft_format.read_config(place.folder)  # before the weights are fetched
    return place.fetch_first(ADAPTER_WEIGHTS)
