"""An adapter reopens on the base that it was trained on, or is not saved."""

import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import jaxshard as js
from jaxshard.io.convert import convert, export
from tests.support import SHARDED, assert_close, mesh_of, oracle, tiny
from tests.support.adapters import with_lora
from tests.support.files import names_in, rewrite

KERNEL = "transformer.h.1.mlp.c_fc.weight"


def adapted(source, **options):
    return with_lora(js.from_pretrained(source, **options), targets="c_fc")


def assert_reopens(model, folder):
    again = js.from_pretrained(folder)
    assert_close(js.state_dict(again), js.state_dict(model), 0)
    return again


def merged(model):
    js.merge_lora(model := js.copy_model(model))
    return model


@pytest.mark.parametrize(
    "options",
    [{"quantize": "nf4"}, {"param_dtype": "bfloat16"}, {"n_layer": 1, "ignore_tensors": "h.1.*"}],
    ids=str,
)
def test_what_defined_the_base_is_recorded(options, saved, tmp_path):
    model = adapted(saved[0], layer_norm_epsilon=0.5, **options)
    model.reconfigure(pad_token_id=7)
    model.generation_config.eos_token_id = [2, 9]
    for _ in range(2):
        js.save_lora(model, tmp_path)
        model = assert_reopens(model, tmp_path)
        assert (model.config.layer_norm_epsilon, model.config.pad_token_id) == (0.5, 7)
        assert model.generation_config.eos_token_id == [2, 9]
    assert (tmp_path / "tokenizer.json").read_text() == '{"mine": true}'


def _edit_one_value(model):
    model.get_stack()[1].mlp.up.kernel[-1, -1] += 1e-3


def _merge_and_adapt_again(model):
    js.merge_lora(model)
    with_lora(model, targets="c_fc")


def _set_a_norm(model):
    js.load_state_dict(model, {"transformer.ln_f.bias": np.ones(32)}, strict=False)


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (_edit_one_value, {"mesh": SHARDED}),
        pytest.param(_merge_and_adapt_again, {}, marks=pytest.mark.wide),
        pytest.param(_set_a_norm, {"quantize": "nf4"}, marks=pytest.mark.wide),
    ],
)
def test_a_base_in_memory_is_refused_until_it_is_saved(change, options, saved, tmp_path):
    model = adapted(saved[0], **options | {"mesh": mesh_of(options.get("mesh"))})
    js.save_lora(model, tmp_path / "before")
    change(model)
    with pytest.raises(ValueError, match="only in memory.*differs.*js.without_lora"):
        js.save_lora(model, tmp_path / "adapter")
    assert names_in(tmp_path) == ["before"]
    js.save_pretrained(js.without_lora(model), tmp_path / "base")
    js.save_lora(model, tmp_path / "adapter")
    assert_reopens(model, tmp_path / "adapter")


def test_naming_another_base_or_none(saved, tmp_path):
    model = with_lora(tiny(), targets="c_fc")
    with pytest.raises(ValueError, match="came from no checkpoint"):
        js.save_lora(model, tmp_path)
    js.save_lora(model, tmp_path, base=False)
    with pytest.raises(ValueError, match="does not name its base"):
        js.from_pretrained(tmp_path)
    js.save_lora(model, tmp_path, base=saved[0])
    assert_reopens(model, tmp_path)
    _edit_one_value(model)
    with pytest.raises(ValueError, match=f"{KERNEL}' differs"):
        js.save_lora(model, tmp_path, base=saved[0])


def test_a_local_base_may_move_with_its_adapter_but_not_change(saved, tmp_path, monkeypatch):
    shutil.copytree(saved[0], tmp_path / "project/base")
    monkeypatch.chdir(tmp_path / "project")
    js.save_lora(model := adapted("base"), "adapter")
    monkeypatch.chdir(tmp_path)
    convert("project/base", "project/base", overwrite=True)
    (tmp_path / "project").rename("moved")
    assert_reopens(model, "moved/adapter")
    (tmp_path / "moved").rename("project")
    js.save_pretrained(merged(model), "project/base", overwrite=True)
    with pytest.raises(ValueError, match="no longer holds the weights"):
        js.from_pretrained("project/adapter")


def test_an_adapter_beside_its_merged_model_is_applied_once(folder, tmp_path):
    model, both = adapted(folder), tmp_path / "both"
    js.save_pretrained(merged(model), both)
    with pytest.raises(FileExistsError, match="such as the merged one"):
        js.save_lora(model, both, overwrite=True)
    js.save_lora(model, folder)  # beside its base
    assert_reopens(model, folder)
    for path in folder.glob("adapter_*"):  # as PEFT would put it there
        shutil.move(path, both)
    assert_reopens(model, both)
    shutil.rmtree(folder)
    with pytest.raises(FileNotFoundError, match="may have it merged in"):
        js.from_pretrained(both)


@pytest.mark.parametrize("dtype", [pytest.param("float32", marks=pytest.mark.wide), "float16"])
def test_an_export_merges_before_it_rounds(dtype, folder, tmp_path):
    rewrite(folder, lambda tensors: {n: t.astype(jnp.bfloat16) for n, t in tensors.items()})
    js.save_lora(model := adapted(folder), tmp_path / "adapter")
    export(tmp_path / "adapter", tmp_path / "out", dtype=dtype)
    weights = js.state_dict(model)
    down, up = (weights[KERNEL.replace("weight", f"lora_{side}.weight")] for side in "AB")
    expected = (weights[KERNEL].astype("f") + 3 * (up @ down).T).astype(dtype)
    assert_close(load_file(tmp_path / "out/model.safetensors")[KERNEL], expected, 2e-5)


@pytest.mark.parametrize("name", [pytest.param("default", marks=pytest.mark.wide), "sft"])
def test_keys_may_keep_the_adapter_s_name(name, saved, tmp_path):
    options = {"use_dora": True, "modules_to_save": ["ln_f"], "trainable_token_indices": [3]}
    model = with_lora(js.from_pretrained(saved[0]), targets=["c_fc", "wpe"], **options)
    js.save_lora(model, tmp_path)
    tensors = load_file(file := tmp_path / "adapter_model.safetensors")

    def live(key, name):
        if ".ln_f." in key:
            return key.replace("ln_f", f"ln_f.modules_to_save.{name}")
        key = key + ".weight" * key.endswith("vector")
        return key.replace(".weight", f".{name}.weight") if "weight" in key else f"{key}.{name}"

    save_file({f"module.{live(key, name)}": t for key, t in tensors.items()}, file)
    assert_reopens(model, tmp_path)
    save_file({live(key, each): t for key, t in tensors.items() for each in (name, "b")}, file)
    with pytest.raises(ValueError, match="several adapters"):
        js.from_pretrained(tmp_path)


@pytest.mark.oracle
def test_a_live_model_keeps_its_checkpoint_s_tokenizer_and_name(saved, tmp_path):
    model = js.from_torch(oracle.reopen(saved[0], "GPT2LMHeadModel"))
    js.add_lora(model, rank=2, alpha=6, targets="c_fc", rngs=nnx.Rngs(0))
    js.save_lora(model, tmp_path)
    assert_reopens(model, tmp_path)
    assert (tmp_path / "tokenizer.json").read_text() == '{"mine": true}'
    assert json.loads((tmp_path / "jaxshard_base.json").read_text())["overrides"] == {}
