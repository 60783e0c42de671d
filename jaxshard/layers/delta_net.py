"""Gated DeltaNet: linear attention by the gated delta rule, behind a short convolution."""

import functools
import math
from typing import NamedTuple, Self, Unpack

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree

from jaxshard.core.annotations import Heads, Hidden, Ids, IdsLike, KeyMask, MaskLike
from jaxshard.core.padding import pad_axis, round_up
from jaxshard.kernels.delta_rule import backends
from jaxshard.kernels.delta_rule.chunks import CHUNK
from jaxshard.kernels.delta_rule.recurrence import RuleSpec, State, Tokens
from jaxshard.kernels.delta_rule.sharded import across_shards
from jaxshard.layers.base import Constant, Initializer, Layer, LayerOptions, Normal
from jaxshard.layers.cache import LayerCache
from jaxshard.layers.contract import LayerOutput, LayerResult
from jaxshard.layers.heads import HeadPlan
from jaxshard.layers.linear import Arrange, ColumnParallelLinear, RowParallelLinear
from jaxshard.layers.mlp import Activation, get_activation
from jaxshard.layers.mode import run_mode
from jaxshard.layers.norm import RMSNorm
from jaxshard.layers.positions import document_starts, positions_from, split_mask
from jaxshard.layers.products import traits
from jaxshard.layers.remat import recomputed
from jaxshard.layers.short_convolution import History, short_convolution
from jaxshard.sharding.layout import Layout, MeshAxes, partition, target_device

_LENGTH_EPSILON = 1e-6  # under the root, where queries and keys are scaled to length one


class DeltaState(NamedTuple):
    """A `GatedDeltaNet`'s state, whose size does not depend on the number of tokens."""

    history: History
    matrices: State

    def pinned(self, layout: Layout) -> Self:
        """Split by rows and heads."""
        history = layout.constrain(self.history, "batch", None, "heads")
        return type(self)(history, layout.constrain(self.matrices, "batch", "heads"))


class _Inputs(NamedTuple):
    """What the convolution and the delta rule read of each token."""

    qkv: Hidden
    log_decay: Float[Array, "batch length heads"]
    beta: Float[Array, "batch length heads"]
    real: KeyMask | None
    positions: Ids | None  # in packed rows, as are `starts`
    starts: KeyMask | None


class GatedDeltaNet(Layer):
    """Mixes the tokens of `[batch, length, hidden_size]` causally, in time linear in the length.

    Each head keeps a matrix from keys to values. A token decays it, corrects its value for the
    token's key, and reads it with the token's query. Padding is skipped wherever it lies, and
    nothing passes from one packed document to the next.

    Args:
        num_heads: The heads of the values, and of the state.
        num_key_heads: The heads of the queries and keys, if they are fewer.
        convolution_size: How many tokens the convolution sees, the token itself among them.
        activation: What follows the convolution.
        delta_rule: Its back end: "auto", "triton", "xla", or "reference" for the plain recurrence.
    """

    skips_padding = True  # on either side, so the engine can hold its state

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        *,
        key_dim: int,
        value_dim: int,
        num_key_heads: int | None = None,
        convolution_size: int = 4,
        activation: str | Activation = "silu",
        norm_epsilon: float = 1e-6,
        delta_rule: str = "auto",
        kernel_init: Initializer | None = None,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(**options)
        get_activation(activation)
        self.num_heads, self.num_key_heads = num_heads, num_key_heads or num_heads
        if num_heads % self.num_key_heads:
            raise ValueError(
                f"{num_key_heads} key heads cannot serve {num_heads} value heads: they must "
                "divide them."
            )
        self.key_dim, self.value_dim, self.activation = key_dim, value_dim, activation
        self.delta_rule = delta_rule
        rngs, init, values = options["rngs"], kernel_init or Normal(), num_heads * value_dim
        channels = 2 * self.num_key_heads * key_dim + values

        def projection(width: int) -> ColumnParallelLinear:
            return ColumnParallelLinear(
                hidden_size, width, use_bias=False, kernel_init=init, axis="heads", **options
            )

        self.qkv, self.gate = projection(channels), projection(values)
        self.beta, self.step = projection(num_heads), projection(num_heads)
        self.beta.is_gate = self.step.is_gate = True
        self.taps = self.parameter(
            init, (channels, 1, convolution_size), ("heads", None, None), rngs
        )
        self.step_bias = self.parameter(Constant(1), (num_heads,), ("heads",), rngs)
        self.log_rate = self.parameter(_log_uniform_rates, (num_heads,), ("heads",), rngs)
        # These two stay in float32 beside 16-bit weights, as published checkpoints have them.
        stored = jnp.promote_types(self.param_dtype, jnp.float32)
        self.log_rate.set_value(self.log_rate.get_value().astype(stored))
        self.norm = RMSNorm(
            value_dim, epsilon=norm_epsilon, rngs=rngs, mesh=self.layout, param_dtype=stored
        )
        self.out = RowParallelLinear(
            values, hidden_size, use_bias=False, kernel_init=init, axis="heads", **options
        )

    @property
    def head_plan(self) -> HeadPlan:
        """How the heads are spread over the tensor axis. Value heads stand for its queries."""
        return HeadPlan.of(self.num_heads, self.num_key_heads, self.layout.size("heads"))

    @property
    def wide_dtype(self) -> DTypeLike:
        """The type of the state, the decay and the convolution's sums."""
        return jnp.promote_types(self.dtype, jnp.float32)

    def init_cache(self, batch_size: int, capacity: int) -> DeltaState:
        """The state before the first token. `capacity` does not matter."""
        key_heads = self.head_plan.padded_kv_heads * self.head_plan.copies
        heads = key_heads * self.head_plan.group
        channels = 2 * key_heads * self.key_dim + heads * self.value_dim
        return DeltaState(
            jnp.zeros((batch_size, self.taps.shape[-1] - 1, channels), self.dtype),
            jnp.zeros((batch_size, heads, self.key_dim, self.value_dim), self.wide_dtype),
        )

    @jax.named_scope("delta_net")
    def __call__(
        self,
        hidden: Hidden,
        attention_mask: MaskLike | None = None,
        *,
        segment_ids: IdsLike | None = None,
        causal: bool = True,
        cache: LayerCache | None = None,
        **_: PyTree,
    ) -> LayerResult:
        """Returns the output, or a `LayerOutput` that also has the `cache`.

        Args:
            attention_mask: `[batch, length]`, 1 for real tokens. With a cache, of the new tokens.
            segment_ids: `[batch, length]`. Each run of equal ids is a document.
        """
        real, bias = split_mask(attention_mask)
        if bias is not None:
            raise ValueError(
                "Linear attention has no scores for an attention_mask of four axes. Give "
                "[batch, length], and segment_ids for packed documents."
            )
        if not causal:
            raise ValueError(
                "Linear attention sees only earlier tokens, so is_causal must be True."
            )
        inputs = self._inputs(hidden, real, segment_ids)
        state = self.init_cache(len(hidden), 0) if cache is None else cache.state
        taps = self._by_shard(self.read(self.taps, self.wide_dtype)[:, 0].T, 1)
        state, out = self._mix(state, inputs, taps)
        gate = checkpoint_name(self.gate(hidden, self._spread), "qkv").reshape(out.shape)
        out = recomputed(_gated, prevent_cse=True, of=self.norm)(
            self.norm, checkpoint_name(out, "attention"), gate
        )
        out = self.out(jax.lax.collapse(out, 2), self._spread)
        return LayerOutput(out, cache=cache and cache.with_state(state)).or_hidden()

    @property
    def _spread(self) -> Arrange | None:
        """What pads a weight's axis of value heads, where the shards do not divide the heads."""
        return None if self.head_plan.is_identity else self.head_plan.spread_queries

    def _by_shard(self, array: jax.Array, axis: int) -> jax.Array:
        """Reorders an axis of q, k and v, so that each tensor shard has its heads of all three."""
        if (shards := self.layout.size("heads")) == 1:
            return array
        plan, keys = self.head_plan, self.num_key_heads * self.key_dim
        q, k, v = jnp.split(array, [keys, 2 * keys], axis)
        parts = plan.spread_keys(q, axis), plan.spread_keys(k, axis), plan.spread_queries(v, axis)
        by_shard = [part.reshape(*part.shape[:axis], shards, -1) for part in parts]
        return jax.lax.collapse(jnp.concatenate(by_shard, -1), axis)

    def _inputs(self, hidden: Hidden, real: KeyMask | None, segments: IdsLike | None) -> _Inputs:
        """Projects the tokens. Padding gets values that leave the state as it is."""
        if self.layout.size("heads") > 1 and math.prod(hidden.shape[:2]) > hidden.shape[2]:
            qkv = self.qkv(hidden, self._by_shard)
        else:  # the result is smaller than the weight, so less of it has to travel
            qkv = self._by_shard(self.qkv(hidden), 2)
        qkv, beta, step = (
            checkpoint_name(array, "qkv")
            for array in (qkv, self.beta(hidden, self._spread), self.step(hidden, self._spread))
        )
        step_bias, log_rate = (
            self.head_plan.spread_queries(self.read(parameter, self.wide_dtype), 0)[None, None]
            for parameter in (self.step_bias, self.log_rate)
        )
        log_decay = -jnp.exp(log_rate) * jax.nn.softplus(step + step_bias)
        arrays = [qkv, log_decay, jax.nn.sigmoid(beta.astype(self.wide_dtype))]
        shape, positions, starts = hidden.shape[:2], None, None
        if real is not None:
            real = jnp.broadcast_to(real, shape)
            arrays = [jnp.where(real[..., None], array, 0) for array in arrays]
        if segments is not None:
            segments = jnp.broadcast_to(jnp.asarray(segments), shape)
            positions, starts = positions_from(shape[1], real, segments), document_starts(segments)
        return _Inputs._make([*arrays, real, positions, starts])

    def _mix(self, state: DeltaState, inputs: _Inputs, taps: jax.Array) -> tuple[DeltaState, Heads]:
        """Runs `_mix_shard` on every shard of the rows, the length and the heads."""
        layout, (rows, length, _) = self.layout, inputs.qkv.shape
        batch, heads = layout.dividing("batch", rows), layout.axes("heads")
        along = layout.axes("length") if length >= layout.size("length") else ()
        by_chunk = traits(layout).slow_to_allocate and self.delta_rule == "auto"
        by_chunk &= length > CHUNK and not (along or run_mode().counting_flops)
        padded = round_up(length, CHUNK if by_chunk else layout.count(along))
        if padded > length and inputs.real is None:
            inputs = inputs._replace(real=jnp.ones((rows, length), bool))
        inputs = jax.tree.map(lambda array: pad_axis(array, 1, padded), inputs)
        of_state = DeltaState._make([partition(batch, (), heads), partition(batch, heads)])
        of_inputs = jax.tree.map(lambda a: partition(*(batch, along, heads)[: a.ndim]), inputs)
        state, out = layout.per_shard(
            self._mix_chunks if by_chunk else functools.partial(self._mix_shard, length_axes=along),
            (of_state, of_inputs, partition((), heads)),
            (of_state, of_inputs.qkv),
        )(state, inputs, taps)
        return state, out[:, :length]

    def _mix_chunks(
        self, state: DeltaState, inputs: _Inputs, taps: jax.Array
    ) -> tuple[DeltaState, Heads]:
        """`_mix_shard` on one chunk after another, so that a CPU keeps its arrays in the cache."""

        def cut(array: jax.Array) -> jax.Array:
            return array.reshape(len(array), -1, CHUNK, *array.shape[2:]).swapaxes(0, 1)

        step = recomputed(functools.partial(self._mix_shard, taps=taps), keeping="attention")
        state, out = jax.lax.scan(step, state, jax.tree.map(cut, inputs))
        return state, jax.lax.collapse(out.swapaxes(0, 1), 1, 3)

    def _mix_shard(
        self, state: DeltaState, inputs: _Inputs, taps: jax.Array, length_axes: MeshAxes = ()
    ) -> tuple[DeltaState, Heads]:
        dtype = self.dtype if traits(self.layout).has_16_bit_products else self.wide_dtype
        keys = state.matrices.shape[1] // self.head_plan.group * self.key_dim

        def convolve(history: History, inputs: _Inputs, taps: jax.Array) -> PyTree:
            history, mixed = short_convolution(
                history, inputs.qkv, taps, inputs.real, inputs.positions, length_axes
            )
            q, k, v = jnp.split(get_activation(self.activation)(mixed), [keys, 2 * keys], -1)
            q, k = (_unit(array.reshape(*v.shape[:2], -1, self.key_dim)) for array in (q, k))
            heads = q * self.key_dim**-0.5, k, v.reshape(*v.shape[:2], -1, self.value_dim)
            return history, [array.astype(dtype) for array in heads]

        history, (q, k, v) = recomputed(convolve, prevent_cse=True)(state.history, inputs, taps)
        tokens = Tokens(q, k, v, inputs.log_decay, inputs.beta, inputs.starts)
        # One token needs no chunks, and the recurrence has only the products that are needed.
        is_plain = inputs.qkv.shape[1] == 1 or run_mode().counting_flops
        spec = RuleSpec(jnp.dtype(dtype).name, self.key_dim, self.value_dim)
        name = "reference" if is_plain else self.delta_rule
        rule = backends.choose(name, target_device(self.layout), spec)
        if length_axes:
            matrices, out = across_shards(rule, state.matrices, tokens, length_axes)
        else:
            matrices, out = rule(state.matrices, tokens)
        return DeltaState(history, matrices), out.astype(self.dtype)


def _unit(x: Heads) -> Heads:
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + _LENGTH_EPSILON)


def _gated(norm: RMSNorm, out: Heads, gate: Heads) -> Heads:
    wide = jnp.promote_types(out.dtype, jnp.float32)
    return (norm.normalize(out.astype(wide)) * jax.nn.silu(gate.astype(wide))).astype(out.dtype)


def _log_uniform_rates(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    return jnp.log(jax.random.uniform(key, shape, minval=0.01, maxval=16)).astype(dtype)
