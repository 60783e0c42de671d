"""`token_stats` and `token_kl`, and the ways in which a teacher reaches a `loss_fn`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxshard as js
from jaxshard.losses.predictions import token_kl
from tests.support import (
    PIPELINED,
    SHARDED,
    VOCAB,
    assert_close,
    config_for,
    h100,
    mesh_of,
    oracle,
    tiny,
    wide,
)
from tests.support.blip2 import CAPTIONS, prompts

HEAT, GAINS = 0.7, (-1.0, 0.5, 0.3, -0.2, 2.0, 0.7)


def figures(output, teacher, temperature=HEAT):
    pairs = (teacher, output), (output, teacher)
    return [*output.token_stats(temperature), *(token_kl(*pair, temperature) for pair in pairs)]


def from_logits(logits, teacher, labels, temperature=HEAT):
    """`figures`, where position `t` of both logits predicts `labels[t]`."""
    log_q, log_p = (jax.nn.log_softmax(each / temperature) for each in (logits, teacher))
    values = [
        (log_q * jax.nn.one_hot(labels, log_q.shape[-1])).sum(-1),
        -(jnp.exp(log_q) * log_q).sum(-1),
        jax.nn.logsumexp(logits / temperature, -1),
        log_q.mean(-1),
        (jnp.exp(log_p) * (log_p - log_q)).sum(-1),
        (jnp.exp(log_q) * (log_q - log_p)).sum(-1),
    ]
    return [each * (labels != -100) for each in values]


def weighed(values, weights):
    return sum(gain * (each * weights).sum() for gain, each in zip(GAINS, values, strict=True))


@pytest.mark.oracle
@pytest.mark.wide
def test_distilling_packed_rows_with_gaps_on_a_pipeline_matches_pytorch():
    import torch

    student, folder = oracle.checkpoint("Qwen2ForCausalLM")
    teacher, teacher_folder = oracle.checkpoint("OPTForCausalLM")  # narrower
    random = np.random.default_rng(0)
    documents = random.integers(3, VOCAB, (8, 4))
    weights = random.normal(size=(8, 4)).astype("f") * (np.arange(4) > 0)
    taught = oracle.call(teacher, {"input_ids": documents}).logits.detach()
    expected = []

    def their_loss(output):
        logits = output.logits.roll(1, 1) / HEAT
        q, p = (
            torch.distributions.Categorical(logits=x) for x in (logits, taught.roll(1, 1) / HEAT)
        )
        kl = torch.distributions.kl_divergence
        values = [q.log_prob(torch.tensor(documents)), q.entropy(), logits.logsumexp(-1)]
        values += [q.logits.mean(-1), kl(p, q), kl(q, p)]
        expected.extend(oracle.numpy(each) * (weights != 0) for each in values)
        return weighed(values, torch.tensor(weights)) / 24

    theirs = oracle.loss_and_grads(student, {"input_ids": documents}, their_loss)
    mask = np.array([[1, 0, 0, 1, 1, 1, 1, 1, 0, 1, 1], [0, 1, 1, 1, 1, 1, 1, 1, 1, 0, 0]] * 2)

    def laid_out(by_document, fill=0):
        rows = np.full(mask.shape, fill, by_document.dtype)
        rows[mask == 1] = by_document.ravel()
        return rows

    segments = np.where(mask.cumsum(1) <= 4, 1, 2)
    batch = {"input_ids": laid_out(documents), "labels": laid_out(documents, -100)}
    batch |= {"attention_mask": mask, "segment_ids": segments}

    def loss_fn(output, part):
        values = figures(output, part["extra"]["teacher"])
        return weighed(values, part["extra"]["weights"]), output.loss_count, values

    # The teacher lies on no mesh, and its table is padded to other rows.
    frozen = js.from_pretrained(teacher_folder, vocab_multiple=1)
    extra = {"teacher": frozen(**batch), "weights": laid_out(weights)}
    model = js.from_pretrained(folder, mesh=mesh_of(PIPELINED))
    (loss, values), grads = js.value_and_grad(
        model, batch | {"extra": extra}, microbatches=2, loss_fn=loss_fn, has_aux=True
    )
    assert_close((float(loss), js.state_dict(grads)), theirs)
    assert_close(values, [laid_out(each) for each in expected])


@pytest.mark.each_jax
@pytest.mark.parametrize("axes", [SHARDED, wide("fsdp=2,context=2,tensor=2")])
def test_gradients_reach_both_heads_and_the_temperature(axes):
    random, mesh = np.random.default_rng(0), mesh_of(axes)
    labels = np.where(random.random((2, 5)) < 0.8, random.integers(0, 37, (2, 5)), -100)
    weights = random.normal(size=labels.shape)
    hiddens = [random.normal(size=(2, 5, width)).astype("f") * 30 for width in (8, 12)]
    heads = [  # the second shard of the vocabulary is all padding
        js.layers.VocabParallelEmbedding(37, width, rngs=nnx.Rngs(width), mesh=mesh)
        for width in (8, 12)
    ]

    def ours(hiddens, heads, temperature):
        outputs = map(js.layers.cross_entropy, hiddens, heads, [labels] * 2)
        return weighed(values := figures(*outputs, temperature), weights), values

    def plain(hiddens, heads, temperature):
        logits = (head.attend(hidden) for head, hidden in zip(heads, hiddens, strict=True))
        return weighed(values := from_logits(*logits, labels, temperature), weights), values

    found, expected = (
        jax.jit(jax.grad(each, (0, 1, 2), has_aux=True))(hiddens, heads, HEAT)
        for each in (ours, plain)
    )
    assert_close(found, expected)


def test_a_frozen_teacher_in_the_batch_teaches_adapters_on_the_head():
    model, ids = tiny(config={"n_layer": 1}), np.arange(128 * 3).reshape(128, 3) % VOCAB
    js.add_lora(model, targets=["lm_head"], rank=2, alpha=4, rngs=nnx.Rngs(0))
    adapters = nnx.state(model, nnx.LoRAParam)
    nnx.update(
        model,
        jax.tree.map(lambda a: np.random.default_rng(0).normal(size=a.shape).astype("f"), adapters),
    )

    def loss_fn(output, part):
        teacher = part["extra"](part["input_ids"], labels=part["labels"])
        expected = from_logits(output.logits[:, :-1], teacher.logits[:, :-1], part["labels"][:, 1:])
        return weighed(figures(output, teacher), 1), 1, weighed(expected, 1)

    # As many rows as the teacher's table has, which must not be cut like them.
    batch = {"input_ids": ids, "labels": ids, "extra": js.without_lora(model)}
    (loss, expected), _ = js.value_and_grad(
        model,
        js.shard_batch(batch, None),
        microbatches=2,
        wrt=nnx.LoRAParam,
        loss_fn=loss_fn,
        has_aux=True,
    )
    assert_close(2 * loss, expected)


@pytest.mark.wide
def test_blip2_and_t5_align_with_their_labels_and_with_each_other():
    inputs = prompts("left")
    labels = np.where(inputs["attention_mask"], inputs["input_ids"], -100)[:, -3:]
    labels[:, 0] = labels[1, 1] = -100  # BLIP-2 does not predict a row's first

    @jax.jit
    def both(blip2, t5):
        output, teacher = blip2(**inputs, labels=labels), t5(inputs["input_ids"], labels=labels)
        logits = jnp.roll(output.logits, 1, 1)
        found = [*figures(output, teacher), *teacher.token_stats(HEAT)]
        swapped = from_logits(teacher.logits, logits, labels)
        return found, [*from_logits(logits, teacher.logits, labels), *swapped[:4]]

    blip2 = tiny(CAPTIONS, config={"text": ("OPTForCausalLM", {"init_std": 0.3})})
    assert_close(*both(blip2, tiny("T5ForConditionalGeneration", config={"num_layers": 1})))


@functools.cache
def scored(size=9, length=3):
    head = js.layers.VocabParallelEmbedding(size, 4, rngs=nnx.Rngs(0))
    return js.layers.cross_entropy(jnp.ones((1, length, 4)), head, np.ones((1, length), int))


def test_an_output_leaves_its_head_behind_and_predictions_do_not():
    assert [leaf.shape for leaf in jax.tree.leaves(scored())] == [(), (), (), (1, 3)]
    stats = jax.jit(lambda of, temperature: of.token_stats(temperature))
    assert_close(stats(scored().predictions, 1.0).log_probs, scored().token_log_probs)
    assert np.isnan(stats(scored().predictions, -1.0)).all()
    with pytest.raises(ValueError, match=r"pass output\.predictions"):
        stats(scored(), 1.0)


@pytest.mark.parametrize("temperature", [0, -1.0, np.inf, np.nan, [1.0], "1", None, True])
def test_bad_temperatures(temperature):
    with pytest.raises(ValueError, match="one positive, finite number"):
        scored().token_stats(temperature)


def test_outputs_that_cannot_be_compared():
    with pytest.raises(ValueError, match=r"9 and 8 entries.*resize_token_embeddings\(model, 8\)"):
        token_kl(scored(), scored(size=8))
    with pytest.raises(ValueError, match=r"shapes \(1, 3\) and \(1, 2\)"):
        token_kl(scored(), scored(length=2))
    with pytest.raises(ValueError, match="Pass labels"):
        token_kl(scored(), js.models.outputs.CausalLMOutput(logits=np.ones((1, 3, 9))))
    donated = scored.__wrapped__()
    donated.predictions.head.embedding[...].delete()
    with pytest.raises(ValueError, match="Read them before the step"):
        token_kl(scored(), donated)


@pytest.mark.h100
@pytest.mark.slow
@pytest.mark.wide
def test_they_take_no_more_than_twice_the_plain_loss_on_an_h100():
    mesh = h100.mesh(data=2, tensor=4)
    config = config_for("Qwen2ForCausalLM", vocab_size=151936, num_hidden_layers=1)
    head = h100.model(config, mesh).lm_head
    hidden = h100.array(mesh, (8, 1024, 32), "bfloat16", "data")
    labels = h100.array(mesh, (8, 1024), "int32", "data")

    def program(loss_of):
        def loss(hidden, head, labels):
            return loss_of(js.layers.cross_entropy(hidden, head, labels))

        return h100.compiled(jax.grad(loss, (0, 1)), hidden, head, labels)

    plain, ours = program(lambda x: x.loss), program(lambda x: weighed(figures(x, x), 1))
    assert h100.temporary_bytes(ours) <= 2 * h100.temporary_bytes(plain)
    assert {each.kind for each in h100.collectives(ours)} == {"all-reduce"}
