"""What each way of programming a GPU or TPU requires of the device, the dtype and JAX.

Each check returns None if all is well, and otherwise the reason, worded to follow a colon.
"""

import os
from typing import NamedTuple

import jax

from jaxshard.kernels.gpu_info import GpuInfo

# Set this in the commit that records a passing `make test-gpu` on a Hopper GPU.
HOPPER_HAS_PASSED = False

_16_BIT = ("bfloat16", "float16")
_OLD_TPUS = ("TPU v2", "TPU v3")  # their kernels get no bfloat16 products and 16 KB for scalars
_MOSAIC_JAX, _MOSAIC_INTERPRETER_JAX = (0, 11, 2), (0, 12, 1)
_INTERPRETER_THREADS = 8  # each of Hopper's warpgroups blocks one of XLA's threads while it waits


class Target(NamedTuple):
    """Where a kernel runs: on the device itself, or there in Pallas's interpreter."""

    device: jax.Device
    interpret: bool

    @classmethod
    def of(cls, device: jax.Device) -> "Target":
        """Interprets on a CPU, which can run a kernel in no other way."""
        return cls(device, device.platform == "cpu")

    @property
    def gpu(self) -> GpuInfo:
        return GpuInfo() if self.interpret else GpuInfo.of(self.device) or GpuInfo()

    @property
    def is_absent(self) -> bool:
        """Whether the device is only described to the compiler, and so can run nothing."""
        return self.device.client.runtime_type.startswith("compile_only")


def cudnn(target: Target, dtype: str) -> str | None:
    return _nvidia_gpu(target) or _one_of(_16_BIT, dtype)


def triton(target: Target, dtype: str) -> str | None:
    return _nvidia_gpu(target) or _one_of(("float32", *_16_BIT), dtype)


def mma(target: Target, dtype: str) -> str | None:
    return _nvidia_gpu(target) or _one_of(_16_BIT, dtype) or _mosaic_gpu(target)


def hopper(target: Target, dtype: str) -> str | None:
    # On another GPU, the compiler would abort the process.
    reason = _nvidia_gpu(target, hopper_only=True) or mma(target, dtype)
    if reason is None and target.interpret and _cpu_threads() < _INTERPRETER_THREADS:
        return (
            f"its interpreter hangs on few threads, unless PJRT_NPROC={_INTERPRETER_THREADS} is set"
        )
    return reason


def tpu(target: Target, dtype: str) -> str | None:
    kind = target.device.device_kind
    if not target.interpret and (target.device.platform != "tpu" or kind in _OLD_TPUS):
        return f"it needs a TPU from v4 on (or interpret=True), and this is a {kind}"
    return _one_of(("float32", "bfloat16"), dtype)


def hopper_has_passed() -> str | None:
    return None if HOPPER_HAS_PASSED else "it has not yet passed on real hardware"


def advice(target: Target, dtype: str) -> str:
    """Tells the user what to do when no kernel can run."""
    if target.device.platform == "tpu":
        if target.device.device_kind in _OLD_TPUS:
            return "The kernels need a TPU from v4 on."
        if tpu(target, dtype):
            return "Compute in bfloat16."
    elif target.device.platform == "gpu" and _nvidia_gpu(target):
        return "The kernels need an NVIDIA GPU from Ampere on."
    elif dtype not in _16_BIT:
        return "Compute in bfloat16 or float16."
    return "`jaxshard doctor` shows which kernels work here."


def _nvidia_gpu(target: Target, hopper_only: bool = False) -> str | None:
    if target.interpret:
        return None
    if (gpu := GpuInfo.of(target.device)) is None:
        kind = target.device.device_kind
        return f"it needs an NVIDIA GPU (or interpret=True), and this is a {kind}"
    major, minor = gpu.capability
    if major < 8 or (hopper_only and major != 9):
        wanted = "9.0" if hopper_only else "8.0 or more"
        return f"it needs compute capability {wanted}, and this GPU has {major}.{minor}"
    return None


def _one_of(dtypes: tuple[str, ...], dtype: str) -> str | None:
    return None if dtype in dtypes else f"it takes {', '.join(dtypes)}, not {dtype}"


def _mosaic_gpu(target: Target) -> str | None:
    oldest = _MOSAIC_INTERPRETER_JAX if target.interpret else _MOSAIC_JAX
    if jax.__version_info__ >= oldest:
        return None
    return f"it needs JAX {'.'.join(map(str, oldest))} or newer, and this is {jax.__version__}"


def _cpu_threads() -> int:
    return max(int(os.environ.get("PJRT_NPROC") or os.cpu_count() or 1), len(jax.devices("cpu")))
