"""The back ends of attention, and which one a name or "auto" stands for."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxshard.kernels import requirements
from jaxshard.kernels.attention import cudnn, self_test
from jaxshard.kernels.attention.spec import Attend, AttentionSpec
from jaxshard.kernels.requirements import Target
from jaxshard.kernels.selection import Backend, Kernel

ATTENTION = Kernel[AttentionSpec, Attend](
    "attention",
    [
        Backend(
            "hopper",
            f"{__package__}.mosaic.hopper:attend",
            self_test.error,
            requirements.hopper,
            avoided=lambda *_: requirements.hopper_has_passed(),
        ),
        Backend(
            "cudnn",
            f"{__package__}.cudnn:attend",
            self_test.cudnn_error,
            requirements.cudnn,
            avoided=cudnn.avoided,
        ),
        Backend("triton", f"{__package__}.triton:attend", self_test.error, requirements.triton),
        Backend("mma", f"{__package__}.mosaic.mma:attend", self_test.error, requirements.mma),
        Backend(
            "splash",
            f"{__package__}.splash:attend",
            self_test.splash_error,
            requirements.tpu,
            platform="tpu",
        ),
        Backend("blockwise", f"{__package__}.blockwise:attend", self_test.error, platform=None),
    ],
    "Attention on this {device} runs as blockwise XLA, several times slower than a kernel "
    "({reasons}). {advice} To keep it without this warning, ask for 'blockwise'.",
)


def check_name(name: str) -> None:
    names = ["auto", "reference", *(backend.name for backend in ATTENTION.backends)]
    if name not in names:
        raise ValueError(f"Unknown attention {name!r}. Choose from {', '.join(names)}.")


def check_choice(
    name: str, device: jax.Device, dtype: DTypeLike, head_dim: int, interpret: bool
) -> None:
    """Raises, before any call is made, if the named back end cannot run such heads at all."""
    check_name(name)
    if name not in ("auto", "reference"):
        target, spec = Target(device, interpret), AttentionSpec(jnp.dtype(dtype).name, head_dim)
        choose(name, target, spec)


def choose(name: str, target: Target, spec: AttentionSpec) -> Backend[AttentionSpec, Attend]:
    """Returns the named back end, or the fastest for "auto". Raises if a named one cannot run."""
    if name == "auto":
        return ATTENTION.choose(target, spec) or ATTENTION["blockwise"]
    if reason := ATTENTION[name].unsupported(target, spec):
        raise ValueError(f"Cannot use {name!r} attention: {reason}. Use 'auto' or 'blockwise'.")
    return ATTENTION[name]
