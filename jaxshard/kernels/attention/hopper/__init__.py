"""Flash attention as Pallas Mosaic GPU kernels, for Hopper GPUs.

In each block one warpgroup, the producer, fetches tiles with TMA, and two consumers multiply them
with `wgmma`.
"""

import functools
from typing import Any

from jaxshard.kernels.attention.hopper.outputs import forward
from jaxshard.kernels.attention.masks import Masks, Settings
from jaxshard.kernels.attention.mosaic import gradients
from jaxshard.kernels.mosaic.warpgroups import ROWS, Warpgroups

__all__ = ["backward", "forward", "obstacle"]

_FACTORS = 128  # the most rows plus columns of a factored bias's grid


def obstacle(q: Any, masks: Masks, settings: Settings) -> str | None:
    if masks.factors is None:
        return None
    if masks.bias is not None:
        return "it takes a dense bias or a factored one, not both"
    if (size := sum(factor.shape[3] for factor in masks.factors)) > _FACTORS:
        return f"it takes a grid of up to {_FACTORS} rows plus columns, not {size}"
    return None


def _shapes(q: Any, masks: Masks, settings: Settings) -> gradients.Shapes:
    return gradients.Shapes(*[gradients.Shape(Warpgroups(settings.interpret), ROWS, 64)] * 3)


backward = functools.partial(gradients.backward, _shapes)
