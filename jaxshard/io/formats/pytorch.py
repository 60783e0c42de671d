"""PyTorch's pickled files, read with `weights_only=True` so that they run no code."""

import functools
import pickle
import re
import threading
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from jaxshard.core.tensors import Region, Tensor
from jaxshard.core.text import some

if TYPE_CHECKING:
    import torch

SINGLE, INDEX = "pytorch_model.bin", "pytorch_model.bin.index.json"
SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
_MODEL_KEYS = ("state_dict", "model_state_dict", "model", "module")  # in a training checkpoint
# What trainers save beside the weights. Objects of these packages are read as `Record`s.
_TRAINER_PACKAGES = ("argparse.", "megatron.", "numpy.", "pathlib.", "deepspeed.")
_REOPEN_BYTES = 2**27
_REOPEN_LOCK = threading.Lock()  # PyTorch keeps one list of safe classes for all threads


class Record:
    """Stands in for a pickled object, and only keeps its attributes."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


def import_torch(purpose: str) -> ModuleType:
    try:
        import torch
    except ImportError:
        raise ImportError(f"{purpose} needs PyTorch. Run: pip install 'jaxshard[torch]'") from None
    return torch


def unpickle(path: Path) -> Any:
    """The file's content. Tensors stay on disk, unless it is older than PyTorch 1.6."""
    if re.search(r"[\ud800-\udfff]", str(path)):  # PyTorch cannot open it
        raise ValueError(f"{str(path)!r} is not valid UTF-8. Rename it.")
    torch, zipped = import_torch(f"Reading {path}"), zipfile.is_zipfile(path)
    try:
        unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipped else []
        if refused := [name for name in unsafe if not name.startswith(_TRAINER_PACKAGES)]:
            raise pickle.UnpicklingError(some(refused))
        # A class for each name, because PyTorch keeps these in a set of classes.
        records = [(type("Record", (Record,), {}), name) for name in unsafe]
        with torch.serialization.safe_globals(records):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
    except pickle.UnpicklingError as error:
        which = f" ({error})" if len(str(error)) < 300 else ""
        raise ValueError(
            f"{path} is damaged, or holds Python objects{which} that could run code, so it is not "
            "loaded. If you trust it, save only model.state_dict(), best as safetensors."
        ) from None
    except Exception as error:  # a damaged pickle can raise anything
        raise ValueError(
            f"{path} is cut short or damaged ({type(error).__name__}). Fetch it again."
        ) from error


class _File:
    """A file that is reopened after each `_REOPEN_BYTES`, since mapped pages count as memory."""

    def __init__(self, path: Path) -> None:
        self.path, self.bytes_read, self.mapped = path, 0, zipfile.is_zipfile(path)
        self.tensors = self._open()

    def _open(self) -> "dict[str, torch.Tensor]":
        """The model's tensors, which a trainer may have nested under one of `_MODEL_KEYS`."""
        content = unpickle(self.path)
        while isinstance(content, Mapping):
            inner = (content.get(key) for key in _MODEL_KEYS)
            if (model := next((part for part in inner if isinstance(part, Mapping)), None)) is None:
                return dict(_flattened(content, ""))
            content = model
        return {}

    def read(self, name: str, region: Region) -> np.ndarray:
        with _REOPEN_LOCK:
            if self.mapped and self.bytes_read > _REOPEN_BYTES:
                self.tensors, self.bytes_read = self._open(), 0
            tensor = self.tensors[name]
            self.bytes_read += tensor.nbytes
        return _read_region(tensor, region)


def _flattened(content: Mapping[str, Any], prefix: str) -> "Iterator[tuple[str, torch.Tensor]]":
    for key, value in content.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        elif hasattr(value, "untyped_storage"):
            yield f"{prefix}{key}", value


def read_file(path: Path) -> dict[str, Tensor]:
    file = _File(path)
    if not file.tensors:
        raise ValueError(f"{path} holds no named tensors. Save model.state_dict() in it.")
    if huge := [name for name, t in file.tensors.items() if t.nbytes > path.stat().st_size]:
        raise ValueError(f"{path} claims more data for {some(huge)} than it has. Fetch it again.")
    return {
        name: Tensor(tuple(t.shape), _dtype(name, t), functools.partial(file.read, name))
        for name, t in file.tensors.items()
    }


def from_state_dict(state: "Mapping[str, torch.Tensor]") -> dict[str, Tensor]:
    """Wraps live PyTorch tensors, on any device, without copying them."""
    tensors = dict(_flattened(state, ""))
    if absent := [name for name, tensor in tensors.items() if tensor.is_meta]:
        raise ValueError(f"{some(absent)} are on the meta device. Load the model's weights first.")
    return {
        name: Tensor(tuple(t.shape), _dtype(name, t), functools.partial(_read_region, t))
        for name, t in tensors.items()
    }


def _dtype(name: str, tensor: "torch.Tensor") -> np.dtype:
    kind = str(tensor.dtype).removeprefix("torch.")
    if tensor.is_quantized or kind.startswith(("float8", "float4")):
        raise ValueError(f"{name!r} is {kind}, so quantised. Use unquantised weights.")
    return jnp.dtype(kind)


def _read_region(tensor: "torch.Tensor", region: Region) -> np.ndarray:
    import torch

    part = tensor.detach()[region].to("cpu", copy=True)
    if part.dtype == torch.bfloat16:  # `numpy()` refuses this type
        return part.view(torch.int16).numpy().view(jnp.bfloat16)
    return part.numpy()
