"""What transformers 5 cannot check in BLIP-2, checked by equivalence."""

import functools

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxshard as js
from tests.support import FLAN, SHARDED, assert_close, config_for, mesh_of, wide
from tests.support.blip2 import CAPTIONS, LENGTHS, RETRIEVAL, prompts
from tests.support.vision import IMAGE, QUERIES, pixels

SHALLOW = {"num_hidden_layers": 1}
TEXTS = {
    "opt": ("OPTForCausalLM", SHALLOW | {"init_std": 0.3}),
    "t5": ("T5ForConditionalGeneration", FLAN),
}


@functools.cache
def blip2(text="opt", architecture=CAPTIONS, **options):
    qformer = {"initializer_range": 0.3, "num_hidden_layers": 2}
    parts = {"text": TEXTS[text], "vision": SHALLOW, "qformer": qformer}
    config = config_for(architecture, **parts, initializer_range=0.3)
    return js.from_config(config, rngs=nnx.Rngs(0), **options)


@jax.jit
def scores(model, batch):
    output = model(**batch)
    return output.logits, output.token_log_probs


@pytest.mark.parametrize("text", ["opt", wide("t5")])
def test_old_and_new_prompts_padded_on_either_side_give_the_same(text):
    def run(side, placeholders):
        batch = prompts(side, placeholders)
        if not placeholders:  # the same shape, so that it compiles once; padding changes nothing
            batch |= {
                n: np.pad(batch[n], ((0, 0), (QUERIES, 0))) for n in batch if n != "pixel_values"
            }
        real = (batch["attention_mask"] == 1) & (batch["input_ids"] != IMAGE)
        if text == "t5":
            return scores(blip2(text), batch | {"labels": prompts()["input_ids"]})[0], 0
        labels = np.where(real, batch["input_ids"], -100)
        logits, log_probs = scores(blip2(text), batch | {"labels": labels})
        return logits[real], log_probs[real]

    expected, targets = run("right", QUERIES)
    assert_close(run("left", QUERIES), (expected, targets), 1e-5)
    found, old_targets = run("left", 0)
    assert_close(found, expected, 1e-5)
    if text == "opt":  # with no placeholder before it, a text's first token is no target
        firsts = np.cumsum((0, *LENGTHS[:-1]))
        assert_close(old_targets, targets.at[firsts].set(0), 1e-5)


@pytest.mark.wide
def test_outside_jit_the_queries_of_an_old_prompt_have_logits_too():
    new, old = (blip2()(**prompts(placeholders=count)).logits for count in (QUERIES, 0))
    assert_close(old, new, 1e-6)
    declared = jax.jit(lambda model, batch: model(**batch, image_placeholders=False).logits)
    assert_close(declared(blip2(), prompts(placeholders=0)), new, 1e-5)


@pytest.mark.parametrize("text", ["opt", wide("t5")])
def test_each_prompt_generates_what_it_does_alone(text):
    def new_tokens(batch):
        return js.generate(blip2(text), **batch, max_new_tokens=6, eos_token_id=None)[
            :, -6:
        ].tolist()

    together = new_tokens(prompts("left"))
    assert together == new_tokens(prompts("right", placeholders=0))
    for row, length in enumerate(LENGTHS):  # four times over, so that the batch size compiles once
        alone = {name: array[[row] * 4] for name, array in prompts().items()}
        alone["input_ids"] = alone["input_ids"][:, : QUERIES + length]
        assert new_tokens(alone | {"attention_mask": None})[0] == together[row]


@pytest.mark.wide
def test_retrieval_takes_old_prompts_and_left_padding():
    model = blip2(architecture=RETRIEVAL)
    new, old = (model(**batch).logits_per_text for batch in (prompts(), prompts("left", 0)))
    assert_close(old, new, 1e-6)


def test_any_other_count_of_placeholders_is_refused():
    with pytest.raises(ValueError, match="has 2 image placeholders, but the model has 3 queries"):
        blip2()(**prompts(placeholders=2))
    with pytest.raises(ValueError, match="has 4 image placeholders, but the model has 3 queries"):
        js.generate(blip2(), **prompts(placeholders=4))
    with pytest.raises(ValueError, match="2 images and 4 prompts"):
        blip2()(**prompts() | {"pixel_values": pixels(2, 8)})
    batch = prompts()
    batch["input_ids"][1, 0] = 5
    logits, _ = scores(blip2(), batch | {"labels": batch["input_ids"]})
    assert np.isnan(logits).all()


def test_placeholders_that_the_config_does_not_know_are_refused():
    model, batch = blip2(image_token_index=None, num_query_tokens=8), prompts(placeholders=8)
    with pytest.raises(ValueError, match=f"image_token_index={IMAGE}"):
        model(**batch)
    assert np.isnan(scores(model, batch)[0]).all()
    batch["attention_mask"][:, :8] = 0  # which makes them padding
    assert np.isfinite(scores(model, batch)[0]).all()


@pytest.mark.parametrize("placeholders", [QUERIES, wide(0)])
def test_embeddings_in_place_of_ids(placeholders):
    batch = prompts(placeholders=placeholders)
    embeds = blip2().get_input_embeddings()(batch.pop("input_ids"))
    found = blip2()(**batch, inputs_embeds=embeds, logits_to_keep=4).logits
    assert_close(found, blip2()(**prompts()).logits[:, -4:], 1e-6)


def test_a_head_mask_scales_a_head_as_its_output_weights_would():
    config = config_for(CAPTIONS).vision_config
    model = js.from_config(config, mesh=mesh_of(SHARDED), rngs=nnx.Rngs(0))
    mask, scaled = np.array([[1, 0, 0.5], [0, 1, 1]], "f"), nnx.clone(model)
    for layer, gains in zip(scaled.stack, mask, strict=True):
        layer.attention.output.kernel[...] *= gains.repeat(8)[:, None]
    found = model(pixels(2, 8), head_mask=mask, output_attentions=True)
    expected = scaled(pixels(2, 8), output_attentions=True)
    assert_close(found.last_hidden_state, expected.last_hidden_state, 1e-5)
    weights = [
        w * gain[None, :, None, None] for w, gain in zip(expected.attentions, mask, strict=True)
    ]
    assert_close(list(found.attentions), weights, 1e-5)
    with pytest.raises(ValueError, match=r"must be \(3,\) for all layers, or \(2, 3\)"):
        model(pixels(2, 8), head_mask=mask.T)


@pytest.mark.wide
def test_the_q_former_trains_alone_and_in_float32_under_float16():
    qformer = SHALLOW | {"hidden_dropout_prob": 0.1}
    config = config_for(CAPTIONS, text=("OPTForCausalLM", SHALLOW), vision=SHALLOW, qformer=qformer)
    model = js.from_config(config, param_dtype="float16", rngs=nnx.Rngs(0))
    wrt, before = js.select("qformer.*", "query_tokens"), js.state_dict(model)
    optimizer = nnx.Optimizer(model, optax.adam(0.03), wrt=wrt)
    trained = {name for name in before if name.startswith("q")}
    assert trained == {name for name, value in before.items() if value.dtype == np.float32}
    moments = sum(leaf.size for leaf in jax.tree.leaves(optimizer) if leaf.ndim)
    assert moments == 2 * sum(before[name].size for name in trained)
    model.train()

    @nnx.jit
    def step(model, optimizer, batch):
        loss, grads = js.value_and_grad(model, batch, wrt=wrt)
        optimizer.update(model, grads)
        return loss

    batch = prompts() | {"labels": prompts()["input_ids"]}
    losses = [step(model, optimizer, batch) for _ in range(8)]
    assert losses[-1] < losses[0]
    after = js.state_dict(model)
    assert all((after[name] == before[name]).all() for name in before.keys() - trained)


@pytest.mark.wide
def test_merging_an_adapter_on_a_tied_head_spares_the_embedding(tmp_path):
    model = nnx.clone(blip2())
    js.add_lora(model, rank=2, alpha=2, targets=["lm_head"], rngs=nnx.Rngs(0))
    model.get_output_embeddings().adapter.up[...] += np.linspace(0, 1, 128)[None]
    expected = model(**prompts()).logits
    js.merge_lora(model)
    js.save_pretrained(model, tmp_path)
    assert_close(js.from_pretrained(tmp_path)(**prompts()).logits, expected, 1e-5)
