"""PEFT's `trainable_token_indices`: training a few tokens' rows in a table that is frozen."""

from collections.abc import Collection, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxshard.core.trees import jit_arrays
from jaxshard.lora.layers import TokenRows
from jaxshard.lora.peft.names import is_named
from jaxshard.lora.sites import Site, sites_of, tied_ends, vocabulary_sites
from jaxshard.models.vocabulary import FIRST_ADDED

TokenIndices = Sequence[int] | Mapping[str, Sequence[int]] | None
TokensBySite = Mapping[str, tuple[int, ...]]


def tokens_by_site(model: nnx.Module, indices: TokenIndices) -> TokensBySite:
    """Checks `trainable_token_indices`, and names its tables. A plain list is the embedding's."""
    if indices is None or not len(indices):
        return {}
    tables = vocabulary_sites(model)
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
        if _shares_rows(model) and found.get(head.name, 0) == found.get(embedding.name):
            del found[head.name]
    return found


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


def with_added_tokens(
    model: nnx.Module, tokens: TokensBySite, trained: Collection[str]
) -> TokensBySite:
    """`tokens` plus those that a resize added, in each table that is not `trained` otherwise."""
    found, tables = dict(tokens), vocabulary_sites(model)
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
        for embedding, head in tied_ends(model) if _shares_rows(model) else ():
            if head.name == site.name:  # it follows the embedding's rows, unless it has its own
                given = given or tokens.get(embedding.name, ())
        found[site.name] = tuple(dict.fromkeys((*given, *added)))
    return tokens_by_site(model, found)


def _shares_rows(model: nnx.Module) -> bool:
    """Whether PEFT gives a tied head the embedding's rows. It reads only the outermost config."""
    return getattr(getattr(model, "config", None), "tie_word_embeddings", False)


def rows_differ(model: nnx.Module, tokens: TokensBySite, embedding: Site, head: Site) -> bool:
    """Whether the two ends of a tied table get different rows, and so must be untied."""
    return head.name in tokens or (embedding.name in tokens and not _shares_rows(model))


def check_otherwise_frozen(
    model: nnx.Module, tokens: TokensBySite, trained: Collection[str]
) -> None:
    """Refuses token rows in a table that is also `trained`, which PEFT's files cannot express."""
    sites = vocabulary_sites(model)
    tables = [site.layer for site in sites if site.name in tokens]
    if both := [s.name for s in sites if s.name in trained and any(s.layer is t for t in tables)]:
        raise ValueError(
            f"{both[0]} is a target or a saved module, and its table has trainable_token_indices "
            "too. Choose one of them."
        )


def add_token_rows(site: Site, ids: tuple[int, ...], rngs: nnx.Rngs) -> None:
    """Gives a table trainable rows, which start as its own."""
    table, spec = site.layer, site.kernel.turned() if site.is_head else site.kernel
    tokens = TokenRows(spec, ids, **table.options(rngs) | {"param_dtype": jnp.float32})
    tokens.rows.set_value(_first_rows(tokens, table.embedding[...]))
    table.tokens = tokens


def token_rows(model: nnx.Module) -> dict[Site, TokenRows]:
    """The tables that have trainable rows, with them. A tied table counts as the embedding."""
    tied = [head.name for _, head in tied_ends(model)]
    tables = (site for site in vocabulary_sites(model) if site.name not in tied)
    return {site: site.layer.tokens for site in tables if site.layer.tokens is not None}


def merge_token_rows(model: nnx.Module) -> None:
    """Writes the rows into their tables. Later adapters then treat added tokens like any others."""
    for site, tokens in token_rows(model).items():
        site.weight.set_value(_merged_table(tokens, site.weight))
        site.layer.tokens = nnx.data(None)
    for site in sites_of(model):
        if FIRST_ADDED in site.weight.get_metadata():
            site.weight.del_metadata(FIRST_ADDED)


@jit_arrays
def _first_rows(tokens: TokenRows, table: jax.Array) -> jax.Array:
    rows = table[jnp.array(tokens.ids)].astype(jnp.float32)
    return tokens.layout.pin_variables(tokens.rows.replace(rows))[...]


@jit_arrays
def _merged_table(tokens: TokenRows, table: nnx.Variable) -> jax.Array:
    return tokens.layout.pin_variables(table.replace(tokens.adapt_table(tokens, table[...])))[...]
