"""Writing a model folder so that a failure leaves what was there."""

import contextlib
import fnmatch
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from jaxshard.weights import orbax_format, safetensors_format
from jaxshard.weights.source import COMPANIONS, CONFIG
from jaxshard.weights.tensors import some

_WEIGHTS = (
    safetensors_format.SINGLE,
    safetensors_format.INDEX,
    "model-?????-of-?????.safetensors",
    orbax_format.MANIFEST,
)
_STAGING = ".jaxshard-writing-"


def check_target(folder: Path, overwrite: bool, source: Path | None = None) -> None:
    """Refuses, unless told to overwrite, the source itself and a folder of other things."""
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"{folder} is a file. Name a folder to write the model into.")
    if overwrite or not folder.exists():
        return
    cure = "Choose another folder, or pass --overwrite (overwrite=True in Python)."
    if source is not None and source.exists() and folder.samefile(source):
        raise FileExistsError(f"{folder} is the source itself. {cure}")
    names = [entry.name for entry in folder.iterdir() if not entry.name.startswith(".")]
    if _weights_in(folder):
        return
    # A tokenizer that was saved first is part of the model.
    if others := [n for n in names if not any(fnmatch.fnmatch(n, p) for p in COMPANIONS)]:
        raise FileExistsError(f"{folder} holds no model, but {some(sorted(others))}. {cure}")


@contextlib.contextmanager
def replacing(folder: Path, files: Mapping[str, bytes]) -> Iterator[Path]:
    """Yields a folder to write weights in; then they and `files` replace the model in `folder`.

    Other files stay. The config leaves first and arrives last, so a folder that has one is whole.
    """
    created = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=_STAGING, dir=folder))
    new, old = staging / "new", staging / "old"
    try:
        for name, content in files.items():
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            (new / name).write_bytes(content)
        yield new
        _flush(new)
    except BaseException:
        shutil.rmtree(folder if created else staging, ignore_errors=True)
        raise
    old.mkdir()
    arriving = sorted((entry.name for entry in new.iterdir()), key=lambda name: name == CONFIG)
    for name in dict.fromkeys([CONFIG, *_weights_in(folder), *arriving]):
        if os.path.lexists(folder / name):
            (folder / name).rename(old / name)
    for name in arriving:
        (new / name).rename(folder / name)
    shutil.rmtree(staging)


def _weights_in(folder: Path) -> list[str]:
    names = [entry.name for entry in folder.iterdir()]
    weights = [name for pattern in _WEIGHTS for name in fnmatch.filter(names, pattern)]
    return weights + [orbax_format.WEIGHTS] * (orbax_format.MANIFEST in names)


def _flush(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
