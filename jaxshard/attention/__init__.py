"""Flash attention: one front door, and one file for each back end."""

from jaxshard.attention.factored import FactoredBias
from jaxshard.attention.front import flash_attention

__all__ = ["FactoredBias", "flash_attention"]
