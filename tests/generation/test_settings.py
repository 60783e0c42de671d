"""`model.generation_config`: where it comes from, who shares it, and what is saved."""

import dataclasses
import functools
import json

import jax
import numpy as np
import pytest
from flax import nnx
from transformers import GenerationConfig

import jaxshard as js
from jaxshard.generation.options import Options
from jaxshard.io.convert import export
from jaxshard.io.load import abstract_model
from jaxshard.io.metadata.generation_config import with_generation_settings
from tests.support import compilations, config_for, oracle, tiny, wide
from tests.support.files import reconfigure

FILE, IDS = "generation_config.json", np.array([[5, 9, 14, 8, 77, 3], [4, 4, 60, 61, 62, 7]])
shared = functools.cache(lambda: tiny(config={"n_layer": 1}))


@pytest.fixture
def folder(tmp_path):
    js.save_pretrained(shared(), tmp_path / "source")
    (tmp_path / "source" / FILE).write_text('{"eos_token_id": [2, 3], "top_k": 9, "mine": "x"}')
    return tmp_path / "source"


def weightless(architecture="GPT2LMHeadModel"):
    return abstract_model(config_for(architecture))


@pytest.mark.oracle
def test_settings_in_config_json_are_honoured_and_exported(folder, tmp_path):
    reconfigure(folder, no_repeat_ngram_size=1, max_length=14, suppress_tokens=[11])
    assert js.from_pretrained(folder).generation_config.max_length is None  # the file comes first
    (folder / FILE).unlink()
    model = js.from_pretrained(folder)
    js.save_pretrained(model, tmp_path / "saved")
    found = js.generate(model, IDS)
    assert found.shape == (2, 14)
    for place in (folder, tmp_path / "saved"):
        theirs = oracle.reopen(place, "GPT2LMHeadModel")
        assert oracle.call(theirs.generate, {"input_ids": IDS}).tolist() == found.tolist()


@pytest.mark.parametrize("token", [7, wide(2), None])
@pytest.mark.parametrize("how", ["override", "reconfigure", "generation_config"])
def test_a_changed_end_token_wins_and_is_saved(folder, tmp_path, how, token):
    model = js.from_pretrained(folder, **{"eos_token_id": token} if how == "override" else {})
    if how == "reconfigure":
        model.reconfigure(eos_token_id=token)
    if how == "generation_config":
        model.generation_config.eos_token_id = token and np.int64(token)
    (saved := tmp_path / "saved").mkdir()
    (saved / FILE).write_text('{"eos_token_id": 50}')
    js.save_pretrained(model, saved)
    assert Options.of(model, {}).eos_token_id == token
    for found in (
        js.from_pretrained(saved).generation_config,
        GenerationConfig.from_pretrained(saved),
    ):
        assert (found.eos_token_id, found.top_k, found.mine) == (token, 9, "x")


@pytest.mark.parametrize(
    "architecture",
    ["Qwen2ForCausalLM", "T5ForConditionalGeneration", "Blip2ForConditionalGeneration"],
)
def test_the_latest_change_wins_and_spares_clones(architecture):
    model = weightless(architecture)
    clone, text = nnx.clone(model), model.text_part()
    text.reconfigure(eos_token_id=5)
    assert (model.generation_config.eos_token_id, clone.generation_config.eos_token_id) == (5, 2)
    config = getattr(model.config, "text_config", model.config)
    model.generation_config = GenerationConfig(eos_token_id=6)
    assert (text.generation_config.eos_token_id, clone.generation_config.eos_token_id) == (6, 2)
    config.eos_token_id = 7
    assert Options.of(model, {}).eos_token_id == 7
    config.eos_token_id = 8
    model.generation_config.eos_token_id = 9
    assert Options.of(model, {}).eos_token_id == 9


@pytest.mark.oracle
def test_transformers_ends_a_saved_blip2_where_we_do(tmp_path):
    architecture = "Blip2ForConditionalGeneration"
    model = js.from_pretrained(oracle.checkpoint(architecture)[1], text_config={"eos_token_id": 5})
    assert model.generation_config.eos_token_id == 5
    model.generation_config.eos_token_id = 7
    js.save_pretrained(model, tmp_path)
    assert oracle.reopen(tmp_path, architecture).language_model.generation_config.eos_token_id == 7


def test_a_conversion_keeps_old_settings_and_takes_a_new_end_token():
    files, config = {FILE: b'{"eos_token_id": 2, "top_k": 9}'}, {"num_beams": 3, "n_layer": 2}
    assert with_generation_settings(files, config, {"n_layer": 1}) == files
    changed = with_generation_settings(files, config, {"eos_token_id": 7})
    assert json.loads(changed[FILE]) == {"eos_token_id": 7, "top_k": 9}
    assert json.loads(with_generation_settings({}, config, {})[FILE]) == {"num_beams": 3}


@pytest.mark.each_jax
def test_settings_pass_through_jit_and_cost_generate_no_compilation():
    model, step = nnx.clone(shared()), jax.jit(lambda model: model)
    model.generation_config = GenerationConfig(max_new_tokens=3)
    model = step(model)
    assert js.generate(model, IDS).shape == (2, 9)
    with compilations() as compiled:
        model.generation_config.max_new_tokens = 4
        assert js.generate(step(model), IDS).shape == (2, 10)
        model.generation_config = GenerationConfig(max_new_tokens=5)
        assert js.generate(model, IDS).shape == (2, 11)
        passed = GenerationConfig(max_new_tokens=2)
        assert js.generate(model, IDS, generation_config=passed).shape == (2, 8)
        assert js.generate(model, IDS, generation_config=passed, max_length=7).shape == (2, 7)
    assert not compiled
    assert step(model).generation_config.max_new_tokens == 5


def test_only_what_would_change_the_answer_is_refused():
    model = weightless()
    ignored = {"chat_format": "chatml", "typical_p": 0.5, "top_k": -1, "output_scores": True}
    vars(model.generation_config).update(ignored, num_assistant_tokens=20, force_words_ids=[])
    Options.of(model, {})
    with pytest.raises(ValueError, match="sets typical_p=0.5.*typical_p=None"):
        Options.of(model, {"do_sample": True, "top_k": 5})
    Options.of(model, {"do_sample": True, "top_k": 5, "typical_p": None})


def test_a_value_of_the_wrong_type_is_named(folder, tmp_path):
    model = js.from_pretrained(folder)
    for field in dataclasses.fields(Options):
        for value in ([[0.5]], {"a": 1}, 1 if field.name == "stop_strings" else "false"):
            model.generation_config = GenerationConfig()
            setattr(model.generation_config, field.name, value)
            with pytest.raises(ValueError, match=f"^{field.name}=.* must be"):
                js.generate(model, IDS)
    with pytest.raises(TypeError, match="is a dict. Give a transformers.GenerationConfig"):
        model.generation_config = {"top_k": 5}
    model.generation_config.max_new_tokens = 0
    with pytest.raises(ValueError, match="transformers would refuse.*max_new_tokens"):
        js.save_pretrained(model, tmp_path / "saved")
    (folder / FILE).write_text('{"num_return_sequences": 3}')
    with pytest.raises(ValueError, match="transformers would refuse.*num_return_sequences"):
        export(folder, tmp_path / "saved")
    assert not (tmp_path / "saved").exists()
    (folder / FILE).write_text('{"eos_token_id": [2, 7],}')
    with pytest.raises(ValueError, match="generation_config.json.* is no JSON object"):
        js.from_pretrained(folder)
