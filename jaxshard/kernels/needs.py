"""What each kind of GPU back end needs of the card, the type and JAX."""

import importlib
import os
from typing import Any

import jax
import jax.numpy as jnp

from jaxshard.kernels.gpu_info import GpuInfo

_HALVES = ("bfloat16", "float16")
_MOSAIC_JAX, _MOSAIC_INTERPRETER_JAX = (0, 11, 2), (0, 12, 1)
_INTERPRETER_THREADS = 8  # each of Hopper's warpgroups blocks one of XLA's while it waits


def input_obstacle(name: str, device: Any, dtype: Any, interpret: bool) -> str | None:
    card = GpuInfo() if interpret else GpuInfo.of(device)
    if card is None:
        return f"it needs an NVIDIA GPU (or interpret=True), and this is a {device.device_kind}"
    major, minor = card.capability
    # On another GPU, Hopper's compiler aborts the process.
    if major < 8 or (name == "hopper" and major != 9 and not interpret):
        wanted = "9.0" if name == "hopper" else "8.0 or more"
        return f"it needs compute capability {wanted}, and this GPU has {major}.{minor}"
    dtypes = ("float32", *_HALVES) if name == "triton" else _HALVES
    if jnp.dtype(dtype).name not in dtypes:
        return f"it takes {', '.join(dtypes)}, not {jnp.dtype(dtype).name}"
    return None


def jax_obstacle(name: str, module: str, interpret: bool) -> str | None:
    """`module` holds the back end."""
    oldest = _MOSAIC_INTERPRETER_JAX if interpret else _MOSAIC_JAX
    if name in ("hopper", "mma") and jax.__version_info__ < oldest:
        return f"it needs JAX {'.'.join(map(str, oldest))} or newer, and this is {jax.__version__}"
    if name == "hopper" and interpret and _cpu_threads() < _INTERPRETER_THREADS:
        return (
            f"its interpreter hangs on few threads, unless PJRT_NPROC={_INTERPRETER_THREADS} is set"
        )
    try:
        importlib.import_module(module)
    except ImportError as error:
        return f"JAX {jax.__version__} lacks what it is built on ({str(error).partition(' (')[0]})"
    return None


def cure(device: Any, dtype: Any) -> str:
    """What to do when no kernel serves."""
    card = GpuInfo.of(device)
    if card is None or card.capability < (8, 0):
        return "The kernels need an NVIDIA GPU from Ampere on."
    if jnp.dtype(dtype).name not in _HALVES:
        return "Compute in bfloat16 or float16."
    return "`jaxshard doctor` shows which kernels work here."


def _cpu_threads() -> int:
    return max(int(os.environ.get("PJRT_NPROC") or os.cpu_count() or 1), len(jax.devices("cpu")))
