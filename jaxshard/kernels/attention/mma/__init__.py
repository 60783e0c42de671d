"""Flash attention as Pallas Mosaic GPU kernels on `mma`, which every GPU from Ampere on has."""

import functools

from jaxshard.kernels.attention.mma.outputs import forward
from jaxshard.kernels.attention.mma.shapes import backward_shapes, obstacle
from jaxshard.kernels.attention.mosaic import gradients

__all__ = ["backward", "forward", "obstacle"]

backward = functools.partial(gradients.backward, backward_shapes)
