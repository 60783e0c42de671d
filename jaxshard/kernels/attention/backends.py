"""Choosing a back end for a call and the devices at hand."""

from typing import Any, NamedTuple

import jax

from jaxshard.kernels import needs, selection
from jaxshard.kernels.attention import cudnn, routes, self_test
from jaxshard.kernels.attention.masks import Masks, Settings
from jaxshard.kernels.gpu_info import GpuInfo
from jaxshard.sharding.layout import Layout

IMPLEMENTATIONS = ("auto", "reference", "blockwise", "triton", "mma", "hopper", "cudnn")
GPU_ORDER = ("hopper", "cudnn", "triton", "mma")  # the fastest first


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
    spec_of = getattr(layout.mesh, "abstract_device", None)
    on_cpu = spec_of is not None and spec_of.device_kind == "cpu"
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


def choose(name: str, call: Call) -> str:
    """The back end for a name that `check_choice` has passed."""
    if name == "auto":
        name = _fastest(call)
    elif name == "triton" and _jax_obstacle(name, call.settings.interpret):
        name = "blockwise" if obstacle("mma", call) else "mma"
        selection.warn_once(
            f"JAX {jax.__version__} has no Pallas Triton, so 'triton' attention runs as {name!r}. "
            "Ask for 'auto' instead."
        )
    elif name in GPU_ORDER and (found := obstacle(name, call)):
        raise _refusal(name, found)
    return name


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
    if found := obstacle(name, call) or selection.unproven(name):
        return found
    if name == "cudnn":
        if not cudnn.is_native(call.masks):
            return "it would need this mask or bias as a dense array"
        if not selection.can_run(call.device):
            return "it does not compile for an absent device"
    return None


def _fastest(call: Call) -> str:
    if not selection.is_gpu(call.device):
        return "blockwise"
    kind = self_test.Kind.of(call.q, call.k, call.masks, call.settings)
    name, causes = selection.first_sound(
        GPU_ORDER,
        lambda name: objection(name, call),
        call.device,
        selection.SelfTest("attention", self_test.error, kind),
    )
    if name is None:
        selection.warn_once(
            f"Attention on this {call.device.device_kind} runs as blockwise XLA, several times "
            f"slower than a kernel ({causes}). {needs.cure(call.device, call.q.dtype)} To keep it "
            "without this warning, ask for 'blockwise'."
        )
    return name or "blockwise"


def _refusal(name: str, obstacle: str) -> ValueError:
    return ValueError(f"Cannot use {name!r} attention: {obstacle}. Use 'auto' or 'blockwise'.")


def _input_obstacle(name: str, device: Any, dtype: Any, size: int, interpret: bool) -> str | None:
    if found := needs.input_obstacle(name, device, dtype, interpret):
        return found
    major, _ = (GpuInfo.of(device) or GpuInfo()).capability
    largest = 128 if name == "hopper" or (name == "cudnn" and major < 9) else 256
    return f"it takes head sizes up to {largest}, not {size}" if size > largest else None


def _jax_obstacle(name: str, interpret: bool) -> str | None:
    return needs.jax_obstacle(name, f"jaxshard.kernels.attention.{name}", interpret)
