"""A family that a user registers gets what ours get."""

import json
import re

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

import jaxshard as js
from jaxshard.io.convert import convert
from jaxshard.planning import hardware
from tests.support import (
    PIPELINED,
    assert_close,
    config_for,
    loss_and_grads,
    mesh_of,
    shard_shapes,
    text_batch,
    tiny,
)
from tests.support.own_family import GatedConfig, GatedForCausalLM, GatedModel

SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
CONFIG = GatedConfig(**{name: getattr(config_for("LlamaForCausalLM"), name) for name in SIZES})


@pytest.mark.wide
def test_it_loads_trains_on_a_pipeline_generates_and_exports(tmp_path):
    llama, model = tiny("LlamaForCausalLM"), js.from_config(CONFIG, rngs=nnx.Rngs(0))
    missing, _ = js.load_state_dict(model, js.state_dict(llama), strict=False)
    assert missing == ["model.layers.0.gain", "model.layers.1.gain"]  # ones, so this is that Llama
    js.save_pretrained(model, tmp_path / "saved")
    convert(tmp_path / "saved", tmp_path / "converted")
    model = js.from_pretrained(tmp_path / "converted", mesh=mesh_of(PIPELINED))
    assert type(model) is GatedForCausalLM
    assert shard_shapes(model.get_stack()[1].gain[...]) == {(8,)}
    loss, grads = loss_and_grads(model, text_batch(), microbatches=2)
    assert all(grads.pop(name).any() for name in missing)
    assert_close((loss, grads), loss_and_grads(llama, text_batch()))
    options = {"max_new_tokens": 4, "eos_token_id": None}
    assert (
        js.generate(model, [[5, 9]], **options) == js.generate(llama, [[5, 9]], **options)
    ).all()
    js.save_pretrained(model, tmp_path / "exported")
    assert_close(load_file(tmp_path / "exported/model.safetensors"), js.state_dict(model), 0)
    js.add_lora(model, rank=1, alpha=1, rngs=nnx.Rngs(0))
    js.save_lora(model, tmp_path / "adapter")
    assert (
        json.loads((tmp_path / "adapter/adapter_config.json").read_text())["task_type"]
        == "CAUSAL_LM"
    )


@pytest.mark.wide
def test_the_planner_finds_it_or_says_why_not(monkeypatch):
    monkeypatch.setattr(hardware, "has_cuda_plugin", lambda: False)
    expected = js.summary(js.from_config(CONFIG, rngs=nnx.Rngs(0))).parameters
    assert js.plan(CONFIG, mesh="tensor=2", length=8).parameters == expected
    monkeypatch.setattr(GatedForCausalLM, "__module__", "__main__")
    with pytest.raises(ValueError, match="module that can be imported"):
        js.plan(CONFIG)


def test_a_missing_table_entry_is_named(monkeypatch):
    monkeypatch.setattr(GatedModel, "table", {"embed_tokens": "token_embedding"})
    with pytest.raises(ValueError, match="GatedModel has no entry for 'norm.scale'"):
        js.from_config(CONFIG, rngs=nnx.Rngs(0))


@pytest.mark.parametrize("sizes", [None, {"tensor": 2}])
def test_a_misspelt_logical_axis_is_an_error(sizes):
    mesh = sizes and js.make_mesh(**sizes)
    with pytest.raises(ValueError, match="no logical axis 'mpl'.*mlp"):
        js.layers.Linear(2, 2, axes=("embed", "mpl"), mesh=mesh, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="no logical axis 'bacth'"):
        js.Layout.of(mesh).constrain(np.ones(2), "bacth")


@pytest.mark.parametrize(
    ("classes", "axes", "message"),
    [
        ((), None, "subclasses"),
        ((nnx.Linear,), None, "subclasses"),
        ((js.models.Decoder,), None, "needs a model_type"),
        ((GatedModel,), {"heads": "fsdp"}, "is taken"),
        ((GatedModel,), {"slots": "tnesor"}, "cannot lie on 'tnesor'"),
    ],
)
def test_what_cannot_be_registered(classes, axes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        js.register(*classes, axes=axes)


def test_a_family_adds_a_mesh_axis():
    with pytest.raises(TypeError, match="no mesh axis 'shelf'"):
        js.make_mesh(shelf=2)
    js.register(GatedModel, axes={"books": "shelf"}, mesh_axes=["shelf"])
    mesh, sizes = js.parse_mesh("shelf=2,tensor=2"), {"axes": ("books", "mlp"), "rngs": nnx.Rngs(0)}
    assert shard_shapes(js.layers.Linear(4, 6, mesh=mesh, **sizes).kernel[...]) == {(2, 3)}
    assert "shelf" not in js.make_mesh(tensor=2).shape


def test_a_profile_names_the_parts():
    model = tiny(mesh=PIPELINED)
    step = jax.jit(lambda model: js.value_and_grad(nnx.clone(model), text_batch(), microbatches=2))
    text = step.lower(model).as_text(debug_info=True)
    for scope in ("stage", "block", "attention", "mlp", "loss"):
        assert re.search(rf'loc\("([^"]*[/(])?{scope}[/)]', text), scope
