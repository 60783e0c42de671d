"""SAM 2's memory attention, in which a frame's features read an object's memories and pointers."""

import dataclasses
from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from jaxshard.core.annotations import Config, Heads, Hidden
from jaxshard.kernels.attention.flash import attend, checked_masks
from jaxshard.layers import MLP, Layer, LayerNorm, Linear, TransformerBlock
from jaxshard.layers.base import LayerOptions
from jaxshard.layers.contract import LayerResult, Sums
from jaxshard.layers.dropout import Dropout
from jaxshard.layers.mode import run_mode
from jaxshard.layers.remat import Remat
from jaxshard.models.sam2.encoder import SINE_BASE, sine_positions
from jaxshard.models.sam2.stages import require
from jaxshard.stack.layer_stack import LayerStack

EMPTY = -1  # the age of a slot that holds nothing
_POSITION_WEIGHT = 0.1  # of the sine encoding that is added to the frame's features
Rotation = tuple[Float[Array, "1 patches half"], Float[Array, "1 patches half"]]  # cosine and sine


class Memory(NamedTuple):
    """What objects remember of other frames, in slots of which some may be `EMPTY`.

    An age is the number of frames since that one, in the direction of tracking. The memory of a
    conditioning frame always has age 0. Attention skips the empty slots at the end.
    """

    features: Float[Array, "objects slots patches channels"]
    ages: Int[Array, "objects slots"]
    pointers: Float[Array, "objects pointers width"]
    pointer_ages: Int[Array, "objects pointers"]
    pointer_span: Float[Array, ""]  # the pointers' ages are encoded as shares of this


class MemoryTokens(NamedTuple):
    """A `Memory` as one sequence: the pieces of the pointers, and then each frame's patches."""

    pointer_keys: Float[Array, "objects pieces channels"]
    patch_keys: Float[Array, "objects slots patches channels"]
    values: Float[Array, "objects tokens channels"]
    is_real: Bool[Array, "objects tokens"]


def _rotated(x: jax.Array, rotation: Rotation) -> jax.Array:
    """Turns neighbouring pairs of features in `[..., patches, heads, head_dim]`.

    The result has the pairs' first members first, which no product of two such results can tell.
    """
    cos, sin = (table.reshape(*[1] * (x.ndim - 3), x.shape[-3], 1, -1) for table in rotation)
    first, second = jnp.unstack(x.reshape(*x.shape[:-1], -1, 2), axis=-1)
    # Broadcasting both halves would save a copy, but on a pipeline JAX 0.10 then gives NaN.
    turned = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(turned, -1).astype(x.dtype)


class RotaryAttention(Layer):
    """A frame's patches attend to each other, or to a memory, with a 2-D rotary embedding.

    The published models have one head, so the tensor axis splits the queries and not the heads.
    """

    def __init__(
        self, config: Config, key_features: int, backend: str, **options: Unpack[LayerOptions]
    ) -> None:
        super().__init__(**options)
        width = config.memory_attention_hidden_size
        self.num_heads, self.head_dim = config.memory_attention_num_attention_heads, _head(config)
        self.implementation, self.interpret = backend, False
        inner, rate = self.num_heads * self.head_dim, config.memory_attention_rope_dropout
        self.query = Linear(width, inner, **options)
        self.key, self.value = (Linear(key_features, inner, **options) for _ in "kv")
        self.output = Linear(inner, width, **options)
        self.dropout = Dropout(rate, rngs=options["rngs"], mesh=self.layout)

    @jax.named_scope("attention")
    def __call__(
        self, hidden: Hidden, rotation: Rotation, memory: MemoryTokens | None = None
    ) -> Hidden:
        q = _rotated(self._by_head(self.query(hidden)), rotation)
        if memory is None:
            k = _rotated(self._by_head(self.key(hidden)), rotation)
            out = self._attend(q, k, self._by_head(self.value(hidden)), None)
        else:
            out = self._read(q, rotation, memory)
        return self.output(jax.lax.collapse(out, 2))

    def _read(self, q: Heads, rotation: Rotation, memory: MemoryTokens) -> Heads:
        patches = self.key(jax.lax.collapse(memory.patch_keys, 1, 3))
        patches = self._by_head(patches).reshape(len(q), -1, *q.shape[1:])
        pointers = self._by_head(self.key(memory.pointer_keys))  # they have no place to turn by
        parts = [jnp.concatenate([pointers[..., ::2], pointers[..., 1::2]], -1)]
        # Each device makes all the keys, which is cheaper than gathering them.
        turned = self.layout.constrain(_rotated(patches, rotation), "batch")
        k = jnp.concatenate([*parts, jax.lax.collapse(turned, 1, 3)], 1)
        if not self.dropout.deterministic:
            return self._attend(q, k, self._by_head(self.value(memory.values)), memory.is_real)
        # With no dropout a query's weights sum to one, so the values may be projected after they
        # are averaged. They are a quarter as wide before, which saves a third of the arithmetic.
        narrow = jnp.repeat(memory.values[:, :, None], self.num_heads, 2)
        means = jnp.unstack(self._attend(q, k, narrow, memory.is_real), axis=2)
        return jnp.stack([self._by_head(self.value(x))[:, :, n] for n, x in enumerate(means)], 2)

    def _by_head(self, flat: jax.Array) -> Heads:
        return checkpoint_name(flat, "qkv").reshape(*flat.shape[:2], self.num_heads, self.head_dim)

    def _attend(self, q: Heads, k: Heads, v: Heads, is_real: jax.Array | None) -> Heads:
        scores = (len(q), self.num_heads, q.shape[1], k.shape[1])
        masks = checked_masks(scores, False, None, is_real, None, None)
        if self.dropout.active:
            masks = masks.with_dropout(*self.dropout.draw(scores))
        split = {"length": self.layout.axes("length") + self.layout.axes("heads"), "heads": ()}
        table = dict(self.layout.table) | split
        out, _ = attend(
            q,
            k,
            v,
            masks,
            dataclasses.replace(self.layout, table=tuple(table.items())),
            implementation="reference" if run_mode().counting_flops else self.implementation,
            scale=None,
            dropout_rate=self.dropout.rate if self.dropout.active else 0.0,
            causal=False,
            interpret=self.interpret,
        )
        return out


class MemoryBlock(TransformerBlock):
    """A pre-norm block with attention to the memory between its self-attention and its MLP."""

    def __init__(self, config: Config, backend: str, **options: Unpack[LayerOptions]) -> None:
        width, rate = config.memory_attention_hidden_size, config.memory_attention_dropout
        inner = config.memory_attention_feed_forward_hidden_size
        activation = config.memory_attention_feed_forward_hidden_act
        super().__init__(
            attention_norm=LayerNorm(width, **options),
            attention=RotaryAttention(config, width, backend, **options),
            mlp_norm=LayerNorm(width, **options),
            mlp=MLP(width, inner, activation=activation, dropout=rate, **options),
            dropout=rate,
            **options,
        )
        reader = RotaryAttention(config, config.memory_encoder_output_channels, backend, **options)
        self.add_branch("cross_attention", reader, LayerNorm(width, **options), options["rngs"])

    def __call__(  # type: ignore[override]
        self, hidden: Hidden, rotation: Rotation, memory: MemoryTokens
    ) -> LayerResult:
        attended = self.branch("attention", hidden, rotation)
        reminded = self.branch("cross_attention", attended.hidden, rotation, memory)
        fed = self.branch("mlp", reminded.hidden)
        return fed.replace(sums=attended.sums.plus(reminded.sums, fed.sums)).or_hidden()


class MemoryAttention(Layer):
    """Conditions a frame's features, a copy for each object, on what that object remembers."""

    def __init__(
        self, config: Config, backend: str, remat: Remat, **options: Unpack[LayerOptions]
    ) -> None:
        super().__init__(**options)
        width, channels = config.memory_attention_hidden_size, config.memory_encoder_output_channels
        rngs, depth = options["rngs"], config.memory_attention_num_layers

        def block(rngs: nnx.Rngs) -> MemoryBlock:
            return MemoryBlock(config, backend, **self.options(rngs))

        self.stack = LayerStack(block, depth, remat=remat, mesh=self.layout, rngs=rngs)
        self.norm = LayerNorm(width, **options)
        # Ages 1 and up, and last that of the conditioning frames.
        shape = (config.num_maskmem, 1, 1, channels)
        self.age_embedding = self.parameter(jax.nn.initializers.zeros, shape, (None,) * 4, rngs)
        has_ages = config.enable_temporal_pos_encoding_for_object_pointers
        self.distance_projection = nnx.data(
            Linear(width, channels, **options) if has_ages else None
        )
        rope = getattr(config, "rope_parameters", None) or {}  # older versions have one field
        require(rope.get("rope_type", "axial") == "axial", config, "rope_parameters", "axial")
        self.rope_theta = rope.get("rope_theta") or config.memory_attention_rope_theta
        self.head_dim = _head(config)

    def __call__(
        self, image: Float[Array, "objects side side width"], memory: Memory
    ) -> tuple[Float[Array, "objects side side width"], Sums]:
        """Returns the conditioned features, and any sums that the layers returned."""
        side, width = image.shape[2:]
        placed = image + _POSITION_WEIGHT * self._patch_positions(side, width).reshape(
            image[:1].shape
        )
        rotation = jax.tree.map(self.layout.pin, _rotation(side, self.head_dim, self.rope_theta))
        stack = self.stack.run(jax.lax.collapse(placed, 1, 3), rotation, self._tokens(memory, side))
        hidden = self.layout.constrain(self.norm(stack.hidden), "batch")
        return hidden.reshape(image.shape), stack.sums

    def _patch_positions(self, side: int, width: int) -> Float[Array, "patches width"]:
        return sine_positions(side, side, width, self.dtype).reshape(width, -1).T

    def _tokens(self, memory: Memory, side: int) -> MemoryTokens:
        features, pointers = memory.features.astype(self.dtype), memory.pointers.astype(self.dtype)
        objects, _, patches, channels = features.shape
        by_age = self.read(self.age_embedding)[:, 0][jnp.maximum(memory.ages, 0) - 1]
        patch_keys = features + (self._patch_positions(side, channels)[None, None] + by_age)
        # A pointer is wider than a memory's token, so it is cut into several.
        pieces = pointer_keys = pointers.reshape(objects, -1, channels)
        count = pointers.shape[2] // channels
        if self.distance_projection is not None:
            waves = _waves(memory.pointer_ages / memory.pointer_span, pointers.shape[2])
            pointer_keys = pieces + self.distance_projection(waves).repeat(count, 1)
        has_pointer, has_patch = memory.pointer_ages != EMPTY, memory.ages != EMPTY
        return MemoryTokens(
            pointer_keys,
            patch_keys,
            jnp.concatenate([pieces, jax.lax.collapse(features, 1, 3)], 1),
            jnp.concatenate([has_pointer.repeat(count, 1), has_patch.repeat(patches, 1)], 1),
        )


def _head(config: Config) -> int:
    """The size of a head, whose quarters are the rotary embedding's pairs along one axis."""
    parts = config.memory_attention_downsample_rate * config.memory_attention_num_attention_heads
    fits = parts > 0 and config.memory_attention_hidden_size % (4 * parts) == 0
    wanted = "four times a multiple of the heads and the downsample rate"
    require(fits, config, "memory_attention_hidden_size", wanted)
    return config.memory_attention_hidden_size // parts


def _rotation(side: int, head_dim: int, theta: float) -> Rotation:
    """The first half of a head's pairs turn with a patch's column, and the second with its row."""
    rates = theta ** -np.linspace(0, 1, head_dim // 4, endpoint=False)
    angles = np.arange(side)[:, None] * rates

    def table(by_place: np.ndarray) -> jax.Array:
        # Behind barriers, so that it is neither stored in the program nor made anew in each layer.
        line = jax.lax.optimization_barrier(jnp.asarray(by_place, jnp.float32))
        halves = jnp.tile(line, (side, 1)), jnp.repeat(line, side, 0)
        return jax.lax.optimization_barrier(jnp.concatenate(halves, 1)[None])

    return table(np.cos(angles)), table(np.sin(angles))


def _waves(places: Float[Array, "objects pointers"], width: int) -> jax.Array:
    """A sine encoding with `width` features: the sines, and then the cosines."""
    features = np.arange(width // 2)
    wavelengths = SINE_BASE ** (2 * (features // 2) / len(features))
    angles = places[..., None] / wavelengths.astype(np.float32)[None, None]
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)
