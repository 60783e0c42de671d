"""Writing a model folder so that a failure leaves what was there."""

import fnmatch
import functools
import itertools
import shutil
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxshard.core.text import some
from jaxshard.io import staging
from jaxshard.io.adapters import base_record
from jaxshard.io.companions import COMPANIONS
from jaxshard.io.formats import orbax_format, stores, weight_files
from jaxshard.io.formats.arrays_format import spec_of
from jaxshard.io.formats.progress import progress
from jaxshard.io.formats.tensors import Tensor
from jaxshard.io.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG


class Kind(NamedTuple):
    """What a kind of folder consists of."""

    name: str
    config: str
    weights: tuple[str, ...]  # globs


MODEL = Kind(
    "model",
    CONFIG,
    (
        *weight_files.STANDARD,
        "model-?????-of-?????.safetensors",
        "pytorch_model-?????-of-?????.bin",
        orbax_format.MANIFEST,
    ),
)
ADAPTER = Kind("adapter", ADAPTER_CONFIG, ADAPTER_WEIGHTS)
_OF_AN_ADAPTER = (*ADAPTER_WEIGHTS, ADAPTER_CONFIG, base_record.NAME)


def write_folder(
    folder: Path,
    kind: Kind,
    files: Callable[[], Mapping[str, bytes]],
    tensors: Mapping[str, Tensor],
    write_weights: Callable[[Path, Mapping[str, Tensor]], None],
    overwrite: bool,
    source: Path | None = None,
) -> None:
    """Writes the tensors and `files()` in place of a model or an adapter, and of its companions.

    Every process must call this. Only the first, which writes, calls `files`.
    """

    def write(tensors: Mapping[str, Tensor]) -> None:
        check_target(folder, kind, overwrite, source)
        contents, leaving = files(), functools.partial(_leaving, folder, kind)
        with stores.writing(folder), staging.replacing(folder, kind.config, leaving) as new:
            for name, content in contents.items():
                (new / name).parent.mkdir(parents=True, exist_ok=True)
                (new / name).write_bytes(content)
            write_weights(new, tensors)
            _check_whole(new, kind, tensors, folder)
            if kind is MODEL:
                _set_adapter_aside(folder, new)

    if jax.process_count() == 1:
        write(tensors)
    else:
        _write_on_first_process(write, tensors)


def _check_whole(new: Path, kind: Kind, tensors: Mapping[str, Tensor], folder: Path) -> None:
    """Opens what was written, before it replaces anything."""
    try:
        if (new / orbax_format.MANIFEST).exists():
            found = orbax_format.read(new)
            for tensor in progress(found.values(), (t.nbytes for t in found.values()), "Checking"):
                tensor.read()
        else:  # which has no checksums; opening it checks each file's length
            first = next((n for n in kind.weights if (new / n).exists()), kind.weights[0])
            found = weight_files.read(new / first)
        if spec_of(found) != spec_of(tensors):
            raise ValueError("It lists other tensors than were written.")
    except (ValueError, FileNotFoundError) as error:
        raise OSError(
            f"What was just written for {folder} does not read back whole, so nothing there was "
            f"replaced. Check the disk, or write elsewhere. The reader said: {error}"
        ) from None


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
        except (OSError, ValueError, TypeError) as error:
            failure = error
    for tensor in unread.values():
        try:
            tensor.read()
        except ValueError as error:
            failure = failure or error
    if multihost_utils.process_allgather(np.array(failure is not None)).any():
        raise failure or OSError("The first process could not write the model. See its error.")


def is_same(folder: Path, source: Path | None) -> bool:
    return source is not None and source.exists() and folder.exists() and folder.samefile(source)


def check_target(folder: Path, kind: Kind, overwrite: bool, source: Path | None = None) -> None:
    """Refuses, unless told to overwrite, the source itself and a folder of other things."""
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"{folder} is a file. Name a folder to write the model into.")
    staging.finish_interrupted(folder, discard_partial=True)
    if overwrite or not folder.exists():
        return
    cure = "Choose another folder, or pass --overwrite (overwrite=True in Python)."
    if is_same(folder, source):
        raise FileExistsError(f"{folder} is the source itself. {cure}")
    names = [entry.name for entry in folder.iterdir() if not entry.name.startswith(".")]
    if _weights_in(folder, MODEL) or _weights_in(folder, ADAPTER):
        return
    # A tokenizer that was saved first is part of the model.
    entries = {pattern.partition("/")[0] for pattern in COMPANIONS}
    if others := [n for n in names if not any(fnmatch.fnmatch(n, p) for p in entries)]:
        raise FileExistsError(f"{folder} holds no {kind.name}, but {some(sorted(others))}. {cure}")


def _leaving(folder: Path, kind: Kind) -> list[str]:
    """The old model's generation settings and tokenizer must not pass as the new one's."""
    names = _weights_in(folder, kind) + [*_OF_AN_ADAPTER] * (folder / ADAPTER.config).exists()
    paths = (path for pattern in COMPANIONS for path in folder.glob(pattern))
    return names + [path.relative_to(folder).parts[0] for path in paths]


def _set_adapter_aside(folder: Path, new: Path) -> None:
    """An adapter that lies beside a model is applied to it, even to weights that include it."""
    if not (folder / ADAPTER.config).exists():
        return
    names = (f"adapter-{number}" if number else "adapter" for number in itertools.count())
    aside = next(name for name in names if not (folder / name).exists())
    (new / aside).mkdir()
    for path in (
        path for pattern in (*_OF_AN_ADAPTER, *COMPANIONS) for path in folder.glob(pattern)
    ):
        (target := new / aside / path.relative_to(folder)).parent.mkdir(exist_ok=True)
        shutil.copy2(path, target)
    warnings.warn(
        f"Moved the adapter in {folder} to {folder / aside}, so that it is not applied twice.",
        stacklevel=2,
    )


def _weights_in(folder: Path, kind: Kind) -> list[str]:
    names = [entry.name for entry in folder.iterdir()]
    weights = [name for pattern in kind.weights for name in fnmatch.filter(names, pattern)]
    return weights + [orbax_format.WEIGHTS] * (orbax_format.MANIFEST in weights)
