"""The former path of `flash`, until the layers import from there."""

from jaxshard.kernels.attention.flash import as_keep_mask, attend, checked_masks

__all__ = ["as_keep_mask", "attend", "checked_masks"]
