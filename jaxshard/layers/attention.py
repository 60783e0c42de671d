"""The attention layer of every family: projections split by head, round flash attention."""

from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jaxshard.core.annotations import Heads, Hidden
from jaxshard.kernels.attention.backends import check_name
from jaxshard.kernels.attention.factored import FactoredBias
from jaxshard.kernels.attention.front import attend, checked_masks
from jaxshard.layers.base import Initializer, Layer, LayerOptions
from jaxshard.layers.cache import LayerCache
from jaxshard.layers.dropout import Dropout
from jaxshard.layers.heads import HeadPlan
from jaxshard.layers.linear import ColumnParallelLinear, RowParallelLinear
from jaxshard.layers.norm import RMSNorm
from jaxshard.layers.positions import order_from, positions_from, split_mask
from jaxshard.layers.rotary import Rotary


class Attention(Layer):
    """Multi-head attention on `[batch, length, hidden_size]`, for any head count on any mesh.

    Args:
        num_kv_heads: Fewer key and value heads make grouped-query attention.
        key_features: The width of what keys and values are projected from, if not `hidden_size`.
        fused: One projection for q, k and v.
        head_norm_epsilon: Puts an RMSNorm on each head's queries and keys, before any rotation.
        implementation: A back end of `flash_attention`.
    """

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        *,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        key_features: int | None = None,
        fused: bool = False,
        qkv_bias: bool = True,
        output_bias: bool = True,
        causal: bool = False,
        scale: float | None = None,
        window: int | None = None,
        rotary: Rotary | None = None,
        head_norm_epsilon: float | None = None,
        dropout: float = 0.0,
        implementation: str = "auto",
        kernel_init: Initializer | None = None,
        output_init: Initializer | None = None,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(**options)
        check_name(implementation)
        num_kv_heads = num_kv_heads or num_heads
        if head_dim is None and hidden_size % num_heads:
            raise ValueError(f"{num_heads} heads do not divide the hidden size {hidden_size}.")
        if num_heads % num_kv_heads or (fused and num_kv_heads != num_heads):
            raise ValueError(
                f"{num_kv_heads} key heads cannot serve {num_heads} query heads: they must divide "
                "them, and equal them in a fused projection."
            )
        if fused and key_features not in (None, hidden_size):
            raise ValueError("A fused projection takes one width. Leave out key_features or fused.")
        self.head_dim = head_dim or hidden_size // num_heads
        self.head_plan = HeadPlan.of(num_heads, num_kv_heads, self.layout.size("heads"))
        self.causal, self.scale, self.window, self.rotary = causal, scale, window, rotary
        self.implementation, self.interpret = implementation, False
        self.fused = fused

        def projection(
            heads: int, features: int | None = None, parts: int | None = None
        ) -> ColumnParallelLinear:
            return ColumnParallelLinear(
                features or hidden_size,
                heads * self.head_dim,
                use_bias=qkv_bias,
                kernel_init=kernel_init,
                parts=parts,
                axis="heads",
                **options,
            )

        if fused:
            self.qkv = projection(num_heads, parts=3)
        else:
            self.query = projection(num_heads)
            self.key, self.value = (projection(num_kv_heads, key_features) for _ in "kv")
        self.output = RowParallelLinear(
            num_heads * self.head_dim,
            hidden_size,
            use_bias=output_bias,
            kernel_init=output_init or kernel_init,
            axis="heads",
            **options,
        )
        self.query_norm, self.key_norm = (
            nnx.data(
                None
                if head_norm_epsilon is None
                else RMSNorm(self.head_dim, epsilon=head_norm_epsilon, **options)
            )
            for _ in "qk"
        )
        self.dropout = Dropout(dropout, rngs=options["rngs"], mesh=self.layout)

    @jax.named_scope("attention")
    def __call__(
        self,
        hidden: Hidden,
        attention_mask: Any = None,
        *,
        keys: jax.Array | None = None,
        values: jax.Array | None = None,
        position_ids: Any = None,
        rotary_length: Any = None,
        segment_ids: Any = None,
        causal: bool | None = None,
        scale: Any = None,
        window: Any = None,
        bias: Any = None,
        query_bias: Callable[[jax.Array], FactoredBias] | None = None,
        head_mask: Any = None,
        cached: tuple[jax.Array, jax.Array] | None = None,
        remembered: tuple[jax.Array, jax.Array] | None = None,
        cache: LayerCache | None = None,
        output_attentions: bool = False,
    ) -> Any:
        """Returns the output or, with `output_attentions`, the output and the weights.

        Args:
            attention_mask: `[batch, keys]` with 1 to keep, or four axes that broadcast against
                the scores: booleans, or floats to add.
            keys, values: What to project k and v from; by default `hidden`, and `keys`.
            bias: Added to the scores, beside the mask.
            head_mask: `[batch or 1, heads]`, which multiplies each head's weights.
            cached: What `keys_and_values` returned, in place of `keys`. `remembered` is the same.
            query_bias: Makes a bias from the projected `[batch, length, heads, head_dim]` queries.
            cache: The past keys and values, which also hold the mask. It is returned second.
            position_ids: For rotary embeddings. By default they follow from the mask.
            rotary_length: `[batch]`, what dynamic rotary embeddings stretch to. By default, the
                largest position here plus one.
            causal, scale, window: Override the layer's own. The last two may be traced, which is
                how the layers of a stack differ.
        """
        if hidden.ndim != 3:
            raise ValueError(f"Attention takes [batch, length, hidden], not shape {hidden.shape}.")
        key_mask, additive = split_mask(attention_mask)
        if additive is not None:
            bias = additive if bias is None else bias + additive
        causal = self.causal if causal is None else causal
        if (cached := cached or remembered) is None:
            q, k, v = self._project(hidden, keys, values)
        else:
            q = self._by_head(self.query(hidden, self._arrangements[0]))
            k, v = (array.swapaxes(1, 2) for array in cached)
        if self.query_norm is not None and self.key_norm is not None:
            q, k = self.query_norm(q), self.key_norm(k)
        if self.rotary is not None:
            if position_ids is None:
                position_ids = positions_from(hidden.shape[1], key_mask, segment_ids)
            stretch = {} if rotary_length is None else {"length": rotary_length}
            q, k = self.rotary(position_ids, q, k, **stretch)
        implementation, order = "reference" if output_attentions else self.implementation, None
        if cache is not None:
            k, v, cache = cache.extended(k, v, self.layout)
            order = (cache.query_order, cache.key_order)
        if q.shape[1] == 1 and not (cache is None and cached is None):
            implementation = "reference"  # one row needs no tiles, and tiling would copy the cache
        scores = (len(q), self.head_plan.heads, q.shape[1], k.shape[1])
        window = self.window if window is None else window
        masks = checked_masks(scores, causal, window, key_mask, segment_ids, bias, order)
        among_themselves = keys is None and cached is None and cache is None
        if among_themselves and window is not None and key_mask is not None:
            order = order_from(key_mask)  # a window counts real tokens
            masks = checked_masks(scores, causal, window, None, segment_ids, bias, order)
        if self.dropout.active:
            masks = masks.with_dropout(*self.dropout.draw(scores))
        masks = self._spread(masks)._replace(factors=query_bias and query_bias(q))
        out, weights = attend(
            q,
            k,
            v,
            masks,
            self.layout,
            implementation=implementation,
            scale=self.scale if scale is None else scale,
            dropout_rate=self.dropout.rate if self.dropout.active else 0.0,
            causal=causal,
            interpret=self.interpret,
        )
        if head_mask is not None:
            gain = self._spread(jnp.asarray(head_mask, out.dtype))
            out *= gain[:, None, :, None]
            weights = weights * gain[:, :, None, None] if output_attentions else None
        out = self.output(out.reshape(*out.shape[:2], -1), self._arrangements[0])
        if cache is not None:
            return out, cache
        return (out, self.head_plan.true_heads(weights)) if output_attentions else out

    def keys_and_values(self, keys: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The `[batch, heads, length, head_dim]` k and v of a sequence that many calls read."""
        k, v = (self._by_head(part(keys, self._arrangements[1])) for part in (self.key, self.value))
        return k.swapaxes(1, 2), v.swapaxes(1, 2)

    remember = keys_and_values  # the released name

    @property
    def _arrangements(self) -> tuple[Any, Any]:
        plan = self.head_plan
        return (None, None) if plan.is_identity else (plan.spread_queries, plan.spread_keys)

    def _project(self, hidden: Hidden, keys: Any, values: Any) -> list[jax.Array]:
        for_queries, for_keys = self._arrangements
        keys = hidden if keys is None else keys
        sources = (hidden, keys, keys if values is None else values)
        if self.fused:
            distinct = {id(source): source for source in sources}
            fused = {key: self.qkv(source, for_keys) for key, source in distinct.items()}
            parts = {key: jnp.unstack(projected, axis=2) for key, projected in fused.items()}
            flat = [parts[id(source)][part] for part, source in enumerate(sources)]
        else:
            # In this order, and from a copy, a GPU sums the input's gradients inside the products.
            keys = jnp.copy(keys)
            flat = [
                self.key(keys, for_keys),
                self.value(keys if values is None else values, for_keys),
            ]
            flat.insert(0, self.query(hidden, for_queries))
        return [self._by_head(array) for array in flat]

    def _by_head(self, flat: jax.Array) -> Heads:
        split = checkpoint_name(flat, "qkv").reshape(*flat.shape[:2], -1, self.head_dim)
        return self.layout.constrain(split, "batch", "length", "heads")

    def _spread(self, masks: Any) -> Any:
        spread = self._arrangements[0]
        return jax.tree.map(lambda t: spread(t, 1) if spread and t.shape[1] > 1 else t, masks)
