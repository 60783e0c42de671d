"""Attention in float64, sharing no code with the back ends, and random calls to compare on."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxshard as js
from tests.support import assert_close

ALL = "causal window key_mask segment_ids"


def definition(
    q, k, v, d_out, causal=False, window=None, key_mask=None, segment_ids=None, bias=None
):
    """The output, and the gradients of q, k, v and the bias."""
    q, k, v, d_out = (np.asarray(array, np.float64) for array in (q, k, v, d_out))
    (batch, queries, heads, size), (_, keys, kv_heads, _) = q.shape, k.shape
    k, v = (np.repeat(array, heads // kv_heads, 2) for array in (k, v))
    ahead = np.arange(keys) - np.arange(keys - queries, keys)[:, None]
    seen = np.ones((batch, 1, queries, keys), bool)
    seen &= (ahead <= 0 if causal else True) & (abs(ahead) < (window or np.inf))
    if key_mask is not None:
        seen &= key_mask[:, None, None]
    if segment_ids is not None:
        seen &= segment_ids[:, None, -queries:, None] == segment_ids[:, None, None]
    scores = np.einsum("bqhd,bkhd->bhqk", q, k, optimize=True) / size**0.5
    weights = np.exp(scores + (0 if bias is None else bias)) * seen
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    d_weights = np.einsum("bqhd,bkhd->bhqk", d_out, v, optimize=True)
    d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True))

    def for_keys(left, right):
        spread = np.einsum("bhqk,bqhd->bkhd", left, right, optimize=True)
        return spread.reshape(batch, keys, kv_heads, -1, size).sum(3)

    out = np.einsum("bhqk,bkhd->bqhd", weights, v, optimize=True)
    dq = np.einsum("bhqk,bkhd->bqhd", d_scores, k, optimize=True) / size**0.5
    d_bias = None
    if bias is not None:
        d_bias = d_scores.sum(tuple(np.flatnonzero(np.array(bias.shape) == 1)), keepdims=True)
    return out, dq, for_keys(d_scores, q) / size**0.5, for_keys(weights, d_out), d_bias


def run(q, k, v, d_out, bias=None, **options):
    interpret = {"interpret": jax.default_backend() != "gpu"}

    @jax.jit
    def forward_and_back(q, k, v, d_out, bias):
        def attend(q, k, v, bias):
            return js.flash_attention(q, k, v, bias=bias, **interpret | options)

        out, pull_back = jax.vjp(attend, q, k, v, bias)
        return out, *pull_back(d_out)

    return forward_and_back(q, k, v, d_out, bias)


def case(queries, keys, size, heads=(2, 1), batch=2, features="", bias=None, dtype="float32"):
    random = np.random.default_rng(0)
    shapes = [(queries, heads[0]), (keys, heads[1]), (keys, heads[1]), (queries, heads[0])]
    arrays = [random.normal(size=(batch, *shape, size)).astype(dtype) for shape in shapes]
    options = {
        "causal": True,
        "window": max(2, keys // 3),
        "key_mask": (random.random((batch, keys)) > 0.2) & (np.arange(keys) >= keys // 8),
        "segment_ids": np.sort(random.integers(0, 3, (batch, keys))),
    }
    options = {name: options[name] for name in features.split()}
    if bias is not None:
        options["bias"] = random.normal(size=bias).astype("f")
    return arrays, options


def with_dropout(arrays, options):
    return arrays, options | {"dropout_rate": 0.2, "dropout_key": jax.random.key(0)}


def with_factors(arrays, options, grid):
    """Adds a factored bias that hides some rows of the grid from some queries."""
    random, (batch, queries, heads, _) = np.random.default_rng(1), arrays[0].shape
    shapes = ((batch, heads, queries, side) for side in grid)
    rows, columns = (random.normal(size=shape).astype(arrays[0].dtype) for shape in shapes)
    rows[:, :, :5, : grid[0] // 3] = -np.inf
    return arrays, options | {"bias": js.FactoredBias(rows, columns)}


def assert_matches_reference(implementation, arrays, options, **more):
    """Output and gradients of 16-bit inputs lie within one rounding step of the exact ones."""
    found = run(*arrays, implementation=implementation, **options, **more)
    expected = run(*(a.astype("f") for a in arrays), implementation="reference", **options)
    assert_close(found, expected, float(jnp.finfo(arrays[0].dtype).eps))
