"""BLIP-2 beside PyTorch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import transformers
from skimage import data

import jaxshard as js
from jaxshard.io.load import abstract_model
from jaxshard.io.weights.parameters import stored_parameters
from tests.support import (
    FLAN,
    SHARDED,
    assert_close,
    loss_and_grads,
    mesh_of,
    oracle,
    shard_shapes,
    wide,
)
from tests.support.blip2 import CAPTIONS, RETRIEVAL, full_size, prompts
from tests.support.vision import QUERIES, pixels

pytestmark = pytest.mark.oracle

OPT, T5 = ("OPTForCausalLM", {}), ("T5ForConditionalGeneration", FLAN)
ODD_QFORMER = {"num_hidden_layers": 3, "pad_token_id": int(prompts()["input_ids"][0, -1])}
QWEN2 = ("Qwen2ForCausalLM", {"tie_word_embeddings": True})
WANTED = {"output_hidden_states": True, "output_attentions": True}


def with_labels(text):
    batch = prompts()
    start = QUERIES if text is T5 else 0
    labels = np.where(batch["attention_mask"], batch["input_ids"], -100)[:, start:]
    return batch | {"labels": labels}


@pytest.mark.wide
@pytest.mark.parametrize(
    ("text", "mesh"),
    [
        (OPT, SHARDED),
        (T5, "fsdp=2,pipeline=2,tensor=2"),
    ],
    ids=["opt on a mesh", "t5 on a pipeline"],
)
def test_loss_and_every_gradient(text, mesh):
    theirs, folder = oracle.checkpoint(CAPTIONS, text=text)
    model, batch = js.from_pretrained(folder, mesh=mesh_of(mesh)), with_labels(text)
    stages = 2 if "pipeline" in mesh else 1
    across = model.qformer.stack[0].cross_attention
    assert shard_shapes(across.key.kernel[...]) == {(12 // stages, 8)}
    for stack in (model.vision_model.stack, model.language_model.get_stack()):
        assert shard_shapes(stack[0].mlp.up.kernel[...]) == {(12 // stages, 10)}
    oracle.assert_same_gradients(loss_and_grads(model, batch), oracle.loss_and_grads(theirs, batch))


@pytest.mark.wide
@pytest.mark.parametrize(
    ("text", "mesh", "beams"), [(OPT, None, 1), (T5, "tensor=2", 1), (QWEN2, None, 2)]
)
def test_logits_tokens_and_export(text, mesh, beams, tmp_path):
    theirs, folder = oracle.checkpoint(CAPTIONS, text=text)
    model, batch = js.from_pretrained(folder, mesh=mesh_of(mesh)), with_labels(text)
    js.save_pretrained(model, tmp_path)
    reopened, expected = oracle.reopen(tmp_path, CAPTIONS), oracle.call(theirs, batch).logits
    found = jax.jit(lambda model: model(**batch).logits)(model)
    assert_close(
        [found, oracle.numpy(oracle.call(reopened, batch).logits)], [oracle.numpy(expected)] * 2
    )
    questions = {name: array[[0, 0, 0, 0]] for name, array in prompts().items()}
    options = {"max_new_tokens": 7, "num_beams": beams, "repetition_penalty": 1.2}
    for inputs in (questions | {"pixel_values": pixels(4, 8)}, {"pixel_values": pixels(4, 8)}):
        expected = oracle.call(theirs.generate, inputs, **options)
        assert js.generate(model, **inputs, **options).tolist() == expected.tolist()


@pytest.mark.wide
@pytest.mark.parametrize(("matching", "mesh"), [(True, "tensor=2"), (False, "data=2")])
def test_retrieval(matching, mesh, tmp_path):
    theirs, folder = oracle.checkpoint(RETRIEVAL, qformer=ODD_QFORMER)
    model = js.from_pretrained(folder, mesh=mesh_of(mesh))
    batch, head = prompts(), {"use_image_text_matching_head": matching}

    def loss_fn(output, _):
        return jnp.sin(output.logits_per_image).sum(), 1, (output.text_embeds, output.image_embeds)

    @jax.jit  # which hides the placeholders
    def step(model, batch):
        return js.value_and_grad(model, batch | head, loss_fn=loss_fn, has_aux=True, microbatches=2)

    (loss, (text, image)), grads = step(model, js.shard_batch(batch, model.mesh))
    js.save_pretrained(model, tmp_path)
    output = oracle.call(oracle.reopen(tmp_path, RETRIEVAL), batch | head)
    text = text[:, : output.text_embeds.shape[1]]
    assert_close(
        (text, image), (oracle.numpy(output.text_embeds), oracle.numpy(output.image_embeds))
    )
    expected = oracle.loss_and_grads(theirs, batch | head, lambda out: out[0].sin().sum())
    oracle.assert_same_gradients((float(loss), js.state_dict(grads)), expected)


def test_the_towers_alone_and_their_exports(tmp_path):
    theirs, folder = oracle.checkpoint(RETRIEVAL, qformer=ODD_QFORMER)
    random = np.random.default_rng(0)
    reading = {
        "query_embeds": random.normal(size=(2, 5, 16)),
        "attention_mask": np.tri(2, 5, 3, int),
    }
    reading["encoder_hidden_states"] = random.normal(size=(2, 4, 24))
    masked = reading | {"encoder_attention_mask": np.tri(2, 4, 1, int)}
    seeing = {"pixel_values": pixels(2, 13, 21)}
    for name, tower, batch, options in (
        ("Blip2VisionModel", theirs.vision_model, seeing, {"interpolate_pos_encoding": True}),
        ("Blip2QFormerModel", theirs.qformer, reading, {"query_length": 2}),
        ("Blip2QFormerModel", theirs.qformer, masked, {}),
    ):
        model = js.from_pretrained(folder, cls=name)
        found = dict(model(**batch, **options, **WANTED).items())
        expected = dict(oracle.call(tower, batch, **options, **WANTED))
        # transformers lists the Q-Former's cross-attention among its self-attention too.
        expected["attentions"] = tuple(
            w for w in expected["attentions"] if w.shape[2] == w.shape[3]
        )
        assert_close(found, jax.tree.map(oracle.numpy, expected))
        js.save_pretrained(model, tmp_path / name)
        reopened = oracle.call(oracle.reopen(tmp_path / name, name), batch, **options)
        assert_close(oracle.numpy(reopened[0]), found["last_hidden_state"])
    resized = js.from_pretrained(folder, cls="Blip2VisionModel", image_size=12)
    expected = oracle.call(
        theirs.vision_model, {"pixel_values": pixels(1, 12), "interpolate_pos_encoding": True}
    )
    assert_close(resized(pixels(1, 12)).pooler_output, oracle.numpy(expected.pooler_output))


@pytest.mark.wide
def test_vit_g_widths_in_front_of_the_real_flan_t5_small(tmp_path, optimised):
    import torch

    name = "google/flan-t5-small"
    language_model = transformers.T5ForConditionalGeneration.from_pretrained(name)
    config = transformers.Blip2Config(
        vision_config={"num_hidden_layers": 1},
        qformer_config={"num_hidden_layers": 2},
        text_config=language_model.config.to_dict() | {"num_layers": 1, "num_decoder_layers": 1},
        image_token_index=32100,
    )
    theirs = oracle.randomise(transformers.Blip2ForConditionalGeneration(config), deviation=0.02)
    theirs.language_model, theirs.config.text_config = language_model, language_model.config
    theirs.save_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    processor = transformers.Blip2Processor(
        transformers.BlipImageProcessor(size=224), tokenizer, num_query_tokens=32
    )
    texts = ["Question: what is this? Answer:", "translate English to German: The cat sleeps."]
    batch = dict(
        processor([data.chelsea(), data.coffee()], texts, padding=True, return_tensors="np")
    )
    model = js.from_pretrained(tmp_path)
    with torch.no_grad():
        ids = oracle.call(theirs.generate, batch, max_new_tokens=8).numpy()
        expected = oracle.call(theirs, batch | {"labels": ids[:, 1:]})
    assert js.generate(model, **batch, max_new_tokens=8).tolist() == ids.tolist()
    found = jax.jit(lambda model: model(**batch, labels=ids[:, 1:]))(model)
    assert found.vision_outputs.last_hidden_state.shape == (2, 257, 1408)
    assert_close(found.logits, oracle.numpy(expected.logits))


@pytest.mark.parametrize("name", ["opt-2.7b", wide("flan-t5-xl"), wide("itm-vit-g")])
@pytest.mark.wide
def test_the_names_and_shapes_of_the_full_size_models(name):
    import torch

    config = full_size(name)
    with torch.device("meta"):
        theirs = getattr(transformers, config.architectures[0])(config)
    model = abstract_model(config)
    shapes = {p.name: p.stored_shape for p in stored_parameters(model)}
    shapes |= {alias: shapes[own] for alias, own in model.tied_names().items()}
    assert shapes == {name: tuple(tensor.shape) for name, tensor in theirs.state_dict().items()}
