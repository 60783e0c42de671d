import dataclasses
import gc
import json
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxshard as js
from jaxshard.core.tensors import Tensor
from jaxshard.io.convert import export
from jaxshard.io.load import _Builder
from jaxshard.io.metadata.config import build_config
from jaxshard.io.sources.source import Source
from jaxshard.io.weights.parameters import stored_parameters
from tests.support import PIPELINED, assert_close, config_for, mesh_of, tiny, wide
from tests.support.files import reconfigure, rewrite

EMBEDDING, BIAS = "transformer.wte.weight", "transformer.h.1.ln_1.bias"


@pytest.mark.each_jax
def test_each_shard_reads_only_its_slice(saved):
    model = js.from_pretrained(saved[0], mesh=mesh_of(PIPELINED))
    assert_close(js.state_dict(model), saved[1], 0)
    read = []

    def watched(tensor):
        def read_region(region):
            values = tensor.read_region(region)
            read.append(values.size)
            return values

        return dataclasses.replace(tensor, read_region=read_region)

    tensors = {name: watched(tensor) for name, tensor in Source.find(saved[0]).tensors.items()}
    for parameter in stored_parameters(model):
        parameter.load(tensors[parameter.name], parameter.variable[...].sharding)
    assert sum(read) == sum(tensor.size for tensor in saved[1].values())
    assert max(read) == 32 * 128 // 4


@pytest.mark.each_jax
@pytest.mark.parametrize("mesh", [None, wide(PIPELINED)])
def test_weights_never_borrow_the_memory_that_they_came_from(saved, mesh):
    """A CPU would take over an aligned buffer, such as a mapped file, without copying it."""
    model = js.from_pretrained(saved[0], mesh=mesh and mesh_of(mesh))
    (parameter,) = (each for each in stored_parameters(model) if each.name == BIAS)
    before, room = parameter.variable[...], np.ones(64 + parameter.stored_shape[0], "f")
    aligned = room[-room.ctypes.data % 64 // 4 :][: parameter.stored_shape[0]]
    loaded = parameter.load(Tensor.of(aligned), mesh and before.sharding)
    room[:] = 2
    assert all((np.asarray(shard.data) == 1).all() for shard in loaded.addressable_shards)
    assert (loaded.sharding, loaded.committed) == (before.sharding, before.committed)


@pytest.mark.parametrize("stored", ["bfloat16", "float32", wide("float16")])
def test_the_tensors_decide_the_type_and_a_true_config_saves_a_build(folder, stored):
    rewrite(folder, lambda t: {name: value.astype(jnp.dtype(stored)) for name, value in t.items()})
    reconfigure(folder, dtype="bfloat16")
    spy = mock.patch.object(_Builder, "abstract", autospec=True, side_effect=_Builder.abstract)
    with spy as build:
        model = js.from_pretrained(folder)
    assert (model.param_dtype, model.dtype) == (stored, stored)
    assert build.call_count == 1 + (stored != "bfloat16") and gc.isenabled()


@pytest.mark.parametrize(
    "change",
    [
        lambda t: {name.removeprefix("transformer."): value for name, value in t.items()},
        lambda t: {f"module._orig_mod.{name}": value for name, value in t.items()},
        lambda t: t | {"transformer.h.0.attn.bias": np.ones((1, 1, 4, 4), bool)},
        lambda t: t | {"lm_head.weight": t[EMBEDDING]},
        lambda t: {name.replace(EMBEDDING, "lm_head.weight"): value for name, value in t.items()},
        lambda t: t | {"score.weight": np.ones((2, 32), "f")},
    ],
    ids=["no prefix", "wrapped", "buffer", "tied twice", "tied as head", "another head"],
)
def test_other_spellings_of_the_same_weights(saved, folder, change):
    rewrite(folder, change)
    assert_close(js.state_dict(js.from_pretrained(folder)), saved[1], 0)
    export(folder, folder / "out")
    assert load_file(folder / "out/model.safetensors").keys() & {EMBEDDING, "wte.weight"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", wide("utf-16")])
def test_a_config_saved_on_windows_with_no_architecture(saved, folder, encoding, monkeypatch):
    reconfigure(folder, encoding, architectures=None)
    monkeypatch.setenv("HOME", str(folder.parent))
    assert type(js.from_pretrained("~/a model")) is js.GPT2LMHeadModel


@pytest.mark.parametrize(
    "name", ["FSDPGPT2LMHeadModel", wide("PeftModelForCausalLM"), "DistributedDataParallel"]
)
def test_a_wrapper_s_name_and_a_stale_quantization_config(saved, folder, name):
    reconfigure(folder, architectures=[name], quantization_config={"load_in_4bit": True})
    assert_close(js.state_dict(js.from_pretrained(folder)), saved[1], 0)
    export(folder, folder / "out")
    config = json.loads((folder / "out/config.json").read_text())
    assert config["architectures"] == ["GPT2LMHeadModel"] and "quantization_config" not in config


@pytest.mark.parametrize(
    ("fields", "extra"),
    [
        ({"quantization_config": {"quant_method": "gptq"}}, "h.0.mlp.c_fc.qweight"),
        ({"quantization_config": {"quant_method": "bitnet"}}, BIAS),
        ({"architectures": ["DistributedDataParallel"]}, "score.weight"),
        ({"architectures": ["MyGPT2LMHeadModel"], "auto_map": {"AutoModel": "my.Model"}}, BIAS),
    ],
)
def test_what_is_not_stale_is_refused_by_its_field(folder, fields, extra):
    reconfigure(folder, **fields)
    rewrite(folder, lambda t: t | {extra: t[BIAS]})
    with pytest.raises(ValueError, match=next(iter(fields))):
        js.from_pretrained(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {n: v for n, v in t.items() if n != BIAS}, f"lacks '{BIAS}'"),
        (lambda t: t | {"adapter\x1b[2J": t[BIAS]}, r"nothing takes 'adapter\\x1b"),
        (lambda t: t | {"lm_head.bias": t[BIAS]}, "nothing takes 'lm_head.bias'"),
        (lambda t: t | {BIAS: t[BIAS][:5]}, r"\(5,\) in the checkpoint.*\(32,\)"),
        (lambda t: t | {BIAS: t[BIAS].astype("int8")}, "quantised"),
        (
            lambda t: t | {"lm_head.weight": t[EMBEDDING] + 1},
            f"'lm_head.weight' differs from its '{EMBEDDING}'.*tie_word_embeddings=False",
        ),
    ],
)
def test_weights_that_do_not_fit(folder, change, message):
    rewrite(folder, change)
    with pytest.raises(ValueError, match=message):
        js.from_pretrained(folder)


@pytest.mark.parametrize(
    ("extra", "glob"),
    [
        ("v_head.summary.weight", "v_head.*"),
        wide("module.v_head.weight", "v_head.*"),
        wide("transformer.h.0.gate.weight", "transformer.h.0.gate.*"),
        wide("lm_head.bias", "lm_head.bias"),
        ("lm_head.weight", "lm_head.weight"),
    ],
)
def test_the_error_names_the_tensors_to_ignore(saved, folder, extra, glob):
    rewrite(folder, lambda t: t | {extra: t[EMBEDDING] + 1})
    with pytest.raises(ValueError, match=re.escape(f"ignore_tensors=[{glob!r}]")):
        js.from_pretrained(folder)
    assert_close(js.state_dict(js.from_pretrained(folder, ignore_tensors=[glob])), saved[1], 0)
    export(folder, folder / "out", ignore_tensors=glob.removeprefix("transformer."))
    assert_close(load_file(folder / "out/model.safetensors"), saved[1], 0)


def test_what_the_model_needs_cannot_be_ignored(saved):
    with pytest.raises(ValueError, match=f"needs '{BIAS}'.*out of ignore_tensors"):
        js.from_pretrained(saved[0], ignore_tensors="h.1.ln_1.b*")
    with pytest.raises(TypeError, match="ignore_tensors is True"):
        js.from_pretrained(saved[0], ignore_tensors=True)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", lambda old: old[:-9], "cut short"),
        (
            "model.safetensors",
            lambda _: b"version https://git-lfs.github.com/spec/v1",
            "git lfs pull",
        ),
        ("config.json", lambda old: old[:-9], "not valid JSON"),
        ("config.json", lambda _: b'{"model_type": "bert"}', "'bert'.*gpt2, .*llama, .*opt, qwen2"),
        ("config.json", lambda _: b'{"model_type": "gpt2", "n_embd": "wide"}', "n_embd"),
    ],
)
def test_files_that_cannot_be_used(folder, name, content, message):
    (folder / name).write_bytes(content((folder / name).read_bytes()))
    with pytest.raises(ValueError, match=message):
        js.from_pretrained(folder)


def test_missing_things(folder):
    with pytest.raises(FileNotFoundError, match="There is no folder"):
        js.from_pretrained(folder / "nowhere")
    with pytest.raises(FileNotFoundError, match="could not be fetched"):
        js.from_pretrained("nobody/nothing", local_files_only=True)
    (folder / "model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="has no 'model.safetensors'"):
        js.from_pretrained(folder)
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../elsewhere"}}')
    with pytest.raises(ValueError, match="outside its folder"):
        js.from_pretrained(folder)


@pytest.mark.parametrize(
    ("name", "content", "key"),
    [
        ("model.safetensors.index.json", {"weight_map": ["a.safetensors"]}, "weight_map"),
        ("model.safetensors.index.json", {"weight_map": {"wte": 1}}, "wte"),
        ("jaxshard.json", {"format_version": "1"}, "format_version"),
        ("jaxshard.json", {"format_version": 1, "tensors": []}, "tensors"),
        ("jaxshard.json", {"format_version": 1, "tensors": {"wte": {"shape": "8"}}}, "shape"),
    ],
)
def test_a_wrong_type_in_a_list_of_tensors_is_named(folder, name, content, key):
    (folder / "model.safetensors").unlink()
    (folder / name).write_text(json.dumps(content))
    with pytest.raises(ValueError, match=f"{name}.* has {key} = "):
        js.from_pretrained(folder)


def test_a_new_head_is_reported(saved):
    with pytest.warns(UserWarning, match="'score.weight': this head is new"):
        model = js.from_pretrained(saved[0], cls=js.GPT2ForSequenceClassification, num_labels=3)
    weights = js.state_dict(model)
    assert weights.pop("score.weight").std() == pytest.approx(0.2, abs=0.05)
    assert model.config.num_labels == 3
    assert_close(weights, saved[1], 0)


def test_another_number_of_labels_starts_a_new_head(tmp_path):
    js.save_pretrained(tiny("GPT2ForSequenceClassification"), tmp_path)
    with pytest.warns(UserWarning, match="head is new"):
        assert js.from_pretrained(tmp_path, num_labels=5).score.kernel.shape == (32, 5)


def test_a_lost_head_is_not_new(folder):
    reconfigure(folder, tie_word_embeddings=False)
    with pytest.raises(ValueError, match="lacks 'lm_head.weight'.*cls='GPT2Model'"):
        js.from_pretrained(folder)
    assert type(js.from_pretrained(folder, cls="GPT2Model")) is js.GPT2Model
    export(folder, folder / "out", overrides={"architectures": ["GPT2Model"]})
    assert type(js.from_pretrained(folder / "out")) is js.GPT2Model


def test_types(folder):
    rewrite(folder, lambda t: {name: value.astype(jnp.bfloat16) for name, value in t.items()})
    model = js.from_pretrained(folder)
    assert model.dtype == model.model.norm.scale.dtype == jnp.bfloat16
    assert model.origin.dtype_from_checkpoint
    assert not js.from_pretrained(folder, param_dtype="bfloat16").origin.dtype_from_checkpoint
    model = js.from_pretrained(folder, param_dtype=jnp.float32, dtype="fp16")
    assert (model.dtype, model.model.norm.scale.dtype) == (jnp.float16, jnp.float32)
    rewrite(folder, lambda t: t | {BIAS: np.full(32, 1e6, "f")})
    assert js.from_pretrained(folder).param_dtype == jnp.float32
    with pytest.raises(ValueError, match="beyond float16"):
        js.from_pretrained(folder, param_dtype="float16")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_layers": 1}, "Did you mean 'n_layer'"),
        ({"torch_dtype": "float16"}, "Did you mean 'dtype'"),
        ({"load_in_4bit": True}, "Pass quantize='nf4'"),
        ({"device_map": "auto"}, "Pass mesh="),
        ({"trust_remote_code": True}, "Leave it out"),
        ({"remat": "all"}, "'attention', 'mlp'"),
        ({"dtype": "int8"}, "float32, bfloat16 or float16"),
        ({"cls": js.Qwen2Model}, "type 'qwen2', but got 'gpt2'"),
    ],
)
def test_bad_options(saved, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        js.from_pretrained(saved[0], **options)


def test_overrides_reach_what_is_derived_from_them():
    content = config_for("Qwen2Model", rope_theta=5e5, num_labels=4).to_dict()
    window = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
    assert build_config(content, window).layer_types == ["full_attention", "sliding_attention"]
    assert build_config(content, {"num_labels": 2}).num_labels == 2
    assert build_config(content, {"rope_theta": 7.0}).rope_parameters["rope_theta"] == 7
    rope = build_config(
        content, {"rope_scaling": {"type": "linear", "factor": 2.0}}
    ).rope_parameters
    assert (rope["rope_type"], rope["factor"], rope["rope_theta"]) == ("linear", 2, 5e5)


@pytest.mark.each_jax
def test_seeding_dropout_compiles_one_layer_however_deep_the_model(tmp_path):
    def longest_program(depth):
        folder, programs = tmp_path / f"model-{depth}", tmp_path / f"programs-{depth}"
        js.save_pretrained(tiny(config={"n_layer": depth, "resid_pdrop": 0.1}), folder)
        jax.config.update("jax_dump_ir_to", str(programs))
        try:
            js.from_pretrained(folder)
        finally:
            jax.config.update("jax_dump_ir_to", "")
        return max(path.read_text().count("\n") for path in programs.iterdir())

    assert longest_program(2) >= longest_program(6)
