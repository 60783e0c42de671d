"""Outputs and gradients beside PyTorch's, on checkpoints that transformers wrote."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxshard as js
from tests.support import (
    SHARDED,
    UNEVEN,
    assert_close,
    loss_and_grads,
    mesh_of,
    oracle,
    text_batch,
    wide,
)

pytestmark = pytest.mark.oracle

CLASSES = {
    "GPT2Model": {},
    "GPT2LMHeadModel": {},
    "GPT2ForSequenceClassification": {"num_labels": 3, "pad_token_id": 0},
    "Qwen2Model": {},
    "Qwen2ForCausalLM": {},
    "Qwen2ForSequenceClassification": {"num_labels": 3, "pad_token_id": 0},
    "Qwen2ForTokenClassification": {"num_labels": 3},
    "LlamaForCausalLM": {"tie_word_embeddings": True, "pad_token_id": 7},
}


def batch_for(architecture):
    batch = text_batch()
    # Padding is token 0 and nothing else is, so both libraries pool at the same place.
    batch["input_ids"] = np.maximum(batch["input_ids"], 1) * batch["attention_mask"]
    if "Sequence" in architecture:
        batch["labels"] = np.array([0, 2, 1, -100, 2, 2, 0, 1])
    elif "Token" in architecture:
        batch["labels"] = np.where(batch["labels"] < 0, -100, batch["labels"] % 3)
    return batch


# The base models and Llama run no code that the other classes do not run on each axis alone.
WITH_HEADS = [name for name in CLASSES if not name.endswith(("2Model", "LlamaForCausalLM"))]
POOLED = "GPT2ForSequenceClassification"  # test_every_family.py has the language models
ON_MESHES = [(POOLED, SHARDED), *(wide(name, SHARDED) for name in CLASSES if name != POOLED)]
ON_MESHES += [wide(name, f"{axis}=2") for name in WITH_HEADS for axis in ("data", "fsdp", "tensor")]


@pytest.mark.parametrize(("architecture", "mesh"), ON_MESHES)
def test_loss_and_every_gradient(architecture, mesh):
    theirs, folder = oracle.checkpoint(architecture, **CLASSES[architecture])
    model, batch = js.from_pretrained(folder, mesh=mesh_of(mesh)), batch_for(architecture)
    assert type(model).__name__ == architecture
    if architecture in ("GPT2Model", "Qwen2Model"):
        del batch["labels"]
        expected = oracle.loss_and_grads(theirs, batch, lambda out: out[0].sin().sum())
        found = loss_and_grads(model, batch, loss_fn=lambda out, _: (jnp.sin(out[0]).sum(), 1))
    else:
        expected, found = oracle.loss_and_grads(theirs, batch), loss_and_grads(model, batch)
    assert_close(found, expected)


def test_qwen3_with_padded_heads_through_its_cache():
    theirs, folder = oracle.checkpoint("Qwen3ForCausalLM", head_dim=6, attention_bias=True)
    model, batch = js.from_pretrained(folder, mesh=mesh_of(UNEVEN)), text_batch()
    ids = batch["input_ids"][:1]
    cached = model(ids, cache=model.init_cache(1, 16)).logits
    assert_close(cached, oracle.numpy(oracle.call(theirs, {"input_ids": ids}).logits))


def logits_beside_pytorch(architecture, config, batch, **overrides):
    theirs, folder = oracle.checkpoint(architecture, **config)
    ours = nnx.jit(lambda model, batch: model(**batch).logits)
    found = ours(js.from_pretrained(folder, **overrides), batch)
    return found, oracle.numpy(oracle.call(theirs, batch).logits)


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 0.1, "high_freq_factor": 1.0}
DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 3.0}, "max_position_embeddings": 8}


def test_dynamic_rotary_goes_by_the_whole_batch_however_it_is_cut():
    _, folder = oracle.checkpoint("LlamaForCausalLM", **DYNAMIC, is_causal=False)
    theirs = oracle.reopen(folder, "LlamaForCausalLM")  # a used one remembers its longest input
    mask = np.arange(12) >= np.array([[0], [7]])
    batch = {"input_ids": text_batch(2, 12)["input_ids"], "attention_mask": mask}
    batch["labels"] = np.where(mask.cumsum(1) > 1, batch["input_ids"], -100)
    positions = {"position_ids": np.maximum(mask.cumsum(1) - 1, 0)}
    found = loss_and_grads(js.from_pretrained(folder), batch, microbatches=2)
    assert_close(found, oracle.loss_and_grads(theirs, batch | positions))


def test_generating_past_a_dynamic_context_from_a_prompt_that_is_not_causal():
    _, folder = oracle.checkpoint("LlamaForCausalLM", **DYNAMIC, is_causal=False)
    theirs, model = oracle.reopen(folder, "LlamaForCausalLM"), js.from_pretrained(folder)
    mask = np.arange(5) >= np.array([[0], [2]])
    prompts = {"input_ids": text_batch(2, 5)["input_ids"], "attention_mask": mask}
    options = {"max_new_tokens": 9, "eos_token_id": None, "pad_token_id": 0}
    found = js.generate(model, **prompts, **options, output_log_probs=True)
    expected = oracle.call(
        theirs.generate, prompts, **options, output_logits=True, return_dict_in_generate=True
    )
    assert found.sequences.tolist() == expected.sequences.tolist()
    best = [oracle.numpy(logits.log_softmax(1)).max(1) for logits in expected.logits]
    assert_close(found.log_probs, np.transpose(best), 1e-5)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "default", "rope_theta": 1e6},
        {"rope_type": "linear", "factor": 3.0},
        YARN | {"original_max_position_embeddings": 32768, "rope_theta": 1e6},
        YARN | {"beta_fast": 2, "beta_slow": 0.1, "truncate": False, "attention_factor": 1.3},
        YARN | {"mscale": 0.7, "mscale_all_dim": 1.1},
        LLAMA3
        | {
            "original_max_position_embeddings": 8192,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
        },
    ],
)
def test_rotary_frequencies(rope):
    from transformers.models.qwen2.modeling_qwen2 import Qwen2RotaryEmbedding

    config = oracle.config_for("Qwen2Model", head_dim=64, rope_parameters=dict(rope))
    theirs, ours = Qwen2RotaryEmbedding(config), js.layers.Rotary.build(64, config.rope_parameters)
    np.testing.assert_allclose(ours.frequencies, oracle.numpy(theirs.inv_freq), rtol=1e-6)
    assert ours.gain == pytest.approx(theirs.attention_scaling)


def test_activations():
    import torch
    from transformers.activations import ACT2FN

    from jaxshard.layers.mlp import ACTIVATIONS

    x = np.linspace(-8, 8, 65, dtype="f")
    found = {name: activation(jnp.array(x)) for name, activation in ACTIVATIONS.items()}
    assert_close(found, {name: oracle.numpy(ACT2FN[name](torch.tensor(x))) for name in found}, 1e-6)


@pytest.mark.parametrize(
    ("architecture", "mesh"),
    [
        ("Qwen2ForCausalLM", SHARDED),
        wide("GPT2LMHeadModel", "data=2,tensor=4"),
        wide("Qwen2ForCausalLM", "data=2,tensor=4"),
    ],
)
def test_every_output_field(architecture, mesh):
    theirs, folder = oracle.checkpoint(architecture)
    batch, wanted = text_batch(rows=3), {"output_hidden_states": True, "output_attentions": True}
    found = js.from_pretrained(folder, mesh=mesh_of(mesh))(**batch, **wanted)
    expected = oracle.call(theirs, batch, **wanted)
    assert_close(found.logits, oracle.numpy(expected.logits))
    for name in ("hidden_states", "attentions"):
        assert_close(found[name], tuple(map(oracle.numpy, expected[name])))
    log_probs = oracle.numpy(expected.logits.log_softmax(-1))[:, :-1]
    targets = batch["labels"][:, 1:]
    picked = np.take_along_axis(log_probs, np.maximum(targets, 0)[..., None], -1)[..., 0]
    assert_close(found.token_log_probs, np.pad(picked * (targets >= 0), ((0, 0), (1, 0))))
    assert found.loss_count == (targets >= 0).sum()
    assert_close((found.loss, found.loss_sum / found.loss_count), (expected.loss.item(),) * 2)


def test_embeddings_token_types_and_given_positions():
    random = np.random.default_rng(0)
    batch = {
        "inputs_embeds": random.normal(size=(2, 6, 32)).astype("f"),
        "token_type_ids": random.integers(0, 9, (2, 6)),
        "position_ids": np.arange(3, 15, 2)[None],
        "attention_mask": np.ones((2, 6), int),
    }
    assert_close(*logits_beside_pytorch("GPT2LMHeadModel", {}, batch))


def test_square_mask_replaces_the_causal_one():
    prefix_visible = np.tri(7, dtype=bool) | (np.arange(7) < 3)
    mask = np.where(prefix_visible, 0, np.finfo("f").min).astype("f")
    batch = {
        "input_ids": text_batch(2, 7)["input_ids"],
        "attention_mask": np.tile(mask, (2, 1, 1, 1)),
    }
    assert_close(*logits_beside_pytorch("Qwen2ForCausalLM", {}, batch))


@pytest.mark.parametrize(
    ("config", "labels"),
    [
        wide({"num_labels": 1}, np.linspace(-1, 1, 8)),
        wide({"num_labels": 3, "problem_type": "regression"}, np.linspace(-1, 1, 24).reshape(8, 3)),
        ({"num_labels": 3, "pad_token_id": 0, "hidden_act": "gelu"}, np.eye(8, 3)),
    ],
    ids=["regression", "vector regression", "multi-label"],
)
def test_other_classification_problems(config, labels):
    architecture = "Qwen2ForSequenceClassification"
    theirs, folder = oracle.checkpoint(architecture, **{"pad_token_id": 0} | config)
    batch = {
        "input_ids": batch_for(architecture)["input_ids"],
        "labels": labels,
    }  # pooled by pad id
    found = loss_and_grads(js.from_pretrained(folder), batch, microbatches=2)
    assert_close(found, oracle.loss_and_grads(theirs, batch))
