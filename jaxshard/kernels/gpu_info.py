"""What a kernel must know of the GPU that it is built for."""

from typing import Any, NamedTuple


class GpuInfo(NamedTuple):
    """The defaults are the interpreter's: few cores, and the least memory of a supported GPU."""

    capability: tuple[int, int] = (12, 0)
    shared_memory: int = 101_376  # the most bytes that a block may have
    cores: int = 2

    @classmethod
    def of(cls, device: Any) -> "GpuInfo | None":
        """None for any device but an NVIDIA GPU."""
        major, _, minor = str(getattr(device, "compute_capability", "")).partition(".")
        if device.platform != "gpu" or not major.isdecimal():
            return None
        memory = getattr(device, "shared_memory_per_block_optin", cls().shared_memory)
        return cls((int(major), int(minor)), memory, device.core_count)

    def shortfall(self, needed: int) -> str | None:
        """The obstacle, if a kernel's smallest tiles take `needed` bytes and do not fit."""
        if needed <= self.shared_memory:
            return None
        return (
            f"at this head size and bias it needs {needed:,} bytes of shared memory, and this GPU "
            f"has {self.shared_memory:,}"
        )
