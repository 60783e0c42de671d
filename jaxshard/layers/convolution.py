"""Convolutions on channels-last images. Their weights keep PyTorch's layout."""

import math
from collections.abc import Sequence
from typing import Unpack

import jax
import jax.numpy as jnp
from flax import nnx

from jaxshard.core.images.pixels import pair
from jaxshard.core.padding import pad_axis
from jaxshard.layers.base import Layer, LayerOptions, Normal
from jaxshard.layers.products import in_axis_order

_channels_last = jax.jit(in_axis_order, static_argnums=1, inline=True)


class _Convolution(Layer):
    def _build(
        self, shape: tuple[int, ...], inputs: int, outputs: int, use_bias: bool, rngs: nnx.Rngs
    ) -> None:
        self.weight = self.parameter(Normal(inputs**-0.5), shape, ("embed", None, None, None), rngs)
        zeros = jax.nn.initializers.zeros
        self.bias = nnx.data(self.parameter(zeros, (outputs,), (None,), rngs) if use_bias else None)

    def _add_bias(self, y: jax.Array) -> jax.Array:
        # To sum the gradient of a ViT's positions, XLA would put the batch last in every layer.
        y = _channels_last(self.layout.constrain(y, "batch"), self.layout)
        return y if self.bias is None else y + self.read(self.bias)[None, None, None]


class Conv(_Convolution):
    """A 2-D convolution of `[batch, height, width, channels]`. By default it keeps the size.

    Args:
        patches: Strides by the kernel's size and crops any remainder, as a ViT's embedding does.
        stride, padding: As in PyTorch, in place of `patches`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        *,
        patches: bool = False,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] | None = None,
        use_bias: bool = True,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(**options)
        self.kernel_size = pair(kernel_size)
        if patches and (stride != 1 or padding is not None):
            raise ValueError("patches=True sets the stride and the padding. Leave those out.")
        self.stride = self.kernel_size if patches else pair(stride)
        if patches or padding is not None:
            self.padding = tuple((side, side) for side in pair(padding or 0))
        else:
            self.padding = tuple(((side - 1) // 2, side // 2) for side in self.kernel_size)
        shape = (out_channels, in_channels, *self.kernel_size)
        self._build(shape, math.prod(shape[1:]), out_channels, use_bias, options["rngs"])

    def output_size(self, size: Sequence[int]) -> tuple[int, ...]:
        """The rows and columns that an input's height and width give."""
        axes = zip(size, self.padding, self.kernel_size, self.stride, strict=True)
        return tuple((n + sum(padding) - kernel) // step + 1 for n, padding, kernel, step in axes)

    def __call__(self, x: jax.Array) -> jax.Array:
        # One matrix product, which maps and shards like any other. The image is cut into blocks
        # of one stride, and the kernel, padded to whole blocks, meets shifted copies of those.
        x, weight = self.layout.constrain(x.astype(self.dtype), "batch"), self.read(self.weight)
        (rows, columns), (high, wide) = self.output_size(x.shape[1:3]), self.stride
        down, across = (
            -(-k // step) for k, step in zip(self.kernel_size, self.stride, strict=True)
        )
        x = jnp.pad(x, ((0, 0), *self.padding, (0, 0)))
        height, width = (rows + down - 1) * high, (columns + across - 1) * wide
        x = pad_axis(pad_axis(x[:, :height, :width], 1, height), 2, width)
        blocks = x.reshape(len(x), height // high, high, width // wide, wide, -1)
        if down == across == 1 and self.kernel_size == self.stride:
            return self._add_bias(jnp.einsum("bhiwjc,ocij->bhwo", blocks, weight))
        blocks = jax.lax.collapse(blocks.swapaxes(2, 3), 3)
        shifts = [
            blocks[:, i : i + rows, j : j + columns] for i in range(down) for j in range(across)
        ]
        weight = pad_axis(pad_axis(weight, 2, down * high), 3, across * wide)
        taps = weight.reshape(*weight.shape[:2], down, high, across, wide)
        taps = taps.transpose(2, 4, 3, 5, 1, 0).reshape(len(shifts), -1, len(weight))
        return self._add_bias(jnp.einsum("bhwtc,tco->bhwo", jnp.stack(shifts, 3), taps))


class ConvTranspose(_Convolution):
    """A transposed convolution with kernel and stride `factor`: each pixel becomes a square."""

    def __init__(
        self, in_channels: int, out_channels: int, factor: int, **options: Unpack[LayerOptions]
    ) -> None:
        super().__init__(**options)
        shape = (in_channels, out_channels, factor, factor)
        self._build(shape, in_channels, out_channels, True, options["rngs"])

    def __call__(self, x: jax.Array) -> jax.Array:
        grown = jnp.einsum("bhwc,coij->bhiwjo", x.astype(self.dtype), self.read(self.weight))
        return self._add_bias(jax.lax.collapse(jax.lax.collapse(grown, 3, 5), 1, 3))
