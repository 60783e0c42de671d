"""Flash attention: one front door, and one file for each back end."""

from jaxshard.kernels.attention.factored import FactoredBias
from jaxshard.kernels.attention.front import flash_attention

__all__ = ["FactoredBias", "flash_attention"]
