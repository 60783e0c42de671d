"""A CPU's cross-entropy over a vocabulary of several strips, beside that of the whole logits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxshard as js
from tests.support import SHARDED, assert_close, mesh_of, wide

# Ids at the ends of the strips, of their overlaps and of two shards. The table has 2,560 rows.
LABELS = np.array([[0, 1023, 1024, -100, 256], [1279, 1280, 1536, 2047, 2499]] * 2)
WEIGHTS = np.random.default_rng(0).normal(size=LABELS.shape).astype("f")


@jax.jit
def ours(hidden, head, labels):
    output = js.layers.cross_entropy(hidden, head, labels)
    return output.loss_sum + (WEIGHTS * output.token_log_probs).sum()


def plain(hidden, head, labels):
    log_probs = jax.nn.log_softmax(head.attend(hidden)) * jax.nn.one_hot(labels, 2500)
    return ((WEIGHTS - 1) * log_probs.sum(2)).sum()


@pytest.mark.parametrize(
    ("mesh", "multiple"), [(SHARDED, 128), wide(None, 128), wide("context=2,tensor=3", 4096)]
)
def test_the_loss_and_its_gradients(mesh, multiple):
    """With the largest multiple, whole shards are padding."""
    options = {"vocab_multiple": multiple, "mesh": mesh_of(mesh), "rngs": nnx.Rngs(0)}
    head = js.layers.VocabParallelEmbedding(2500, 8, **options)
    found, expected = (jax.jit(jax.value_and_grad(each, (0, 1))) for each in (ours, plain))
    for seed, scale in enumerate([1, 30, 3000]):  # the last would overflow an exponential
        hidden = np.random.default_rng(seed).normal(size=(*LABELS.shape, 8)).astype("f") * scale
        assert_close(found(hidden, head, LABELS), expected(hidden, head, LABELS))
    assert jnp.isnan(found(hidden, head, LABELS + (LABELS == 2499))[0])
