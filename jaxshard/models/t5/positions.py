"""T5's attention bias: a learned value for each head and each bucket of distances."""

import math
from typing import Unpack

import jax
import jax.numpy as jnp
import numpy as np

from jaxshard.core.annotations import Config
from jaxshard.layers.base import Layer, LayerOptions, Normal


def offset_buckets(buckets: int, max_distance: int, causal: bool) -> np.ndarray:
    """The bucket of each key from `max_distance` places before a query to `max_distance` after it.

    Near keys have a bucket each, and far ones share buckets that grow geometrically.
    """
    offsets, each_way = (
        np.arange(-max_distance, max_distance + 1),
        buckets if causal else buckets // 2,
    )
    distance, exact = np.maximum(-offsets, 0) if causal else abs(offsets), each_way // 2
    if not 0 < exact < max_distance:
        raise ValueError(
            f"{buckets} position buckets do not fit a distance of {max_distance}. Correct "
            "relative_attention_num_buckets or relative_attention_max_distance."
        )
    # In float32, as the checkpoints were trained: some distances lie right on a bucket's edge.
    logarithm = np.log(np.maximum(distance, exact).astype("f") / np.float32(exact), dtype="d")
    share = logarithm.astype("f") / np.float32(math.log(max_distance / exact))
    far = np.minimum(exact + (share * np.float32(each_way - exact)).astype(int), each_way - 1)
    return np.where(distance < exact, distance, far) + (0 if causal else each_way * (offsets > 0))


class RelativeBias(Layer):
    """Maps `[rows, queries]` and `[rows, keys]` positions to `[rows, heads, queries, keys]`."""

    def __init__(self, config: Config, causal: bool, **options: Unpack[LayerOptions]) -> None:
        super().__init__(**options)
        count = config.relative_attention_num_buckets
        self.max_distance = config.relative_attention_max_distance
        self.buckets = tuple(offset_buckets(count, self.max_distance, causal).tolist())
        init = Normal(config.initializer_factor * config.d_model**-0.5)
        self.table = self.parameter(init, (count, config.num_heads), (None, None), options["rngs"])

    def __call__(self, queries: jax.Array, keys: jax.Array) -> jax.Array:
        # In float32, because each entry's gradient is a sum over very many scores.
        by_offset = self.read(self.table, jnp.float32)[np.array(self.buckets)].T
        offsets = jnp.clip(
            keys[:, None] - queries[:, :, None], -self.max_distance, self.max_distance
        )
        bias = jnp.take(by_offset, offsets + self.max_distance, axis=1, mode="clip").swapaxes(0, 1)
        return self.layout.constrain(bias, "batch", "heads", "length")
