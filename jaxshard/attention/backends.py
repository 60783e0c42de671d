"""Choosing a back end for the devices at hand."""

import concurrent.futures
import functools
import importlib
import os
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxshard.attention import blockwise, sharded
from jaxshard.attention.factored import FactoredBias
from jaxshard.attention.terms import Settings, Terms, mask_terms
from jaxshard.noise import noise_factors
from jaxshard.parallel.layout import Layout

IMPLEMENTATIONS = ("auto", "reference", "blockwise", "triton", "hopper", "cudnn")


class _Needs(NamedTuple):
    """What a GPU back end needs."""

    capabilities: range  # major versions
    dtypes: tuple[str, ...]
    head_size: int


_HALVES = ("bfloat16", "float16")
_NEEDS = {
    "triton": _Needs(range(8, 100), ("float32", *_HALVES), 256),
    "hopper": _Needs(range(9, 10), _HALVES, 128),  # on another GPU its compiler aborts the process
    "cudnn": _Needs(range(8, 100), _HALVES, 128),
}
_HOPPER_JAX, _HOPPER_INTERPRETER_JAX = (0, 11, 2), (0, 12, 1)
_INTERPRETER_THREADS = 8  # each warpgroup blocks one of XLA's while it waits
_HOPPER_FACTORS = 128  # the most rows plus columns of a factored bias's grid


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
    """Raises if the back end that was asked for by name cannot serve."""
    check_name(name)
    if obstacle := _obstacle(name, device, dtype, head_dim, interpret):
        raise _refusal(name, obstacle)


def choose(name: str, device: Any, q: jax.Array, terms: Terms, settings: Settings) -> Any:
    """The module that implements a tiled back end."""
    if name == "blockwise":
        return blockwise
    if name == "hopper":
        if obstacle := _hopper_obstacle(terms, settings):
            raise _refusal(name, obstacle)
        return _kernels(name)
    if name == "auto":
        if _obstacle("triton", device, q.dtype, q.shape[3], interpret=False):
            return blockwise
        features = (terms.bias is not None, terms.factors is not None, bool(settings.dropout_rate))
        if _can_run(device) and not _triton_works(device, q.dtype, q.shape[3], features):
            return blockwise
    return _kernels("triton")


def check_cudnn(layout: Layout, settings: Settings) -> None:
    if settings.dropout_rate:
        raise _refusal("cudnn", "its dropout would not give the other back ends' mask")
    if layout.axes("length"):
        raise _refusal("cudnn", "it cannot split the length over a context axis")


def _refusal(name: str, obstacle: str) -> ValueError:
    return ValueError(f"Cannot use {name!r} attention: {obstacle}. Use 'auto' or 'blockwise'.")


def _kernels(name: str) -> Any:
    # Imported late: JAX has deprecated Pallas Triton, and `auto` must outlive it.
    return importlib.import_module(f"jaxshard.attention.{name}")


def _obstacle(name: str, device: Any, dtype: Any, head_dim: int, interpret: bool) -> str | None:
    if (needs := _NEEDS.get(name)) is None:
        return None
    if not interpret:
        if device.platform != "gpu":
            return f"it needs an NVIDIA GPU (or interpret=True), and this is a {device.platform}"
        capability = str(getattr(device, "compute_capability", "unknown"))
        major = capability.partition(".")[0]
        if not major.isdecimal() or int(major) not in needs.capabilities:
            wanted = f"{needs.capabilities[0]}.0" + " or more" * (len(needs.capabilities) > 1)
            return f"it needs compute capability {wanted}, and this GPU has {capability}"
    if jnp.dtype(dtype).name not in needs.dtypes:
        return f"it takes {', '.join(needs.dtypes)}, not {jnp.dtype(dtype).name}"
    if head_dim > needs.head_size:
        return f"it takes head sizes up to {needs.head_size}, not {head_dim}"
    if name == "cudnn":
        return None
    if name == "hopper" and (obstacle := _hopper_runtime_obstacle(interpret)):
        return obstacle
    try:
        _kernels(name)
    except ImportError as error:
        return f"JAX {jax.__version__} has no Pallas {name.title()} ({error})"
    return None


def _hopper_runtime_obstacle(interpret: bool) -> str | None:
    oldest = _HOPPER_INTERPRETER_JAX if interpret else _HOPPER_JAX
    if jax.__version_info__ < oldest:
        return f"it needs JAX {'.'.join(map(str, oldest))} or newer, and this is {jax.__version__}"
    if interpret and _cpu_threads() < _INTERPRETER_THREADS:
        return (
            f"its interpreter hangs on few threads, unless PJRT_NPROC={_INTERPRETER_THREADS} is set"
        )
    return None


def _cpu_threads() -> int:
    return max(int(os.environ.get("PJRT_NPROC") or os.cpu_count() or 1), len(jax.devices("cpu")))


def _hopper_obstacle(terms: Terms, settings: Settings) -> str | None:
    if settings.scale <= 0:
        return "it needs a positive scale"
    if terms.factors is None:
        return None
    if terms.bias is not None:
        return "it takes a dense bias or a factored one, not both"
    if (size := sum(factor.shape[3] for factor in terms.factors)) > _HOPPER_FACTORS:
        return f"it takes a grid of up to {_HOPPER_FACTORS} rows plus columns, not {size}"
    return None


def _can_run(device: Any) -> bool:
    """False for devices that only describe a target to the compiler."""
    return not device.client.runtime_type.startswith("compile_only")


@functools.cache
def _triton_works(device: Any, dtype: Any, head_dim: int, features: tuple[bool, ...]) -> bool:
    """Compares the kernel with the blockwise path, once for each kind of call."""
    # Another thread is outside any trace that the caller is in.
    with concurrent.futures.ThreadPoolExecutor(1) as worker:
        outcome = worker.submit(_compare, _kernels("triton"), device, dtype, head_dim, *features)
    if error := outcome.exception():
        warnings.warn(
            f"The Triton attention kernel failed its check on {device.device_kind} "
            f"({type(error).__name__}: {error}). Using blockwise attention, which is slower.",
            stacklevel=2,
        )
    return error is None


def _compare(
    backend: Any, device: Any, dtype: Any, head_dim: int, dense: bool, factored: bool, dropout: bool
) -> None:
    length, heads = 200, 2  # several tiles, the last one ragged
    settings = Settings(head_dim**-0.5, 0.25 * dropout, device.platform, device.platform == "cpu")
    random = np.random.default_rng(0)
    shapes = [(1, length, n, head_dim) for n in (heads, 1, 1, heads)] + [(1, heads, length, length)]
    inputs = jax.device_put([random.normal(size=shape).astype(dtype) for shape in shapes], device)

    def results(backend: Any, q: Any, k: Any, v: Any, d_out: Any, bias: Any) -> Any:
        terms = mask_terms(
            length, length, causal=True, window=None, key_mask=None, segment_ids=None
        )
        if dropout:
            terms = terms.with_noise(*noise_factors(jnp.ones(2, "uint32"), jnp.ones(1), bias.shape))

        def run(q: Any, k: Any, v: Any, biases: Terms) -> jax.Array:
            return sharded.attend(q, k, v, terms.updated(biases), settings, backend, Layout(), True)

        factors = FactoredBias(bias[..., :10], bias[..., 10:30])
        biases = Terms(bias=bias if dense else None, factors=factors if factored else None)
        out, pull_back = jax.vjp(run, q, k, v, biases)
        return jax.tree.leaves((out, pull_back(d_out)))

    found, expected = (jax.jit(results, static_argnums=0)(b, *inputs) for b in (backend, blockwise))
    for ours, theirs in zip(found, expected, strict=True):
        ours, theirs = np.asarray(ours, np.float32), np.asarray(theirs, np.float32)
        error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
        if not error < 0.02:  # several times bf16's rounding, far below any real fault
            raise ArithmeticError(f"it differs from the blockwise path by {error:.2g}")
