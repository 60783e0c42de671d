"""Chooses the back end that runs a kernel.

A kernel lists its back ends, the fastest first, and describes each call by a hashable spec. The
first back end that supports the spec and passes a self-test on the device runs the call.
"""

import concurrent.futures
import dataclasses
import functools
import importlib
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Generic, Protocol, TypeVar

import jax
import numpy as np

from jaxshard.kernels.requirements import Target, advice

TOLERANCE = 0.02  # of a self-test: several times bf16's rounding, and far below any real fault


class Spec(Hashable, Protocol):
    """The static facts of a call that decide a back end's code and tiles."""

    @property
    def dtype(self) -> str: ...


S = TypeVar("S", bound=Spec)
F = TypeVar("F")


@dataclasses.dataclass(frozen=True)
class Backend(Generic[S, F]):
    """One implementation of a kernel. Its checks return None, or the reason against it.

    Attributes:
        entry: The function that runs it, as "module:name". It is imported at first use, because no
            one version of JAX has what all back ends are built on. If the module has limits of its
            own, it defines `unsupported(target, spec)`.
        self_test: Runs that function on a small call of a spec, and returns its relative error.
        requires: Checks the target and the dtype, before the import.
        avoided: Checks for a reason to run it only when the user names it.
        platform: Where it is chosen automatically; None for nowhere.
    """

    name: str
    entry: str
    self_test: Callable[[F, Target, S], float]
    requires: Callable[[Target, str], str | None] = lambda *_: None
    avoided: Callable[[Target, S], str | None] = lambda *_: None
    platform: str | None = "gpu"

    def load(self) -> F:
        module, _, function = self.entry.partition(":")
        return getattr(importlib.import_module(module), function)

    def import_error(self) -> str | None:
        try:
            self.load()
        except ImportError as error:
            missing = str(error).partition(" (")[0]
            return f"JAX {jax.__version__} lacks what it is built on ({missing})"
        return None

    def unsupported(self, target: Target, spec: S) -> str | None:
        """Returns why it cannot run such a call."""
        if reason := self.requires(target, spec.dtype) or self.import_error():
            return reason
        module = importlib.import_module(self.entry.partition(":")[0])
        return module.unsupported(target, spec) if hasattr(module, "unsupported") else None

    def skipped(self, target: Target, spec: S) -> str | None:
        """Returns why the automatic choice passes over it, without a self-test."""
        return self.unsupported(target, spec) or self.avoided(target, spec)

    def error(self, device: jax.Device, spec: S) -> float:
        """Runs the self-test."""
        return self.self_test(self.load(), Target.of(device), spec)


@dataclasses.dataclass
class Kernel(Generic[S, F]):
    """An operation and its back ends, the fastest first.

    `fallback_warning` is for an accelerator on which none can run. It may use `{device}`,
    `{reasons}` and `{advice}`.
    """

    name: str
    backends: Sequence[Backend[S, F]]
    fallback_warning: str

    def __getitem__(self, name: str) -> Backend[S, F]:
        return {backend.name: backend for backend in self.backends}[name]

    def candidates(self, device: jax.Device) -> list[Backend[S, F]]:
        return [backend for backend in self.backends if backend.platform == device.platform]

    def choose(self, target: Target, spec: S) -> Backend[S, F] | None:
        """Returns the fastest back end that works, or None if the caller must use plain XLA."""
        names_by_reason: dict[str, list[str]] = {}
        call = target.device, spec, jax.config.values["jax_default_matmul_precision"]
        for backend in self.candidates(target.device):
            reason = backend.skipped(target, spec)
            if reason is None:
                if target.is_absent or _passes_self_test(self.name, backend, *call):
                    return backend
                reason = "it failed its self-test"
            names_by_reason.setdefault(reason, []).append(backend.name)
        if names_by_reason:
            reasons = "; ".join(f"{', '.join(n)}: {why}" for why, n in names_by_reason.items())
            facts = {"device": target.device.device_kind, "advice": advice(target, spec.dtype)}
            warn_once(self.fallback_warning.format(reasons=reasons, **facts))
        return None


def largest_error(found: Iterable[np.ndarray], expected: Iterable[np.ndarray]) -> float:
    """Returns the largest error of the arrays, relative to their norms, or NaN if any has one."""
    pairs = zip(found, expected, strict=True)
    norm = np.linalg.norm  # which may be zero, as that of a single key's gradient is
    return float(np.max([norm(a - b) / np.maximum(norm(b), 1) for a, b in pairs]))


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)


@functools.cache
def _passes_self_test(
    kernel: str, backend: Backend, device: jax.Device, spec: Spec, precision: str | None
) -> bool:
    def run() -> float:
        with jax.default_matmul_precision(precision):  # which may select another kernel
            return backend.error(device, spec)

    # The caller may be tracing. Another thread is outside that trace, and so can run arrays.
    with concurrent.futures.ThreadPoolExecutor(1) as worker:
        outcome = worker.submit(run)
    if error := outcome.exception():
        cause = f"{type(error).__name__}: {error}"
    elif outcome.result() < TOLERANCE:
        return True
    else:
        cause = f"it differs from the reference by {outcome.result():.2g}"
    warn_once(
        f"{backend.name!r} {kernel} failed its self-test on this {device.device_kind} ({cause}), "
        "so the next back end takes its place. Run `jaxshard doctor`."
    )
    return False
