"""Attention's entry point: checks the arguments, turns them into masks, and calls a back end."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh
from jaxtyping import Array, ArrayLike, Float

from jaxshard.core.annotations import Heads
from jaxshard.core.arrays import as_array
from jaxshard.core.padding import pad_axis
from jaxshard.core.rng import check_rate, coordinate_hashes, seed_from
from jaxshard.core.trees import inspected, is_traced, jit_arrays
from jaxshard.kernels.attention import backends, reference
from jaxshard.kernels.attention.factored import FactoredBias
from jaxshard.kernels.attention.masks import Masks, make_masks
from jaxshard.kernels.attention.spec import AttentionSpec, Settings
from jaxshard.kernels.requirements import Target
from jaxshard.sharding.axes import KNOWN_AXES
from jaxshard.sharding.layout import Layout, MeshLike, target_device

M = TypeVar("M", jax.Array, np.ndarray)


def flash_attention(
    q: Float[Array, "batch queries heads head_dim"],
    k: Float[Array, "batch keys kv_heads head_dim"],
    v: Float[Array, "batch keys kv_heads head_dim"],
    *,
    causal: bool = False,
    scale: float | None = None,
    key_mask: ArrayLike | None = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    window: int | None = None,
    bias: ArrayLike | FactoredBias | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
    implementation: str = "auto",
    interpret: bool = False,
    mesh: MeshLike = None,
) -> Float[Array, "batch queries heads head_dim"]:
    """Softmax attention in memory linear in the length. A query that sees no key gives zeros.

    Args:
        q, k, v: `k` and `v` may have another length, and a divisor of `q`'s heads.
        causal: Hides later keys. The last query is aligned with the last key.
        scale: Multiplies the scores; by default `head_dim ** -0.5`.
        key_mask: `[batch, keys]`, true to keep.
        segment_ids: `[batch, keys]`: a query sees the keys that share its id. Fewer queries take
            the last ids; or pass a pair, the queries' and the keys'.
        window: The keys that a query sees, itself included; without `causal`, to each side.
        bias: Added to the scores. It broadcasts to `[batch, heads, queries, keys]`, or is a
            `FactoredBias`.
        sinks: `[heads]`, a score that joins each softmax and has no value, so that a query's
            weights add up to less than 1. It has a gradient.
        dropout_rate: Drops attention weights. Every back end gets the same mask from `dropout_key`.
        implementation: "auto", "reference" or "blockwise"; for a GPU "triton", "mma", "hopper" or
            "cudnn"; for a TPU "splash".
        interpret: Runs a kernel in Pallas's interpreter, on any device.
        mesh: The mesh to run shard by shard on. By default that of `q`, if its axes have the
            standard names.
    """
    q, k, v = (as_array(array, name) for array, name in ((q, "q"), (k, "k"), (v, "v")))
    _check_qkv(q, k, v)
    scores = (len(q), q.shape[2], q.shape[1], k.shape[1])
    masks = checked_masks(scores, causal, window, key_mask, segment_ids, bias)
    if sinks is not None:
        if (logits := as_array(sinks, "sinks")).shape != (q.shape[2],):
            raise ValueError(f"sinks has shape {logits.shape}. Give one for each of q's heads.")
        masks = masks._replace(sinks=jnp.asarray(logits, jnp.float32).reshape(1, -1, 1, 1))
    check_rate(dropout_rate)
    if dropout_rate:
        if dropout_key is None:
            raise ValueError(f"dropout_rate={dropout_rate} needs dropout_key=jax.random.key(...).")
        masks = masks.with_dropout(
            *coordinate_hashes(seed_from(dropout_key), jnp.arange(len(q)), scores)
        )
    layout = Layout.of(_mesh_of(q) if mesh is None else mesh)
    out, _ = attend(q, k, v, masks, layout, implementation, scale, dropout_rate, causal, interpret)
    return out


def attend(
    q: Heads,
    k: Heads,
    v: Heads,
    masks: Masks,
    layout: Layout,
    implementation: str,
    scale: ArrayLike | None,
    dropout_rate: float,
    causal: bool,
    interpret: bool,
    score_transform: Callable[[Array], Array] | None = None,
) -> tuple[Heads, Any]:
    """Runs checked arguments. Returns the output, and the weights if "reference" was asked for.

    The values' heads, and so the output's, may be narrower than the keys'.
    """
    backends.check_name(implementation)
    target = Target(target_device(layout), interpret)
    if isinstance(scale, jax.core.Tracer):
        q, scale = (q * scale).astype(q.dtype), 1.0
    factor = q.shape[3] ** -0.5 if scale is None else float(np.asarray(scale))
    if factor <= 0:  # the Mosaic kernels scale after they take the maximum
        q, factor = -q if factor else 0 * q, -factor or 1.0
    platform, rate = target.device.platform, float(dropout_rate)
    settings = Settings(factor, rate, platform, interpret, target.gpu, score_transform)
    if implementation == "reference":
        with jax.named_scope("causal" if causal else "full"):  # `flops_per_step` reads it
            return _reference(q, k, v, masks, settings)
    if implementation == "auto" and q.dtype == jnp.float64:  # the tiled back ends sum in float32
        return _reference_in_strips(q, k, v, masks, settings), None
    spec = AttentionSpec.of(q, k, masks, settings)._replace(splits_length=layout.size("length") > 1)
    backend, width = backends.choose(implementation, target, spec), v.shape[3]
    if backend.name != "blockwise":  # the kernels take one head size
        v = pad_axis(v, 3, q.shape[3])
    out = _jitted(backend.load())(q, k, v, masks, settings, layout, bool(causal))
    return out[..., :width], None


_reference = jit_arrays(reference.attend)
_reference_in_strips = jit_arrays(reference.attend_in_strips)
_jitted = functools.cache(jit_arrays)


def checked_masks(
    scores: tuple[int, ...],
    causal: bool,
    window: ArrayLike | None,
    key_mask: ArrayLike | None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None,
    bias: ArrayLike | FactoredBias | None,
    order: tuple[Array, Array] | None = None,
) -> Masks:
    """Checks the masks and the bias against the shape of the scores, and builds `Masks`."""
    batch, _, queries, keys = scores
    size = 1 if window is None or is_traced(window) else float(np.asarray(window))
    if size % 1 or size < 1:
        raise ValueError(f"window={window} must be a whole number from 1, which sees only itself.")
    keep = None
    if key_mask is not None:
        keep = as_keep_mask(_per_token(key_mask, "key_mask", batch, keys), "key_mask")
    segments = None if segment_ids is None else _segments(segment_ids, batch, queries, keys)
    masks = make_masks(queries, keys, causal, window, keep, segments, order)
    if bias is None:
        return masks
    if isinstance(bias, FactoredBias):
        return masks._replace(factors=_factors(bias, scores))
    return masks._replace(bias=_dense_bias(bias, scores))


def as_keep_mask(mask: M, name: str) -> M:
    """Turns zeros and ones into booleans. Refuses an additive mask, which means the opposite."""
    if mask.dtype != bool and inspected(lambda m: ((m != 0) & (m != 1)).any(), mask):
        low, high = inspected(lambda m: (m.min(), m.max()), mask)
        raise ValueError(
            f"{name} holds values from {low} to {high}, but must be 1 to keep and 0 "
            "to hide. An additive mask has four axes: [batch, 1, 1 or queries, keys]."
        )
    return mask.astype(bool)


def _check_qkv(q: Array, k: Array, v: Array) -> None:
    shapes = f"q is {q.shape}, k {k.shape} and v {v.shape}"
    if q.ndim != 4 or k.ndim != 4 or k.shape != v.shape or q.shape[::3] != k.shape[::3]:
        raise ValueError(
            f"{shapes}. All must be [batch, length, heads, head_dim] with one batch and head_dim, "
            "and k and v alike."
        )
    if 0 in q.shape or 0 in k.shape:
        raise ValueError(f"{shapes}. No axis may be empty.")
    if q.shape[2] % k.shape[2]:
        raise ValueError(
            f"{shapes}: {k.shape[2]} key heads do not divide {q.shape[2]} query heads. Is the "
            "layout [batch, length, heads, head_dim]?"
        )
    if not q.dtype == k.dtype == v.dtype or not jnp.issubdtype(q.dtype, jnp.floating):
        raise ValueError(
            f"q is {q.dtype}, k {k.dtype} and v {v.dtype}. Cast all to one floating-point type."
        )


def _per_token(value: ArrayLike, name: str, batch: int, length: int) -> Array:
    array = as_array(value, name)
    if array.shape not in ((batch, length), (1, length)):
        raise ValueError(f"{name} has shape {array.shape}, but must be ({batch}, {length}).")
    return array


def _segments(
    ids: ArrayLike | tuple[ArrayLike, ArrayLike], batch: int, queries: int, keys: int
) -> tuple[Array, Array]:
    """Returns the queries' segment ids and the keys'."""
    if not isinstance(ids, tuple):
        if queries > keys:
            raise ValueError(
                f"With {queries} queries and {keys} keys, pass segment_ids as a pair: the "
                "queries' ids and the keys'."
            )
        key_ids = _per_token(ids, "segment_ids", batch, keys)
        return key_ids[:, keys - queries :], key_ids
    pairs = zip(ids, (queries, keys), strict=True)
    query_ids, key_ids = (_per_token(side, "segment_ids", batch, length) for side, length in pairs)
    return query_ids, key_ids


def _dense_bias(value: ArrayLike, scores: tuple[int, ...]) -> jax.Array:
    bias = as_array(value, "bias")
    shape = (1,) * (4 - bias.ndim) + bias.shape
    if len(shape) != 4 or any(a not in (1, b) for a, b in zip(shape, scores, strict=True)):
        raise ValueError(
            f"The bias has shape {bias.shape}, which does not broadcast to [batch, heads, queries, "
            f"keys] = {scores}."
        )
    if not jnp.issubdtype(bias.dtype, jnp.floating):
        raise ValueError(
            f"The bias is {bias.dtype}, but is added to the scores, so must be floating-point. "
            "For a mask, pass jnp.where(mask, 0.0, -jnp.inf)."
        )
    return bias.reshape(shape)


def _factors(bias: FactoredBias, scores: tuple[int, ...]) -> FactoredBias:
    height, width = (np.shape(factor)[-1] for factor in bias)
    if height * width != scores[3]:
        raise ValueError(
            f"The factored bias is for a grid of {height} by {width} keys, but there are "
            f"{scores[3]}."
        )
    shapes = ((*scores[:3], height), (*scores[:3], width))
    return FactoredBias(*map(jnp.broadcast_to, map(_dense_bias, bias, shapes), shapes))


def _mesh_of(q: Array | np.ndarray) -> Mesh | AbstractMesh | None:
    """Returns the mesh that an array lies on, if it has Auto axes with the standard names."""
    if isinstance(q, np.ndarray):
        return None
    mesh = getattr(jax.typeof(q).sharding if is_traced(q) else q.sharding, "mesh", None)
    if mesh is None or mesh.empty or not mesh.are_all_axes_auto:
        return None
    return mesh if set(mesh.axis_names) <= set(KNOWN_AXES) else None
