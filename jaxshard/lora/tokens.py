"""Training the rows of a few tokens in a table that is otherwise frozen."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxshard.core.trees import jit_arrays
from jaxshard.layers.lora import TokenRows
from jaxshard.lora.sites import Site, is_named, sites_of, tied_ends
from jaxshard.models.vocabulary import FIRST_ADDED

TokenIndices = Sequence[int] | Mapping[str, Sequence[int]] | None


def tokens_by_site(model: nnx.Module, indices: TokenIndices) -> dict[str, tuple[int, ...]]:
    """The tokens for each table's name. A plain list is for the embedding."""
    if indices is None or not len(indices):
        return {}
    tables = [site for site in sites_of(model) if site.is_vocabulary]
    if not isinstance(indices, Mapping):
        indices = {next((site.name for site in tables if site.looks_up), "embedding"): indices}
    found: dict[str, tuple[int, ...]] = {}
    for ending, tokens in indices.items():
        if not (named := [site for site in tables if is_named(site.name, [ending])]):
            raise ValueError(
                f"trainable_token_indices names {ending!r}, but the tables of tokens are "
                f"{[site.name for site in tables]}."
            )
        found |= {site.name: _checked(tokens, site.layer.num_embeddings) for site in named}
    for embedding, head in tied_ends(model):
        if _ties_rows(model) and found.get(head.name, 0) == found.get(embedding.name):
            del found[head.name]
    return found


def with_added_tokens(
    model: nnx.Module, tokens: Mapping[str, tuple[int, ...]], trained: Collection[str]
) -> dict[str, tuple[int, ...]]:
    """`tokens`, and the added ones in each table that is not `trained` in another way."""
    found = dict(tokens)
    tables = [site for site in sites_of(model) if site.is_vocabulary]
    for site in (site for site in tables if site.name not in trained):
        size = site.layer.num_embeddings
        if not (added := range(site.weight.get_metadata().get(FIRST_ADDED, size), size)):
            continue
        if ends := [s.name for s in tables if s.layer is site.layer and s.name in trained]:
            both = [name.rpartition(".")[2] for name in (*ends, site.name)]
            raise ValueError(
                f"{ends[0]} trains, but the added tokens would learn nothing in {site.name}, which "
                f"is tied to it. Name both, as in modules_to_save={both}, or neither."
            )
        given = tokens.get(site.name, ())
        for embedding, head in tied_ends(model) if _ties_rows(model) else ():
            if head.name == site.name:  # it follows the embedding's rows, unless it has its own
                given = given or tokens.get(embedding.name, ())
        found[site.name] = tuple(dict.fromkeys((*given, *added)))
    return tokens_by_site(model, found)


def forget_added_tokens(model: nnx.Module) -> None:
    """Once they are trained, later adapters leave them alone like any others."""
    for site in sites_of(model):
        if FIRST_ADDED in site.weight.get_metadata():
            site.weight.del_metadata(FIRST_ADDED)


def _ties_rows(model: nnx.Module) -> bool:
    """PEFT asks the outermost config, which is silent about a language model inside."""
    return getattr(getattr(model, "config", None), "tie_word_embeddings", False)


def parts_the_ends(model: nnx.Module, tokens: Collection[str], embedding: Site, head: Site) -> bool:
    """Whether the two ends of a tied table are to have different rows."""
    return head.name in tokens or (embedding.name in tokens and not _ties_rows(model))


def _checked(tokens: Sequence[int], size: int) -> tuple[int, ...]:
    ids = np.asarray(tokens)
    if ids.ndim != 1 or ids.dtype.kind not in "iu" or len(set(ids.tolist())) < len(ids):
        raise ValueError(f"trainable_token_indices must list distinct tokens, not {tokens!r:.80}.")
    if ids.min() < 0 or ids.max() >= size:
        raise ValueError(
            f"trainable_token_indices runs from {ids.min()} to {ids.max()}, but the vocabulary "
            f"has {size} tokens. For added tokens, call js.resize_token_embeddings first."
        )
    return tuple(ids.tolist())


def check_alone(model: nnx.Module, tokens: Collection[str], trained: Collection[str]) -> None:
    """PEFT has no form for a table with such rows that is also `trained` in another way."""
    sites = sites_of(model)
    tables = [site.layer for site in sites if site.name in tokens]
    if both := [s.name for s in sites if s.name in trained and any(s.layer is t for t in tables)]:
        raise ValueError(
            f"{both[0]} is a target or a saved module, and its table has trainable_token_indices "
            "too. Choose one of them."
        )


def add_tokens(site: Site, ids: tuple[int, ...], rngs: nnx.Rngs) -> None:
    table = site.layer
    about = site.kernel if site.looks_up else site.kernel.turned()
    tokens = TokenRows(about, ids, **table.options(rngs) | {"param_dtype": jnp.float32})
    tokens.rows.set_value(_taken(tokens, table.embedding[...]))
    table.tokens = tokens


def with_tokens(model: nnx.Module) -> list[Site]:
    """A tied table counts as the embedding."""
    tied = [head.name for _, head in tied_ends(model)]
    tables = (site for site in sites_of(model) if site.is_vocabulary and site.name not in tied)
    return [site for site in tables if site.layer.tokens is not None]


def merge_tokens(table: Any) -> None:
    table.embedding.set_value(_written(table.tokens, table.embedding))
    table.tokens = nnx.data(None)


@jit_arrays
def _taken(tokens: TokenRows, table: jax.Array) -> jax.Array:
    rows = table[jnp.array(tokens.ids)].astype(jnp.float32)
    return tokens.layout.pin_variables(tokens.rows.replace(rows))[...]


@jit_arrays
def _written(tokens: TokenRows, table: nnx.Variable) -> jax.Array:
    return tokens.layout.pin_variables(table.replace(tokens.written_into(table[...])))[...]
