"""A model that a user builds from the public layers."""

import functools

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxshard as js
from tests.support import PIPELINED, VOCAB, assert_close, mesh_of, shard_shapes, text_batch, wide


class Mine(nnx.Module):
    def __init__(self, mesh):
        rngs = nnx.Rngs(0)

        def block(rngs):
            return js.layers.GPTBlock(16, 2, hidden_dropout=0.2, mesh=mesh, rngs=rngs)

        self.embedding = js.layers.VocabParallelEmbedding(VOCAB, 16, mesh=mesh, rngs=rngs)
        self.dropout = js.layers.Dropout(0.2, mesh=mesh, rngs=rngs)
        self.stack = js.layers.LayerStack(block, 3, mesh=mesh, rngs=rngs)
        self.mix = nnx.Linear(16, 16, rngs=rngs)

    def __call__(self, input_ids, attention_mask, labels):
        hidden = self.stack(self.dropout(self.embedding(input_ids)), attention_mask)
        hidden = self.mix(self.dropout(hidden))
        return js.layers.cross_entropy(hidden, self.embedding, labels, shift=True)


@functools.cache
def train(mesh, microbatches):
    """A loop of nnx.split, jax.jit and bare optax."""
    mesh = mesh_of(mesh)
    graphdef, params, rest = nnx.split(js.place(Mine(mesh), mesh), nnx.Param, ...)
    momentum = optax.sgd(0.5, momentum=0.9)
    state = (params, rest, js.place(momentum.init(params), mesh))
    where, traces = js.shardings(state), []

    @functools.partial(
        jax.jit, in_shardings=(where, None), out_shardings=(where, None), donate_argnums=0
    )
    def step(state, batch):
        traces.append(1)
        params, rest, moments = state
        model = nnx.merge(graphdef, params, rest)
        loss, grads = js.value_and_grad(model, batch, microbatches=microbatches)
        updates, moments = momentum.update(grads, moments)
        return (
            optax.apply_updates(params, updates),
            nnx.split(model, nnx.Param, ...)[2],
            moments,
        ), loss

    losses = []
    for _ in range(3):
        state, loss = step(state, js.shard_batch(text_batch(), mesh))
        losses.append(float(loss))
    assert len(traces) == 1
    return losses, nnx.merge(graphdef, *state[:2])


@pytest.mark.parametrize(("mesh", "rows"), [wide("data=2,tensor=2", 16), (PIPELINED, 8)])
@pytest.mark.wide
def test_it_trains_alike_on_any_mesh(mesh, rows):
    (losses, model), (expected, alone) = train(mesh, 2), train("data=1", 1)
    assert losses[2] < losses[0]
    assert shard_shapes(model.stack[2].mlp.up.kernel[...]) == {(rows, 32)}
    found, weights = js.state_dict(model), js.state_dict(alone)
    assert found["stack.layers.2.mlp.up.kernel"].shape == (16, 64)
    assert_close((losses, found), (expected, weights))


def test_summary_shows_it():
    text = str(js.summary(Mine(js.make_mesh(tensor=2))))
    assert "stack.layers.*.mlp.up.kernel" in text and "mix.kernel" in text


def test_a_mean_alone_cannot_be_microbatched():
    class Mean(nnx.Linear):
        def __call__(self, x):
            return super().__call__(x).mean()

    model, batch = Mean(3, 1, rngs=nnx.Rngs(0)), {"x": np.ones((4, 3))}
    assert_close(js.value_and_grad(model, batch)[1].kernel[...], np.ones((3, 1)))
    with pytest.raises(ValueError, match="loss_sum and loss_count"):
        js.value_and_grad(model, batch, microbatches=2)
