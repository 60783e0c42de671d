"""Convolutions on channels-last images. Their weights keep PyTorch's layout."""

import math
from collections.abc import Sequence
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from flax import nnx

from jaxshard.images import pair
from jaxshard.layers.base import Layer, LayerOptions, Normal


class _Convolution(Layer):
    def _build(
        self, shape: tuple[int, ...], inputs: int, outputs: int, use_bias: bool, rngs: Any
    ) -> None:
        self.weight = self.parameter(Normal(inputs**-0.5), shape, ("embed", None, None, None), rngs)
        zeros = jax.nn.initializers.zeros
        self.bias = nnx.data(self.parameter(zeros, (outputs,), (None,), rngs) if use_bias else None)

    def _finish(self, y: jax.Array) -> jax.Array:
        y = self.layout.constrain(y, "batch")
        return y if self.bias is None else y + self.read(self.bias)[None, None, None]


class Conv(_Convolution):
    """With `patches`, it strides by the kernel and crops the rest; else it keeps the size."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        *,
        patches: bool = False,
        use_bias: bool = True,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(**options)
        self.kernel_size = pair(kernel_size)
        self.patches = patches or self.kernel_size == (1, 1)
        shape = (out_channels, in_channels, *self.kernel_size)
        self._build(shape, math.prod(shape[1:]), out_channels, use_bias, options["rngs"])

    def __call__(self, x: jax.Array) -> jax.Array:
        x, weight = self.layout.constrain(x.astype(self.dtype), "batch"), self.read(self.weight)
        high, wide = self.kernel_size
        if self.patches:
            rows, columns = x.shape[1] // high, x.shape[2] // wide
            cut = x[:, : rows * high, : columns * wide].reshape(
                len(x), rows, high, columns, wide, -1
            )
            return self._finish(jnp.einsum("bhiwjc,ocij->bhwo", cut, weight))
        # One matrix product over shifted copies, which maps and shards like any other.
        padded = jnp.pad(
            x, ((0, 0), ((high - 1) // 2, high // 2), ((wide - 1) // 2, wide // 2), (0, 0))
        )
        shifts = [
            padded[:, i : i + x.shape[1], j : j + x.shape[2]]
            for i in range(high)
            for j in range(wide)
        ]
        taps = weight.reshape(*weight.shape[:2], -1)
        return self._finish(jnp.einsum("bhwtc,oct->bhwo", jnp.stack(shifts, 3), taps))


class ConvTranspose(_Convolution):
    """Grows each pixel into a square of `factor` by `factor`."""

    def __init__(
        self, in_channels: int, out_channels: int, factor: int, **options: Unpack[LayerOptions]
    ) -> None:
        super().__init__(**options)
        shape = (in_channels, out_channels, factor, factor)
        self._build(shape, in_channels, out_channels, True, options["rngs"])

    def __call__(self, x: jax.Array) -> jax.Array:
        grown = jnp.einsum("bhwc,coij->bhiwjo", x.astype(self.dtype), self.read(self.weight))
        return self._finish(jax.lax.collapse(jax.lax.collapse(grown, 3, 5), 1, 3))
