"""Flash attention. `flash` is the entry point, and `backends` lists the implementations."""

from jaxshard.kernels.attention.factored import FactoredBias
from jaxshard.kernels.attention.flash import flash_attention

__all__ = ["FactoredBias", "flash_attention"]
