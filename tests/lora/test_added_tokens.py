"""Tokens that are added before `add_lora` train beside the adapters."""

import copy
import json

import jax
import numpy as np
import pytest
from flax import nnx

import jaxshard as js
from tests.support import VOCAB, adapters, assert_close, oracle, tiny
from tests.support.adapters import ADDED, with_lora

QWEN, SIZE = "Qwen2ForCausalLM", VOCAB + ADDED
BATCH = dict.fromkeys(("input_ids", "labels"), np.array([[5, VOCAB, 7, SIZE - 1]]))


def token_rows(model):
    trained = js.state_dict(nnx.state(model, nnx.LoRAParam))
    return {name.partition(".token_")[0]: len(a) for name, a in trained.items() if "delta" in name}


@pytest.mark.oracle
@pytest.mark.filterwarnings("ignore:::peft")
@pytest.mark.parametrize(
    ("architecture", "config", "target", "tables"),
    [
        (QWEN, {"tie_word_embeddings": False}, "q_proj", ["model.embed_tokens", "lm_head"]),
        pytest.param("T5ForConditionalGeneration", {}, "q", ["shared"], marks=pytest.mark.wide),
    ],
)
def test_their_rows_train_and_peft_opens_them(architecture, config, target, tables, tmp_path):
    base, folder = oracle.checkpoint(architecture, **config)
    js.resize_token_embeddings(model := js.from_pretrained(folder), SIZE)
    with_lora(model, targets=[target])
    assert token_rows(model) == dict.fromkeys(tables, ADDED)
    random, held = np.random.default_rng(0), js.state_dict(model)
    rows = {name: random.normal(size=a.shape) for name, a in held.items() if "delta" in name}
    js.load_state_dict(model, rows, strict=False)
    js.save_lora(model, tmp_path)
    assert_close(js.state_dict(js.from_pretrained(tmp_path)), js.state_dict(model), 0)
    theirs = adapters.opened(adapters.grown(copy.deepcopy(base)), tmp_path)
    found = jax.jit(lambda model: model(**BATCH).logits)(model)
    assert_close(found, adapters.logits(theirs, BATCH))


def test_which_rows_train():
    def resized(size=SIZE, tokenizer=b"", **options):
        model = tiny()
        model.origin.files["tokenizer.json"] = tokenizer
        js.resize_token_embeddings(model, size)
        js.add_lora(model, rank=2, alpha=6, **{"targets": "c_fc"} | options, rngs=nnx.Rngs(0))
        return model

    model = resized()
    assert model.get_input_embeddings().tokens.ids == (101, 102, 103)
    with pytest.raises(ValueError, match="Resize before add_lora"):
        js.resize_token_embeddings(with_lora(tiny(), targets="c_fc"), SIZE)
    js.merge_lora(model)
    assert not token_rows(with_lora(model, targets="c_fc"))
    assert token_rows(resized(trainable_token_indices=[3, 101])) == {"transformer.wte": 4}
    assert not token_rows(resized(trainable_token_indices=[]))
    assert not token_rows(resized(modules_to_save=["wte"]))
    with pytest.raises(ValueError, match=r"modules_to_save=\['lm_head', 'wte'\]"):
        resized(targets=["lm_head"])
    # As in Qwen, whose table has spare rows, so that it shrinks when tokens are added.
    tokenizer = json.dumps({"model": {"vocab": {"a": 0}}, "added_tokens": [{"id": 96}]}).encode()
    assert resized(99, tokenizer).get_input_embeddings().tokens.ids == (97, 98)
