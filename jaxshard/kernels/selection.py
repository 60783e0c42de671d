"""Taking the first back end that suits a call and has passed a trial on the device."""

import concurrent.futures
import functools
import warnings
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxshard.kernels.gpu_info import GpuInfo

TOLERANCE = 0.02  # several times bf16's rounding, far below any real fault
# Becomes true in the commit that records a passing `make test-gpu` on a Hopper GPU.
HOPPER_HAS_PASSED = False


class SelfTest(NamedTuple):
    """A comparison with the reference, on a small call of one kind."""

    operation: str  # as a warning names it
    error: Callable[[str, Any, Any], float]  # given a back end's name, the device and the kind
    kind: Hashable


def first_sound(
    names: Iterable[str], objection: Callable[[str], str | None], device: Any, trial: SelfTest
) -> tuple[str | None, str]:
    """The first with no objection that passes, or else None and why the general ones did not."""
    reasons = {}
    for name in names:
        reasons[name] = objection(name)
        if reasons[name] is None and can_run(device):
            reasons[name] = _failure(name, device, trial)
        if reasons[name] is None:
            return name, ""
    return None, "; ".join(f"{name}: {reasons[name]}" for name in ("triton", "mma"))


def unproven(name: str) -> str | None:
    """The objection to a back end that only runs when it is asked for."""
    if name == "hopper" and not HOPPER_HAS_PASSED:
        return "it has not yet passed on real hardware"
    return None


def is_gpu(device: Any) -> bool:
    return device.platform == "gpu" or GpuInfo.of(device) is not None


def can_run(device: Any) -> bool:
    """False for devices that only describe a target to the compiler."""
    return not device.client.runtime_type.startswith("compile_only")


def largest_error(found: Iterable[Any], expected: Iterable[Any]) -> float:
    """Over pairs of arrays, relative to the expected one's norm. NaN stays NaN."""
    pairs = zip(found, expected, strict=True)
    norm = np.linalg.norm  # a gradient may be zero, as with a single key
    return float(np.max([norm(a - b) / np.maximum(norm(b), 1) for a, b in pairs]))


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)


@functools.cache
def _failure(name: str, device: Any, trial: SelfTest) -> str | None:
    """Tries a back end, once for each kind of call."""
    # Another thread is outside any trace that the caller is in.
    with concurrent.futures.ThreadPoolExecutor(1) as worker:
        outcome = worker.submit(trial.error, name, device, trial.kind)
    if error := outcome.exception():
        cause = f"{type(error).__name__}: {error}"
    elif outcome.result() < TOLERANCE:
        return None
    else:
        cause = f"it differs from the reference by {outcome.result():.2g}"
    warn_once(
        f"{name!r} {trial.operation} failed its check on this {device.device_kind} ({cause}), so "
        "the next back end takes its place. Run `jaxshard doctor`."
    )
    return "it failed its check"
