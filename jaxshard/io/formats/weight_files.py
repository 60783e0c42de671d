"""Choosing a folder's weight files, and reading them whatever their format."""

import fnmatch
from pathlib import Path

from jaxshard.core.fields import check_types
from jaxshard.core.tensors import Tensor
from jaxshard.core.text import some
from jaxshard.io.formats import pytorch, safetensors
from jaxshard.io.formats.json_files import read_json

SUFFIXES = (".safetensors", *pytorch.SUFFIXES)
INDEXES = (safetensors.INDEX, pytorch.INDEX)
# The names that transformers writes, in order of preference.
STANDARD = (safetensors.SINGLE, safetensors.INDEX, pytorch.SINGLE, pytorch.INDEX)
_SHARDS = "*-?????-of-?????.*"
_NOT_WEIGHTS = ("training_args.*", "optim*", "scheduler*", "rng_state*", "scaler*", "adapter_*")


def candidates(folder: Path) -> list[Path]:
    """The files that may hold a model: one with a standard name, or any with a known suffix."""
    for name in STANDARD:
        if (folder / name).exists():
            return [folder / name]
    files = [path for path in sorted(folder.iterdir()) if path.is_file()]
    return [path for path in files if path.name.endswith(".index.json")] or [
        path
        for path in files
        if path.suffix in SUFFIXES
        and not any(fnmatch.fnmatch(path.name, other) for other in (".*", *_NOT_WEIGHTS))
    ]


def only_candidate(folder: Path) -> Path:
    """The folder's weight file or index. It raises if there is none, or several."""
    found = candidates(folder)
    if not found:
        raise FileNotFoundError(
            f"{folder} has no {STANDARD[0]!r}, nor any other weight file. Fetch it again."
        )
    if any(fnmatch.fnmatch(path.name, _SHARDS) for path in found):
        raise FileNotFoundError(f"{folder} has shards, but not their .index.json. Fetch it again.")
    if len(found) > 1:
        raise ValueError(
            f"{folder} has several weight files: {some(path.name for path in found)}. Give the "
            "path of the one to load."
        )
    return found[0]


def index_or_file(path: Path) -> Path:
    """For a shard, the index that lists it. For any other file, the file itself."""
    if not fnmatch.fnmatch(path.name, _SHARDS):
        return path
    indexes = sorted(path.parent.glob("*.index.json"))
    return next((index for index in indexes if path.name in files_of(index)), path)


def files_of(path: Path) -> list[str]:
    """The names of the files that an index points to. Any other file stands for itself."""
    if path.suffix != ".json":
        return [path.name]
    index = read_json(path)
    check_types(index, {"weight_map": dict | None}, path)
    if not (weight_map := index.get("weight_map")):
        raise ValueError(f"{path} has no weight_map. Fetch it again.")
    check_types(weight_map, dict.fromkeys(weight_map, str), f"The weight_map of {path}")
    for name in weight_map.values():
        if not _is_inside(path, name):
            raise ValueError(
                f"{path} points outside its folder, to {name!r}. Put that file in the folder, and "
                "its plain name in the index."
            )
    return sorted(set(weight_map.values()))


def _is_inside(index: Path, name: str) -> bool:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        return False
    # In the hub's cache every file, the index too, is a link into one other folder.
    target = (index.parent / name).resolve()
    homes = index.parent.resolve(), index.resolve().parent
    in_cache = target.parent.name == "blobs" and index.resolve().is_relative_to(target.parents[1])
    return in_cache or any(map(target.is_relative_to, homes))


def read(file: Path) -> dict[str, Tensor]:
    """The tensors of a weight file, or of all that an index names."""
    tensors: dict[str, Tensor] = {}
    for path in [file.parent / name for name in files_of(file)]:
        if not path.is_file():
            raise FileNotFoundError(f"{path.parent} has no {path.name!r}. Fetch it again.")
        with path.open("rb") as raw:
            if raw.read(23) == b"version https://git-lfs":
                raise ValueError(f"{path} is only a Git LFS pointer. Run: git lfs pull")
        found = (safetensors if path.suffix == ".safetensors" else pytorch).read_file(path)
        if twice := found.keys() & tensors.keys():
            raise ValueError(
                f"Two files in {path.parent} hold {some(twice)}. Save the model again."
            )
        tensors |= found
    return tensors
