"""How ring attention shares out the work."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxshard as js
from jaxshard.kernels.attention import sharded
from jaxshard.kernels.attention.masks import apply_masks, make_masks
from jaxshard.kernels.attention.ring import Passes
from jaxshard.kernels.attention.spec import Settings
from jaxshard.kernels.attention.tiles import Softmax
from tests.support import wide


@pytest.mark.parametrize("shards", [2, wide(4)])
def test_causal_work_is_balanced(shards):
    length, pairs = 8 * shards, []

    def count_pairs(q, k, v, masks, settings):
        assert q.shape[1] == k.shape[1] == 8
        seen = jnp.isfinite(apply_masks(jnp.zeros((1, 1, 8, 8)), masks)).sum()
        jax.debug.callback(lambda seen: pairs.append(int(seen)), seen)
        return q, Softmax.empty((1, 1, 8, 1))

    q, layout = np.ones((1, length, 1, 4), "f"), js.Layout.of(js.make_mesh(context=shards))
    masks = make_masks(length, length, causal=True)
    attend = sharded.tiled(Passes(count_pairs, backward=None))
    jax.jit(lambda q: attend(q, q, q, masks, Settings(1.0), layout, True))(q)
    jax.effects_barrier()
    # Half of every pair of shards, and with its own keys the diagonal too.
    assert sorted(pairs) == [32] * (shards * shards - shards) + [36] * shards
