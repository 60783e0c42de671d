"""Padding, packing and bad input."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx

import jaxshard as js
from jaxshard.io.load import abstract_model
from jaxshard.models.samples import sample_batch
from tests.support import (
    SHARDED,
    VOCAB,
    assert_close,
    config_for,
    loss_and_grads,
    text_batch,
    tiny,
    wide,
)

shared = functools.cache(tiny)
IDS = np.array([[5, 9, 14, 2, 77, 3]])


@pytest.mark.parametrize("architecture", ["GPT2LMHeadModel", wide("Qwen2ForCausalLM")])
def test_left_padding_changes_nothing(architecture):
    run = functools.partial(nnx.jit(lambda model, **batch: model(**batch)), shared(architecture))
    ids, mask = (np.pad(array, ((0, 0), (3, 0))) for array in (IDS, np.ones_like(IDS)))
    padded = run(input_ids=ids, attention_mask=mask, labels=np.where(mask, ids, -100))
    plain = run(input_ids=IDS, labels=IDS)
    assert_close((padded.logits[:, 3:], padded.loss), (plain.logits, plain.loss), 1e-5)


def test_classifier_pools_at_the_last_real_token():
    ids = np.concatenate([np.pad(IDS, ((0, 0), sides)) for sides in ((2, 0), (0, 2), (1, 1))])
    logits = shared("GPT2ForSequenceClassification")(ids, ids != 0).logits
    assert_close(logits[1:], np.tile(logits[:1], (2, 1)), 1e-5)


def test_additive_padding_mask_goes_on_top_of_the_causal_one():
    keep = np.array([[1, 1, 1, 1, 0, 0]])
    additive = np.where(keep, 0, -1e9).astype("f")[:, None, None]
    assert_close(shared()(IDS, additive).logits, shared()(IDS, keep).logits, 1e-6)


def test_logits_to_keep():
    whole = shared()(IDS).logits
    assert whole.shape == (1, 6, VOCAB)
    assert_close(shared()(IDS, logits_to_keep=2).logits, whole[:, -2:], 1e-6)
    assert_close(shared()(IDS, logits_to_keep=np.array([0, 3])).logits, whole[:, [0, 3]], 1e-6)


def test_logits_wait_until_they_are_read():
    output = shared()(IDS, labels=IDS)
    assert_close(output.logits, shared()(IDS).logits, 1e-6)
    assert output[:2] == (output.loss, output.logits) and len(output) == len(output.items()) == 5
    model = tiny()
    output = model(IDS, labels=IDS)
    model.get_input_embeddings().embedding[...].delete()
    with pytest.raises(ValueError, match="Read them before the step"):
        output["logits"]


def test_reconfiguring_reaches_jitted_code_and_spares_clones():
    original = shared("GPT2ForSequenceClassification")
    model, scores = nnx.clone(original), nnx.jit(lambda model, ids: model(ids).logits)
    before = scores(model, IDS)
    model.reconfigure(pad_token_id=3)
    assert_close(scores(model, IDS), scores(original, IDS[:, :-1]), 1e-5)
    assert (scores(original, IDS) == before).all()


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"input_ids": [[1, 101]]}, "holds 101, but the vocabulary has 101 entries.*0 to 100"),
        ({"input_ids": [[-1, 1]]}, "holds -1"),
        ({"input_ids": np.array([[2**32 + 5]])}, "4294967301.*wrap"),
        ({"input_ids": [[1.5]]}, "whole numbers"),
        ({"input_ids": [1, 2]}, r"\[batch, length\]"),
        ({"input_ids": [[1, 2], [3]]}, "padding=True"),
        ({"input_ids": np.zeros((1, 0), int)}, "at least one token"),
        ({"input_ids": np.ones((1, 25), int)}, "25 tokens.*24 positions.*max_length=24"),
        ({"input_ids": IDS, "position_ids": IDS}, "holds 77.*position table has 24"),
        ({"input_ids": IDS, "labels": IDS + 50}, "labels holds 127"),
        ({"input_ids": IDS, "labels": IDS[:, 1:]}, r"\(1, 5\).*\(1, 6\)"),
        ({"input_ids": IDS, "attention_mask": np.ones((1, 5))}, r"\(1, 5\).*\(1, 6\)"),
        ({"input_ids": IDS, "attention_mask": np.full((1, 6), -1e4)}, "1 to keep"),
        ({"input_ids": IDS, "logits_to_keep": [6]}, "below 6"),
        ({"inputs_embeds": np.ones((1, 2, 7))}, "length, 32"),
        ({}, "either input_ids or inputs_embeds"),
    ],
)
def test_bad_input_is_explained(batch, message):
    with pytest.raises(ValueError, match=message):
        shared()(**batch)


def test_unknown_argument_is_refused():
    with pytest.raises(TypeError, match="does not take token_type_ids"):
        shared("Qwen2ForCausalLM")(IDS, token_type_ids=IDS)


@pytest.mark.parametrize("mesh", [wide(None), SHARDED])
def test_bad_id_under_jit_gives_nan(mesh):
    model = tiny(mesh=mesh)
    loss = jax.jit(lambda model, ids, labels: model(ids, labels=labels).loss)
    assert np.isfinite(loss(model, IDS, IDS))
    for bad in (VOCAB, 127, 5000, -1):  # the first two are rows of padding
        spoiled = np.where(np.arange(6) == 2, bad, IDS)
        assert np.isnan(loss(model, spoiled, IDS))
        assert np.isnan(loss(model, IDS, spoiled))


@pytest.mark.parametrize("architecture", ["GPT2LMHeadModel", wide("Qwen2ForCausalLM")])
def test_empty_rows_and_batches_have_finite_gradients(architecture):
    batch = text_batch()
    batch["attention_mask"][3], batch["labels"][3] = 0, -100
    loss, grads = loss_and_grads(shared(architecture), batch)
    assert loss > 0
    assert all(np.isfinite(grad).all() and grad.any() for grad in grads.values())
    loss, grads = loss_and_grads(
        shared(architecture), batch | {"labels": batch["labels"] * 0 - 100}
    )
    assert loss == 0
    assert not any(grad.any() for grad in grads.values())


@pytest.mark.parametrize(
    ("architecture", "overrides", "message"),
    [
        ("GPT2Model", {"activation_function": "xielu"}, "xielu"),
        ("GPT2Model", {"n_head": 5}, "5 heads do not divide the hidden size 32"),
        ("GPT2DoubleHeadsModel", {}, "GPT2DoubleHeadsModel.*js.GPT2LMHeadModel"),
        ("Qwen2Model", {"rope_parameters": {"rope_type": "proportional"}}, "'proportional'"),
    ],
)
def test_unsupported_switch_is_refused_by_name(architecture, overrides, message):
    with pytest.raises(ValueError, match=message):
        js.from_config(config_for(architecture, **overrides), rngs=nnx.Rngs(0))


@pytest.mark.parametrize("architecture", ["GPT2LMHeadModel", wide("SamModel"), wide("Blip2Model")])
def test_a_jitted_function_may_close_over_its_batch(architecture):
    model = abstract_model(config_for(architecture))
    batch = jax.device_put(sample_batch(model, 2, 5))
    assert jax.eval_shape(lambda model: model(**batch).loss, model).shape == ()
    bad = batch | {"labels": batch["labels"] - 1000}
    with pytest.raises(ValueError, match="labels holds -"):
        jax.eval_shape(lambda model: model(**bad), model)


def test_a_window_to_both_sides_has_no_cache():
    window = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
    model = abstract_model(config_for("Qwen2ForCausalLM", is_causal=False, **window))
    with pytest.raises(ValueError, match="is_causal=False a sliding window"):
        jax.eval_shape(lambda model: model(IDS, cache=model.init_cache(1, 8)), model)
