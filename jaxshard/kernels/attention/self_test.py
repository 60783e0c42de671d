"""Compares an attention back end with the reference on a small call."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxshard.core.annotations import Heads
from jaxshard.core.rng import coordinate_hashes
from jaxshard.kernels.attention import cudnn, reference
from jaxshard.kernels.attention.factored import FactoredBias
from jaxshard.kernels.attention.masks import Masks, make_masks
from jaxshard.kernels.attention.spec import Attend, AttentionSpec, Settings
from jaxshard.kernels.requirements import Target
from jaxshard.kernels.selection import largest_error
from jaxshard.sharding.layout import Layout

_BATCH, _HEADS = 2, 4
_LENGTH = 200  # several tiles, of which the last is not full
_LOW_SCORE = -120  # exp(-score) overflows float32


def error(attend: Attend, target: Target, spec: AttentionSpec, length: int = _LENGTH) -> float:
    """Returns the largest relative error of the output and the gradients, or NaN."""
    scores = (_BATCH, _HEADS, length, math.prod(spec.grid) if spec.grid else length)
    # With so few cores, a group's query heads are both looped over and split between blocks.
    gpu, rate = target.gpu._replace(cores=4), 0.25 * spec.dropout
    settings = Settings(spec.head_dim**-0.5, rate, target.device.platform, target.interpret, gpu)
    settings = settings._replace(score_transform=spec.score_transform)

    @functools.partial(jax.jit, static_argnums=0)
    def results(exact: bool, inputs: tuple, d_out: Heads) -> list[jax.Array]:
        def run(q: Heads, k: Heads, v: Heads, bias: jax.Array, factors: FactoredBias) -> Heads:
            masks = _masks(spec, scores)._replace(bias=bias, factors=factors)
            if exact:
                return reference.attend(q, k, v, masks, settings)[0]
            return attend(q, k, v, masks, settings, Layout(), spec.causal)

        out, pull_back = jax.vjp(run, *inputs)
        return [array.astype("float32") for array in jax.tree.leaves((out, pull_back(d_out)))]

    arrays = jax.device_put(_random_arrays(spec, scores), target.device)
    found = jax.device_get(results(False, *arrays))
    with jax.default_matmul_precision("highest"):
        in_float32 = jax.tree.map(lambda array: array.astype("float32"), arrays)
        return largest_error(found, jax.device_get(results(True, *in_float32)))


def cudnn_error(attend: Attend, target: Target, spec: AttentionSpec) -> float:
    """`error` with a last tile that is half full and one that is full: cuDNN's code differs."""
    lengths = (cudnn.TILE * 3 // 2, cudnn.TILE * 2)
    return float(np.max([error(attend, target, spec, length) for length in lengths]))


def splash_error(attend: Attend, target: Target, spec: AttentionSpec) -> float:
    """`error` on several of the largest blocks, which must fit in the TPU's vector memory."""
    return error(attend, target, spec, length=1000)


def _random_arrays(spec: AttentionSpec, scores: tuple[int, ...]) -> tuple[tuple, np.ndarray]:
    """Returns `(q, k, v, bias, factors)`, and the output's gradient."""
    random, (batch, heads, queries, keys) = np.random.default_rng(0), scores
    q, d_out = random.normal(size=(2, batch, queries, heads, spec.head_dim)).astype(spec.dtype)
    kv_shape = (2, batch, keys, 1 if spec.gqa else heads, spec.head_dim)
    k, v = random.normal(size=kv_shape).astype(spec.dtype)
    # Trained models have queries whose scores are all very low, and random ones do not. A key
    # that a kernel forgets to mask then gives NaN, even where the output's gradient is zero.
    k[..., 0], q[:, -1, :, 0], d_out[:, -1] = 1, _LOW_SCORE * spec.head_dim**0.5, 0
    bias = random.normal(size=(1, *scores[1:])).astype(spec.bias) if spec.bias else None
    factors = [random.normal(size=(*scores[:3], n)).astype(dtype) for n, dtype in spec.factors]
    return (q, k, v, bias, FactoredBias._make(factors) if factors else None), d_out


def _masks(spec: AttentionSpec, scores: tuple[int, ...]) -> Masks:
    batch, _, queries, keys = scores
    index = jnp.arange(keys)[None]
    segments = (jnp.arange(queries)[None] * 3 // queries, index * 3 // keys)
    masks = make_masks(
        queries,
        keys,
        causal=spec.causal,
        window=keys // 2 + 1 if spec.window else None,
        key_mask=index < jnp.array([[keys], [keys - keys // 3]]) if spec.key_mask else None,
        segment_ids=segments if spec.segments else None,
    )
    if not spec.dropout:
        return masks
    return masks.with_dropout(*coordinate_hashes(jnp.ones(2, "uint32"), jnp.arange(batch), scores))
