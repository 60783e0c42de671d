"""Choosing a back end for a call and the devices at hand."""

import concurrent.futures
import functools
import os
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxshard.attention import cudnn, routes, trial
from jaxshard.attention.card import Card
from jaxshard.attention.masks import Masks, Settings
from jaxshard.attention.routes import Route
from jaxshard.parallel.layout import Layout

IMPLEMENTATIONS = ("auto", "reference", "blockwise", "triton", "mma", "hopper", "cudnn")
GPU_ORDER = ("hopper", "cudnn", "triton", "mma")  # the fastest first
# Becomes true in the commit that records a passing `make test-gpu` on a Hopper GPU.
HOPPER_HAS_PASSED = False

_HALVES = ("bfloat16", "float16")
_MOSAIC_JAX, _MOSAIC_INTERPRETER_JAX = (0, 11, 2), (0, 12, 1)
_INTERPRETER_THREADS = 8  # each of Hopper's warpgroups blocks one of XLA's while it waits


class Call(NamedTuple):
    """What the choice depends on. Of the arrays, only shapes and types are read."""

    device: Any
    q: Any
    k: Any
    masks: Masks
    settings: Settings
    splits_length: bool = False


def target_device(layout: Layout) -> Any:
    """A device like those that the computation will run on, of this process if it has one."""
    if isinstance(layout.mesh, jax.sharding.Mesh):
        devices = list(layout.mesh.devices.flat)
        return next((d for d in devices if d.process_index == jax.process_index()), devices[0])
    default = jax.config.values["jax_default_device"]
    if isinstance(default, jax.Device):
        return default
    described = getattr(layout.mesh, "abstract_device", None)
    on_cpu = described is not None and described.device_kind == "cpu"
    return jax.local_devices(backend="cpu" if on_cpu else default)[0]


def check_name(name: str) -> None:
    if name not in IMPLEMENTATIONS:
        raise ValueError(f"Unknown attention {name!r}. Choose from {', '.join(IMPLEMENTATIONS)}.")


def check_choice(name: str, device: Any, dtype: Any, head_dim: int, interpret: bool) -> None:
    """Raises if the back end that was asked for by name can serve no call like this."""
    check_name(name)
    if name in GPU_ORDER:
        obstacle = _input_obstacle(name, device, dtype, head_dim, interpret)
        if obstacle or (name != "triton" and (obstacle := _jax_obstacle(name, interpret))):
            raise _refusal(name, obstacle)


def choose(name: str, call: Call) -> Route:
    """The route for a name that `check_choice` has passed."""
    if name == "auto":
        name = _fastest(call, GPU_ORDER)
    elif name == "triton" and _jax_obstacle(name, call.settings.interpret):
        name = "blockwise" if obstacle("mma", call) else "mma"
        _warn_once(
            f"JAX {jax.__version__} has no Pallas Triton, so 'triton' attention runs as {name!r}. "
            "Ask for 'auto' instead."
        )
    elif name in GPU_ORDER and (found := obstacle(name, call)):
        raise _refusal(name, found)
    if name == "cudnn" and cudnn.needs_second(call.masks):
        return Route(name, _fastest(call, GPU_ORDER[GPU_ORDER.index(name) + 1 :]))
    return Route(name)


def obstacle(name: str, call: Call) -> str | None:
    """Why a GPU back end cannot serve a call, if it cannot."""
    device, q, _, masks, settings, splits_length = call
    found = _input_obstacle(name, device, q.dtype, q.shape[3], settings.interpret)
    if found or (found := _jax_obstacle(name, settings.interpret)):
        return found
    if name != "cudnn":
        return routes.module(name).obstacle(q, masks, settings)
    if settings.dropout_rate:
        return "its dropout would not give the other back ends' mask"
    return "it cannot split the length over a context axis" if splits_length else None


def objection(name: str, call: Call) -> str | None:
    """Why `auto` passes over a GPU back end without trying it, if it does."""
    if found := obstacle(name, call):
        return found
    if name == "hopper" and not HOPPER_HAS_PASSED:
        return "it has not yet passed on real hardware"
    if name == "cudnn":
        if not cudnn.is_native(call.masks):
            return "it would need this mask or bias as a dense array"
        if not _can_run(call.device):
            return "it does not compile for an absent device"
    return None


def _fastest(call: Call, names: tuple[str, ...]) -> str:
    if call.device.platform != "gpu" and Card.of(call.device) is None:
        return "blockwise"
    reasons, kind = {}, trial.Kind.of(call.q, call.k, call.masks, call.settings)
    for name in names:
        reasons[name] = objection(name, call)
        if reasons[name] is None and _can_run(call.device):
            reasons[name] = _failure(name, call.device, kind)
        if reasons[name] is None:
            return name
    causes = "; ".join(f"{name}: {reasons[name]}" for name in ("triton", "mma"))
    _warn_once(
        f"Attention on this {call.device.device_kind} runs as blockwise XLA, several times slower "
        f"than a kernel ({causes}). {_cure(call)} To keep it without this warning, ask for "
        "'blockwise'."
    )
    return "blockwise"


def _cure(call: Call) -> str:
    card = Card.of(call.device)
    if card is None or card.capability < (8, 0):
        return "The kernels need an NVIDIA GPU from Ampere on."
    if jnp.dtype(call.q.dtype).name not in _HALVES:
        return "Compute in bfloat16 or float16."
    return "`jaxshard doctor` shows which kernels work here."


@functools.cache
def _failure(name: str, device: Any, kind: trial.Kind) -> str | None:
    """Tries a back end, once for each kind of call."""
    # Another thread is outside any trace that the caller is in.
    with concurrent.futures.ThreadPoolExecutor(1) as worker:
        outcome = worker.submit(trial.error, name, device, kind)
    if error := outcome.exception():
        cause = f"{type(error).__name__}: {error}"
    elif outcome.result() < trial.TOLERANCE:
        return None
    else:
        cause = f"it differs from the reference by {outcome.result():.2g}"
    _warn_once(
        f"{name!r} attention failed its check on this {device.device_kind} ({cause}), so the next "
        "back end takes its place. Run `jaxshard doctor`."
    )
    return "it failed its check"


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def _refusal(name: str, obstacle: str) -> ValueError:
    return ValueError(f"Cannot use {name!r} attention: {obstacle}. Use 'auto' or 'blockwise'.")


def _input_obstacle(name: str, device: Any, dtype: Any, size: int, interpret: bool) -> str | None:
    card = Card() if interpret else Card.of(device)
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
    largest = 128 if name == "hopper" or (name == "cudnn" and major < 9) else 256
    return f"it takes head sizes up to {largest}, not {size}" if size > largest else None


def _jax_obstacle(name: str, interpret: bool) -> str | None:
    oldest = _MOSAIC_INTERPRETER_JAX if interpret else _MOSAIC_JAX
    if name in ("hopper", "mma") and jax.__version_info__ < oldest:
        return f"it needs JAX {'.'.join(map(str, oldest))} or newer, and this is {jax.__version__}"
    if name == "hopper" and interpret and _cpu_threads() < _INTERPRETER_THREADS:
        return (
            f"its interpreter hangs on few threads, unless PJRT_NPROC={_INTERPRETER_THREADS} is set"
        )
    try:
        routes.module(name)
    except ImportError as error:
        return f"JAX {jax.__version__} lacks what it is built on ({str(error).partition(' (')[0]})"
    return None


def _cpu_threads() -> int:
    return max(int(os.environ.get("PJRT_NPROC") or os.cpu_count() or 1), len(jax.devices("cpu")))


def _can_run(device: Any) -> bool:
    """False for devices that only describe a target to the compiler."""
    return not device.client.runtime_type.startswith("compile_only")
