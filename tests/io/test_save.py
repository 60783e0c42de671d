import json
import shutil

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from safetensors.numpy import load_file, save_file

import jaxshard as js
from jaxshard.io.convert import convert, export
from tests.support import (
    PIPELINED,
    ROOT,
    SHARDED,
    assert_close,
    mesh_of,
    oracle,
    text_batch,
    tiny,
    wide,
)
from tests.support.files import names_in


def bits(tensors):
    return {name: (value.dtype, value.shape, value.tobytes()) for name, value in tensors.items()}


LINEAR_ROPE = {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0}}
ODD_SIZES = {"num_attention_heads": 14, "hidden_size": 56, "intermediate_size": 37}
FOUR_WAYS = "pipeline=2,tensor=4"


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("architecture", "config", "mesh"),
    [
        ("GPT2LMHeadModel", {}, PIPELINED),
        wide("GPT2Model", {}, FOUR_WAYS),
        wide("GPT2LMHeadModel", {}, FOUR_WAYS),
        wide("GPT2ForSequenceClassification", {"num_labels": 3, "pad_token_id": 0}, FOUR_WAYS),
        wide("Qwen2Model", LINEAR_ROPE, FOUR_WAYS),
        wide("Qwen2ForCausalLM", ODD_SIZES, FOUR_WAYS),
        wide("Qwen2ForTokenClassification", {"num_labels": 3}, FOUR_WAYS),
        wide("LlamaForCausalLM", {"tie_word_embeddings": True, "num_hidden_layers": 3}, FOUR_WAYS),
    ],
)
def test_transformers_opens_what_was_saved(architecture, config, mesh, tmp_path):
    theirs, source = oracle.checkpoint(architecture, **config)
    model = js.from_pretrained(source, mesh=mesh_of(mesh))
    js.save_pretrained(model, tmp_path, max_shard_size="30KB")
    assert "model.safetensors.index.json" in names_in(tmp_path)
    reopened, batch = (
        oracle.reopen(tmp_path, architecture),
        {"input_ids": text_batch()["input_ids"]},
    )
    weights = [{n: oracle.numpy(v) for n, v in m.state_dict().items()} for m in (reopened, theirs)]
    assert bits(weights[0]) == bits(weights[1])
    assert_close(*(oracle.numpy(oracle.call(m, batch)[0]) for m in (reopened, theirs)), 1e-5)


def test_the_tokenizer_follows_even_if_the_source_is_gone(folder, tmp_path):
    model = js.from_pretrained(folder)
    model.config.pad_token_id = 5
    shutil.rmtree(folder)
    js.save_pretrained(model, tmp_path / "out", dtype="bfloat16")
    assert (tmp_path / "out/tokenizer.json").read_text() == '{"mine": true}'
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert (config["dtype"], config["pad_token_id"]) == ("bfloat16", 5)
    assert js.from_pretrained(tmp_path / "out").param_dtype == jnp.bfloat16


def test_saving_again_leaves_no_stale_shard_and_keeps_other_files(saved, folder):
    (folder / "notes.txt").write_text("mine")
    model, before = js.from_pretrained(saved[0]), names_in(folder)
    js.save_pretrained(model, folder, max_shard_size=20_000)
    assert "model.safetensors" not in names_in(folder)
    assert_close(js.state_dict(js.from_pretrained(folder)), saved[1], 0)
    js.save_pretrained(model, folder)
    assert names_in(folder) == before


def test_whose_tokenizer_and_generation_settings_stay(saved, folder, tmp_path):
    model, own = js.from_pretrained(saved[0]), tmp_path / "own"
    own.mkdir()
    (own / "vocab.json").write_text("added tokens")
    js.save_pretrained(model, own)
    js.save_pretrained(model, own)
    assert (own / "vocab.json").read_text() == "added tokens"
    assert "generation_config.json" in names_in(own) and "tokenizer.json" not in names_in(own)
    js.save_pretrained(tiny("Qwen2Model"), folder)
    assert names_in(folder) == ["config.json", "model.safetensors"]


def test_swapped_arguments_destroy_nothing(folder, tmp_path):
    convert(folder, tmp_path / "jax")
    convert(folder, tmp_path / "jax")
    for command, source, target in (
        (convert, tmp_path / "jax", folder),
        (export, folder, tmp_path / "jax"),
    ):
        with pytest.raises(FileExistsError, match="swapped"):
            command(source, target)


def test_the_source_and_other_folders_need_overwrite(saved, folder, tmp_path):
    with pytest.raises(FileExistsError, match="the source itself"):
        convert(folder, folder)
    with pytest.raises(FileExistsError, match="the source itself.*overwrite=True"):
        js.save_pretrained(js.from_pretrained(folder), folder)
    with pytest.raises(FileExistsError, match="holds no model, but 'a model'.*--overwrite"):
        export(folder, tmp_path)
    convert(folder, folder, overwrite=True)
    assert "model.safetensors" not in names_in(folder)
    assert_close(js.state_dict(js.from_pretrained(folder)), saved[1], 0)


@pytest.mark.each_jax
@pytest.mark.parametrize("dtype", [wide("float32"), "bfloat16", wide("float16")])
def test_convert_then_export_gives_back_every_bit(saved, folder, tmp_path, dtype):
    tensors = {name: value.astype(dtype) for name, value in saved[1].items()}
    tensors["transformer.ln_f.bias"][:3] = [np.nan, -0.0, np.inf]
    tensors["transformer.h.0.attn.bias"] = np.tri(4, dtype=bool)
    tensors["transformer.h.0.attn.masked_bias"] = np.array(-1e4, "f")
    save_file(tensors, folder / "model.safetensors")
    convert(folder, tmp_path / "jax")
    export(tmp_path / "jax", tmp_path / "back")
    assert bits(load_file(tmp_path / "back/model.safetensors")) == bits(tensors)
    assert names_in(tmp_path / "back") == names_in(folder)
    assert bits(ocp.PyTreeCheckpointer().restore(tmp_path / "jax/orbax")) == bits(tensors)
    loaded = js.state_dict(js.from_pretrained(tmp_path / "jax", mesh=mesh_of(SHARDED)))
    assert bits(loaded) == bits({name: tensors[name] for name in saved[1]})


@pytest.mark.each_jax
@pytest.mark.parametrize("version", [1, 2])
def test_each_format_version_opens(version):
    weights = js.state_dict(js.from_pretrained(ROOT / f"tests/fixtures/converted-v{version}"))
    assert len(weights) == 16
    for value in weights.values():  # the fixture's tensors count up from zero
        assert value.dtype == jnp.bfloat16
        assert value.ravel().tolist() == list(range(value.size))


def test_a_newer_or_damaged_conversion_is_refused(saved, tmp_path):
    convert(saved[0], tmp_path)
    shutil.rmtree(tmp_path / "orbax/ocdbt.process_0")
    with pytest.raises(ValueError, match="weight' in .* is damaged.*convert the model again"):
        js.from_pretrained(tmp_path)
    (tmp_path / "jaxshard.json").write_text('{"format_version": 3}')
    with pytest.raises(ValueError, match="format version 3.*Upgrade"):
        js.from_pretrained(tmp_path)


def test_a_conversion_s_new_end_token_reaches_generation(saved, tmp_path):
    export(saved[0], tmp_path, overrides={"eos_token_id": 7})
    assert js.from_pretrained(tmp_path).generation_config.eos_token_id == 7
