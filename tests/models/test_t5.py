import json
import shutil

import jax
import numpy as np
import pytest
import transformers
from flax import nnx
from safetensors.numpy import load_file, save_file

import jaxshard as js
from jaxshard.models.t5.tower import offset_buckets
from tests.support import (
    FLAN,
    PIPELINED,
    assert_close,
    config_for,
    loss_and_grads,
    mesh_of,
    oracle,
    shard_shapes,
    text_batch,
    wide,
)

T5, SMALL = "T5ForConditionalGeneration", "google/flan-t5-small"
BATCH = text_batch(4) | {"labels": text_batch(4, 12, seed=1)["labels"]}
SOURCE = {name: BATCH[name] for name in ("input_ids", "attention_mask")}


@pytest.mark.wide
@pytest.mark.oracle
@pytest.mark.parametrize(
    ("config", "mesh"), [({"num_decoder_layers": 1}, "data=2,context=2"), (FLAN, None)]
)
def test_loss_and_every_gradient(config, mesh):
    theirs, folder = oracle.checkpoint(T5, **config)
    found = loss_and_grads(js.from_pretrained(folder, mesh=mesh_of(mesh)), BATCH, microbatches=2)
    assert_close(found, oracle.loss_and_grads(theirs, BATCH))


@pytest.mark.oracle
def test_every_output_field():
    theirs, folder = oracle.checkpoint(T5)
    wanted = {"output_hidden_states": True, "output_attentions": True}
    batch = BATCH | {"decoder_attention_mask": BATCH["labels"] >= 0}
    found = jax.jit(lambda model: model(**batch, **wanted))(js.from_pretrained(folder))
    expected = dict(oracle.call(theirs, batch, use_cache=False, **wanted))
    assert_close({name: found[name] for name in expected}, jax.tree.map(oracle.numpy, expected))


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("buckets", "reach"), [(32, 128), (64, 256), (32, 64), (128, 512), (320, 800), (10, 18)]
)
def test_position_buckets(buckets, reach):
    import torch
    from transformers.models.t5.modeling_t5 import T5Attention

    offsets = torch.arange(-3 * reach, 3 * reach)
    for causal in (False, True):
        expected = T5Attention._relative_position_bucket(offsets, not causal, buckets, reach)
        found = offset_buckets(buckets, reach, causal)[offsets.clip(-reach, reach) + reach]
        assert found.tolist() == expected.tolist()


@pytest.mark.oracle
@pytest.mark.parametrize(("mesh", "shard"), [(None, (24, 20)), wide(PIPELINED, (12, 10))])
def test_beams_after_a_given_start(mesh, shard):
    theirs, folder = oracle.checkpoint(T5, **FLAN)
    model = js.from_pretrained(folder, mesh=mesh_of(mesh))
    assert shard_shapes(model.decoder.stack[2].mlp.up.kernel[...]) == {shard}
    batch = SOURCE | {"decoder_input_ids": np.arange(5, 13).reshape(4, 2)}
    options = {"max_length": 11, "num_beams": 3, "repetition_penalty": 1.4}
    expected = oracle.call(theirs.generate, batch, **options)
    assert js.generate(model, **batch, **options).tolist() == expected.tolist()


@pytest.mark.oracle
def test_a_gap_in_the_source_counts_as_distance_in_a_call_and_in_generate():
    theirs, folder = oracle.checkpoint(T5)
    mask = np.array([[1, 1, 0, 0, 0, 0, 1, 1, 1], [0, 1, 0, 0, 1, 1, 0, 1, 0]])
    source = {"input_ids": text_batch(2, 9)["input_ids"], "attention_mask": mask}
    model = js.from_pretrained(folder)
    rollout = js.generate(model, **source, max_new_tokens=4, eos_token_id=None, rollout_length=9)
    answered = source | {"labels": rollout.labels[:, :4].astype(int)}
    log_probs = oracle.numpy(oracle.call(theirs, answered).logits.log_softmax(-1))
    assert log_probs.argmax(-1).tolist() == answered["labels"].tolist()
    score = jax.jit(lambda model, batch: model(**batch).token_log_probs[:, :4])
    found = [rollout.log_probs[:, :4], score(model, answered), score(model, rollout.batch)]
    assert_close(found, [log_probs.max(-1)] * 3)


@pytest.mark.wide
@pytest.mark.oracle
def test_flan_t5_small_translates(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL)
    texts = [
        "translate English to German: The house is wonderful.",
        "What is the capital of France?",
    ]
    batch = dict(tokenizer(texts, padding=True, return_tensors="np"))
    theirs = transformers.T5ForConditionalGeneration.from_pretrained(SMALL)
    model, ids = js.from_pretrained(SMALL), oracle.call(theirs.generate, batch).numpy()
    assert js.generate(model, **batch).tolist() == ids.tolist()
    assert tokenizer.decode(ids[0], skip_special_tokens=True).startswith("Das Haus ist")
    batch["labels"] = ids[:, 1:]
    expected = oracle.numpy(oracle.call(theirs, batch).logits)
    assert_close(jax.jit(lambda model: model(**batch).logits)(model), expected)
    js.save_pretrained(model, tmp_path)
    assert_close(oracle.numpy(oracle.call(oracle.reopen(tmp_path, T5), batch).logits), expected, 0)


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("flags", "head", "tied", "exported_flag"),
    [
        ({}, None, True, True),
        ({"tie_word_embeddings": True}, "copy", True, True),
        ({"tie_word_embeddings": False}, "own", False, False),
        ({"tie_word_embeddings": True, "scale_decoder_outputs": False}, "own", False, False),
        ({"tie_word_embeddings": True, "scale_decoder_outputs": False}, None, True, False),
        ({"tie_word_embeddings": True}, "own", False, False),
    ],
    ids=["T5", "stored twice", "Flan", "Flan saved by 5", "made by 5", "scaled and separate"],
)
def test_the_head_goes_by_the_file_and_its_tensors(flags, head, tied, exported_flag, tmp_path):
    folder = shutil.copytree(oracle.checkpoint(T5)[1], tmp_path / "in")
    config = json.loads((folder / "config.json").read_text())
    del config["tie_word_embeddings"], config["scale_decoder_outputs"]
    (folder / "config.json").write_text(json.dumps(config | flags))
    tensors = load_file(folder / "model.safetensors")
    if head:
        tensors["lm_head.weight"] = tensors["shared.weight"] * (1 if head == "copy" else -2)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    model = js.from_pretrained(folder)
    assert model.tied == tied
    js.save_pretrained(model, tmp_path / "out")
    exported = json.loads((tmp_path / "out/config.json").read_text())
    assert exported["tie_word_embeddings"] == exported_flag
    found = [m(**BATCH).logits for m in (model, js.from_pretrained(tmp_path / "out"))]
    expected = [oracle.call(oracle.reopen(f, T5), BATCH).logits for f in (folder, tmp_path / "out")]
    assert_close([*found, oracle.numpy(expected[1])], [oracle.numpy(expected[0])] * 3)


@pytest.fixture(scope="module")
def model():
    return js.from_config(config_for(T5, **FLAN), rngs=nnx.Rngs(0))


def test_a_lost_head_is_not_replaced_by_the_embedding(model, tmp_path):
    js.save_pretrained(model, tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["lm_head.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="lacks 'lm_head.weight'"):
        js.from_pretrained(tmp_path)


def test_a_cache_and_a_stored_encoding_give_the_same_logits(model):
    ids = text_batch(4, 6)["input_ids"]

    @jax.jit
    def three_ways(model):
        first = model(**SOURCE, decoder_input_ids=ids[:, :5], cache=model.init_cache(4, 8))
        last = model(decoder_input_ids=ids[:, 5:], cache=first.cache)
        stored = {"encoder_outputs": model.encode(**SOURCE), "decoder_input_ids": ids}
        return (
            model(**SOURCE, decoder_input_ids=ids).logits,
            model(**stored, attention_mask=SOURCE["attention_mask"]).logits,
            jax.numpy.concatenate([first.logits, last.logits], 1),
        )

    plain, *others = three_ways(model)
    assert_close(others, [plain, plain], 1e-5)


def test_float16_survives_a_residual_beyond_its_range(model, tmp_path):
    loud = nnx.clone(model)
    for layer in loud.encoder.stack:
        layer.mlp.down.kernel[...] *= 1e6
    js.save_pretrained(loud, tmp_path)
    narrow = js.from_pretrained(tmp_path, param_dtype="float16")
    js.save_pretrained(narrow, tmp_path, overwrite=True)
    narrow = js.from_pretrained(tmp_path)
    wide = {name for name, value in js.state_dict(narrow).items() if value.dtype != "float16"}
    assert wide == {name for name in js.state_dict(model) if name.endswith(".wo.weight")}
    encode = jax.jit(lambda model: model.encode(**SOURCE, output_hidden_states=True))
    found, expected = encode(narrow), encode(loud)
    assert abs(expected.hidden_states[1]).max() > 65504
    assert_close(found.last_hidden_state, expected.last_hidden_state, 1e-2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (SOURCE, "Pass labels or decoder_input_ids"),
        (BATCH | {"labels": BATCH["labels"][:2]}, "encoder got 4 rows and the decoder 2"),
        (BATCH | {"decoder_input_ids": [[1]] * 4}, r"labels has shape \(4, 12\)"),
        (SOURCE | {"decoder_input_ids": [[500]] * 4}, "decoder_input_ids holds 500"),
    ],
)
def test_bad_input(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        model(**arguments)
