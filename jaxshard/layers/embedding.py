"""Embedding tables. One that is split by vocabulary also serves as a language model's head."""

import math
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxshard.core.arrays import as_array
from jaxshard.core.errors import check_count
from jaxshard.core.padding import round_up
from jaxshard.core.trees import inspected, is_traced, jit_arrays
from jaxshard.layers.bad_inputs import zero_where_bad
from jaxshard.layers.base import Initializer, Layer, LayerOptions, Normal
from jaxshard.layers.lora import active
from jaxshard.layers.products import against_first_rows, against_table, traits
from jaxshard.layers.transforms import Transform
from jaxshard.sharding.layout import check_not_explicit

IGNORED = -100  # the label that counts for nothing


def checked_ids(value: Any, size: int, name: str, table: str, *, ignorable: bool = False) -> Any:
    """Integer ids, checked to lie below `size`. Traced ones are left to an `InputWatch`."""
    ids = as_array(value, name)
    check_not_explicit(ids, name)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(f"{name} is {ids.dtype}, but must hold whole numbers. Cast it to int32.")
    if is_traced(ids):
        ids = ids.astype(jnp.int32)
        outside = (ids < 0) | (ids >= size)
        return zero_where_bad(ids, outside & (ids != IGNORED) if ignorable else outside)

    def extremes(ids: Any) -> tuple[Any, ...]:
        counted = ids * (ids != IGNORED) if ignorable else ids
        return (counted.min(), counted.max()) if ids.size else ()

    for extreme in inspected(extremes, ids):
        if not 0 <= extreme < size:
            ignore = f" (or {IGNORED}, to ignore)" if ignorable else ""
            raise ValueError(
                f"{name} holds {extreme}, but {table} has {size} entries. Use values from 0 to "
                f"{size - 1}{ignore}; do the data and tokenizer belong to this model?"
            )
    return ids.astype(jnp.int32)


class Embedding(Layer):
    """A table that every tensor shard holds whole, such as learned positions.

    Under jit, where nothing can raise, an id outside the table gives NaN.
    """

    padding_idx: int | None = None

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        embedding_init: Initializer | None = None,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(**options)
        self.num_embeddings, self.features = num_embeddings, features
        self.lookup_adapter: Any = nnx.data(None)
        self.tokens: Any = nnx.data(None)
        rows, axis = self.held_rows()
        self.embedding = self.parameter(
            embedding_init or Normal(),
            (num_embeddings, features),
            (axis, "embed"),
            options["rngs"],
            padded=(rows, features),
        )

    def held_rows(self) -> tuple[int, str | None]:
        """The rows in memory, and their logical axis."""
        return self.num_embeddings, None

    def __call__(self, ids: Any) -> jax.Array:
        return self._look_up(checked_ids(ids, self.num_embeddings, "The input", "the embedding"))

    @jit_arrays
    def _look_up(self, ids: jax.Array) -> jax.Array:
        # Each FSDP shard looks up its columns for all the tokens, which are fewer than its rows.
        stored = self.layout.storage_of(self.embedding) or ((), ())
        table, columns = self.layout.pin(self.embedding[...], *stored), stored[1]
        batch = self.layout.dividing("batch", len(ids)) if ids.ndim else ()
        places = [tuple(a for a in batch if a not in columns), *[()] * ids.ndim][: ids.ndim]
        # Narrowed after the look-up: a frequent token's gradients must add up in the stored type.
        rows = jnp.take(table, self.layout.pin(ids, *places) if columns else ids, 0, mode="clip")
        rows = rows.astype(self.dtype)
        rows = self.layout.pin(rows, *places, columns) if columns else rows
        length = self.layout.dividing("length", ids.shape[1]) if ids.ndim == 2 else ()
        if set(length) & set(columns):  # one axis at a time, or the compiler would gather it all
            rest = tuple(axis for axis in columns if axis not in length)
            rows = self.layout.pin(rows, places[0], length, rest)
        if tokens := active(self.tokens):
            places = tokens.places(ids, self.num_embeddings)
            own = self.read(tokens.rows, tokens.param_dtype)[places].astype(self.dtype)
            rows = jnp.where(places[..., None] < 0, rows, own)
        rows = self._sparing_padding(rows, ids)
        if active(self.lookup_adapter):
            rows = self._adapted(rows, ids)
        valid = (ids >= 0) & (ids < self.num_embeddings)
        rows = jnp.where(valid[..., None], rows, jnp.nan)
        return self.layout.constrain_features(rows, "sequence", None)

    def _sparing_padding(self, rows: jax.Array, ids: jax.Array) -> jax.Array:
        if self.padding_idx is None:
            return rows
        return jnp.where(ids[..., None] == self.padding_idx, jax.lax.stop_gradient(rows), rows)

    def _adapted(self, rows: jax.Array, ids: jax.Array) -> jax.Array:
        adapter = self.lookup_adapter
        down, up = (self.read(factor, jnp.float32) for factor in (adapter.down, adapter.up))
        narrow = self._sparing_padding(jnp.take(down, ids, 0, mode="clip"), ids)
        total = rows + (narrow * adapter.scale) @ up
        if adapter.magnitude is not None:
            magnitude = self.read(adapter.magnitude, jnp.float32)
            gain = adapter.gain(self.read(self.embedding), down, up, magnitude)
            total *= jnp.broadcast_to(gain, total.shape)
        return total.astype(self.dtype)


class VocabParallelEmbedding(Embedding):
    """A table whose rows are split over the tensor and pipeline axes.

    In memory it is padded to a multiple of `vocab_multiple` and of its shards. The padding is
    never read, trained or saved.

    Args:
        padding_idx: A row that look-ups do not train, as in PyTorch.
        logit_transform: An elementwise function of the logits, such as a `SoftCap`. `attend` and
            the losses both apply it.
    """

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        vocab_multiple: int = 128,
        padding_idx: int | None = None,
        logit_transform: Transform | None = None,
        embedding_init: Initializer | None = None,
        **options: Unpack[LayerOptions],
    ) -> None:
        check_count("vocab_multiple", vocab_multiple)
        self.vocab_multiple, self.logit_transform = vocab_multiple, logit_transform
        self.adapter: Any = nnx.data(None)  # of the head
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        super().__init__(num_embeddings, features, embedding_init=embedding_init, **options)

    def held_rows(self) -> tuple[int, str]:
        multiple = math.lcm(self.vocab_multiple, self.layout.size("vocab"))
        return round_up(self.num_embeddings, multiple), "vocab"

    def attend(self, hidden: jax.Array, dtype: Any = None) -> jax.Array:
        """The logits of `[batch, ..., features]` over the true vocabulary."""
        return self._logits(self.head_inputs(hidden), dtype)

    @jit_arrays
    def _logits(self, hidden: jax.Array, dtype: DTypeLike) -> jax.Array:
        hidden = self.layout.constrain_features(hidden, "length", None)
        table = self.head_table()
        # Cutting the padding off the logits copies them.
        costly = len(table) > self.num_embeddings and math.prod(hidden.shape[:-1]) > table.shape[1]
        if costly and traits(self.layout).slow_to_allocate and not self.layout.axes("vocab"):
            logits = against_first_rows(hidden, table, self.num_embeddings, dtype, self.layout)
        else:
            logits = against_table(hidden, table, dtype, self.layout)
        if self.logit_transform is not None:
            wide = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
            logits = self.logit_transform(wide).astype(logits.dtype)
        return self.layout.constrain_features(logits, "length", "vocab")[..., : self.num_embeddings]

    def head_inputs(self, hidden: jax.Array) -> jax.Array:
        """What multiplies `head_table`. An adapter adds its features to both."""
        hidden = hidden.astype(self.dtype)
        if not (adapter := active(self.adapter)):
            return hidden
        dropped = adapter.dropped(hidden, adapter.draw(hidden))
        narrow = adapter.narrow(dropped, self.read(adapter.down))
        apart = adapter.magnitude is not None and adapter.dropout.active
        return jnp.concatenate([hidden, *[dropped] * apart, narrow], -1)

    def head_table(self) -> jax.Array:
        table = self.read(self.embedding)
        if tokens := active(self.tokens):
            table = tokens.written_into(table)
        if not (adapter := active(self.adapter)):
            return table
        parts = [table, self.read(adapter.up).T]
        if adapter.magnitude is not None:
            magnitude = self.read(adapter.magnitude, jnp.float32)
            gain = adapter.gain(table.T, self.read(adapter.down), parts[1].T, magnitude)[:, None]
            frozen = [table, (gain - 1) * table] if adapter.dropout.active else [gain * table]
            parts = [*frozen, gain * parts[1]]
        return jnp.concatenate([part.astype(self.dtype) for part in parts], -1)
