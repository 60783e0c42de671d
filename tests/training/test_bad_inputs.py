"""Under jit, a bad id makes the loss NaN and the gradients zero, so that the weights survive."""

import jax
import numpy as np
import pytest
from flax import nnx

import jaxshard as js
from tests.support import VOCAB, tiny, wide

IDS = np.random.default_rng(0).integers(3, 20, (4, 4)).astype("i")
TEXT = {"input_ids": IDS, "labels": IDS}
ONE_LAYER = {"n_layer": 1}


def assert_each_is_caught(step, model, batch, **bad_values):
    step = jax.jit(step)

    def run(batch):
        loss, grads = step(model, batch)
        return loss, np.concatenate([np.ravel(each) for each in jax.tree.leaves(grads)])

    loss, grads = run(batch)
    assert np.isfinite(loss) and np.isfinite(grads).all() and grads.any()
    for name, value in bad_values.items():
        spoiled = batch[name].copy()
        spoiled.flat[-1] = value
        loss, grads = run(batch | {name: spoiled})
        assert np.isnan(loss) and not grads.any(), name


def plainly(loss_of):
    return nnx.value_and_grad(lambda model, batch: loss_of(model(**batch)))


@pytest.mark.each_jax
@pytest.mark.parametrize(
    ("mesh", "step"),
    [
        (None, plainly(lambda output: output.loss + output.logits.var())),
        (None, lambda model, batch: js.value_and_grad(model, batch, microbatches=2)),
        wide("data=2", lambda model, batch: js.value_and_grad(model, batch, microbatches=2)),
    ],
    ids=["plain autodiff", "microbatches", "replicas"],
)
def test_ids_labels_and_positions(mesh, step):
    batch = TEXT | {"position_ids": np.indices(IDS.shape, "i")[1]}
    model = tiny(mesh=mesh, config=ONE_LAYER)
    assert_each_is_caught(step, model, batch, input_ids=VOCAB, labels=-1, position_ids=24)


def test_an_additive_mask_of_two_axes():
    batch = TEXT | {"attention_mask": np.ones(IDS.shape, "f")}
    assert_each_is_caught(js.value_and_grad, tiny(config=ONE_LAYER), batch, attention_mask=-1e9)


def test_class_labels():
    model = tiny("GPT2ForSequenceClassification", config=ONE_LAYER)
    batch = TEXT | {"labels": np.array([0, 1, 1, 0], "i")}
    assert_each_is_caught(js.value_and_grad, model, batch, labels=2)


class Own(nnx.Module):
    def __init__(self):
        self.table = js.layers.VocabParallelEmbedding(20, 4, rngs=nnx.Rngs(0))
        self.linear = nnx.Linear(4, 4, rngs=nnx.Rngs(0))

    def __call__(self, input_ids, labels):
        hidden = self.linear(self.table(input_ids))
        return js.layers.cross_entropy(hidden, self.table, labels, shift=True)


@pytest.mark.each_jax
def test_a_model_of_the_users():
    """Its last id predicts nothing, and so would leave the loss finite."""

    def step(model, batch):
        return js.value_and_grad(model, batch, microbatches=2)

    assert_each_is_caught(step, Own(), TEXT, input_ids=20, labels=20)
    entropy = plainly(lambda output: output.token_stats().entropy.sum())
    assert_each_is_caught(entropy, Own(), TEXT, labels=20)


@pytest.mark.each_jax
def test_a_look_up_inside_the_users_own_transform():
    class Recomputing(Own):
        def __call__(self, input_ids):
            return self.linear(jax.checkpoint(self.table)(input_ids)).sum()

    assert_each_is_caught(js.value_and_grad, Recomputing(), {"input_ids": IDS}, input_ids=20)
