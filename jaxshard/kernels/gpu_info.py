"""The properties of an NVIDIA GPU that decide a kernel's tiles."""

from typing import NamedTuple

import jax


class GpuInfo(NamedTuple):
    """The defaults are for the interpreter: few cores, and the least memory of a supported GPU."""

    capability: tuple[int, int] = (12, 0)
    shared_memory: int = 101_376  # the most bytes that a block may have
    cores: int = 2  # streaming multiprocessors

    @classmethod
    def of(cls, device: jax.Device) -> "GpuInfo | None":
        """Returns None for any device but an NVIDIA GPU."""
        major, _, minor = str(getattr(device, "compute_capability", "")).partition(".")
        if device.platform != "gpu" or not major.isdecimal():
            return None
        memory = getattr(device, "shared_memory_per_block_optin", cls().shared_memory)
        return cls((int(major), int(minor)), memory, device.core_count)

    def lacks_shared_memory(self, needed: int) -> str | None:
        """Returns the reason to refuse a call whose smallest tiles take too many bytes."""
        if needed <= self.shared_memory:
            return None
        return (
            f"at this head size and bias it needs {needed:,} bytes of shared memory, and this GPU "
            f"has {self.shared_memory:,}"
        )
