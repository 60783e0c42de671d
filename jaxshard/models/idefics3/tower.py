"""Idefics3's image encoder: SigLIP's, on square tiles that may be partly padding."""

from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxshard.core.annotations import Config
from jaxshard.layers.outputs import with_sums
from jaxshard.models.base import ModelOptions, PretrainedModel
from jaxshard.models.outputs import PooledOutput
from jaxshard.models.siglip.vision import build_transformer


class Tiles(NamedTuple):
    """The tiles of each row's images. Those that pad a row are zero."""

    pixels: Float[Array, "batch tiles channels side side"]
    mask: Bool[Array, "batch tiles side side"] | None  # false for padding inside a tile


class Idefics3VisionTransformer(PretrainedModel):
    """Encodes each tile by itself, to `[batch * tiles, patches, hidden]`."""

    model_type, other_types, sub_config = "idefics3_vision", ("smolvlm_vision",), "vision_config"

    def __init__(self, config: Config, **options: Unpack[ModelOptions]) -> None:
        super().__init__(config, **options)
        self.transformer = build_transformer(self, pooling_head=False, rngs=options["rngs"])

    def run(self, inputs: Tiles) -> PooledOutput:
        tower, size = self.transformer, self.config.patch_size
        pixels, mask = jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2), inputs)
        patches = tower.patch_embedding(pixels.transpose(0, 2, 3, 1))
        count, side = patches.shape[:2]
        real = jnp.ones((1, side, side), bool)
        if mask is not None:
            blocks = mask[:, : side * size, : side * size].reshape(count, side, size, side, size)
            real = blocks.any((2, 4))
        nearest = jnp.asarray(_nearest_positions(side, tower.grid[0]))
        rows, columns = nearest[real[:, :, 0].sum(1)], nearest[real[:, 0].sum(1)]
        places = jnp.where(real, rows[:, :, None] * tower.grid[0] + columns[:, None], 0)
        positions = tower.read(tower.positions, jnp.float32)[places].astype(self.dtype)
        stack = tower.stack.run(
            jax.lax.collapse(patches + positions, 1, 3),
            attention_mask=None if mask is None else real.reshape(count, -1),
        )
        return with_sums(tower.head(stack.hidden), stack.sums)


def _nearest_positions(side: int, learned: int) -> np.ndarray:
    """`[n, i]`: which of the learned positions patch `i` takes, if `n` on its axis are real.

    In float32, as in transformers, since a patch on a boundary falls to one side by rounding.
    """
    steps = 1 / np.maximum(np.arange(side + 1, dtype=np.float32), 1)
    fractions = np.minimum(steps[:, None] * np.arange(side, dtype=np.float32), np.float32(1 - 1e-6))
    boundaries = (np.arange(1, learned) / learned).astype(np.float32)
    return np.searchsorted(boundaries, fractions, side="right").astype(np.int32)
