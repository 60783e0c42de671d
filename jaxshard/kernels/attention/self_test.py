"""Comparing a back end with the reference on a small call, before it is trusted with real ones."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxshard.core.rng import coordinate_hashes
from jaxshard.kernels.attention import cudnn, reference, routes
from jaxshard.kernels.attention.factored import FactoredBias
from jaxshard.kernels.attention.masks import Masks, Settings, make_masks
from jaxshard.kernels.gpu_info import GpuInfo
from jaxshard.kernels.selection import largest_error
from jaxshard.sharding.layout import Layout

_ROWS = 2
_LOW_SCORE = -120  # exp(-score) overflows float32


class Kind(NamedTuple):
    """What decides a kernel's code and its tiles. Sizes other than these do not."""

    dtype: str
    head_dim: int
    causal: bool = False
    window: bool = False
    key_mask: bool = False
    segments: bool = False
    grouped: bool = False
    dropout: bool = False
    bias: str | None = None  # its type
    grid: tuple[int, ...] | None = None  # of a factored bias
    length: int = 200  # several tiles, the last one ragged

    @classmethod
    def of(cls, q: Any, k: Any, masks: Masks, settings: Settings) -> "Kind":
        return cls(
            jnp.dtype(q.dtype).name,
            q.shape[3],
            causal=masks.last_key is not None,
            window=masks.first_key is not None,
            key_mask=masks.pattern is None,
            segments=masks.key_segment is not None,
            grouped=q.shape[2] > k.shape[2],
            dropout=bool(settings.dropout_rate),
            bias=None if masks.bias is None else masks.bias.dtype.name,
            grid=masks.factors and tuple(factor.shape[3] for factor in masks.factors),
        )

    @property
    def scores(self) -> tuple[int, int, int, int]:
        return _ROWS, 4, self.length, math.prod(self.grid) if self.grid else self.length

    def arrays(self) -> list[Any]:
        """q, k, v, the biases, and the output's gradient."""
        random, (rows, heads, queries, keys) = np.random.default_rng(0), self.scores

        def draw(*shape: int, dtype: Any = self.dtype) -> Any:
            return random.normal(size=shape).astype(dtype)

        q, d_out = draw(2, rows, queries, heads, self.head_dim)
        k, v = draw(2, rows, keys, 1 if self.grouped else heads, self.head_dim)
        # Trained models have queries whose scores are all very low, and random ones do not. A key
        # that a kernel forgets to mask then gives NaN, even where the output's gradient is zero.
        k[..., 0], q[:, -1, :, 0], d_out[:, -1] = 1, _LOW_SCORE * self.head_dim**0.5, 0
        biases = Masks(
            bias=self.bias and draw(1, heads, queries, keys, dtype=self.bias),
            factors=self.grid and FactoredBias(*(draw(rows, heads, queries, n) for n in self.grid)),
        )
        return [q, k, v, biases, d_out]

    def masks(self) -> Masks:
        rows, _, queries, keys = self.scores
        index = jnp.arange(keys)[None]
        segments = (jnp.arange(queries)[None] * 3 // queries, index * 3 // keys)
        masks = make_masks(
            queries,
            keys,
            causal=self.causal,
            window=keys // 2 + 1 if self.window else None,
            key_mask=index < jnp.array([[keys], [keys - keys // 3]]) if self.key_mask else None,
            segment_ids=segments if self.segments else None,
        )
        if not self.dropout:
            return masks
        return masks.with_dropout(
            *coordinate_hashes(jnp.ones(2, "uint32"), jnp.arange(rows), self.scores)
        )

    def settings(self, device: Any) -> Settings:
        """With so few cores, grouped heads are both looped over and split."""
        card = (GpuInfo.of(device) or GpuInfo())._replace(cores=4)
        rate, interpret = 0.25 * self.dropout, device.platform == "cpu"
        return Settings(self.head_dim**-0.5, rate, device.platform, interpret, card)


def error(name: str, device: Any, kind: Kind) -> float:
    """The largest relative error over the output and the gradients. NaN stays NaN."""
    # cuDNN runs other code when its last tile is not full.
    lengths = (cudnn.TILE * 3 // 2, cudnn.TILE * 2) if name == "cudnn" else (kind.length,)
    return float(np.max([_error(name, device, kind._replace(length=n)) for n in lengths]))


def _error(name: str, device: Any, kind: Kind) -> float:
    settings, arrays = kind.settings(device), jax.device_put(kind.arrays(), device)

    def tried(q: Any, k: Any, v: Any, masks: Masks) -> jax.Array:
        return routes.attend(name, q, k, v, masks, settings, Layout(), kind.causal)

    def exact(q: Any, k: Any, v: Any, masks: Masks) -> jax.Array:
        return reference.attend(q, k, v, masks, settings)[0]

    @functools.partial(jax.jit, static_argnums=0)
    def results(attend: Any, q: Any, k: Any, v: Any, biases: Masks, d_out: Any) -> Any:
        def run(q: Any, k: Any, v: Any, biases: Masks) -> jax.Array:
            return attend(q, k, v, kind.masks().updated(biases))

        out, pull_back = jax.vjp(run, q, k, v, biases)
        return [array.astype("float32") for array in jax.tree.leaves((out, pull_back(d_out)))]

    found = jax.device_get(results(tried, *arrays))
    with jax.default_matmul_precision("highest"):
        wide = jax.tree.map(lambda array: array.astype("float32"), arrays)
        expected = jax.device_get(results(exact, *wide))
    return largest_error(found, expected)
