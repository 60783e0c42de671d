"""Flash attention: one front door, and one file for each back end."""

from jaxshard.attention.front import flash_attention

__all__ = ["flash_attention"]
