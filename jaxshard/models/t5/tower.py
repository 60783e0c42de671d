"""T5's encoder and decoder, from embeddings to hidden states."""

import math
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from jaxshard.core.annotations import Config, Hidden, MaskLike
from jaxshard.layers import (
    MLP,
    Attention,
    Dropout,
    Layer,
    LayerStack,
    RMSNorm,
    TransformerBlock,
    dropout,
)
from jaxshard.layers.base import LayerOptions, Normal
from jaxshard.layers.cache import EncoderMemory
from jaxshard.layers.contract import LayerResult
from jaxshard.layers.remat import Remat


def offset_buckets(buckets: int, max_distance: int, causal: bool) -> np.ndarray:
    """The bucket of each key from `max_distance` places before a query to `max_distance` after it.

    Near keys have a bucket each, and far ones share buckets that grow geometrically.
    """
    offsets = np.arange(-max_distance, max_distance + 1)
    each_way = buckets if causal else buckets // 2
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
    """The attention bias: a learned value for each head and each bucket of distances."""

    def __init__(self, config: Config, causal: bool, **options: Unpack[LayerOptions]) -> None:
        super().__init__(**options)
        count = config.relative_attention_num_buckets
        self.max_distance = config.relative_attention_max_distance
        self.buckets = tuple(offset_buckets(count, self.max_distance, causal).tolist())
        init = Normal(config.initializer_factor * config.d_model**-0.5)
        self.table = self.parameter(init, (count, config.num_heads), (None, None), options["rngs"])

    def __call__(self, queries: jax.Array, keys: jax.Array) -> jax.Array:
        """`[rows, heads, queries, keys]`, from `[rows, queries]` and `[rows, keys]` positions."""
        # In float32, because each entry's gradient is a sum over very many scores.
        by_offset = self.read(self.table, jnp.float32)[np.array(self.buckets)].T
        farthest = self.max_distance
        offsets = jnp.clip(keys[:, None] - queries[:, :, None], -farthest, farthest)
        bias = jnp.take(by_offset, offsets + farthest, axis=1, mode="clip").swapaxes(0, 1)
        return self.layout.constrain(bias, "batch", "heads", "length")


class T5Block(TransformerBlock):
    """A decoder's block also attends to the encoder. Under float16 the residual is float32."""

    cross_attention: Attention

    def __init__(
        self, config: Config, is_decoder: bool, attention: str, **options: Unpack[LayerOptions]
    ) -> None:
        width, factor, rngs = config.d_model, config.initializer_factor, options["rngs"]

        def norm() -> RMSNorm:
            return RMSNorm(width, epsilon=config.layer_norm_epsilon, **options)

        def attend(causal: bool) -> Attention:
            return Attention(
                width,
                config.num_heads,
                head_dim=config.d_kv,
                qkv_bias=False,
                output_bias=False,
                causal=causal,
                scale=1.0,
                dropout=config.dropout_rate,
                implementation=attention,
                # T5 does not scale its scores, so q and k start small enough to make up for it.
                kernel_init=Normal(factor * width**-0.5 * config.d_kv**-0.25),
                output_init=Normal(factor * (config.num_heads * config.d_kv) ** -0.5),
                **options,
            )

        mlp = MLP(
            width,
            config.d_ff,
            activation=config.dense_act_fn,
            gated=config.is_gated_act,
            use_bias=False,
            dropout=config.dropout_rate,
            wide_output=True,
            kernel_init=Normal(factor * width**-0.5),
            output_init=Normal(factor * config.d_ff**-0.5),
            **options,
        )
        super().__init__(
            attention_norm=norm(),
            attention=attend(is_decoder),
            mlp_norm=norm(),
            mlp=mlp,
            dropout=config.dropout_rate,
            **mlp.wide_options(rngs),
        )
        self.is_decoder = is_decoder
        if is_decoder:
            self.add_branch("cross_attention", attend(False), norm(), rngs)

    def __call__(
        self,
        hidden: Hidden,
        attention_mask: MaskLike | None = None,
        *,
        encoded: jax.Array | None = None,
        encoded_mask: MaskLike | None = None,
        **inputs: Any,
    ) -> LayerResult:
        if not self.is_decoder:
            return super().__call__(hidden, attention_mask, **inputs)
        attended = self.branch("attention", hidden, attention_mask, **inputs)
        crossed = self.branch(
            "cross_attention",
            attended.hidden,
            encoded_mask,
            keys=encoded,
            cached=cache.memory if (cache := inputs.get("cache")) else None,
            output_attentions=inputs.get("output_attentions", False),
        )
        fed = self.branch("mlp", crossed.hidden)
        return attended.replace(
            hidden=fed.hidden,
            cross_attentions=crossed.attentions,
            sums=attended.sums.plus(crossed.sums, fed.sums),
        ).or_hidden()


class T5Tower(Layer):
    """An encoder or a decoder. Its layers share one position bias, stored under the first."""

    max_positions = None  # tells `generate` that relative positions have no limit

    def __init__(
        self,
        config: Config,
        *,
        is_decoder: bool,
        attention: str,
        remat: Remat,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(**options)
        rngs = options["rngs"]
        self.positions = RelativeBias(config, is_decoder, **options)
        self.stack = LayerStack(
            lambda rngs: T5Block(config, is_decoder, attention, **self.options(rngs)),
            config.num_decoder_layers if is_decoder else config.num_layers,
            remat=remat,
            mesh=self.layout,
            rngs=rngs,
        )
        self.norm = RMSNorm(config.d_model, epsilon=config.layer_norm_epsilon, **options)
        self.input_dropout, self.output_dropout = (
            Dropout(config.dropout_rate, rngs=rngs, mesh=self.layout) for _ in range(2)
        )
        self.residual_dtype = self.stack[0].dtype

    def before_stack(self, embeddings: jax.Array) -> Hidden:
        return self.input_dropout(embeddings.astype(self.residual_dtype))

    def after_stack(self, hidden: Hidden) -> Hidden:
        return self.output_dropout(self.norm(hidden))

    def memory_of(self, encoded: jax.Array, mask: jax.Array) -> EncoderMemory:
        """Each decoder layer's keys and values of the encoder's output."""
        attentions = (dropout.forked(layer.cross_attention) for layer in self.stack)
        return EncoderMemory(tuple(layer.keys_and_values(encoded) for layer in attentions), mask)
