"""Embedding tables. One that is split by vocabulary also serves as a language model's head."""

import math
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxshard.arrays import as_array
from jaxshard.errors import check_count
from jaxshard.layers.base import Initializer, Layer, LayerOptions, Normal
from jaxshard.layers.products import against_table, traits
from jaxshard.padding import round_up
from jaxshard.parallel.layout import check_not_explicit
from jaxshard.trees import inspected, jit_arrays

IGNORED = -100  # the label that counts for nothing


def checked_ids(value: Any, size: int, name: str, table: str, *, ignorable: bool = False) -> Any:
    """Integer ids, checked to lie below `size` unless they are being traced."""
    ids = as_array(value, name)
    check_not_explicit(ids, name)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(f"{name} is {ids.dtype}, but must hold whole numbers. Cast it to int32.")

    def extremes(ids: Any) -> tuple[Any, ...]:
        counted = ids * (ids != IGNORED) if ignorable else ids
        return (counted.min(), counted.max()) if ids.size else ()

    for extreme in inspected(extremes, ids) or ():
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
        valid = (ids >= 0) & (ids < self.num_embeddings)
        rows = jnp.where(valid[..., None], rows, jnp.nan)
        return self.layout.constrain_features(rows, "sequence", None)


class VocabParallelEmbedding(Embedding):
    """A table whose rows are split over the tensor and pipeline axes.

    In memory it is padded to a multiple of `vocab_multiple` and of its shards. The padding is
    never read, trained or saved.

    Args:
        padding_idx: A row that look-ups do not train, as in PyTorch.
    """

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        vocab_multiple: int = 128,
        padding_idx: int | None = None,
        embedding_init: Initializer | None = None,
        **options: Unpack[LayerOptions],
    ) -> None:
        check_count("vocab_multiple", vocab_multiple)
        self.vocab_multiple = vocab_multiple
        self.adapter: Any = nnx.data(None)  # of the head; look-ups do not use it
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        super().__init__(num_embeddings, features, embedding_init=embedding_init, **options)

    def held_rows(self) -> tuple[int, str]:
        multiple = math.lcm(self.vocab_multiple, self.layout.size("vocab"))
        return round_up(self.num_embeddings, multiple), "vocab"

    def __call__(self, ids: Any) -> jax.Array:
        rows = super().__call__(ids)
        if self.padding_idx is None:
            return rows
        is_padding = jnp.asarray(ids)[..., None] == self.padding_idx
        return jnp.where(is_padding, jax.lax.stop_gradient(rows), rows)

    def attend(self, hidden: jax.Array, dtype: Any = None) -> jax.Array:
        """The logits of `[batch, ..., features]` over the true vocabulary."""
        return self._logits(self.head_inputs(hidden), dtype)

    @jit_arrays
    def _logits(self, hidden: jax.Array, dtype: DTypeLike) -> jax.Array:
        hidden = self.layout.constrain_features(hidden, "length", None)
        table = self.head_table()
        smaller = math.prod(hidden.shape[:-1]) > table.shape[1]  # than the logits
        if smaller and traits(self.layout).slow_to_allocate and not self.layout.axes("vocab"):
            table = table[: self.num_embeddings]  # cutting the padding off either is a copy
        logits = against_table(hidden, table, dtype, self.layout)
        return self.layout.constrain_features(logits, "length", "vocab")[..., : self.num_embeddings]

    def head_inputs(self, hidden: jax.Array) -> jax.Array:
        """What multiplies `head_table`. An adapter adds its features to both."""
        hidden, adapter = hidden.astype(self.dtype), self.adapter
        if adapter is None or not adapter.enabled:
            return hidden
        narrow = adapter.narrow(hidden, self.read(adapter.down), adapter.draw(hidden))
        return jnp.concatenate([hidden, narrow], -1)

    def head_table(self) -> jax.Array:
        table, adapter = self.read(self.embedding), self.adapter
        if adapter is None or not adapter.enabled:
            return table
        return jnp.concatenate([table, self.read(adapter.up).T], -1)
