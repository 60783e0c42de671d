"""Merging into 16-bit weights does not round a small update away unasked."""

import numpy as np
import pytest
from flax import nnx

import jaxshard as js
from jaxshard.io.convert import export
from tests.support import relative_error, tiny

MODULE, IDS = "transformer.h.0.mlp.c_fc", np.array([[5, 6, 7]])


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    js.save_pretrained(tiny(config={"n_layer": 1}), folder, dtype="bfloat16")
    return folder


def adapted(base, share, use_dora=False, **options):
    """A model whose update is that share of its weight, the weight, and the update."""
    model = js.from_pretrained(base, **options)
    js.add_lora(model, rank=2, alpha=2, targets=["c_fc"], use_dora=use_dora, rngs=nnx.Rngs(0))
    held = js.state_dict(model)
    down, weight = held[f"{MODULE}.lora_A.weight"], held[f"{MODULE}.weight"].astype("f4")
    up = np.random.default_rng(0).normal(size=held[f"{MODULE}.lora_B.weight"].shape)
    up *= share * np.linalg.norm(weight) / np.linalg.norm(up @ down)
    js.load_state_dict(model, {f"{MODULE}.lora_B.weight": up}, strict=False)
    return model, weight, (up @ down).T


def types_of(model):
    return {each.dtype.name for each in js.state_dict(model).values()}


def test_a_small_update_needs_a_type(base, tmp_path):
    model, weight, update = adapted(base, 1e-3)
    with pytest.raises(ValueError, match=r'only 0.1%.*dtype="float32".*dtype="bfloat16"'):
        js.merge_lora(model)
    with pytest.raises(ValueError, match="neither float32 nor the weights' type"):
        js.merge_lora(model, dtype="float16")
    js.save_lora(model, adapter := tmp_path / "adapter")
    with pytest.raises(ValueError, match="--dtype float32"):
        export(adapter, tmp_path / "out")
    export(adapter, tmp_path / "out", dtype="bfloat16")

    js.merge_lora(rounded := nnx.clone(model), dtype="bfloat16")
    assert types_of(rounded) == {"bfloat16"}
    js.merge_lora(model, dtype="float32")
    assert types_of(model) == {"float32"}
    assert relative_error(js.state_dict(model)[f"{MODULE}.weight"] - weight, update) < 1e-3
    assert nnx.eval_shape(lambda model: model(IDS).logits, model).dtype == np.float32


@pytest.mark.parametrize(
    ("share", "options"),
    [(8e-3, {}), (0, {}), (0, {"use_dora": True}), (1e-3, {"param_dtype": "bfloat16"})],
)
def test_other_adapters_merge_in_the_weights_type(base, share, options):
    js.merge_lora(model := adapted(base, share, **options)[0])
    assert types_of(model) == {"bfloat16"}
