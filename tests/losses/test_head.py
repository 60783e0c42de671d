"""Everything that reads a language model's logits goes through one head."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jaxshard as js
from tests.support import SHARDED, assert_close, text_batch, tiny

BATCH = text_batch()
IDS, COUNTED = BATCH["input_ids"], BATCH["labels"][:, 1:] >= 0
CAP = js.layers.SoftCap(1.5)


class Capped(js.GPT2LMHeadModel):
    def logit_transform(self):
        return CAP


def figures(stats, kl):
    weighed = sum(weight * values for weight, values in enumerate((*stats, kl), 1))
    return jnp.where(COUNTED, weighed, 0).sum()


def through_the_head(model, other, temperature):
    output = model(**BATCH)
    stats = [values[:, 1:] for values in output.token_stats(temperature)]
    kl = js.token_kl(output, other(**BATCH), temperature)[:, 1:]
    return output.loss_sum + figures(stats, kl), output.logits


def from_the_logits(model, other, temperature):
    def of_labels(log_probs):
        return jnp.take_along_axis(log_probs, IDS[:, 1:, None], 2)[..., 0]

    logits, theirs = (m(IDS, BATCH["attention_mask"]).logits for m in (model, other))
    logits = CAP(logits)
    scaled = logits[:, :-1] / temperature
    log_p, log_q = jax.nn.log_softmax(scaled), jax.nn.log_softmax(theirs[:, :-1] / temperature)
    entropy, kl = ((jnp.exp(log_p) * each).sum(2) for each in (-log_p, log_p - log_q))
    stats = of_labels(log_p), entropy, jax.nn.logsumexp(scaled, 2), log_p.mean(2)
    loss = -jnp.where(COUNTED, of_labels(jax.nn.log_softmax(logits[:, :-1])), 0).sum()
    return loss + figures(stats, kl), logits


@pytest.mark.parametrize("mesh", [None, pytest.param(SHARDED, marks=pytest.mark.wide)])
def test_a_soft_cap_reaches_the_loss_the_statistics_and_their_gradients(mesh):
    def results(function, model, other):
        gradient = jax.jit(jax.value_and_grad(function, (0, 2), has_aux=True))
        values, (grads, of_temperature) = gradient(model, other, 0.7)
        return values, js.state_dict(grads), of_temperature

    small = {"n_layer": 1}
    found = results(through_the_head, tiny(mesh=mesh, config=small, cls=Capped), tiny(mesh=mesh))
    assert_close(found, results(from_the_logits, tiny(config=small), tiny()))


class Halved(js.GPT2LMHeadModel):
    def output_from(self, hidden, inputs):
        output = super().output_from(hidden, inputs)
        output.logits /= 2
        return output


@pytest.mark.parametrize("cls", [Capped, Halved])
def test_generate_draws_from_the_logits_of_a_call(cls):
    model = tiny(cls=cls)
    found = js.generate(model, IDS[:1], max_new_tokens=3, eos_token_id=None, output_log_probs=True)
    log_probs = jax.nn.log_softmax(model(found.sequences).logits[0, -4:-1])
    assert_close(found.log_probs[0], log_probs.max(1))


def test_a_loss_that_would_not_match_the_logits_is_refused():
    model = tiny(cls=Halved)
    assert_close(model(**BATCH).logits, tiny()(**BATCH).logits / 2)
    for loss in (lambda: model(**BATCH).loss, lambda: js.value_and_grad(model, BATCH)):
        with pytest.raises(ValueError, match="logits were replaced.*logit_transform"):
            loss()

    class Head(js.layers.VocabParallelEmbedding):
        def attend(self, hidden, dtype=None):
            return CAP(super().attend(hidden, dtype))

    with pytest.raises(TypeError, match="overrides attend.*logit_transform"):
        js.layers.cross_entropy(jnp.ones((1, 2, 4)), Head(8, 4, rngs=nnx.Rngs(0)), [[1, 2]])


def test_a_new_table_keeps_the_soft_cap_and_the_cap_adds_no_useful_arithmetic():
    model = tiny(cls=Capped)
    table = js.layers.VocabParallelEmbedding(101, 32, **model.options(nnx.Rngs(1)))
    model.model.token_embedding = table
    assert abs(table.attend(jnp.full((1, 32), 1e3))).max() == pytest.approx(CAP.cap)
    assert js.flops_per_step(model, BATCH) == js.flops_per_step(tiny(), BATCH)
