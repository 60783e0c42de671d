"""SAM 2's memory encoder, which turns a frame's features and an object's mask into a memory."""

import itertools
import math
from typing import Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from jaxshard.core.annotations import Config
from jaxshard.layers import MLP, Conv, Layer, LayerNorm
from jaxshard.layers.base import Constant, LayerOptions, Normal
from jaxshard.layers.mlp import get_activation
from jaxshard.layers.products import straight_through
from jaxshard.models.sam.encoder import CHANNEL_NORM_EPSILON
from jaxshard.models.sam2.stages import require

PATCH = 16  # pixels along the side of one of a memory's tokens


class ConvNextBlock(Layer):
    """A depthwise convolution, a norm and an MLP, scaled and added to channels-last features."""

    def __init__(self, config: Config, **options: Unpack[LayerOptions]) -> None:
        super().__init__(**options)
        width, size = config.memory_fuser_embed_dim, config.memory_fuser_kernel_size
        keeps_size = 2 * config.memory_fuser_padding + 1 == size
        require(keeps_size, config, "memory_fuser_padding", "(memory_fuser_kernel_size - 1) / 2")
        rngs, inner = options["rngs"], config.memory_fuser_intermediate_dim
        self.filters = self.parameter(Normal(1 / size), (width, 1, size, size), (None,) * 4, rngs)
        self.bias = self.parameter(jax.nn.initializers.zeros, (width,), (None,), rngs)
        self.norm = LayerNorm(width, epsilon=CHANNEL_NORM_EPSILON, **options)
        self.mlp = MLP(width, inner, activation=config.memory_fuser_hidden_act, **options)
        first_gain = Constant(config.memory_fuser_layer_scale_init_value)
        self.gain = self.parameter(first_gain, (width,), (None,), rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        # As a sum of shifted copies, which the compiler fuses, and which maps and shards freely.
        taps = self.read(self.filters, jnp.float32).transpose(2, 3, 1, 0)[:, :, None, None]
        (rows, columns), margin = x.shape[1:3], (len(taps) // 2,) * 2
        padded = jnp.pad(x, ((0, 0), margin, margin, (0, 0)))
        mixed = self.read(self.bias, jnp.float32)[None, None, None]
        for i, row in enumerate(taps):
            for j, tap in enumerate(row):
                mixed += tap * padded[:, i : i + rows, j : j + columns]
            # The GPU compiler takes many minutes to fuse all 49 copies at once.
            mixed = jax.lax.optimization_barrier(mixed)
        return x + self.read(self.gain)[None, None, None] * self.mlp(self.norm(mixed))


class MemoryEncoder(Layer):
    """Shrinks a mask to the size of the frame's features, and fuses the two."""

    def __init__(self, config: Config, **options: Unpack[LayerOptions]) -> None:
        super().__init__(**options)
        width, channels = config.memory_encoder_hidden_size, config.memory_encoder_output_channels
        size, stride = config.mask_downsampler_kernel_size, config.mask_downsampler_stride
        padding, total = config.mask_downsampler_padding, config.mask_downsampler_total_stride
        require(total == PATCH, config, "mask_downsampler_total_stride", str(PATCH))
        require(stride in (2, 4, 16), config, "mask_downsampler_stride", "2, 4 or 16")
        shrinks = 0 < size - 2 * padding <= stride
        require(shrinks, config, "mask_downsampler_padding", "such that the stride sets the size")
        widths = [stride ** (2 * n) for n in range(round(math.log(PATCH, stride)) + 1)]
        self.mask_convs = nnx.List(
            Conv(inputs, outputs, size, stride=stride, padding=padding, **options)
            for inputs, outputs in itertools.pairwise(widths)
        )
        self.mask_norms = nnx.List(
            LayerNorm(outputs, epsilon=CHANNEL_NORM_EPSILON, **options) for outputs in widths[1:]
        )
        self.activation = config.mask_downsampler_hidden_act
        self.mask_range = config.sigmoid_scale_for_mem_enc, config.sigmoid_bias_for_mem_enc
        self.mask_projection = Conv(widths[-1], width, 1, **options)
        self.image_projection = Conv(width, width, 1, **options)
        self.blocks = nnx.List(
            ConvNextBlock(config, **options) for _ in range(config.memory_fuser_num_layers)
        )
        self.narrow = Conv(width, channels, 1, **options)
        self.no_object = nnx.data(
            self.parameter(jax.nn.initializers.zeros, (1, channels), (None, None), options["rngs"])
            if config.enable_occlusion_spatial_embedding
            else None
        )

    def __call__(
        self,
        image: Float[Array, "objects rows columns width"],
        mask: Float[Array, "objects 16*rows 16*columns"],
        is_present: Bool[Array, " objects"],
    ) -> Float[Array, "objects rows*columns channels"]:
        """Encodes a `mask` of probabilities. As in PyTorch, the result is rounded to bfloat16."""
        (scale, shift), activation = self.mask_range, get_activation(self.activation)
        x = mask[..., None] * scale + shift
        for conv, norm in zip(self.mask_convs, self.mask_norms, strict=True):
            x = activation(norm(conv(x)))
        x = self.mask_projection(x) + self.image_projection(image)
        for block in self.blocks:
            x = block(x)
        memory = jax.lax.collapse(self.narrow(x), 1, 3)
        if self.no_object is not None:
            memory += jnp.where(is_present[:, None, None], 0, self.read(self.no_object)[None])
        return straight_through(memory, jax.lax.reduce_precision(memory, 8, 7))
