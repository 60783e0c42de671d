"""Flash attention as Pallas Mosaic GPU kernels, for Hopper GPUs.

In each block one warpgroup, the producer, fetches tiles with TMA, and two consumers multiply them
with `wgmma`. Arrays are padded to whole tiles. No kernel uses atomics, so gradients repeat bit for
bit.
"""

from jaxshard.attention.hopper.gradients import backward
from jaxshard.attention.hopper.outputs import forward

__all__ = ["backward", "forward"]
