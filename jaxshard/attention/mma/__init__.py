"""Flash attention as Pallas Mosaic GPU kernels on `mma`, which every GPU from Ampere on has."""

import functools

from jaxshard.attention.mma.outputs import forward
from jaxshard.attention.mma.shapes import backward_shapes, obstacle
from jaxshard.attention.mosaic import gradients

__all__ = ["backward", "forward", "obstacle"]

backward = functools.partial(gradients.backward, backward_shapes)
