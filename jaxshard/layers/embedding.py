"""Embedding tables. One that is split by vocabulary also serves as a language model's head."""

import math
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jaxshard.core.arrays import as_array
from jaxshard.core.errors import check_count
from jaxshard.core.padding import round_up
from jaxshard.core.trees import inspected, is_traced, jit_arrays
from jaxshard.layers.adapters import AdaptsHead, AdaptsLookup, ReplacesRows, active
from jaxshard.layers.bad_inputs import zero_where_bad
from jaxshard.layers.base import Initializer, Layer, LayerOptions, Normal
from jaxshard.layers.casts import CastsKernel, without_stale_casts
from jaxshard.layers.products import against_first_rows, against_table, traits
from jaxshard.layers.transforms import Transform
from jaxshard.sharding.layout import check_not_explicit

IGNORED = -100  # a label that the loss skips, as in PyTorch


def checked_ids(value: Any, size: int, name: str, table: str, *, ignorable: bool = False) -> Any:
    """The ids as int32, after checking that they lie below `size` or, if `ignorable`, are -100.

    Under jit nothing can raise, so a bad id is reported to the model's `InputWatch` instead.
    `name` and `table` are for the error message.
    """
    ids = as_array(value, name)
    check_not_explicit(ids, name)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(f"{name} is {ids.dtype}, but must hold whole numbers. Cast it to int32.")
    if is_traced(ids):
        ids = ids.astype(jnp.int32)
        outside = (ids < 0) | (ids >= size)
        return zero_where_bad(ids, outside & (ids != IGNORED) if ignorable else outside)

    def extremes(ids: jax.Array) -> tuple[jax.Array, ...]:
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
        self.lookup_adapter: AdaptsLookup | None = nnx.data(None)
        self.tokens: ReplacesRows | None = nnx.data(None)
        rows, axis = self.padded_rows()
        self.embedding = self.parameter(
            embedding_init or Normal(),
            (num_embeddings, features),
            (axis, "embed"),
            options["rngs"],
            padded=(rows, features),
        )

    def padded_rows(self) -> tuple[int, str | None]:
        """The number of rows in memory, padding included, and their logical axis."""
        return self.num_embeddings, None

    def __call__(self, ids: ArrayLike | list) -> jax.Array:
        return self._look_up(checked_ids(ids, self.num_embeddings, "The input", "the embedding"))

    @jit_arrays
    def _look_up(self, ids: jax.Array) -> jax.Array:
        rows = self._take(ids)
        if tokens := active(self.tokens):
            rows = tokens.adapt_rows(self, ids, rows)
        rows = self.freeze_padding(rows, ids)
        if adapter := active(self.lookup_adapter):
            rows = adapter.adapt_rows(self, ids, rows)
        valid = (ids >= 0) & (ids < self.num_embeddings)
        rows = jnp.where(valid[..., None], rows, jnp.nan)
        return self.layout.constrain_features(rows, "sequence", None)

    def _take(self, ids: jax.Array) -> jax.Array:
        """The table's own rows for `ids`, in the compute type.

        FSDP does not gather the table. Each shard looks up its columns for all the tokens, since
        there are fewer of those than rows.
        """
        layout = self.layout
        stored = layout.storage_of(self.embedding) or ((), ())
        table, columns = layout.pin(self.embedding[...], *stored), stored[1]
        batch = layout.dividing("batch", len(ids)) if ids.ndim else ()
        id_axes = [tuple(a for a in batch if a not in columns), *[()] * ids.ndim][: ids.ndim]
        # Cast after the look-up: a frequent token's gradients must add up in the stored type.
        rows = jnp.take(table, layout.pin(ids, *id_axes) if columns else ids, 0, mode="clip")
        rows = rows.astype(self.dtype)
        rows = layout.pin(rows, *id_axes, columns) if columns else rows
        length = layout.dividing("length", ids.shape[1]) if ids.ndim == 2 else ()
        if set(length) & set(columns):  # reshard one axis at a time, or XLA gathers everything
            rest = tuple(axis for axis in columns if axis not in length)
            rows = layout.pin(rows, id_axes[0], length, rest)
        return rows

    def freeze_padding(self, rows: jax.Array, ids: jax.Array) -> jax.Array:
        """The rows that were looked up for `ids`, with no gradient for those of `padding_idx`."""
        if self.padding_idx is None:
            return rows
        return jnp.where(ids[..., None] == self.padding_idx, jax.lax.stop_gradient(rows), rows)


class VocabParallelEmbedding(Embedding, CastsKernel):
    """A table whose rows are split over the tensor and pipeline axes.

    In memory it is padded to a multiple of `vocab_multiple` and of its shards. The padding is
    never read, trained or saved.

    Args:
        padding_idx: A row that look-ups do not train, as in PyTorch.
        logit_transform: An elementwise function of the logits, such as a `SoftCap`. `attend` and
            the losses both apply it.
    """

    casts_in_steps = False  # the loss reads the table once for all of a microbatch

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
        self.adapter: AdaptsHead | None = nnx.data(None)
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        super().__init__(num_embeddings, features, embedding_init=embedding_init, **options)

    def padded_rows(self) -> tuple[int, str]:
        multiple = math.lcm(self.vocab_multiple, self.layout.size("vocab"))
        return round_up(self.num_embeddings, multiple), "vocab"

    def take_place_of(self, old: nnx.Module | nnx.Variable) -> None:
        self.logit_transform = self.logit_transform or getattr(old, "logit_transform", None)

    def matrix(self) -> nnx.Param:
        return self.embedding

    def attend(self, hidden: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
        """The logits of `[batch, ..., features]` over the true vocabulary."""
        return without_stale_casts(self)._logits(self.head_inputs(hidden), dtype)

    @jit_arrays
    def _logits(self, hidden: jax.Array, dtype: DTypeLike | None) -> jax.Array:
        hidden = self.layout.constrain_features(hidden, "length", None)
        table = self.head_table()
        # Slicing the padding off copies the logits, which for many tokens outweigh the table.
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
        """The left side of the head's product. An adapter may append features."""
        hidden, adapter = hidden.astype(self.dtype), active(self.adapter)
        return adapter.adapt_inputs(self, hidden) if adapter else hidden

    def head_table(self) -> jax.Array:
        """The right side, `[padded vocabulary, features]`, with the features of `head_inputs`."""
        table = self.read(self.embedding if self.cast_kernel is None else self.cast_kernel)
        for adapter in (active(self.tokens), active(self.adapter)):
            table = adapter.adapt_table(self, table) if adapter else table
        return table
