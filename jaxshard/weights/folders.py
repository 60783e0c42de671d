"""Writing a model folder so that a failure leaves what was there."""

import contextlib
import fnmatch
import itertools
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxshard.weights import orbax_format, safetensors_format
from jaxshard.weights.source import COMPANIONS, CONFIG
from jaxshard.weights.tensors import Tensor, some


class Kind(NamedTuple):
    """What a kind of folder consists of."""

    name: str
    config: str
    weights: tuple[str, ...]  # globs
    companions: tuple[str, ...] = ()  # globs for files that leave with the weights


MODEL = Kind(
    "model",
    CONFIG,
    (
        safetensors_format.SINGLE,
        safetensors_format.INDEX,
        "model-?????-of-?????.safetensors",
        orbax_format.MANIFEST,
    ),
    COMPANIONS,
)
ADAPTER = Kind("adapter", "adapter_config.json", ("adapter_model.safetensors",))
_STAGING = ".jaxshard-writing-"


def write_folder(
    folder: Path,
    kind: Kind,
    files: Mapping[str, bytes],
    tensors: Mapping[str, Tensor],
    write_weights: Callable[[Path, Mapping[str, Tensor]], None],
    overwrite: bool,
) -> None:
    """Writes `files` and the tensors in place of what is there. Every process must call this."""

    def write(tensors: Mapping[str, Tensor]) -> None:
        check_target(folder, kind, overwrite)
        with _replacing(folder, kind, files) as staging:
            write_weights(staging, tensors)

    if jax.process_count() == 1:
        write(tensors)
    else:
        _write_on_first_process(write, tensors)


def _write_on_first_process(write: Callable[..., None], tensors: Mapping[str, Tensor]) -> None:
    """Reading a tensor is a collective, so every process reads them all, even after an error."""
    unread = dict(tensors)

    def tracked(name: str, tensor: Tensor) -> Tensor:
        return Tensor(
            tensor.shape, tensor.dtype, lambda region: unread.pop(name).read_region(region)
        )

    failure = None
    if jax.process_index() == 0:
        try:
            write({name: tracked(name, tensor) for name, tensor in tensors.items()})
        except (OSError, ValueError) as error:
            failure = error
    for tensor in unread.values():
        try:
            tensor.read()
        except ValueError as error:
            failure = failure or error
    if multihost_utils.process_allgather(np.array(failure is not None)).any():
        raise failure or OSError("The first process could not write the model. See its error.")


def check_target(folder: Path, kind: Kind, overwrite: bool, source: Path | None = None) -> None:
    """Refuses, unless told to overwrite, the source itself and a folder of other things."""
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"{folder} is a file. Name a folder to write the model into.")
    if overwrite or not folder.exists():
        return
    cure = "Choose another folder, or pass --overwrite (overwrite=True in Python)."
    if source is not None and source.exists() and folder.samefile(source):
        raise FileExistsError(f"{folder} is the source itself. {cure}")
    names = [entry.name for entry in folder.iterdir() if not entry.name.startswith(".")]
    if _weights_in(folder, MODEL) or _weights_in(folder, ADAPTER):
        return
    # A tokenizer that was saved first is part of the model.
    if others := [n for n in names if not any(fnmatch.fnmatch(n, p) for p in COMPANIONS)]:
        raise FileExistsError(f"{folder} holds no {kind.name}, but {some(sorted(others))}. {cure}")


@contextlib.contextmanager
def _replacing(folder: Path, kind: Kind, files: Mapping[str, bytes]) -> Iterator[Path]:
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
    replaced = _weights_in(folder, kind)
    if replaced:  # the old model's generation settings and tokenizer must not pass as the new one's
        replaced += [
            path.name
            for pattern in kind.companions
            for path in folder.glob(pattern)
            if path.parent == folder
        ]
    if kind is MODEL:
        _move_adapter_aside(folder)
    arriving = sorted((entry.name for entry in new.iterdir()), key=lambda name: name == kind.config)
    for name in dict.fromkeys([kind.config, *replaced, *arriving]):
        if os.path.lexists(folder / name):
            (folder / name).rename(old / name)
    for name in arriving:
        (new / name).rename(folder / name)
    shutil.rmtree(staging)


def _move_adapter_aside(folder: Path) -> None:
    """transformers applies an adapter that lies beside a model, even to weights that include it."""
    if not (folder / ADAPTER.config).exists():
        return
    names = (f"adapter-{number}" if number else "adapter" for number in itertools.count())
    aside = folder / next(name for name in names if not (folder / name).exists())
    aside.mkdir()
    for name in (*_weights_in(folder, ADAPTER), ADAPTER.config):
        (folder / name).rename(aside / name)
    warnings.warn(
        f"Moved the adapter in {folder} to {aside}, so that it is not applied twice.", stacklevel=2
    )


def _weights_in(folder: Path, kind: Kind) -> list[str]:
    names = [entry.name for entry in folder.iterdir()]
    weights = [name for pattern in kind.weights for name in fnmatch.filter(names, pattern)]
    return weights + [orbax_format.WEIGHTS] * (orbax_format.MANIFEST in weights)


def _flush(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
