"""The attention layer of every family: projections split by head, round flash attention."""

import functools
from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, ArrayLike, Int, PyTree

from jaxshard.core.annotations import Heads, Hidden, IdsLike, MaskLike
from jaxshard.kernels.attention.backends import check_name
from jaxshard.kernels.attention.factored import FactoredBias
from jaxshard.kernels.attention.flash import attend, checked_masks
from jaxshard.layers.base import Initializer, Layer, LayerOptions
from jaxshard.layers.cache import KeysAndValues, LayerCache
from jaxshard.layers.contract import LayerOutput
from jaxshard.layers.dropout import Dropout
from jaxshard.layers.heads import HeadPlan
from jaxshard.layers.linear import Arrange, ColumnParallelLinear, RowParallelLinear, call_each
from jaxshard.layers.mode import run_mode
from jaxshard.layers.norm import RMSNorm
from jaxshard.layers.pages import Pages
from jaxshard.layers.positions import order_from, positions_from, split_mask
from jaxshard.layers.transforms import Transform


class Attention(Layer):
    """Multi-head attention on `[batch, length, hidden_size]`, for any head count on any mesh.

    Args:
        num_kv_heads: Fewer key and value heads make grouped-query attention.
        key_features: The width of what keys and values are projected from, if not `hidden_size`.
        fused: One projection for q, k and v.
        rotary: A `Rotary`, or any hashable function of `(position_ids, q, k)` that returns q and k.
        query_norm, key_norm: Layers for each head's queries and keys, before any rotation.
        head_norm_epsilon: Makes both of those RMSNorms.
        score_transform: An elementwise function of the scaled scores, such as a `SoftCap`. The
            blockwise and Triton back ends apply it.
        sink_init: Gives each head a learned sink: a score that joins its softmax and has no value.
        output_gate: An elementwise function, such as the sigmoid. The query projection then gives
            each head a gate after its query, and this function of it multiplies the head's output.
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
        rotary: Callable[..., tuple[Heads, ...]] | None = None,
        query_norm: nnx.Module | None = None,
        key_norm: nnx.Module | None = None,
        head_norm_epsilon: float | None = None,
        score_transform: Transform | None = None,
        sink_init: Initializer | None = None,
        output_gate: Callable[[Heads], Heads] | None = None,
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
        if fused and output_gate is not None:
            raise ValueError("A fused projection has no gates. Leave out output_gate or fused.")
        self.head_dim = head_dim or hidden_size // num_heads
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads
        self.causal, self.scale, self.window, self.rotary = causal, scale, window, rotary
        self.implementation, self.interpret = implementation, False
        self.fused, self.score_transform, self.output_gate = fused, score_transform, output_gate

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
            self.query = projection(num_heads if output_gate is None else 2 * num_heads)
            self.key, self.value = (projection(num_kv_heads, key_features) for _ in "kv")
        self.output = RowParallelLinear(
            num_heads * self.head_dim,
            hidden_size,
            use_bias=output_bias,
            kernel_init=output_init or kernel_init,
            axis="heads",
            **options,
        )
        if head_norm_epsilon is not None:
            query_norm, key_norm = (
                norm or RMSNorm(self.head_dim, epsilon=head_norm_epsilon, **options)
                for norm in (query_norm, key_norm)
            )
        self.query_norm: Any = nnx.data(query_norm)
        self.key_norm: Any = nnx.data(key_norm)
        self.sinks: nnx.Param | None = nnx.data(None)
        if sink_init is not None:
            self.sinks = self.parameter(sink_init, (num_heads,), (None,), options["rngs"])
        self.dropout = Dropout(dropout, rngs=options["rngs"], mesh=self.layout)

    @property
    def head_plan(self) -> HeadPlan:
        """How the heads are spread over the tensor axis."""
        return HeadPlan.of(self.num_heads, self.num_kv_heads, self.layout.size("heads"))

    def init_cache(self, batch_size: int, capacity: int) -> KeysAndValues:
        """Room for the keys and values of `capacity` tokens a row."""
        heads = self.head_plan.padded_kv_heads * self.head_plan.copies
        shape = (batch_size, heads, capacity, self.head_dim)
        return KeysAndValues(jnp.zeros(shape, self.dtype), jnp.zeros(shape, self.dtype))

    @jax.named_scope("attention")
    def __call__(
        self,
        hidden: Hidden,
        attention_mask: MaskLike | None = None,
        *,
        keys: Hidden | None = None,
        values: Hidden | None = None,
        position_ids: IdsLike | None = None,
        rotary_length: Int[Array, " batch"] | None = None,
        segment_ids: IdsLike | None = None,
        causal: bool | None = None,
        scale: ArrayLike | None = None,
        window: ArrayLike | None = None,
        lookahead: Int[Array, "batch length"] | None = None,
        bias: Any = None,
        query_bias: Callable[[Heads], FactoredBias] | None = None,
        head_mask: ArrayLike | None = None,
        cached: KeysAndValues | None = None,
        cache: LayerCache | None = None,
        project: Callable[[Hidden, Arrange | None], Hidden] | None = None,
        output_attentions: bool = False,
    ) -> Any:
        """Returns the output, or a `LayerOutput` that also has the `cache` or the `attentions`.

        Args:
            attention_mask: `[batch, keys]` with 1 to keep, or four axes that broadcast against
                the scores: booleans, or floats to add. A cache knows its own padding.
            keys, values: What to project k and v from; by default `hidden`, and `keys`.
            lookahead: How many later tokens each one sees too, such as the rest of its image.
            bias: Added to the scores, beside the mask.
            head_mask: `[batch or 1, heads]`, which multiplies each head's weights.
            cached: What `keys_and_values` returned, in place of `keys`.
            query_bias: Makes a bias from the projected `[batch, length, heads, head_dim]` queries.
            cache: Its state is the past keys and values, from `init_cache`.
            project: Is called in place of the output projection, on the heads' results.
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
        window = self.window if window is None else window

        join = functools.partial(self._join_heads, project or self.output)
        if cached is None:
            q, k, v = self._project(hidden, keys, values)
        else:
            q = self._by_head(self.query(hidden, self._arrangements[0]))
            k, v = (array.swapaxes(1, 2) for array in cached)
        gate = None
        if self.output_gate is not None:
            q, gate = jnp.unstack(q.reshape(*q.shape[:2], -1, 2, self.head_dim), axis=3)
        q = q if self.query_norm is None else self.query_norm(q)
        k = k if self.key_norm is None else self.key_norm(k)
        if self.rotary is not None:
            if position_ids is None and cache is not None:
                position_ids = jnp.maximum(cache.query_order, 0)
            elif position_ids is None:
                position_ids = positions_from(hidden.shape[1], key_mask, segment_ids)
            stretch = {} if rotary_length is None else {"length": rotary_length}
            q, k = self.rotary(position_ids, q, k, **stretch)

        scale = self.scale if scale is None else scale
        sinks = self._sinks()
        if cache is not None and isinstance(cache.state, Pages):
            extras = (bias, query_bias, head_mask, keys, lookahead)
            if not causal or any(extra is not None for extra in extras):
                raise ValueError("paged attention is causal self-attention, with no bias")
            out, pages = cache.state.attend(
                (q, k, v),
                self.layout,
                scale=scale,
                window=window,
                score_transform=self.score_transform,
                sinks=sinks,
                implementation=self.implementation,
                interpret=self.interpret,
            )
            return LayerOutput(join(out, gate), cache=cache.with_state(pages))

        # A window counts real tokens, so it goes by their order and not by their places.
        order = None
        if cache is not None:
            cache = cache.with_state(cache.state.written(k, v, cache.start, self.layout))
            k, v = (array.swapaxes(1, 2) for array in cache.state)
            order, key_mask = (cache.query_order, cache.key_order), None
        scores = (len(q), self.num_heads, q.shape[1], k.shape[1])
        masks = checked_masks(scores, causal, window, key_mask, segment_ids, bias, order)
        if keys is None and cached is None and window is not None and key_mask is not None:
            order = order_from(key_mask)
            masks = checked_masks(scores, causal, window, None, segment_ids, bias, order)
        if lookahead is not None:
            masks = masks.looking_ahead(lookahead)
        if self.dropout.active:
            masks = masks.with_dropout(*self.dropout.draw(scores))
        masks = self._spread(masks)._replace(factors=query_bias(q) if query_bias else None)
        if sinks is not None:
            masks = masks._replace(sinks=sinks.reshape(1, -1, 1, 1))

        # One query needs no tiles, and tiling would copy the cache.
        is_decoding = q.shape[1] == 1 and not (cache is None and cached is None)
        is_whole = output_attentions or is_decoding or run_mode().counting_flops
        out, weights = attend(
            q,
            k,
            v,
            masks,
            self.layout,
            implementation="reference" if is_whole else self.implementation,
            scale=scale,
            dropout_rate=self.dropout.rate if self.dropout.active else 0.0,
            causal=causal,
            interpret=self.interpret,
            score_transform=self.score_transform,
        )
        if head_mask is not None:
            gain = self._spread(jnp.asarray(head_mask, out.dtype))
            out *= gain[:, None, :, None]
            weights = weights * gain[:, :, None, None] if output_attentions else None
        return LayerOutput(
            join(out, gate),
            cache=cache,
            attentions=self.head_plan.true_heads(weights) if output_attentions else None,
        ).or_hidden()

    def keys_and_values(self, keys: Hidden) -> KeysAndValues:
        """The projected k and v of a sequence that many calls attend to."""
        k, v = (self._by_head(part(keys, self._arrangements[1])) for part in (self.key, self.value))
        return KeysAndValues(k.swapaxes(1, 2), v.swapaxes(1, 2))

    @property
    def _arrangements(self) -> tuple[Arrange | None, Arrange | None]:
        """What pads or copies the heads in the queries' weights, and in the keys'."""
        plan = self.head_plan
        return (None, None) if plan.is_identity else (plan.spread_queries, plan.spread_keys)

    def _project(self, hidden: Hidden, keys: Hidden | None, values: Hidden | None) -> list[Heads]:
        for_queries, for_keys = self._arrangements
        keys = hidden if keys is None else keys
        sources = (hidden, keys, keys if values is None else values)
        if self.fused:
            distinct = {id(source): source for source in sources}
            fused = {key: self.qkv(source, for_keys) for key, source in distinct.items()}
            parts = {key: jnp.unstack(projected, axis=2) for key, projected in fused.items()}
            flat = [parts[id(source)][part] for part, source in enumerate(sources)]
        elif all(source is hidden for source in sources):
            layers = self.query, self.key, self.value
            flat = call_each(layers, hidden, (for_queries, for_keys, for_keys))
        else:
            flat = [self.query(hidden, for_queries), self.key(keys, for_keys)]
            flat.append(self.value(sources[2], for_keys))
        return [self._by_head(array) for array in flat]

    def _sinks(self) -> jax.Array | None:
        """The sinks in float32, arranged like the queries' heads."""
        if self.sinks is None:
            return None
        sinks, spread = self.read(self.sinks, jnp.float32), self._arrangements[0]
        return spread(sinks, 0) if spread else sinks

    def _join_heads(self, project: Callable[..., Hidden], out: Heads, gate: Heads | None) -> Hidden:
        if self.output_gate is not None and gate is not None:
            out *= self.output_gate(gate)
        return project(out.reshape(*out.shape[:2], -1), self._arrangements[0])

    def _by_head(self, flat: jax.Array) -> Heads:
        split = checkpoint_name(flat, "qkv").reshape(*flat.shape[:2], -1, self.head_dim)
        return self.layout.constrain(split, "batch", "length", "heads")

    def _spread(self, masks: PyTree) -> PyTree:
        """Arrays whose second axis is the heads, arranged like the queries."""
        spread = self._arrangements[0]
        return jax.tree.map(lambda t: spread(t, 1) if spread and t.shape[1] > 1 else t, masks)
