"""Adapters between PEFT and us, in both directions."""

import copy

import hypothesis
import numpy as np
import optax
import pytest
import transformers
from flax import nnx
from hypothesis import strategies as st

import jaxshard as js
from tests.support import (
    PIPELINED,
    ROOT,
    UNEVEN,
    adapters,
    assert_close,
    loss_and_grads,
    mesh_of,
    oracle,
    text_batch,
)
from tests.support.adapters import ODD_SIZES, ONE_LAYER, with_lora
from tests.support.blip2 import CAPTIONS, prompts
from tests.support.vision import pixels

pytestmark = [pytest.mark.oracle, pytest.mark.filterwarnings("ignore:::peft")]

BATCH = dict.fromkeys(("input_ids", "labels"), text_batch(4, 7)["input_ids"])
BATCH["input_ids"][0, :4] = [3, 4, 0, 100]
IDS = {"input_ids": np.maximum(BATCH["input_ids"], 1)}
EMBEDDING, HEAD, ONE_NORM = "embed_tokens", "lm_head", "layers.1.input_layernorm"
QWEN, T5 = "Qwen2ForCausalLM", "T5ForConditionalGeneration"
DORA = {"target_modules": r".*(_proj|embed_tokens)|lm_head", "use_rslora": True, "use_dora": True}
TIED = {"tie_word_embeddings": True, "pad_token_id": 0}


def wide(*values):
    return pytest.param(*values, marks=pytest.mark.wide)


def base_model(architecture, **config):
    """Loaded from its folder, so that an adapter names it."""
    folder = oracle.checkpoint(architecture, **config)[1]
    return getattr(transformers, architecture).from_pretrained(folder)


def assert_round_trip(folder, added, targets, saved, more, **config):
    base = base_model(QWEN, **config)
    base = adapters.grown(base) if added else base
    options = {"target_modules": ["q_proj", *targets], "modules_to_save": [*saved]} | more
    adapters.assert_round_trip(base, adapters.with_noise(base, **options), folder, IDS)


@pytest.mark.parametrize(
    ("added", "targets", "saved", "more"),
    [
        wide(False, [], [EMBEDDING], {}),
        wide(True, [], [EMBEDDING, HEAD], {}),
        (True, [], [HEAD], {"ensure_weight_tying": True}),
        wide(True, [], [], {"trainable_token_indices": [3, 100]}),
        (True, [EMBEDDING, HEAD], [], {"use_dora": True}),
    ],
)
def test_a_tied_table_gives_peft_s_outputs(added, targets, saved, more, tmp_path):
    assert_round_trip(tmp_path, added, targets, saved, more, **ONE_LAYER, tie_word_embeddings=True)


@pytest.mark.wide
@hypothesis.settings(max_examples=4)
@hypothesis.given(
    tied=st.booleans(),
    added=st.booleans(),
    targets=st.sets(st.sampled_from([EMBEDDING, HEAD])),
    saved=st.sets(st.sampled_from([EMBEDDING, HEAD, ONE_NORM])),
    more=st.sampled_from([{}, {"use_dora": True}, {"ensure_weight_tying": True}, {"bias": "all"}]),
)
def test_a_folder_gives_peft_s_outputs(tmp_path_factory, tied, added, targets, saved, more):
    # Where an end is a target, PEFT keeps the added rows of the targets alone.
    if added and targets and (targets & saved or (not tied and len(targets) < 2)):
        added = False
    folder = tmp_path_factory.mktemp("adapter")
    assert_round_trip(folder, added, targets, saved, more, tie_word_embeddings=tied)


@pytest.mark.parametrize(
    ("architecture", "config", "options", "mesh"),
    [
        wide(
            "GPT2LMHeadModel",
            {},
            {"target_modules": ["c_attn", "c_proj", "wpe"], "trainable_token_indices": [3, 100]}
            | {"rank_pattern": {"1.attn.c_attn": 3}, "alpha_pattern": {"c_proj": 5}},
            PIPELINED,
        ),
        (QWEN, ONE_LAYER | TIED, DORA | {"modules_to_save": ["input_layernorm"]}, UNEVEN),
        wide(QWEN, ODD_SIZES | TIED, DORA | {"modules_to_save": [ONE_NORM]}, "fsdp=2,tensor=4"),
    ],
)
def test_peft_s_adapters_train_alike(architecture, config, options, mesh, tmp_path):
    theirs = adapters.with_noise(base_model(architecture, **config), **options)
    theirs.save_pretrained(tmp_path)
    model = js.from_pretrained(tmp_path, mesh=mesh_of(mesh))
    found = loss_and_grads(model, BATCH, wrt=nnx.LoRAParam, microbatches=2)
    assert_close(found, adapters.loss_and_grads(theirs, BATCH))


def test_a_classifier_with_some_layers_adapted(tmp_path):
    base = base_model("Qwen2ForSequenceClassification", num_labels=3, pad_token_id=0)
    theirs = adapters.with_noise(base, task_type="SEQ_CLS", layers_to_transform=[1])
    adapters.assert_round_trip(base, theirs, tmp_path, IDS)


@pytest.mark.parametrize(
    ("architecture", "targets", "options"),
    [
        ("GPT2LMHeadModel", ["c_attn", "mlp.c_proj", HEAD], {"modules_to_save": ["h.1"]}),
        wide("GPT2LMHeadModel", ["c_fc"], {"modules_to_save": ["wte"], "use_dora": True}),
        wide("SiglipForImageClassification", None, {"rank_pattern": {"fc1": 3}}),
        wide(
            "SamModel", ["qkv", "q_proj"], {"modules_to_save": ["prompt_encoder", "mask_decoder"]}
        ),
        wide(CAPTIONS, ["q_proj"], {"trainable_token_indices": [3, 5]}),
    ],
)
def test_peft_opens_ours_and_keeps_all_of_it(architecture, targets, options, tmp_path, recwarn):
    import peft

    base, folder = oracle.checkpoint(architecture)
    model = with_lora(js.from_pretrained(folder), targets=targets, **options)
    trained = js.state_dict(nnx.state(model, nnx.LoRAParam))
    js.load_state_dict(model, {name: 1.2 * value for name, value in trained.items()}, strict=False)
    js.save_lora(model, tmp_path / "ours")
    images = {"Sam": {"pixel_values": pixels(1, 20)}, "Sig": {"pixel_values": pixels(2, 14)}}
    batch = (images | {"Bli": prompts()}).get(architecture[:3], IDS)
    auto = peft.AutoPeftModelForCausalLM if model.peft_task else peft.AutoPeftModel
    auto.from_pretrained(tmp_path / "ours").save_pretrained(tmp_path / "again")
    found, before = model(**batch)[0], oracle.numpy(oracle.call(base, batch)[0])
    theirs = adapters.opened(base, tmp_path / "again")
    assert_close(found, oracle.numpy(oracle.call(theirs, batch)[0]))
    assert not np.allclose(found, before, rtol=0.01)
    assert not [warning for warning in recwarn if "missing" in str(warning.message)]


def test_an_adapter_that_peft_passes_over_has_no_effect(tmp_path):
    base, batch = base_model("SiglipVisionModel"), {"pixel_values": pixels(2, 14)}
    theirs = adapters.with_noise(base, target_modules=["out_proj"])
    theirs.save_pretrained(tmp_path)
    model, expected = js.from_pretrained(tmp_path), oracle.call(theirs, batch).pooler_output
    assert_close(model(**batch).pooler_output, oracle.numpy(expected))
    name = next(name for name in js.state_dict(model) if name.endswith("attention.out_proj.weight"))
    before = js.state_dict(model)[name]
    js.merge_lora(model)
    assert_close(js.state_dict(model)[name], before, 0)


@pytest.mark.wide
def test_t5_has_one_embedding_for_both_towers(tmp_path):
    base = base_model(T5)
    model = with_lora(js.from_pretrained(base.name_or_path), targets="q", modules_to_save="shared")
    model.get_input_embeddings().embedding[...] *= 2
    js.save_lora(model, tmp_path)
    assert_close(model(**BATCH).logits, adapters.logits(adapters.opened(base, tmp_path), BATCH))
    again = js.state_dict(js.from_pretrained(tmp_path))
    assert_close(again["shared.weight"], js.state_dict(model)["shared.weight"], 0)
    apart = adapters.with_noise(base, target_modules=["q"], modules_to_save=[EMBEDDING])
    apart.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="embed_tokens.weight' with other values.*one tensor"):
        js.from_pretrained(tmp_path)


def test_added_rows_that_peft_left_out_are_refused(tmp_path):
    base = adapters.grown(base_model(QWEN, tie_word_embeddings=False))
    adapters.with_noise(base, target_modules=[EMBEDDING]).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no rows for the added ones in lm_head"):
        js.from_pretrained(tmp_path)


def test_what_the_first_release_stored_opens():
    """Its adapter lists no saved module, and its checkpoint has no values of the base model."""
    stored, base = ROOT / "tests/fixtures/adapter-v1", base_model("GPT2LMHeadModel")
    theirs = adapters.opened(copy.deepcopy(base), stored / "adapter")
    js.load_lora(model := js.from_pretrained(base.name_or_path), stored / "adapter")
    assert_close(model(**IDS).logits, adapters.logits(theirs, IDS))
    assert_close(js.without_lora(model)(**IDS).logits, adapters.logits(base, IDS))
    options = {"targets": ["c_fc"], "modules_to_save": ["wte", "ln_f"]}
    resumed = with_lora(js.from_pretrained(base.name_or_path), **options)
    optimizer = nnx.Optimizer(resumed, optax.sgd(0.1, 0.9), wrt=nnx.LoRAParam)
    js.Checkpoints(stored / "run").restore(resumed, optimizer)
    assert_close(*(js.state_dict(nnx.state(each, nnx.LoRAParam)) for each in (resumed, model)), 0)
    assert_close(js.without_lora(resumed)(**IDS).logits, adapters.logits(base, IDS))
